"""Skips the checks of a call just like an earlier one, as each layer's is after the first.

Checking takes longer than a small kernel runs, yet looks only at shapes, strides, dtypes, devices
and settings. When those recur, the same launch is made on the new addresses.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import TypeVar

from torch import Tensor

from kvgrove.runtime.environment import backend_choice

T = TypeVar("T")

_MAX_LAUNCHES = 2048


def signature(arguments: Iterable[object]) -> tuple[tuple[object, ...], list[int]]:
    """All that checks and the choice of binaries may look at, and the tensors' addresses."""
    traits: list[object] = [backend_choice()]
    addresses = []
    for each in arguments:
        if each is None or each is False:
            traits.append(each)
        elif isinstance(each, Tensor):
            addresses.append(address := each.data_ptr())
            device = None if each.is_meta else each.get_device()  # quicker than `each.device`
            traits += (
                each.shape,
                each.stride(),
                each.dtype,
                device,
                address % 16,
                each.requires_grad,
            )
        else:
            traits += type(each), each
    return tuple(traits), addresses


class LaunchCache(dict[Hashable, T]):
    """Launches by their signatures. One that holds a list or an array is never kept."""

    def find(self, key: Hashable) -> T | None:
        try:
            return self.get(key)
        except TypeError:
            return None

    def keep(self, key: Hashable, launch: T) -> None:
        if len(self) >= _MAX_LAUNCHES:
            self.clear()
        with suppress(TypeError):
            self[key] = launch
