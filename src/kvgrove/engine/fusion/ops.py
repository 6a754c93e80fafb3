"""What the fused modules compute, in kernels or in plain PyTorch.

The weights stay the caller's, so matrices cannot be joined as other engines join them. For a few
rows, where the launches cost most, one kernel reads several matrices where they lie.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from kvgrove.models.patches import is_stock
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.gpu import describe_gpu

_FEW_ROWS = 32
_SEVERAL_ROWS = 128  # for narrow matrices, on Hopper
_TILE, _GATE_TILE = 64, 16  # the kernels take a matrix's rows in whole tiles


def is_matrix(module: nn.Module) -> bool:
    """Whether a kernel may read its weight in place of calling it. A quantized one it may not."""
    if type(module) is not nn.Linear or not is_stock(module):
        return False
    given = [each for each in (module.weight, module.bias) if each is not None]
    return all(type(each) is nn.Parameter and each.is_contiguous() for each in given)


def are_joinable(linears: Sequence[nn.Linear], tile: int = _TILE) -> bool:
    """Whether one kernel can stand for all of them."""
    return (
        all(map(is_matrix, linears))
        and len({(each.weight.dtype, each.bias is None) for each in linears}) == 1
        and linears[0].weight.itemsize == 2
        and not any(len(each.weight) % tile for each in linears)
    )


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: int = 0,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Scaled by `offset + weight` and by SiLU of `gate`. `residual` is first added into `x`."""
    rows = [each for each in (x, residual, gate) if each is not None]
    is_dense = all(each.is_contiguous() and each.shape == x.shape for each in rows)
    if (
        is_dense
        and weight.is_contiguous()
        and weight.shape == x.shape[-1:]
        and uses_triton(x.device)
    ):
        from kvgrove.engine.fusion import kernels

        return kernels.normalize(x, weight, eps, offset, residual, gate)
    if residual is not None:
        x += residual
    out = nn.functional.rms_norm(x.float(), weight.shape, offset + weight.float(), eps)
    return (out if gate is None else out * nn.functional.silu(gate.float())).to(x.dtype)


class Projections:
    """Two or three linear layers with the same input."""

    def __init__(self, *linears: nn.Linear) -> None:
        self._linears, self._are_joinable = linears, are_joinable(linears)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        is_hopper = self._are_joinable and describe_gpu(x.device).capability == 90
        if self._are_joinable and _fits(x, _SEVERAL_ROWS if is_hopper else _FEW_ROWS):
            from kvgrove.engine.fusion import kernels

            return kernels.project(x, self._linears)
        return [each(x) for each in self._linears]


def swiglu_of(mlp: Any) -> Callable[[Tensor], Tensor]:
    """`silu(gate_proj(x)) * up_proj(x)`. What `gate_proj` returns is written over."""
    gate, up = mlp.gate_proj, mlp.up_proj
    return partial(_swiglu, gate, up, are_joinable([gate, up]) and gate.bias is None)


def _swiglu(gate: nn.Linear, up: nn.Linear, joinable: bool, x: Tensor) -> Tensor:
    if not uses_triton(x.device):
        product: Tensor = nn.functional.silu(gate(x)) * up(x)
        return product
    from kvgrove.engine.fusion import kernels

    if joinable and _fits(x, _FEW_ROWS):
        return kernels.gated(x, gate.weight, up.weight)
    return kernels.gate_in_place(gate(x).contiguous(), up(x).contiguous())


class DeltaGates:
    """A delta rule's log decay and its beta, [T, heads], from hidden states [1, T, channels]."""

    def __init__(self, module: Any) -> None:
        self._module, linears = module, [module.in_proj_a, module.in_proj_b]
        self._are_joinable = are_joinable(linears, _GATE_TILE) and linears[0].bias is None
        self._are_joinable &= module.A_log.shape == module.dt_bias.shape == (module.num_v_heads,)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        own = self._module
        if self._are_joinable and x.is_contiguous() and uses_triton(x.device):
            from kvgrove.engine.fusion import kernels

            weights = own.in_proj_a.weight, own.in_proj_b.weight
            return kernels.gates(x[0], *weights, own.A_log.contiguous(), own.dt_bias.contiguous())
        step = nn.functional.softplus(own.in_proj_a(x)[0].float() + own.dt_bias)
        return -own.A_log.float().exp() * step, own.in_proj_b(x)[0].sigmoid()


def _fits(x: Tensor, most_rows: int) -> bool:
    return x.numel() <= most_rows * x.shape[-1] and x.is_contiguous() and uses_triton(x.device)
