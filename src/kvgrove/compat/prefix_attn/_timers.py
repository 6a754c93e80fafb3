"""PAT's timers. Without a GPU they use the host's clock."""

import statistics
import time
from collections.abc import Callable
from typing import Self

import torch

from kvgrove.compat.prefix_attn.data_class import Device
from kvgrove.runtime.backend import resolve_device
from kvgrove.runtime.checks import check_int

_WARM_UP = 10


class CPUTimer:
    """Times a `with` block by the host's clock. `elapsed_time` is in seconds."""

    def __init__(self, device: Device, cuda_sync: bool = True, disable: bool = False) -> None:
        self.device, self.cuda_sync, self.disable = resolve_device(device), cuda_sync, disable
        self.elapsed_time = 0.0

    def __enter__(self) -> Self:
        self._started = self._now()
        return self

    def __exit__(self, *exception: object) -> None:
        self.elapsed_time = self._now() - self._started

    def elapsed_time_ms(self) -> float:
        return 1000 * self.elapsed_time

    def _now(self) -> float:
        if self.disable:
            return 0.0
        if self.cuda_sync and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


class GPUTimer:
    """Takes a sample from each `start()` to the next `record()`, by the device's clock."""

    def __init__(self, device: Device, n_repeats: int = 20) -> None:
        self.device, self.n_repeats = resolve_device(device), n_repeats
        self._samples_ms: list[float] = []
        self._stop: Callable[[], float] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def start(self) -> None:
        self._stop = _start_watch(self.device)

    def record(self) -> None:
        if self._stop is None:
            raise ValueError("record() needs a start() before it")
        self._samples_ms.append(self._stop())
        self._stop = None

    def elapsed_time_ms(self) -> float:
        """The mean without the 10 slowest samples; with no more than 10, the fastest."""
        if not self._samples_ms:
            raise ValueError("there are no samples: call start() and record() first")
        return statistics.fmean(
            sorted(self._samples_ms)[: max(len(self._samples_ms) - _WARM_UP, 1)]
        )


def Timer(func: Callable[[], object], iter: int) -> float:
    """The median time in milliseconds of `iter` calls, after 10 to warm up."""
    device, samples_ms = resolve_device(None), []
    for _ in range(_WARM_UP + check_int("iter", iter, 1)):
        stop = _start_watch(device)
        func()
        samples_ms.append(stop())
    return statistics.median(samples_ms[_WARM_UP:])


def _start_watch(device: torch.device) -> Callable[[], float]:
    """Returns a function that waits for the device, and gives the milliseconds since this call."""
    if device.type != "cuda":
        started = time.perf_counter()
        return lambda: 1000 * (time.perf_counter() - started)
    stream = torch.cuda.current_stream(device)
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    begin.record(stream)

    def stop() -> float:
        end.record(stream)
        end.synchronize()
        return float(begin.elapsed_time(end))

    return stop
