"""Copies from the host to a device that do not wait for it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.runtime.backend import device_type

# CUDA takes its own copy of an upload of up to this size at once, and waits for no stream.
_UNPINNED_BYTES = 64 * 1024


def capturing(device: torch.device) -> bool:
    return device_type(device) == "cuda" and torch.cuda.is_current_stream_capturing()


def stage(values: Tensor, device: torch.device) -> Tensor:
    """Host `values`, which are not pinned, in memory from which a copy to `device` need not wait.

    Once that copy is queued, they may be changed or dropped. A graph that captures the copy
    replays the values that they have now.
    """
    if device_type(device) != "cuda" or (
        values.nbytes <= _UNPINNED_BYTES and not capturing(device)
    ):
        return values
    return values.pin_memory()  # which PyTorch keeps until the copy has run


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Queue a copy to `device`. If that is the host, the result shares the array's memory."""
    return stage(torch.from_numpy(array), device).to(device, non_blocking=True)
