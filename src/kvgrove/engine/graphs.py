"""Decode steps as CUDA graphs, each captured when its size is first needed."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvgrove.blocks.states import SPARE
from kvgrove.runtime.capture import can_capture
from kvgrove.runtime.scalars import padded

Forward = Callable[[Tensor], Tensor]  # a step's inputs -> its logits

_SIZE_STEP = 32
_NO_ROWS = slice(0)


class DecodeGraphs:
    """The graphs share their memory, and the one buffer in which they leave their logits."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._replays: dict[int, tuple[Tensor, Callable[[], object]]] = {}
        self._logits: Tensor | None = None
        self._pool: Any = None
        self._stream: torch.cuda.Stream | None = None  # cuBLAS keeps memory for each new one
        self._captured: set[int] = set()  # sizes that need no trial, since they once had a graph
        self._no_logits = torch.empty(0, 0)

    def clear(self) -> None:
        """Give back their memory. They can then be made for another cache, and more quickly."""
        self._replays, self._logits, self._pool = {}, None, None

    def size_for(self, rows: int) -> int:
        size = padded(rows) if rows < _SIZE_STEP else -(-rows // _SIZE_STEP) * _SIZE_STEP
        return min(size, self._max_rows)

    def run(self, inputs: Tensor, forward: Forward, state_rows: slice = _NO_ROWS) -> Tensor:
        """Logits that last until the next call. `forward` is only used for a new size.

        It may be run several times, which writes the same KV again. A state would move on each
        time, so until the graph is made the `state_rows` of the inputs name the spare one.
        """
        size = inputs.shape[1]
        if size not in self._replays or self._logits is None:
            fixed = inputs.clone()
            fixed[state_rows] = SPARE
            if size not in self._captured:
                self._no_logits = forward(fixed)[:0].clone()
            if self._logits is None:
                self._logits = self._no_logits.new_empty(self._max_rows, self._no_logits.shape[1])
            call = partial(_forward_into, self._logits[:size], forward, fixed)
            self._replays[size] = fixed, self._capture(call, size)
        fixed, replay = self._replays[size]
        fixed.copy_(inputs)
        replay()
        return self._logits[:size]

    def _capture(self, call: Callable[[], None], size: int) -> Callable[[], object]:
        self._stream = self._stream or torch.cuda.Stream()
        if size not in self._captured and not can_capture(call, self._stream):
            warnings.warn(
                "this model waits for the GPU in mid-step, so it decodes without CUDA graphs",
                stacklevel=1,
            )
            return call
        graph = torch.cuda.CUDAGraph()
        # Other threads may go on using CUDA meanwhile, and the collector may free an old graph.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="relaxed"):
            call()
        self._pool = graph.pool()
        self._captured.add(size)
        return graph.replay


def _forward_into(logits: Tensor, forward: Forward, inputs: Tensor) -> None:
    logits.copy_(forward(inputs))
