"""Argument checks. Each error names the argument, what was expected and what came."""

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kvgrove.runtime.scalars import check_float as check_float
from kvgrove.runtime.scalars import check_int as check_int

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def check_tensor(
    name: str,
    value: Any,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Require a tensor. In `shape`, a number must match and a string names an axis of any size."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have dtype {expected}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on device {device}, got {value.device}")
    if not _fits(value.shape, shape):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{expected}], got {list(value.shape)}")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for size, wanted in zip(sizes, shape, strict=True):  # a plain loop: this runs for every layer
        if size != wanted and type(wanted) is not str:
            return False
    return True


def check_writable(name: str, tensor: torch.Tensor) -> None:
    """Refuse to write to a view whose elements share memory, such as an expanded one."""
    if tensor.is_contiguous():
        return
    extent = 1  # of the axes with smaller strides
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < extent:
            raise ValueError(
                f"{name} is written to, so its elements must not overlap; "
                f"got strides {tensor.stride()}"
            )
        extent += (size - 1) * step


def byte_span(tensor: torch.Tensor) -> int:
    """From its first byte to just past its last."""
    steps = (step * (size - 1) for step, size in zip(tensor.stride(), tensor.shape, strict=True))
    return (1 + sum(steps)) * tensor.itemsize if tensor.numel() else 0


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one device have a byte in common. Views that interleave do not."""

    def outline(tensor: torch.Tensor) -> Any:  # NumPy works on the addresses, and reads nothing
        strides = tuple(step * tensor.itemsize for step in tensor.stride())
        form = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"V{tensor.itemsize}"}
        return SimpleNamespace(__array_interface__=form | {"data": (tensor.data_ptr(), True)})

    return bool(a.numel() and b.numel() and np.shares_memory(outline(a), outline(b)))
