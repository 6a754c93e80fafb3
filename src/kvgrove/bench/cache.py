"""Benchmarks of the write, the gather, the block copy and the swap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kvgrove import cache_ops
from kvgrove.bench.measure import Bench, require_same
from kvgrove.bench.report import Row
from kvgrove.runtime.timing import device_time, wall_time


@dataclass(frozen=True)
class CacheShape:
    blocks: int
    block_size: int
    heads: int
    dim: int
    layout: str

    @property
    def slots(self) -> int:
        return self.blocks * self.block_size

    def token_bytes(self, bench: Bench) -> int:
        return 2 * self.heads * self.dim * bench.dtype.itemsize

    def allocate(self, bench: Bench) -> tuple[Tensor, Tensor]:
        blocks, size, heads, dim = self.blocks, self.block_size, self.heads, self.dim
        if self.layout == "packed":
            if dim % (pack := 16 // bench.dtype.itemsize):
                raise ValueError(
                    f"a packed cache's head size must be a multiple of {pack}, got {dim}"
                )
            k = bench.randn(blocks, heads, dim // pack, size, pack)
            return k, bench.randn(blocks, heads, dim, size)
        if self.layout == "fused":
            k, v = bench.randn(blocks, heads, size, 2 * dim).transpose(1, 2).chunk(2, -1)
        elif self.layout == "hnd":
            k, v = bench.randn(2, blocks, heads, size, dim).transpose(2, 3)
        else:
            k, v = bench.randn(2, blocks, size, heads, dim)
        return k, v

    def index(self, k: Tensor, v: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The gather by PyTorch indexing."""
        block, offset = slots // self.block_size, slots % self.block_size
        if self.layout == "packed":
            return k[block, :, :, offset].flatten(2), v[block, :, :, offset]
        return k[block, offset], v[block, offset]


def time_gather(bench: Bench, shape: CacheShape, num_tokens: int) -> Row:
    """Gather distinct random slots into the K and V of a fused QKV tensor."""
    cache = shape.allocate(bench)
    nbytes = num_tokens * shape.token_bytes(bench)
    sets = bench.copies(partial(_tokens_and_slots, bench, shape, num_tokens), 2 * nbytes)
    calls = [partial(cache_ops.gather_cached_kv, k, v, *cache, slots) for k, v, slots in sets]
    calls[0]()
    _require_cached("the gather", shape, cache, *sets[0])
    figures = bench.measure(calls, 2 * nbytes)
    indexing = device_time(bench.device, [partial(shape.index, *cache, each[2]) for each in sets])
    speedup = indexing / figures["device_us"]
    row = {"op": "gather", "num_tokens": num_tokens, "megabytes": nbytes / 2**20, **figures}
    return {**row, "indexing_us": indexing, "speedup": speedup}


def time_write(bench: Bench, shape: CacheShape, num_tokens: int) -> Row:
    """Write the K and V of a fused QKV tensor to distinct random slots."""
    cache = shape.allocate(bench)
    nbytes = num_tokens * shape.token_bytes(bench)
    packed = shape.layout == "packed"
    write = cache_ops.reshape_and_cache if packed else cache_ops.reshape_and_cache_flash
    sets = bench.copies(partial(_tokens_and_slots, bench, shape, num_tokens), 2 * nbytes)
    calls = [partial(write, k, v, *cache, slots) for k, v, slots in sets]
    calls[0]()
    _require_cached("the write", shape, cache, *sets[0])
    return {"op": "write", "megabytes": nbytes / 2**20, **bench.measure(calls, 2 * nbytes)}


def time_copy(bench: Bench, shape: CacheShape, layers: int) -> Row:
    """In each layer, copy a random half of the blocks onto the other half."""
    pairs = bench.shuffled(shape.blocks).view(-1, 2)
    nbytes = layers * shape.slots // 2 * shape.token_bytes(bench)
    sets = bench.copies(lambda: [shape.allocate(bench) for _ in range(layers)], 2 * nbytes)
    calls = [
        partial(cache_ops.copy_blocks, [k for k, _ in model], [v for _, v in model], pairs)
        for model in sets
    ]
    caches = [cache for layer in sets[0] for cache in layer]
    sources = [cache[pairs[:, 0]] for cache in caches]
    calls[0]()
    for cache, source in zip(caches, sources, strict=True):
        require_same("the block copy", cache[pairs[:, 1]], source)
    return {"op": "copy", "megabytes": nbytes / 2**20, **bench.measure(calls, 2 * nbytes)}


def time_swap(bench: Bench, shape: CacheShape, outward: bool) -> Row:
    """Move every block, shuffled, to or from pinned host memory. Its bytes count once."""
    near = bench.randn(shape.blocks, shape.block_size, shape.heads, 2 * shape.dim)
    far = torch.empty(near.shape, dtype=near.dtype, device="cpu", pin_memory=near.is_cuda)
    far.copy_(-near)
    pairs = torch.stack([bench.shuffled(shape.blocks), bench.shuffled(shape.blocks)], 1)
    source, target = (near, far) if outward else (far, near)
    expected = source.to(bench.device)[pairs[:, 0]]
    call = partial(cache_ops.swap_blocks, source, target, pairs)
    call()
    require_same("the swap", target.to(bench.device)[pairs[:, 1]], expected)
    row = {"op": "swap out" if outward else "swap in", "megabytes": near.nbytes / 2**20}
    # A large swap takes milliseconds, so its launch is negligible and a few calls are enough.
    wall = wall_time(bench.device, call, calls_per_repeat=1 if near.nbytes > 2**24 else 20)
    figures = {"device_us": None, "wall_us": wall, "gb_per_s": near.nbytes / wall / 1e3}
    return {**row, **figures, "share_of_copy": None}


def op_timers(bench: Bench, shape: CacheShape, blocks: int, layers: int) -> list[Callable[[], Row]]:
    """A measurement of each op, all moving the K and V of `blocks` blocks."""
    roomy, tokens = replace(shape, blocks=2 * blocks), blocks * shape.block_size
    layers = min(layers, blocks)

    def gather() -> Row:
        row = time_gather(bench, roomy, tokens)
        return {key: row[key] for key in row if key not in ("num_tokens", "indexing_us", "speedup")}

    return [
        partial(time_write, bench, roomy, tokens),
        gather,
        partial(time_copy, bench, replace(shape, blocks=2 * (blocks // layers)), layers),
        partial(time_swap, bench, replace(shape, blocks=blocks), outward=True),
        partial(time_swap, bench, replace(shape, blocks=blocks), outward=False),
    ]


def _tokens_and_slots(bench: Bench, shape: CacheShape, count: int) -> tuple[Tensor, Tensor, Tensor]:
    _, key, value = bench.randn(count, 3, shape.heads, shape.dim).unbind(1)
    return key, value, bench.shuffled(shape.slots)[:count].int()


def _require_cached(
    op: str, shape: CacheShape, cache: tuple[Tensor, Tensor], k: Tensor, v: Tensor, slots: Tensor
) -> None:
    for rows, cached in zip((k, v), shape.index(*cache, slots), strict=True):
        require_same(op, rows, cached)
