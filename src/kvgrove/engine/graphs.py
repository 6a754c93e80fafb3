"""Decode steps as CUDA graphs, each captured when its size is first needed."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvgrove.runtime.scalars import padded

Forward = Callable[[Tensor], Tensor]  # a step's inputs -> its logits

_SIZE_STEP = 32


class DecodeGraphs:
    """The graphs share their memory, and the one buffer in which they leave their logits."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._replays: dict[int, tuple[Tensor, Callable[[], object]]] = {}
        self._logits: Tensor | None = None
        self._pool: Any = None
        self._stream: torch.cuda.Stream | None = None

    def size_for(self, rows: int) -> int:
        size = padded(rows) if rows < _SIZE_STEP else -(-rows // _SIZE_STEP) * _SIZE_STEP
        return min(size, self._max_rows)

    def run(self, inputs: Tensor, forward: Forward) -> Tensor:
        """Logits that last until the next call. `forward` is only used for a new size.

        It may be run several times, which writes the same KV again.
        """
        size = inputs.shape[1]
        if size not in self._replays or self._logits is None:
            fixed = inputs.clone()
            first = forward(fixed)
            if self._logits is None:
                self._logits = first.new_empty(self._max_rows, first.shape[1])
            call = partial(_forward_into, self._logits[:size], forward, fixed)
            self._replays[size] = fixed, self._capture(call)
        fixed, replay = self._replays[size]
        fixed.copy_(inputs)
        replay()
        return self._logits[:size]

    def _capture(self, call: Callable[[], None]) -> Callable[[], object]:
        if _waits_for_gpu(call):
            warnings.warn(
                "this model waits for the GPU in mid-step, so it decodes without CUDA graphs",
                stacklevel=1,
            )
            return call
        graph = torch.cuda.CUDAGraph()
        self._stream = self._stream or torch.cuda.Stream()
        # Other threads, such as a data loader's, may go on using CUDA meanwhile.
        capture = torch.cuda.graph(
            graph, self._pool, self._stream, capture_error_mode="thread_local"
        )
        with _no_garbage_collection(), capture:
            call()
        self._pool = graph.pool()
        return graph.replay


def _forward_into(logits: Tensor, forward: Forward, inputs: Tensor) -> None:
    logits.copy_(forward(inputs))


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying an old graph would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _waits_for_gpu(call: Callable[[], None]) -> bool:
    """Asked beforehand, since CUDA does not recover well from a capture that fails."""
    before = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        call()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False
