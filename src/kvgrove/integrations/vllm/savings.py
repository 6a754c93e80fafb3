"""Adds up what the plans save, and logs it at intervals, without ever waiting for the GPU."""

import threading
import time
from collections.abc import Callable
from weakref import WeakSet

import torch

from kvgrove.attn.plan.plan import Plan, unwrap
from kvgrove.attn.plan.tables import HEADER_WIDTH

COPY_SECONDS = 0.1  # how far the host's copy of the totals may lag, while steps run


class ReadCounter:
    """The running totals of one kind of layer.

    A plan made on the GPU has its figures there, in its header: as int64, the tokens attended,
    distinct and loaded, and a word whose upper half counts the rows that were cut.
    """

    def __init__(self, token_size: int, device: torch.device) -> None:
        self._token_size = token_size  # the elements of KV for a token, in all these layers
        self._on_host = (0, 0)
        with torch.inference_mode(False):
            self._totals = torch.zeros(HEADER_WIDTH // 2, dtype=torch.int64, device=device)
            self._copy = torch.zeros_like(self._totals, device="cpu")
            if self._totals.is_cuda:
                self._copy = self._copy.pin_memory()
        self._seen = self._copy.numpy()
        self._plan: Plan | None = None
        self._due, self._checked, self._taken = 0.0, 0, (0, 0)

    def add(self, plan: Plan) -> int:
        """Count a step. Returns how many rows have newly turned out to be cut, in earlier ones."""
        data = unwrap(plan)
        if stats := data.stats:
            self._on_host = (self._on_host[0] + stats.attended, self._on_host[1] + stats.distinct)
            return 0
        if plan is not self._plan:
            self._plan, self._header = plan, data.buffer[:HEADER_WIDTH].view(torch.int64)
        self._totals.add_(self._header)
        if (now := time.monotonic()) < self._due:
            return 0
        self._due = now + COPY_SECONDS
        self._copy.copy_(self._totals, non_blocking=True)
        before, self._checked = self._checked, int(self._seen[-1])
        return (self._checked - before) >> 32

    def take(self) -> tuple[int, int]:
        """The elements attended and distinct since the last call. It reads only host memory."""
        (attended, distinct), before = self._on_host, self._taken
        on_device = self._seen.tolist()
        self._taken = now = (attended + on_device[0], distinct + on_device[1])
        return (now[0] - before[0]) * self._token_size, (now[1] - before[1]) * self._token_size


class SavingsLog:
    """One line for all the counters of a process, after each interval in which they moved."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write, self._lock = write, threading.Lock()
        self._counters: WeakSet[ReadCounter] = WeakSet()

    def follow(self, counter: ReadCounter) -> None:
        with self._lock:
            self._counters.add(counter)

    def report(self) -> None:
        with self._lock:
            figures = [counter.take() for counter in self._counters]
        if attended := sum(each[0] for each in figures):
            saved = 1 - sum(each[1] for each in figures) / attended
            self._write(f"kvgrove: KV reads saved by shared prefixes: {saved:.1%}")

    def report_every(self, seconds: float) -> None:
        """From a thread, as a worker runs no code between requests."""

        def run() -> None:
            while True:
                time.sleep(seconds)
                self.report()

        threading.Thread(target=run, name="kvgrove-savings", daemon=True).start()
