"""Skips the checks of a call just like an earlier one, as each layer's is after the first."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVarTuple

import torch
from torch import Tensor

from kvgrove.runtime.environment import backend_choice, checking_indices

if TYPE_CHECKING:
    from kvgrove.runtime.internals import Grid, Start
    from kvgrove.runtime.launch import Launcher

Arguments = TypeVarTuple("Arguments")

_MAX_REMEMBERED = 2048


class Launch(NamedTuple):
    """A call of a `Launcher`, yet to be made."""

    launcher: "Launcher"
    device: torch.device
    grid: "Grid"
    tensors: Sequence[Tensor | None]
    scalars: Sequence[float]
    layout: tuple[Hashable, ...]
    num_warps: int

    def run(self) -> "Start | None":
        launcher, device, grid, tensors, scalars, layout, num_warps = self
        return launcher(device, grid, tensors, scalars, layout, num_warps=num_warps)


class _Known(NamedTuple):
    start: "Start"
    grid: "Grid"
    device_index: int
    offsets: list[int | None]  # from each argument's address to that of the kernel's tensor
    rest: tuple[Hashable, ...]


class Repeatable(Generic[*Arguments]):
    """Wraps a function that checks its arguments, and either does the work or returns a `Launch`.

    Checking takes longer than a small kernel runs, yet looks only at shapes, strides, dtypes,
    devices and settings. When those recur, the same launch is made on the new addresses. So:

    - The function's first arguments are, in order, the kernel's tensors or what those are views of.
    - It reads values only from those, and from a GPU only if KVGROVE_CHECK_INDICES is set. It
      refuses a tensor where it wants a number, as a repeat would not see the value change.

    Where one of them is on the host, is a list, or has to be copied, every call is checked in full.
    """

    def __init__(self, prepare: Callable[[*Arguments], Launch | None]) -> None:
        self._prepare = prepare
        self._known: dict[Hashable, _Known] = {}

    def __call__(self, *arguments: *Arguments) -> None:
        traits: list[object] = [backend_choice()]
        addresses: list[int] = []
        for each in arguments:
            if isinstance(each, Tensor):
                addresses.append(address := each.data_ptr())
                traits += each.shape, each.stride(), each.dtype, each.get_device(), address % 16
            else:
                addresses.append(~len(addresses))  # unlike any other
                traits += type(each), each
        if len(set(addresses)) < len(addresses):
            traits += map(addresses.index, addresses)  # who aliases whom
        key: Hashable = tuple(traits)
        try:
            known = self._known.get(key)
        except TypeError:  # a list or an array
            key = known = None

        if known is not None and not checking_indices() and _replay(known, addresses):
            return
        if (launch := self._prepare(*arguments)) is None:
            return
        start = launch.run()
        if key is None or start is None or (offsets := _offsets(launch, arguments)) is None:
            return
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        rest = (*launch.scalars, *launch.layout)
        self._known[key] = _Known(start, launch.grid, launch.device.index, offsets, rest)


def _replay(known: _Known, addresses: list[int]) -> bool:
    start, grid, index, offsets, rest = known
    if index != torch.cuda.current_device():
        return False
    pointers = [None if step is None else addresses[i] + step for i, step in enumerate(offsets)]
    start(grid, torch._C._cuda_getCurrentRawStream(index), (*pointers, *rest))
    return True


def _offsets(launch: Launch, arguments: Sequence[object]) -> list[int | None] | None:
    """Where the launch's tensors lie within the arguments, or None if it cannot be repeated."""
    if any(isinstance(each, Tensor) and each.is_cpu for each in arguments[: len(launch.tensors)]):
        return None
    offsets: list[int | None] = []
    for index, tensor in enumerate(launch.tensors):
        if tensor is None:
            offsets.append(None)
        elif isinstance(source := arguments[index], Tensor) and _is_view(tensor, source):
            offsets.append(tensor.data_ptr() - source.data_ptr())
        else:
            return None
    return offsets


def _is_view(tensor: Tensor, source: Tensor) -> bool:
    return tensor is source or tensor.untyped_storage() is source.untyped_storage()
