"""Writes out the steps that the tiles walk. `tiles.py` has a picture."""

import numpy as np

from kvgrove.attn.forest import Forest
from kvgrove.attn.limits import MAX_ROW_TOKENS
from kvgrove.attn.native import Ints, native_inline, native_leaf, unsigned
from kvgrove.attn.tables import STEP_BLOCKS, STEP_MASK, STEP_POSITION
from kvgrove.attn.tiles import (
    BAND_FIRST_STEP,
    BAND_STEPS,
    WALK_BEGIN,
    WALK_END,
    WALK_LINK_START,
    WALK_LINK_STOP,
    Tiling,
)

_POSITION_BITS = MAX_ROW_TOKENS.bit_length()


@native_leaf
def write_steps(
    steps: Ints, table: Ints, forest: Forest, firsts: Ints, tiling: Tiling, block_size: int
) -> None:
    """Fill `steps` with the walk of every tile."""
    step_tokens, walks, first_rows = tiling.step_tokens, tiling.walks, tiling.first_rows
    span_tokens = step_tokens // (steps.shape[1] - STEP_BLOCKS)
    # This product and shift divide any position by the block size exactly, and sooner.
    shift = _POSITION_BITS + int(np.log2(block_size))
    inverse = -(-(1 << shift) // block_size)
    step = 0
    for index in range(len(first_rows) - 1):
        first, last = first_rows[index], first_rows[index + 1]
        for row in range(first, last):
            # The row walks what it does not take from the one before.
            start, length, blocks = forest.starts[row], forest.lengths[row], table[forest.rows[row]]
            begin, end = walks[row, WALK_BEGIN], walks[row, WALK_END]
            link = (walks[row, WALK_LINK_START], walks[row, WALK_LINK_STOP])
            gap_start, gap_stop = link if row > first else (end, end)
            for low, high in ((begin, gap_start), (gap_stop, end)):
                if low == high:
                    continue
                run, step = steps[step : step + high - low], step + high - low
                at = low
                while at < high:
                    stop, change = _follow_links(walks, row, last, at, high)
                    seen_by = firsts[row] - firsts[first]
                    seen_by |= min(firsts[stop] - firsts[first], 255) << 8
                    while at < change:
                        position = at * step_tokens
                        tokens, skip = min(step_tokens, length - position), max(start - position, 0)
                        run[unsigned(at - low), STEP_MASK] = seen_by | tokens << 16 | skip << 24
                        run[unsigned(at - low), STEP_POSITION] = position
                        at += 1
                for span in range(steps.shape[1] - STEP_BLOCKS):
                    for entry in range(high - low):
                        position = (low + entry) * step_tokens + span * span_tokens
                        column = min(max(position, start), length - 1) * inverse >> shift
                        run[entry, unsigned(STEP_BLOCKS + span)] = blocks[unsigned(column)]


@native_inline
def _follow_links(walks: Ints, row: int, last: int, at: int, high: int) -> tuple[int, int]:
    """Later rows see a row's step too, for as long as the links between them hold.

    Returns the first row that does not see the step `at`, and the step where that may change.
    """
    change = high
    for later in range(row + 1, last):
        start, stop = walks[later, WALK_LINK_START], walks[later, WALK_LINK_STOP]
        if not start <= at < stop:
            return later, min(change, start) if at < start else change
        change = min(change, stop)
    return last, change


@native_leaf
def count_loaded(steps: Ints, bands: Ints) -> int:
    """The tokens that the bands load."""
    loaded = 0
    for band in bands:
        for step in range(band[BAND_STEPS]):
            mask = steps[unsigned(band[BAND_FIRST_STEP] + step), STEP_MASK]
            loaded += (mask >> 16 & 255) - (mask >> 24)
    return loaded
