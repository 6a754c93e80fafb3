"""The cost model: how long a launch takes, from the KV tiles of its busiest worker.

The constants are least-squares fits to timings on an H100, over many head shapes and batches; those
of MLA were read from a few timings. They affect speed only. Times are in microseconds.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kvgrove.attn.plan.spec import (
    HOPPER_ITERATION_TOKENS,
    NARROW_BLOCK_M,
    HeadShape,
    PlanSpec,
    TileConfig,
)
from kvgrove.runtime.gpu import Gpu

BLEND = 3.6  # the norm that adds reading to computing: 1 is their sum, infinity the larger
MERGE_US = 0.9
SHORT_READ_US = 25  # over a longer read, how soon a kernel starts does not matter

_BYTES_PER_US = 22_400  # from memory to one multiprocessor, while all of them are reading
_SMALL_KV_TILE = 0.72  # the relative time of a KV tile with half the usual 8,192 elements of K
_ITEM_ELEMENTS = 12_288  # starting and finishing an item takes as long as this much of K
_MERGE_BYTES_PER_US = 1_250_000  # of partial results, written and read again
_HOPPER_ITERATION_US = {64: 0.52, 128: 0.75, 256: 1.41, 576: 1.69}  # by the width of a key
_NARROW_FAVOUR = 0.98  # the narrow config wins ties: the cache may be FP8, which it reads faster


class CostModel(NamedTuple):
    """How fast one tile config runs for one head shape on one GPU."""

    start_us: float
    kv_tile_us: float  # alone on a multiprocessor
    full_tile_penalty: float  # the fraction added if every query in a full tile sees it
    contention: float  # the fraction added by each other CTA on the multiprocessor
    occupancy_per_item: float  # the CTAs that a work item puts on each multiprocessor
    resident: int  # CTAs that a multiprocessor runs at once
    overhead: int  # of a work item, in KV tiles
    iteration_tiles: int  # the KV tiles in one iteration of the kernel's loop
    token_us: float  # to read one token from memory
    partial_us: float
    depth_us: float  # for each partial in the deepest merge
    queries_per_tile: int  # the most queries in a query tile
    workers: int  # the work items that run at once
    persistent: bool  # whether the kernel always runs work lists, even in a tight layout


def item_overhead(config: TileConfig, heads: HeadShape) -> int:
    """The KV tiles that take as long as a work item's prologue and epilogue."""
    if config.hopper:
        return 2 * HOPPER_ITERATION_TOKENS // config.block_n
    return max(_ITEM_ELEMENTS // (config.block_n * heads.padded_dim), 1)


@lru_cache(maxsize=256)
def cost_model(config: TileConfig, heads: HeadShape, gpu: Gpu) -> CostModel:
    elements, narrow = config.block_n * heads.padded_dim, config.block_m == NARROW_BLOCK_M
    start_us, kv_tile_us, contention = (0.0, 0.9, 0.47) if narrow else (0.2, 0.94, 0.34)
    if heads.latent:
        kv_tile_us *= 1.5 if narrow else 2.1
    elif elements < 8192:
        kv_tile_us *= _SMALL_KV_TILE
    token_us = heads.token_bytes / (_BYTES_PER_US * gpu.multiprocessors)
    model = CostModel(
        start_us,
        kv_tile_us,
        full_tile_penalty=0.0,
        contention=contention,
        occupancy_per_item=config.ctas_per_item(heads) / gpu.multiprocessors,
        resident=config.resident,
        overhead=item_overhead(config, heads),
        iteration_tiles=1,
        token_us=token_us * (_NARROW_FAVOUR if narrow else 1),
        partial_us=4 * heads.q_heads * heads.head_dim / _MERGE_BYTES_PER_US,
        depth_us=0.035,
        queries_per_tile=config.queries_per_tile(heads),
        workers=config.workers(heads, gpu),
        persistent=config.hopper,
    )
    if not config.hopper:
        return model
    iteration_tiles = HOPPER_ITERATION_TOKENS // config.block_n
    kv_tile_us = _HOPPER_ITERATION_US[max(heads.padded_dim, 64)] / iteration_tiles
    model = model._replace(kv_tile_us=kv_tile_us, iteration_tiles=iteration_tiles, depth_us=0.085)
    return model._replace(full_tile_penalty=0.0 if heads.latent else 0.35)


ConfigRecord = Any  # a tile config's sizes, and the fields of its `CostModel`
# Numba takes in an array of records far sooner than named tuples.
_FIELDS = np.dtype(
    [("number", int), ("block_n", int), ("kv_tile_width", int), *CostModel.__annotations__.items()]
)
_UNTIMED = CostModel._make(0 for _ in CostModel._fields)


class ConfigTable(NamedTuple):
    specs: tuple[PlanSpec, ...]
    records: np.ndarray[Any, Any]  # one for each


def tabulate(specs: tuple[PlanSpec, ...], gpu: Gpu | None) -> ConfigTable:
    """The first spec has the wide tile config, and any second one the narrow."""
    records = [
        (number, spec.config.block_n, spec.kv_tile_width, *_any_cost(spec.config, spec.heads, gpu))
        for number, spec in enumerate(specs)
    ]
    return ConfigTable(specs, np.array(records, _FIELDS))


def _any_cost(config: TileConfig, heads: HeadShape, gpu: Gpu | None) -> CostModel:
    """The reference has one worker, and no multiprocessor to be resident on."""
    if gpu:
        return cost_model(config, heads, gpu)
    overhead, queries_per_tile = item_overhead(config, heads), config.queries_per_tile(heads)
    return _UNTIMED._replace(
        overhead=overhead, iteration_tiles=1, queries_per_tile=queries_per_tile, workers=1
    )
