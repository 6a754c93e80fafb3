"""Slots and block ids. On the host they are checked; on a GPU the kernels skip the bad ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.cache.layouts import Cache
from kvgrove.runtime.checks import check_tensor
from kvgrove.runtime.environment import checking_indices
from kvgrove.runtime.uploads import capturing, stage

INDEX_DTYPES = (torch.int64, torch.int32)
Slots = Tensor | NDArray[np.integer[Any]] | Sequence[int]


def checkable(indices: Tensor) -> bool:
    """Whether to read `indices`: always on the host, and on a GPU if the debug switch is on."""
    return indices.is_cpu or (checking_indices() and not capturing(indices.device))


def as_indices(name: str, value: Any, shape: Sequence[int | str], device: torch.device) -> Tensor:
    """`value` as a dense index tensor, on `device` or on the host."""
    if not isinstance(value, Tensor):
        value = _from_host(name, value, shape)
    check_tensor(name, value, shape, INDEX_DTYPES, None if value.is_cpu else device)
    indices: Tensor = value.contiguous()
    return indices


def _from_host(name: str, value: Any, shape: Sequence[int | str]) -> Tensor:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must have rows of equal length, got {value!r:.60}") from None
    if array.shape == (0,):
        array = array.reshape(0, *map(int, shape[1:]))
    elif array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be a tensor, array or list of integers, got {value!r:.60}")
    return torch.from_numpy(array.astype(np.int64))


def upload(name: str, values: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of host `values` to `device`. The caller may change them straight away."""
    if values.device == device:
        return values
    if capturing(device):
        raise ValueError(f"{name} must be on {device} while a CUDA graph is captured, got cpu")
    return stage(values.clone(), device).to(device, non_blocking=True)


def check_slots(slot_mapping: Slots, cache: Cache) -> Tensor:
    """`slot_mapping` on the cache's device. A negative slot is padding."""
    slots = as_indices("slot_mapping", slot_mapping, ("tokens",), cache.device)
    if not checkable(slots):
        return slots
    if (largest := slots.cpu().numpy().max(initial=-1)) >= cache.num_slots:
        raise ValueError(
            f"slot_mapping must stay below the cache's {cache.num_slots:,} slots, got {largest:,}"
        )
    return upload("slot_mapping", slots, cache.device)
