"""The cost model: how long a launch takes, from the KV tiles of its busiest worker.

Its rates are fitted to timings on an H100 by `kvgrove bench cost-model`, which prints rows for the
table here. They affect speed only. Times are in microseconds.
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

SHORT_READ_US = 25  # over a longer read, how soon a kernel starts does not matter

_ITEM_ELEMENTS = 12_288  # starting and finishing an item takes as long as this much of K


class Rates(NamedTuple):
    start_us: float
    iteration_us: float
    full_tile_penalty: float
    contention: float
    read_gb_s: float  # from memory to one multiprocessor, while all of them are reading
    blend: float
    merge_us: float
    merge_gb_s: float  # of partials, written and read again
    depth_us: float


# For Hopper's kernel by the width of a key. For Triton's by the tile config, where a small KV tile
# has half the usual 8,192 elements of K. The narrow ones win ties, since they read FP8 faster.
RATES = {
    "hopper 64": Rates(2.28, 0.525, 0.19, 0, 25.2, 2.18, 1.08, 694, 0.047),
    "hopper 128": Rates(2.51, 0.707, 0.13, 0, 23.5, 2.47, 1.46, 1190, 0.017),
    "hopper 256": Rates(3.87, 1.05, 0.006, 0, 22.4, 3, 0.94, 1071, 0.024),
    "hopper 512": Rates(1.02, 1.63, 0, 0, 26.2, 1.36, 0.6, 1417, 0.101),
    "hopper 576": Rates(1.6, 1.69, 0, 0, 23.5, 2.29, 0.6, 1875, 0.121),
    "wide small": Rates(0.2, 0.677, 0, 0.34, 22.4, 3.6, 0.9, 1250, 0.035),
    "wide usual": Rates(0.2, 0.94, 0, 0.34, 22.4, 3.6, 0.9, 1250, 0.035),
    "wide latent": Rates(0.2, 1.974, 0, 0.34, 22.4, 3.6, 0.9, 1250, 0.035),
    "narrow small": Rates(0, 0.648, 0, 0.47, 22.86, 3.6, 0.9, 1250, 0.035),
    "narrow usual": Rates(0, 0.9, 0, 0.47, 22.86, 3.6, 0.9, 1250, 0.035),
    "narrow latent": Rates(0, 1.35, 0, 0.47, 22.86, 3.6, 0.9, 1250, 0.035),
}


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
    blend: float  # the norm that adds reading to computing: 1 is their sum, infinity the larger
    merge_us: float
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


def rates_name(config: TileConfig, heads: HeadShape) -> str:
    if config.hopper:
        return f"hopper {max(heads.padded_dim, 64)}"
    size = "small" if config.block_n * heads.padded_dim < 8192 else "usual"
    width = "narrow" if config.block_m == NARROW_BLOCK_M else "wide"
    return f"{width} {'latent' if heads.latent else size}"


@lru_cache(maxsize=256)
def cost_model(
    config: TileConfig, heads: HeadShape, gpu: Gpu, rates: Rates | None = None
) -> CostModel:
    rates = rates or RATES[rates_name(config, heads)]
    iteration_tiles = HOPPER_ITERATION_TOKENS // config.block_n if config.hopper else 1
    return CostModel(
        start_us=rates.start_us,
        kv_tile_us=rates.iteration_us / iteration_tiles,
        full_tile_penalty=float(rates.full_tile_penalty),
        contention=float(rates.contention),
        occupancy_per_item=config.ctas_per_item(heads) / gpu.multiprocessors,
        resident=config.resident,
        overhead=item_overhead(config, heads),
        iteration_tiles=iteration_tiles,
        token_us=heads.token_bytes / (1e3 * rates.read_gb_s * gpu.multiprocessors),
        blend=rates.blend,
        merge_us=rates.merge_us,
        partial_us=4 * heads.q_heads * heads.head_dim / (1e3 * rates.merge_gb_s),
        depth_us=rates.depth_us,
        queries_per_tile=config.queries_per_tile(heads),
        workers=config.workers(heads, gpu),
        persistent=config.hopper,
    )


ConfigRecord = Any  # a tile config's sizes, and the fields of its `CostModel`
# Numba takes in an array of records far sooner than named tuples.
_FIELDS = np.dtype(
    [(name, int) for name in ("number", "block_n", "kv_tile_width", "segment_tokens")]
    + [*CostModel.__annotations__.items()]
)
_UNTIMED = CostModel._make(0 for _ in CostModel._fields)


class ConfigTable(NamedTuple):
    specs: tuple[PlanSpec, ...]
    records: np.ndarray[Any, Any]  # one for each


def tabulate(specs: tuple[PlanSpec, ...], gpu: Gpu | None) -> ConfigTable:
    """The first spec has the wide tile config, and any second one the narrow."""
    records = []
    for number, spec in enumerate(specs):
        sizes = (spec.config.block_n, spec.kv_tile_width, spec.heads.segment_tokens)
        records.append((number, *sizes, *_any_cost(spec.config, spec.heads, gpu)))
    return ConfigTable(specs, np.array(records, _FIELDS))


def _any_cost(config: TileConfig, heads: HeadShape, gpu: Gpu | None) -> CostModel:
    """The reference has one worker, and no multiprocessor to be resident on."""
    if gpu:
        return cost_model(config, heads, gpu)
    overhead, queries_per_tile = item_overhead(config, heads), config.queries_per_tile(heads)
    return _UNTIMED._replace(
        overhead=overhead, iteration_tiles=1, queries_per_tile=queries_per_tile, workers=1
    )
