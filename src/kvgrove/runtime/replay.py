"""Skips the checks of a call just like an earlier one, as each layer's is after the first.

Checking takes longer than a small kernel runs, yet looks only at shapes, strides, dtypes, devices
and settings. When those recur, the same launch is made on the new addresses.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from kvgrove.runtime import internals
from kvgrove.runtime.environment import backend_choice, checking_indices
from kvgrove.runtime.internals import Grid, Start

if TYPE_CHECKING:
    from kvgrove.runtime.launch import Launcher

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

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
            device = index if (index := each.get_device()) >= 0 else each.device  # which is slower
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

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Launches belong to their process, so a copy starts empty."""
        return LaunchCache, ()


class Launch(NamedTuple):
    """A call of a `Launcher`, yet to be made."""

    launcher: "Launcher"
    device: torch.device
    grid: Grid
    tensors: Sequence[Tensor | None]
    scalars: Sequence[float]
    layout: tuple[Hashable, ...]
    num_warps: int

    def run(self) -> Start | None:
        launcher, device, grid, tensors, scalars, layout, num_warps = self
        return launcher(device, grid, tensors, scalars, layout, num_warps=num_warps)


class _Recorded(NamedTuple):
    start: Start
    grid: Grid
    device_index: int
    places: list[tuple[int, int] | None]  # of each kernel's tensor: an address's number, an offset
    rest: tuple[Hashable, ...]


class Replayable(Generic[*Arguments]):
    """Wraps a function that checks its arguments, and either does the work or returns a `Launch`.

    - The function's first arguments are, in order, the kernel's tensors or what those are views of.
    - It reads values only from those, and from a GPU only if KVGROVE_CHECK_INDICES is set. It
      refuses a tensor where it wants a number, as a replay would not see the value change.

    Where one of them is on the host, is a list, or has to be copied, every call is checked in full.
    """

    def __init__(self, prepare: Callable[[*Arguments], Launch | None]) -> None:
        self._prepare = prepare
        self._launches: LaunchCache[_Recorded] = LaunchCache()

    def __call__(self, *arguments: *Arguments) -> None:
        key, addresses = signature(arguments)
        if len(set(addresses)) < len(addresses):
            key += tuple(map(addresses.index, addresses))  # who aliases whom
        if (recorded := self._launches.find(key)) and not checking_indices():
            start, grid, index, known, rest = recorded
            if index == internals.current_device():
                pointers = [place and addresses[place[0]] + place[1] for place in known]
                return start(grid, internals.current_stream(index), (*pointers, *rest))

        launch = self._prepare(*arguments)
        if launch and (started := launch.run()) and (places := _locate(launch, arguments)):
            rest = (*launch.scalars, *launch.layout)
            self._launches.keep(
                key, _Recorded(started, launch.grid, launch.device.index, places, rest)
            )


def _locate(launch: Launch, arguments: Sequence[object]) -> list[tuple[int, int] | None]:
    """Where the launch's tensors lie within the arguments: nowhere, if it cannot be replayed."""
    places: list[tuple[int, int] | None] = []
    number = -1  # among the arguments that are tensors
    for tensor, source in zip(launch.tensors, chain(arguments, repeat(None)), strict=False):
        number += isinstance(source, Tensor)
        if isinstance(source, Tensor) and source.is_cpu:
            return []
        if tensor is None:
            places.append(None)
        elif isinstance(source, Tensor) and tensor.untyped_storage() is source.untyped_storage():
            places.append((number, tensor.data_ptr() - source.data_ptr()))
        else:
            return []
    return places
