"""What an op that writes in place needs from `torch.compile`, and does not get by default."""

import torch
from torch import Tensor

torch.library.define("kvgrove::touch", "(Tensor(a!) written, Tensor read) -> ()")


def will_write(*tensors: Tensor | None) -> None:
    """Call this while compiling, just before the registered op that writes to `tensors`.

    Inductor lets an op write in place to one argument of each storage, and copies the others. To
    it, a tensor that an earlier op wrote has a storage of its own.
    """
    import kvgrove.runtime.inductor  # noqa: F401

    for tensor in tensors:
        if tensor is not None:
            torch.ops.kvgrove.touch(tensor, tensor)


def _touch(written: Tensor, read: Tensor) -> None:
    """Counts as a write. Inductor finds a written view anew, and this sees that it did so right."""
    misplaced = written.storage_offset() != read.storage_offset()
    if misplaced and written.untyped_storage() is read.untyped_storage():
        raise ValueError(
            "torch.compile misplaces a written view of an input that is itself a slice; "
            "pass the whole tensor to the compiled function, and slice it there"
        )


torch.library.impl("kvgrove::touch", "default", _touch)
torch.library.register_fake("kvgrove::touch", lambda written, read: None)
