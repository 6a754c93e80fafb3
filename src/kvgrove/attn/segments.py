"""Segments: the fixed stretches of positions that make deterministic plans splittable.

In deterministic mode a query's result is that of each segment, folded together from the left.
One program may do all of that, or each segment may go to a program of its own and the merge do
the folding: the arithmetic is the same. Segments have 256 tokens up to position 8,192, and from
there on each doubling of the position has 16.
"""

import numpy as np

from kvgrove.attn.dealing import PIECE_WIDTH, set_piece
from kvgrove.attn.native import Ints, native, native_leaf
from kvgrove.attn.tables import STEP_MASK, STEP_POSITION
from kvgrove.attn.tiles import (
    BAND_FIRST_STEP,
    BAND_QUERIES,
    BAND_STEPS,
    WALK_LINK_START,
    WALK_LINK_STOP,
)

SEGMENT_TOKENS = 256
SEGMENT_BITS = 5  # a segment starts at a position with no more significant bits than these


@native_leaf
def segment_start(position: int) -> int:
    size = SEGMENT_TOKENS
    while size << SEGMENT_BITS <= position:
        size *= 2
    return position // size * size


@native
def whole_segments(walks: Ints, step_tokens: int) -> Ints:
    """Links cut back to the end of a segment, so that a query's segment is one run of steps."""
    trimmed = walks.copy()
    for walk in trimmed:
        stop = segment_start(walk[WALK_LINK_STOP] * step_tokens) // step_tokens
        walk[WALK_LINK_STOP] = max(stop, walk[WALK_LINK_START])
    return trimmed


@native
def split_at_segments(
    bands: Ints, steps: Ints, step_tokens: int, longest: int, budget: int
) -> tuple[Ints, int, int]:
    """Cut bands of more than `longest` steps into segments. Their links must be whole ones.

    Returns the pieces, their slots, and the most pieces of one band.
    It gives up once the slots exceed `budget`.
    """
    # Every segment needs a slot, and only the last band can overdraw the budget.
    pieces = np.empty((len(bands) + budget + len(steps), PIECE_WIDTH), np.int64)
    count = slots = deepest = 0
    for index, band in enumerate(bands):
        first, end = band[BAND_FIRST_STEP], band[BAND_FIRST_STEP] + band[BAND_STEPS]
        if end - first <= longest:
            set_piece(pieces, count, first, end - first, index)
            count += 1
            continue
        before, last = count, 0
        for step in range(first, end):
            mask, following = steps[step, STEP_MASK], steps[step, STEP_POSITION] + step_tokens
            last = max(last, min(mask >> 8 & 255, band[BAND_QUERIES]))
            same_row = step + 1 < end and steps[step + 1, STEP_MASK] & 255 == mask & 255
            if not same_row or segment_start(following) == following:
                set_piece(pieces, count, first, step + 1 - first, index)
                count, slots, first, last = count + 1, slots + last - (mask & 255), step + 1, 0
        deepest = max(deepest, count - before)
        if slots > budget:
            break
    return pieces[:count], slots, deepest
