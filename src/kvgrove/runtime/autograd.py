"""Tells autograd of what kernels write, which it cannot see for itself."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from kvgrove.runtime import internals
from kvgrove.runtime.internals import CreationMeta, base_of

_FROZEN_VIEWS = (CreationMeta.MULTI_OUTPUT_NODE, CreationMeta.NO_GRAD_MODE)


def needs_grad(*arguments: object) -> bool:
    """Whether autograd would record an op on `arguments`, of which any may be no tensor."""
    if torch.is_grad_enabled():
        for each in arguments:  # a plain loop: this runs for every layer
            if each is not None and isinstance(each, Tensor) and each.requires_grad:
                return True
    return False


def refuse_backward(op: str, read: Sequence[object], written: Sequence[Tensor]) -> None:
    """Call this after `op`, which has no gradient, has filled `written` unseen by autograd.

    A backward pass then raises if it goes through those tensors, or needs what they held before.
    `read` are the arguments that they depend on, tensors or not. It works while compiling, too.
    """
    compiling = is_compiling()
    if not compiling:
        increment_version(written)
    if not needs_grad(*read, *written):
        return
    sources = [each for each in (*read, *written) if isinstance(each, Tensor)]
    _thaw(*sources)
    for tensor in written:
        if not compiling and _is_parameter(tensor):
            _root(tensor).register_hook(lambda grad: _raise(grad, op))
        elif tensor.is_floating_point():
            torch.ops.kvgrove.refuse_backward(tensor, sources, op)


def overwrite(tensor: Tensor, value: Tensor) -> Tensor:
    """`tensor.copy_(value)`, for the views and leaves too that autograd refuses to write.

    A leaf can take only the numbers, so `value` is then returned, which has the history.
    """
    _thaw(tensor)
    torch.ops.kvgrove.overwrite(tensor, value)
    return value if is_compiling() or _is_parameter(tensor) else tensor


def _is_parameter(tensor: Tensor) -> bool:
    """Whether `tensor` is a leaf that wants a gradient, or a view of one: it takes no history."""
    return tensor.requires_grad and (tensor if base_of(tensor) is None else base_of(tensor)).is_leaf


def _thawed(tensor: Tensor) -> Tensor:
    """`tensor`, or the same view made anew, able to follow a write to its base as a slice does.

    Autograd denies that to views from `split` and `unbind`, and to those made under `no_grad`.
    """
    if base_of(tensor) is None or internals.get_creation_meta(tensor) not in _FROZEN_VIEWS:
        return tensor
    if tensor.output_nr:
        base: Tensor = base_of(tensor)
        return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    internals.set_creation_meta(tensor, CreationMeta.DEFAULT)
    return tensor


def _thaw(*tensors: Tensor) -> None:
    """Have the caller's own objects follow the write. Compiled code has none."""
    for tensor in () if is_compiling() else tensors:
        if (fresh := _thawed(tensor)) is not tensor:
            internals.swap_impl(tensor, fresh)


def _root(tensor: Tensor) -> Tensor:
    base = base_of(tensor)
    return base if base is not None and base.requires_grad else tensor


def _raise(grad: Tensor, op: str) -> NoReturn:
    raise NotImplementedError(
        f"kvgrove's {op} has no gradient, and this backward pass goes through it; "
        "call it under torch.no_grad(), or detach its inputs"
    )


class _NoGradient(torch.autograd.Function):
    """A scalar that depends on `sources`. It raises in an op, as the compiler traces `backward`."""

    @staticmethod
    def forward(ctx: Any, op: str, *sources: Tensor) -> Tensor:
        ctx.op, ctx.sources = op, [(each.shape, each.device) for each in sources]
        return torch.zeros((), device=sources[0].device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        never = torch.ops.kvgrove.no_gradient(grad, ctx.op)
        return None, *[never.to(device).expand(shape) for shape, device in ctx.sources]


def _refuse(written: Tensor, sources: list[Tensor], op: str) -> None:
    """A copy into none of its elements changes the history of `written`, and nothing else."""
    scalar = _NoGradient.apply(op, *map(_thawed, sources))  # type: ignore[no-untyped-call]
    _thawed(written)[None][:0].copy_(scalar)


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    tensor = _thawed(tensor)
    with torch.set_grad_enabled(not _is_parameter(tensor)):
        tensor.copy_(value)


# The two composite ops are ops so that Dynamo, which cannot trace their bodies, does not try.
torch.library.define("kvgrove::overwrite", "(Tensor(a!) t, Tensor value) -> ()")
torch.library.impl("kvgrove::overwrite", "CompositeImplicitAutograd", _overwrite)
torch.library.define("kvgrove::refuse_backward", "(Tensor(a!) t, Tensor[] sources, str op) -> ()")
torch.library.impl("kvgrove::refuse_backward", "CompositeImplicitAutograd", _refuse)
torch.library.define("kvgrove::no_gradient", "(Tensor grad, str op) -> Tensor")
torch.library.impl("kvgrove::no_gradient", "default", _raise)
torch.library.register_fake("kvgrove::no_gradient", lambda grad, op: torch.empty_like(grad))
