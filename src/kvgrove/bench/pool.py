"""Times block pools that have vLLM's calls. Times are in microseconds."""

import gc
import hashlib
import inspect
import platform
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module, metadata
from types import SimpleNamespace
from typing import Any

from kvgrove.bench.report import Row
from kvgrove.blocks.pool import BlockPool

MakePool = Callable[[int], Any]

OURS: MakePool = partial(BlockPool, enable_caching=True)

_BLOCK_SIZE = 16
_BUILDS = 5


def vllm_pool() -> MakePool:
    """Raises ImportError if vLLM is not installed."""
    pool = import_module("vllm.v1.core.block_pool").BlockPool
    if "hash_block_size" in inspect.signature(pool).parameters:
        return partial(pool, enable_caching=True, hash_block_size=_BLOCK_SIZE)
    return partial(pool, enable_caching=True)


def describe_host() -> dict[str, str]:
    description = {"hardware": f"{platform.machine()} CPU", "python": platform.python_version()}
    for package in ("numpy", "vllm"):
        for found in metadata.distributions(name=package):
            description.setdefault(package, found.version)
    return description


def measure_building(makers: Mapping[str, MakePool], num_blocks: int) -> list[Row]:
    """Each pool's median time to construct, and its memory."""
    samples: dict[str, list[float]] = {name: [] for name in makers}
    for _ in range(_BUILDS):
        for name, make in makers.items():
            gc.collect()
            start = time.perf_counter()
            pool = make(num_blocks)
            samples[name].append(1e6 * (time.perf_counter() - start))
            del pool
    return [
        {
            "pool": name,
            "construct_us": statistics.median(samples[name]),
            "bytes_per_block": _bytes_held(make, num_blocks) / num_blocks,
        }
        for name, make in makers.items()
    ]


def measure_cycles(
    makers: Mapping[str, MakePool], num_blocks: int, count: int, iterations: int, hashed: bool
) -> list[Row]:
    """Get `count` blocks and free them, again and again. The pools take turns, to share noise.

    With `hashed`, every block gets a hash while it is held, so every get evicts.
    """
    pools = {name: make(num_blocks) for name, make in makers.items()}
    gets: dict[str, list[int]] = {name: [] for name in pools}
    frees: dict[str, list[int]] = {name: [] for name in pools}
    if hashed:
        request = _request(0, num_blocks - 1)
        for pool in pools.values():
            blocks = pool.get_new_blocks(num_blocks - 1)
            pool.cache_full_blocks(request, blocks, 0, num_blocks - 1, _BLOCK_SIZE, 0)
            pool.free_blocks(blocks)
    gc.collect()
    clock = time.perf_counter_ns
    for iteration in range(iterations):
        if hashed:
            request = _request(num_blocks + iteration * count, count)
        for name, pool in pools.items():
            start = clock()
            blocks = pool.get_new_blocks(count)
            got = clock()
            if hashed:
                pool.cache_full_blocks(request, blocks, 0, count, _BLOCK_SIZE, 0)
            freeing = clock()
            pool.free_blocks(blocks)
            freed = clock()
            del blocks  # here, or the next pool's get would pay for it
            gets[name].append(got - start)
            frees[name].append(freed - freeing)
    return [
        {
            "pool": name,
            "blocks": count,
            "get_mean_us": statistics.fmean(gets[name]) / 1e3,
            "get_worst_us": max(gets[name]) / 1e3,
            "free_mean_us": statistics.fmean(frees[name]) / 1e3,
            "free_worst_us": max(frees[name]) / 1e3,
        }
        for name in pools
    ]


def _request(first: int, count: int) -> SimpleNamespace:
    numbers = range(first, first + count)
    return SimpleNamespace(block_hashes=[hashlib.sha256(b"%d" % n).digest() for n in numbers])


def _bytes_held(make: MakePool, num_blocks: int) -> int:
    was_tracing = tracemalloc.is_tracing()
    gc.collect()
    tracemalloc.start()
    try:
        before = tracemalloc.get_traced_memory()[0]
        _pool = make(num_blocks)
        return tracemalloc.get_traced_memory()[0] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
