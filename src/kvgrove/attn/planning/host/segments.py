"""Segments: the fixed stretches of positions that make deterministic plans splittable.

In deterministic mode a query's result is that of each segment, folded together from the left.
One program may do all of that, or each segment may go to a program of its own and the merge do
the folding: the arithmetic is the same. Segments have 256 tokens up to position 8,192, and from
there on each doubling of the position has 16.
"""

import numpy as np

from kvgrove.attn.plan.tables import KV_TILE_MASK, KV_TILE_POSITION, SEGMENT_BITS, SEGMENT_TOKENS
from kvgrove.attn.planning.host.balance import PIECE_WIDTH, set_piece
from kvgrove.attn.planning.host.tiles import (
    Q_TILE_FIRST_KV_TILE,
    Q_TILE_KV_TILES,
    Q_TILE_QUERIES,
    WALK_LINK_START,
    WALK_LINK_STOP,
)
from kvgrove.runtime.numba_jit import Ints, numba_jit, numba_leaf


@numba_leaf
def segment_start(position: int) -> int:
    size = SEGMENT_TOKENS
    while size << SEGMENT_BITS <= position:
        size *= 2
    return position // size * size


@numba_jit
def whole_segments(walks: Ints, block_n: int) -> Ints:
    """Links cut back to the end of a segment, so that a query's segment is one run of steps."""
    trimmed = walks.copy()
    for walk in trimmed:
        stop = segment_start(walk[WALK_LINK_STOP] * block_n) // block_n
        walk[WALK_LINK_STOP] = max(stop, walk[WALK_LINK_START])
    return trimmed


@numba_jit
def split_at_segments(
    q_tiles: Ints, kv_tiles: Ints, block_n: int, longest: int, budget: int
) -> tuple[Ints, int, int]:
    """Cut bands of more than `longest` steps into segments. Their links must be whole ones.

    Returns the pieces, their slots, and the most pieces of one band.
    It gives up once the slots exceed `budget`.
    """
    # Every segment needs a slot, and only the last band can overdraw the budget.
    pieces = np.empty((len(q_tiles) + budget + len(kv_tiles), PIECE_WIDTH), np.int64)
    count = partials = deepest = 0
    for index, q_tile in enumerate(q_tiles):
        first, end = (
            q_tile[Q_TILE_FIRST_KV_TILE],
            q_tile[Q_TILE_FIRST_KV_TILE] + q_tile[Q_TILE_KV_TILES],
        )
        if end - first <= longest:
            set_piece(pieces, count, first, end - first, index)
            count += 1
            continue
        before, last = count, 0
        for kv_tile in range(first, end):
            mask, following = (
                kv_tiles[kv_tile, KV_TILE_MASK],
                kv_tiles[kv_tile, KV_TILE_POSITION] + block_n,
            )
            last = max(last, min(mask >> 8 & 255, q_tile[Q_TILE_QUERIES]))
            same_row = kv_tile + 1 < end and kv_tiles[kv_tile + 1, KV_TILE_MASK] & 255 == mask & 255
            if not same_row or segment_start(following) == following:
                set_piece(pieces, count, first, kv_tile + 1 - first, index)
                count, partials, first, last = (
                    count + 1,
                    partials + last - (mask & 255),
                    kv_tile + 1,
                    0,
                )
        deepest = max(deepest, count - before)
        if partials > budget:
            break
    return pieces[:count], partials, deepest
