"""Checksums of tensors' memory, as fast as it can be read.

Each 64-bit word adds (low + a) * (high + b), with a and b hashed from its index: the NH hash of
UMAC. So a flipped bit, a flipped sign or two swapped rows all change the sum, but for a chance of
about one in 2**32.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.numba_jit import numba_entry

_WORD = 8


def start_checksums(tensors: Sequence[Tensor]) -> Callable[[], list[int]]:
    """Gives a function that waits for the sums: one for each tensor, of its whole storage.

    Memory that several tensors share is read once.
    """
    by_device: dict[torch.device, dict[int, UntypedStorage]] = defaultdict(dict)
    places = []
    for tensor in tensors:
        storage, device = tensor.untyped_storage(), tensor.device
        places.append((device, address := storage.data_ptr()))
        if address:
            by_device[device][address] = storage
    started = {device: _start(storages.values(), device) for device, storages in by_device.items()}

    def wait() -> list[int]:
        sums = {
            (device, address): total
            for device, storages in by_device.items()
            for address, total in zip(storages, started[device].tolist(), strict=True)
        }
        return [sums.get(place, 0) for place in places]

    return wait


def _start(storages: Iterable[UntypedStorage], device: torch.device) -> Tensor | NDArray[np.int64]:
    whole = [_in_whole_words(storage) for storage in storages]
    if uses_triton(device):
        from kvgrove.models.kernels import sum_storages

        return sum_storages(whole, device)
    return np.array([_sum_words(_view(each.cpu(), torch.int64).numpy()) for each in whole])


def _in_whole_words(storage: UntypedStorage) -> UntypedStorage:
    if storage.data_ptr() % _WORD == storage.nbytes() % _WORD == 0:
        return storage
    data = _view(storage, torch.uint8)
    return torch.cat([data, data.new_zeros(-len(data) % _WORD)]).untyped_storage()


def _view(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


@numba_entry
def _sum_words(words: NDArray[np.int64]) -> Any:
    narrow: Any = np.uint32
    wide: Any = np.uint64
    total = wide(0)
    for index in range(len(words)):
        a = narrow(narrow(index + 1) * narrow(0x21F0AAAD))
        a = narrow(narrow(a ^ (a >> narrow(15))) * narrow(0x735A2D97))
        b = narrow(narrow(a ^ (a >> narrow(15))) * narrow(0x21F0AAAD))
        low, high = narrow(words[index]), narrow(words[index] >> 32)
        total += wide(narrow(low + a)) * wide(narrow(high + b))
    return np.int64(total)
