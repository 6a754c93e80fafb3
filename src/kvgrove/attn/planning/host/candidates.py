"""Candidate plans: a few tilings of a batch, each balanced and timed by the cost model."""

from typing import NamedTuple

import numpy as np

from kvgrove.attn.plan.spec import PlanOptions
from kvgrove.attn.planning.capacity import partial_budget
from kvgrove.attn.planning.cost import SHORT_READ_US, ConfigRecord
from kvgrove.attn.planning.host.balance import (
    NEVER,
    WORK_Q_TILE,
    balance_q_tiles,
    best_balance,
    predict,
)
from kvgrove.attn.planning.host.forest import Forest
from kvgrove.attn.planning.host.segments import split_at_segments, whole_segments
from kvgrove.attn.planning.host.tiles import Queries, Tiling, cut_q_tiles, find_kv_ranges
from kvgrove.attn.planning.host.write import write_kv_tiles
from kvgrove.runtime.numba_jit import Ints, numba_jit


class SortedBatch(NamedTuple):
    """All that the host knows of a batch, before it is tiled."""

    forest: Forest
    queries: Queries
    block_size: int
    options: PlanOptions


class Candidate(NamedTuple):
    """A batch cut into query tiles for one tile config, and those into work items."""

    config: int  # its index in the config table
    tiling: Tiling
    schedule: Ints  # [items, WORK_WIDTH]
    most_partials: int
    predicted_us: float


@numba_jit
def candidates(table: Ints, batch: SortedBatch, configs: ConfigRecord) -> list[Candidate]:
    """The candidates worth timing. `configs` has a wide tile config, and perhaps a narrow one."""
    forest, queries, _, options = batch
    config, may_split = configs[0], not options.deterministic
    ranges = find_kv_ranges(forest, config.block_n, options.deterministic)
    if not config.resident:  # the reference is one worker, so query tiles are full and stay whole
        tiling = cut_q_tiles(queries, ranges, config.block_n, config.queries_per_tile, True)
        schedule = balance_q_tiles(tiling.q_tiles, 1, NEVER, config)[0]
        return [Candidate(config.number, tiling, schedule, 0, 0.0)]

    tiling = cut_q_tiles(queries, ranges, config.block_n, config.queries_per_tile, may_split)
    found = [_balance(batch, config, tiling, may_split, False)]
    if options.deterministic:
        _balance_segments(table, batch, config, ranges, found)

    # Narrow tiles start sooner and do less arithmetic, but repeat more of what is shared.
    short = forest.distinct * config.token_us < SHORT_READ_US
    private = forest.attended <= 1.25 * forest.distinct
    if len(configs) > 1 and (short or private):
        narrow = configs[1]
        its_ranges = find_kv_ranges(forest, narrow.block_n, options.deterministic)
        narrower = cut_q_tiles(queries, its_ranges, narrow.block_n, narrow.queries_per_tile, True)
        if narrower.work * narrow.block_n <= 1.25 * tiling.work * config.block_n:
            # Over a long read they keep up only if they fill every multiprocessor.
            found.append(_balance(batch, narrow, narrower, may_split, not short))
            if short:
                config, ranges = narrow, its_ranges

    # Where full query tiles would be split, smaller ones need fewer partials and iterate faster.
    tokens = len(queries.table)
    if config.persistent and may_split and tokens < 2 * config.queries_per_tile * config.workers:
        for queries_per_tile in (config.queries_per_tile // 2, config.queries_per_tile // 4):
            if 0 < queries_per_tile < tokens:
                smaller = cut_q_tiles(queries, ranges, config.block_n, queries_per_tile, True)
                found.append(_balance(batch, config, smaller, True, False))

    # Tiles with fewer queries than fit can fill the GPU with no splits, and so with no merge.
    workers = max(config.workers * min(config.resident, 2) // config.resident, 1)
    queries_per_tile = -(-tokens // workers)
    if 0 < queries_per_tile < config.queries_per_tile:
        thinner = cut_q_tiles(queries, ranges, config.block_n, queries_per_tile, may_split)
        found.append(_balance(batch, config, thinner, False, False))
    return found


@numba_jit
def _balance(
    batch: SortedBatch, config: ConfigRecord, tiling: Tiling, may_split: bool, fill: bool
) -> Candidate:
    forest, tokens = batch.forest, len(batch.queries.table)
    loaded = float(len(forest.rows)) * tiling.work * config.block_n
    sharers = float(forest.attended) * tokens / max(loaded, 1.0)
    budget = partial_budget(config, batch.options) if may_split else 0
    schedule, partials, time = best_balance(
        tiling.q_tiles, config, forest.distinct, tokens, sharers, budget, fill
    )
    return Candidate(config.number, tiling, schedule, partials, time)


@numba_jit
def _balance_segments(
    table: Ints, batch: SortedBatch, config: ConfigRecord, ranges: Ints, found: list[Candidate]
) -> None:
    """Add two candidates: every query tile split into segments, and only the long ones."""
    forest, queries, block_size, options = batch
    block_n, budget = config.block_n, partial_budget(config, options)
    trimmed = whole_segments(ranges, config)
    tiling = cut_q_tiles(queries, trimmed, block_n, config.queries_per_tile, False)
    kv_tiles = np.empty((tiling.kv_tiles, config.kv_tile_width), np.int32)
    write_kv_tiles(kv_tiles, table, forest, queries.firsts, tiling, block_size)
    for longest in (0, tiling.work // config.workers):
        items, partials, deepest = split_at_segments(
            tiling.q_tiles, kv_tiles, config, longest, budget
        )
        if 0 < partials <= budget:
            schedule, busiest, _, _ = balance_q_tiles(items, config.workers, NEVER, config)
            for index in range(len(schedule)):
                schedule[index, WORK_Q_TILE] = items[schedule[index, WORK_Q_TILE], WORK_Q_TILE]
            time = predict(
                config, float(busiest), len(items), forest.distinct, float(partials), deepest
            )
            found.append(Candidate(config.number, tiling, schedule, partials, time))
