"""Kernel launch at a fraction of Triton's own dispatch cost."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
from triton.runtime import JITFunction

Grid = tuple[int, int, int]
Start = Callable[[Grid, int, tuple[object, ...]], None]  # the grid, the stream, the arguments

_MAX_REMEMBERED = 1024
_DEFAULT_OPTIONS: dict[str, int] = {"enable_fp_fusion": True}  # off by default from Triton 3.10
# How a binary's `run` is called is Triton's own affair, so it is used only where it is known.
_RUN_IS_KNOWN = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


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
        self._starts: dict[Hashable, Start] = {}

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
        if index != torch.cuda.current_device():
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
            start(grid, torch._C._cuda_getCurrentRawStream(index), (*pointers, *scalars, *layout))
            return start
        if len(self._starts) >= _MAX_REMEMBERED:
            self._starts.clear()
        binary = self.kernel[grid](*tensors, *scalars, *layout, **_DEFAULT_OPTIONS | options)
        start = self._starts[key] = _starter(binary)
        return start


def _starter(binary: Any) -> Start:
    """Triton describes each launch for profilers even when none listens. This does not."""
    settings = triton.knobs.runtime

    def start(grid: Grid, stream: int, arguments: tuple[object, ...]) -> None:
        before, after = settings.launch_enter_hook, settings.launch_exit_hook
        listening = getattr(before, "calls", before) or getattr(after, "calls", after)
        if _RUN_IS_KNOWN and not listening:
            function, metadata = binary.function, binary.packed_metadata
            binary.run(*grid, stream, function, metadata, None, None, None, *arguments)
        else:
            binary[grid](*arguments, stream=stream)

    return start
