"""Kernel launch at a fraction of Triton's own dispatch cost."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from triton.runtime import JITFunction

from kvgrove.runtime import internals
from kvgrove.runtime.internals import Grid, Start
from kvgrove.runtime.replay import LaunchCache

_DEFAULT_OPTIONS: dict[str, int] = {"enable_fp_fusion": True}  # off by default from Triton 3.10


class Launcher:
    """Launches one Triton kernel, going straight to the binary for calls like one seen before.

    Triton works out which binary a call needs from every argument, every time, and that takes
    longer than a small kernel runs. The kernel's parameters must come in three groups:

    - `tensors`, each a tensor or None. The binary depends on their dtype and alignment.
    - `scalars`, which may change with every call. The binary must not depend on them: annotate
      each with its type, and list the integers under `do_not_specialize`.
    - `layout`: strides and constexprs. The binary may depend on these in any way.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._interpreted = not isinstance(kernel, JITFunction)
        self._starts: LaunchCache[Start] = LaunchCache()

    def __call__(
        self,
        device: torch.device,
        grid: Grid,
        tensors: Sequence[torch.Tensor | None],
        scalars: Sequence[float],
        layout: tuple[Hashable, ...],
        **options: int,
    ) -> Start | None:
        """Queue the kernel on the current stream of `device`, and return what starts its binary.

        An empty grid does nothing. There is no binary then, nor in the interpreter.
        """
        if 0 in grid:
            return None
        if self._interpreted:
            self.kernel[grid](*tensors, *scalars, *layout)
            return None
        index = device.index
        if index != internals.current_device():
            with torch.cuda.device(index):
                return self(device, grid, tensors, scalars, layout, **options)

        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        key = (
            index,
            layout,
            *options.items(),
            *[None if tensor is None else tensor.dtype for tensor in tensors],
            *[pointer and pointer % 16 for pointer in pointers],
        )
        if (start := self._starts.get(key)) is not None:
            start(grid, internals.current_stream(index), (*pointers, *scalars, *layout))
            return start
        binary = self.kernel[grid](*tensors, *scalars, *layout, **_DEFAULT_OPTIONS | options)
        self._starts.keep(key, start := internals.triton_starter(binary))
        return start
