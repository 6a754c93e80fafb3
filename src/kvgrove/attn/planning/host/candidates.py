"""Ways to divide a batch among programs. The cost model picks the fastest."""

from typing import NamedTuple

import numpy as np

from kvgrove.attn.plan.spec import PlanOptions
from kvgrove.attn.planning.capacity import partial_budget
from kvgrove.attn.planning.cost import SHORT_READ_US, ConfigRecord
from kvgrove.attn.planning.host.balance import (
    NEVER,
    PIECE_BAND,
    balance_q_tiles,
    best_balance,
    predict,
)
from kvgrove.attn.planning.host.forest import Forest
from kvgrove.attn.planning.host.segments import split_at_segments, whole_segments
from kvgrove.attn.planning.host.tiles import Queries, Tiling, find_walks, tile
from kvgrove.attn.planning.host.write import write_kv_tiles
from kvgrove.runtime.numba_jit import Ints, numba_jit


class SortedBatch(NamedTuple):
    """All that the host knows of a batch, before it divides the work."""

    forest: Forest
    queries: Queries
    block_size: int
    options: PlanOptions


class Candidate(NamedTuple):
    """A batch cut into bands of one shape, and the bands into pieces."""

    config: int  # its number
    tiling: Tiling
    pieces: Ints  # [items, PIECE_WIDTH]
    most_partials: int
    predicted_us: float


@numba_jit
def candidates(table: Ints, batch: SortedBatch, configs: ConfigRecord) -> list[Candidate]:
    """The divisions worth predicting. `offers` has a wide shape, and perhaps a narrow one."""
    forest, queries, _, options = batch
    config, may_split = configs[0], not options.deterministic
    walks = find_walks(forest, config.block_n, options.deterministic)
    if not config.resident:  # the twin runs one thing at a time, so bands are full and stay whole
        tiling = tile(queries, walks, config.block_n, config.queries_per_tile, True)
        return [
            Candidate(
                config.number, tiling, balance_q_tiles(tiling.q_tiles, 1, NEVER, config)[0], 0, 0.0
            )
        ]

    tiling = tile(queries, walks, config.block_n, config.queries_per_tile, may_split)
    found = [_deal(batch, config, tiling, may_split, False)]
    if options.deterministic:
        _deal_segments(table, batch, config, walks, found)

    # Narrow tiles start sooner and do less arithmetic, but repeat more of what is shared.
    short = forest.distinct * config.token_us < SHORT_READ_US
    private = forest.attended <= 1.25 * forest.distinct
    if len(configs) > 1 and (short or private):
        narrow = configs[1]
        narrow_walks = find_walks(forest, narrow.block_n, options.deterministic)
        narrower = tile(queries, narrow_walks, narrow.block_n, narrow.queries_per_tile, True)
        if narrower.work * narrow.block_n <= 1.25 * tiling.work * config.block_n:
            # Over a long read they are even only if they fill every multiprocessor.
            found.append(_deal(batch, narrow, narrower, may_split, not short))
            if short:
                config, walks = narrow, narrow_walks

    # Where full bands would be split, smaller ones need fewer slots, and take quicker steps.
    tokens = len(queries.table)
    if config.persistent and may_split and tokens < 2 * config.queries_per_tile * config.workers:
        for queries_per_tile in (config.queries_per_tile // 2, config.queries_per_tile // 4):
            if 0 < queries_per_tile < tokens:
                smaller = tile(queries, walks, config.block_n, queries_per_tile, True)
                found.append(_deal(batch, config, smaller, True, False))

    # Bands with fewer queries than fit can fill the GPU with no splits, and so with no merge.
    queries_per_tile = -(
        -tokens // max(config.workers * min(config.resident, 2) // config.resident, 1)
    )
    if 0 < queries_per_tile < config.queries_per_tile:
        thinner = tile(queries, walks, config.block_n, queries_per_tile, may_split)
        found.append(_deal(batch, config, thinner, False, False))
    return found


@numba_jit
def _deal(
    batch: SortedBatch, config: ConfigRecord, tiling: Tiling, may_split: bool, fill: bool
) -> Candidate:
    forest, tokens = batch.forest, len(batch.queries.table)
    walked = float(len(forest.rows)) * tiling.work * config.block_n
    crossing = float(forest.attended) * tokens / max(walked, 1.0)
    budget = partial_budget(config, batch.options) if may_split else 0
    pieces, partials, time = best_balance(
        tiling.q_tiles, config, forest.distinct, tokens, crossing, budget, fill
    )
    return Candidate(config.number, tiling, pieces, partials, time)


@numba_jit
def _deal_segments(
    table: Ints, batch: SortedBatch, config: ConfigRecord, walks: Ints, found: list[Candidate]
) -> None:
    """Add every band cut into its segments, then only the bands that are longer than a share."""
    forest, queries, block_size, options = batch
    block_n, budget = config.block_n, partial_budget(config, options)
    tiling = tile(queries, whole_segments(walks, block_n), block_n, config.queries_per_tile, False)
    kv_tiles = np.empty((tiling.kv_tiles, config.kv_tile_width), np.int32)
    write_kv_tiles(kv_tiles, table, forest, queries.firsts, tiling, block_size)
    for longest in (0, tiling.work // config.workers):
        pieces, partials, deepest = split_at_segments(
            tiling.q_tiles, kv_tiles, block_n, longest, budget
        )
        if 0 < partials <= budget:
            dealt, busiest, _, _ = balance_q_tiles(pieces, config.workers, NEVER, config)
            for index in range(len(dealt)):
                dealt[index, PIECE_BAND] = pieces[dealt[index, PIECE_BAND], PIECE_BAND]
            time = predict(
                config, float(busiest), len(pieces), forest.distinct, float(partials), deepest
            )
            found.append(Candidate(config.number, tiling, dealt, partials, time))
