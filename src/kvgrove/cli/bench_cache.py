"""`kvgrove bench gather`, `append` and `cache`."""

from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from kvgrove.cli.options import (
    BlockSize,
    CsvPath,
    DeviceName,
    DType,
    HeadSize,
    JsonPath,
    KvHeads,
    Seed,
    TokenCounts,
    torch_dtype,
)
from kvgrove.cli.results import TIMING_COLUMNS, measure_all


class CacheLayout(StrEnum):
    packed = "packed"
    nhd = "nhd"
    hnd = "hnd"
    fused = "fused"


def gather(
    num_tokens: TokenCounts = None,
    num_heads: KvHeads = 40,
    head_size: HeadSize = 128,
    num_blocks: Annotated[int, typer.Option(min=1, help="Blocks in the cache.")] = 1024,
    block_size: BlockSize = 8,
    layout: CacheLayout = CacheLayout.packed,
    dtype: DType = DType.float16,
    device: DeviceName = None,
    seed: Seed = 0,
    json: JsonPath = None,
    csv: CsvPath = None,
) -> None:
    """Time gather_cached_kv beside PyTorch indexing, by default for 64 to 2,048 tokens."""
    from kvgrove.bench.cache import CacheShape, time_gather
    from kvgrove.bench.measure import Bench

    bench = Bench.on(device, torch_dtype(dtype), seed)
    shape = CacheShape(num_blocks, block_size, num_heads, head_size, layout.value)
    counts = num_tokens or [2**power for power in range(6, 12)]
    if max(counts) > shape.slots:
        raise ValueError(
            f"--num-tokens must be at most the cache's {shape.slots:,} slots, got {max(counts):,}"
        )
    columns = {"num_tokens": ("tokens", ","), **TIMING_COLUMNS}
    columns |= {"indexing_us": ("indexing us", ",.1f"), "speedup": ("speedup", ".2f")}
    runs = [partial(time_gather, bench, shape, count) for count in counts]
    measure_all(bench.device, runs, columns, json, csv)


def append(
    num_tokens: TokenCounts = None,
    page_size: BlockSize = 64,
    num_heads: KvHeads = 8,
    head_size: HeadSize = 128,
    latent_dim: Annotated[int, typer.Option(min=1, help="Width of MLA's latent.")] = 512,
    rotary_dim: Annotated[int, typer.Option(min=0, help="Width of MLA's rotary part.")] = 64,
    dtype: DType = DType.float16,
    device: DeviceName = None,
    seed: Seed = 0,
    json: JsonPath = None,
    csv: CsvPath = None,
) -> None:
    """Time the paged and MLA appends, beside FlashInfer where it is installed.

    By default for 45, 4,096 and 65,536 tokens.
    """
    from kvgrove.bench.append import time_mla_append, time_paged_append
    from kvgrove.bench.measure import Bench

    bench = Bench.on(device, torch_dtype(dtype), seed)
    counts = num_tokens or [45, 4096, 65536]
    runs = [partial(time_paged_append, bench, n, page_size, num_heads, head_size) for n in counts]
    runs += [partial(time_mla_append, bench, n, page_size, latent_dim, rotary_dim) for n in counts]
    columns = {"op": ("append", ""), "num_tokens": ("tokens", ","), **TIMING_COLUMNS}
    columns |= {"flashinfer_us": ("FlashInfer us", ",.1f"), "speedup": ("speedup", ".2f")}
    measure_all(bench.device, runs, columns, json, csv)


def cache(
    megabytes: Annotated[int, typer.Option(min=1, help="K and V moved by a large call.")] = 256,
    num_heads: KvHeads = 8,
    head_size: HeadSize = 128,
    block_size: BlockSize = 16,
    layers: Annotated[int, typer.Option(min=1, help="Layers in the large block copy.")] = 32,
    layout: CacheLayout = CacheLayout.nhd,
    dtype: DType = DType.float16,
    device: DeviceName = None,
    seed: Seed = 0,
    json: JsonPath = None,
    csv: CsvPath = None,
) -> None:
    """Time the write, gather, block copy and swap: on one block, and then on many."""
    from kvgrove.bench.cache import CacheShape, op_timers
    from kvgrove.bench.measure import Bench

    bench = Bench.on(device, torch_dtype(dtype), seed)
    block_bytes = 2 * block_size * num_heads * head_size * bench.dtype.itemsize
    shape = CacheShape(1, block_size, num_heads, head_size, layout.value)
    runs = op_timers(bench, shape, blocks=1, layers=1)
    runs += op_timers(bench, shape, max(megabytes * 2**20 // block_bytes, 1), layers)
    columns = {"op": ("op", ""), "megabytes": ("MB", ",.2f"), **TIMING_COLUMNS}
    measure_all(bench.device, runs, columns, json, csv)
