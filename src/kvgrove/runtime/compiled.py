"""What kvgrove's calls need from `torch.compile`, and do not get by default."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

torch.library.define("kvgrove::touch", "(Tensor(a!) written, Tensor read, str offsets='') -> ()")


def outside_compiler(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the cost of importing the compiler until it is in use."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return call


def will_write(*tensors: Tensor | None) -> None:
    """Call this while compiling, just before the registered op that writes to `tensors`.

    Inductor lets an op write in place to one argument of each storage, and copies the others. To
    it, a tensor that an earlier op wrote has a storage of its own.
    """
    from kvgrove.runtime.inductor import guard_offsets

    if torch.compiler.is_dynamo_compiling():
        guard_offsets()
    for tensor in tensors:
        if tensor is not None:
            torch.ops.kvgrove.touch.default(tensor, tensor)


def writing(*tensors: Tensor | None) -> torch.no_grad:
    """`will_write`, and then a context in which to call the op unseen by autograd."""
    with torch.no_grad():
        will_write(*tensors)
    return torch.no_grad()


def _touch(written: Tensor, read: Tensor, offsets: str = "") -> None:
    """Counts as a write. Inductor finds a written view anew, and this sees that it did so right."""
    misplaced = written.storage_offset() != read.storage_offset()
    if misplaced and written.untyped_storage() is read.untyped_storage():
        raise ValueError(
            "torch.compile misplaces a written view of an input that is itself a slice; "
            "pass the whole tensor to the compiled function, and slice it there"
        )


torch.library.impl("kvgrove::touch", "default", _touch)
torch.library.register_fake("kvgrove::touch", lambda *_: None)
