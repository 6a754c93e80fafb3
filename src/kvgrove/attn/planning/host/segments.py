"""Segments: the fixed ranges of positions that make deterministic plans splittable.

In deterministic mode a query's result is that of each segment, folded together from the left.
One work item may do all of that, or each segment may be a work item of its own and the merge do
the folding: the arithmetic is the same. Segments have 256 tokens up to position 8,192, and from
there on each doubling of the position has 16. For wide heads both sizes are twice that.
"""

import numpy as np

from kvgrove.attn.plan.tables import KV_TILE_MASK, KV_TILE_POSITION, SEGMENT_BITS
from kvgrove.attn.planning.cost import ConfigRecord
from kvgrove.attn.planning.host.balance import WORK_WIDTH, set_work
from kvgrove.attn.planning.host.tiles import (
    Q_TILE_FIRST_KV_TILE,
    Q_TILE_KV_TILES,
    Q_TILE_QUERIES,
    RANGE_REUSE_START,
    RANGE_REUSE_STOP,
)
from kvgrove.runtime.numba_jit import Ints, numba_jit, numba_leaf


@numba_leaf
def segment_start(position: int, shortest: int) -> int:
    size = shortest
    while size << SEGMENT_BITS <= position:
        size *= 2
    return position // size * size


@numba_jit
def whole_segments(ranges: Ints, config: ConfigRecord) -> Ints:
    """Reuse only whole segments, so that each of a query's segments is one run of KV tiles."""
    trimmed, block_n = ranges.copy(), config.block_n
    for row in trimmed:
        stop = segment_start(row[RANGE_REUSE_STOP] * block_n, config.segment_tokens) // block_n
        row[RANGE_REUSE_STOP] = max(stop, row[RANGE_REUSE_START])
    return trimmed


@numba_jit
def split_at_segments(
    q_tiles: Ints, kv_tiles: Ints, config: ConfigRecord, longest: int, budget: int
) -> tuple[Ints, int, int]:
    """Split query tiles of more than `longest` KV tiles into segments, after `whole_segments`.

    Returns the work items, their partials, and the most items of one query tile.
    It gives up once the partials exceed `budget`.
    """
    # Every segment needs a partial, and only the last query tile can overdraw the budget.
    items = np.empty((len(q_tiles) + budget + len(kv_tiles), WORK_WIDTH), np.int64)
    count = partials = deepest = 0
    for index, q_tile in enumerate(q_tiles):
        first = q_tile[Q_TILE_FIRST_KV_TILE]
        end = first + q_tile[Q_TILE_KV_TILES]
        if end - first <= longest:
            set_work(items, count, first, end - first, index)
            count += 1
            continue
        before, last = count, 0
        for kv_tile in range(first, end):
            mask = kv_tiles[kv_tile, KV_TILE_MASK]
            following = kv_tiles[kv_tile, KV_TILE_POSITION] + config.block_n
            last = max(last, min(mask >> 8 & 255, q_tile[Q_TILE_QUERIES]))
            same_row = kv_tile + 1 < end and kv_tiles[kv_tile + 1, KV_TILE_MASK] & 255 == mask & 255
            if not same_row or segment_start(following, config.segment_tokens) == following:
                set_work(items, count, first, kv_tile + 1 - first, index)
                partials += last - (mask & 255)
                count, first, last = count + 1, kv_tile + 1, 0
        deepest = max(deepest, count - before)
        if partials > budget:
            break
    return items[:count], partials, deepest
