"""What the fused modules compute, in kernels or in plain PyTorch.

The weights stay the caller's, so matrices cannot be joined as other engines join them. For a few
rows, where the launches cost most, one kernel reads several matrices where they lie.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from kvgrove.models.patches import is_stock
from kvgrove.runtime.backend import uses_triton

_FEW_ROWS = 32
_ALIGNMENT = 64  # of a matrix's rows, which the kernels take in whole tiles


def is_matrix(module: nn.Module) -> bool:
    """Whether a kernel may read its weight in place of calling it. A quantized one it may not."""
    if type(module) is not nn.Linear or not is_stock(module):
        return False
    return all(type(each) is nn.Parameter and each.is_contiguous() for each in module.parameters())


def are_joinable(linears: Sequence[nn.Linear]) -> bool:
    """Whether one kernel can stand for all of them."""
    return (
        all(map(is_matrix, linears))
        and len({(each.weight.dtype, each.bias is None) for each in linears}) == 1
        and linears[0].weight.itemsize == 2
        and not any(len(each.weight) % _ALIGNMENT for each in linears)
    )


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: int = 0,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Scaled by `offset + weight`, and by SiLU of `gate`. `residual` is first added to `x` itself."""
    given = [each for each in (x, weight, residual, gate) if each is not None]
    if uses_triton(x.device) and all(each.is_contiguous() for each in given):
        from kvgrove.engine.fusion import kernels

        return kernels.normalize(x, weight, eps, offset, residual, gate)
    if residual is not None:
        x += residual
    out = nn.functional.rms_norm(x.float(), weight.shape, offset + weight.float(), eps)
    return (out if gate is None else out * nn.functional.silu(gate.float())).to(x.dtype)


def project_qkv(x: Tensor, linears: Sequence[nn.Linear], joinable: bool) -> Sequence[Tensor]:
    if joinable and _is_few(x):
        from kvgrove.engine.fusion import kernels

        return kernels.qkv(x, linears)
    return [each(x) for each in linears]


def swiglu(x: Tensor, gate: nn.Linear, up: nn.Linear, joinable: bool) -> Tensor:
    """`silu(gate(x)) * up(x)`. What `gate` returns is written over."""
    if not uses_triton(x.device):
        return nn.functional.silu(gate(x)) * up(x)  # type: ignore[no-any-return]
    from kvgrove.engine.fusion import kernels

    if joinable and gate.bias is None and _is_few(x):
        return kernels.gated(x, gate, up)
    return kernels.gate_in_place(gate(x).contiguous(), up(x).contiguous())


def _is_few(x: Tensor) -> bool:
    return x.numel() <= _FEW_ROWS * x.shape[-1] and x.is_contiguous() and uses_triton(x.device)
