"""Timers, and the hardware ceilings that results are held against. Times are in microseconds."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata

import torch

Call = Callable[[], object]

_REPEATS = 11
_CALLS_PER_GRAPH = 16
_MAX_COPIES = 128
_QUEUED_CALLS = 32  # far fewer than fill the launch queue, which would make the host wait


def cold_copies(device: torch.device, working_set_bytes: int) -> int:
    """How many copies of its data a call must rotate over to find none of it in the L2 cache.

    L2 does not always evict the oldest line, so a rotation must be many times its size.
    """
    if device.type != "cuda":
        return 1
    l2_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return min(-(-16 * l2_bytes // max(working_set_bytes, 1)), _MAX_COPIES)


def device_time(device: torch.device, calls: Sequence[Call]) -> float:
    """The median time of one call, rotating over `calls`."""
    return device_times(device, {"": calls})[""]


def device_times(
    device: torch.device, contenders: Mapping[str, Sequence[Call]]
) -> dict[str, float]:
    """`device_time` for each. They take turns in changing order, as one that draws much power
    lowers the clock for the next.

    On a GPU the calls replay as a CUDA graph, which leaves the host's launch cost out.
    """
    if device.type != "cuda":
        return {name: wall_time(device, calls[0], 1, 5) for name, calls in contenders.items()}
    with torch.cuda.device(device):
        graphs = {name: _capture(calls) for name, calls in contenders.items()}
        # The first round keeps the GPU busy while the timed ones are queued behind it.
        shuffled = partial(random.Random(0).sample, [*graphs], len(graphs))
        order = [name for _ in range(1 + _REPEATS) for name in shuffled()]
        marks = [torch.cuda.Event(enable_timing=True) for _ in order]
        for name, mark in zip(order, marks, strict=True):
            graphs[name][0].replay()
            mark.record()
        torch.cuda.synchronize()
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for index, name in list(enumerate(order))[len(graphs) :]:
        samples[name].append(1e3 * marks[index - 1].elapsed_time(marks[index]) / graphs[name][1])
    return {name: statistics.median(each) for name, each in samples.items()}


def _capture(calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, int]:
    """A graph, and the number of calls in it."""
    for call in calls:
        call()
    listed = [*calls] * -(-_CALLS_PER_GRAPH // len(calls))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in listed:
            call()
    return graph, len(listed)


def wall_time(
    device: torch.device, call: Call, calls_per_repeat: int = 20, repeats: int = _REPEATS
) -> float:
    """The median time of one eager call by the host's clock, until the device has finished it."""
    samples = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        for _ in range(calls_per_repeat):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        samples.append(time.perf_counter() - start)
    return 1e6 * statistics.median(samples[1:]) / calls_per_repeat


def host_time(device: torch.device, call: Call, repeats: int = 5) -> float:
    """The median time that the host takes to queue one eager call, without waiting for the GPU."""
    samples = []
    for _ in range(repeats):
        torch.cuda.synchronize(device)
        call()  # the first after a wait is slower than a layer's
        start = time.perf_counter()
        for _ in range(_QUEUED_CALLS):
            call()
        samples.append(time.perf_counter() - start)
    torch.cuda.synchronize(device)
    return 1e6 * statistics.median(samples) / _QUEUED_CALLS


@dataclass(frozen=True)
class Ceilings:
    """What PyTorch's own sum, copy and matrix product reach on a device, per microsecond."""

    read_bytes: float
    copy_bytes: float  # bytes read plus bytes written
    flops: float

    def floor(self, read_bytes: float, flops: float) -> float:
        """The least time in which so many bytes can be read, and so much arithmetic done."""
        return max(read_bytes / self.read_bytes, flops / self.flops)


@cache
def ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """Measure `device`, once. `dtype` is that of the matrix product."""
    on_gpu = device.type == "cuda"
    source = torch.rand(2**28 if on_gpu else 2**25, device=device)
    target = torch.empty_like(source)
    side = 4096 if on_gpu else 512
    matrix = torch.randn(side, side, device=device, dtype=dtype if on_gpu else torch.float32)
    return Ceilings(
        read_bytes=source.nbytes / device_time(device, [source.sum]),
        copy_bytes=2 * source.nbytes / wall_time(device, partial(target.copy_, source), 8, 3),
        flops=2 * side**3 / device_time(device, [partial(torch.mm, matrix, matrix)]),
    )


def describe_machine(device: torch.device) -> dict[str, str]:
    """The hardware and library versions that a result belongs to."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    description = {"hardware": hardware}
    for package in ("torch", "triton", "flashinfer-python"):
        for found in metadata.distributions(name=package):
            description.setdefault(package, found.version)
    return description
