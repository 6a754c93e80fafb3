"""Tiles, and the steps that they walk.

A tile is a run of sorted rows whose queries fill one matrix. It walks its part of the forest
depth first, a fixed number of tokens a step, and each step says which of its rows see it:

    rows 0 1 2 | a a a b b c      step   a    a    a    b    b    c    d    e
               | a a a b b d      rows  0:3  0:3  0:3  0:2  0:2  0:1  1:2  2:3
               | a a a e

Steps start at multiples of their size, and only whole steps are shared. So a row meets the same
steps, in the same order, whatever its neighbours are.
"""

import math

import numpy as np

from kvgrove.attn.native import Ints, native

# A step is a row of int32: these two fields, then the block id of each span of its tokens.
STEP_MASK = 0  # first row that sees it | one past the last << 8 | tokens << 16
STEP_POSITION = 1  # of its first token, in those rows
STEP_BLOCKS = 2
MAX_TILE_ROWS = 255


def span_tokens(step_tokens: int, block_size: int) -> int:
    """The size of a step's equal spans: the largest with which none crosses the end of a block."""
    return math.gcd(step_tokens, block_size)


def step_width(step_tokens: int, block_size: int) -> int:
    return STEP_BLOCKS + step_tokens // span_tokens(step_tokens, block_size)


def unpack_masks(masks: Ints) -> tuple[Ints, Ints, Ints]:
    """The first row that sees each step, one past the last, and the step's tokens."""
    return masks & 255, masks >> 8 & 255, masks >> 16


@native
def cut_tiles(lengths: Ints, shared: Ints, step_tokens: int, max_rows: int) -> tuple[Ints, Ints]:
    """Cut the rows into tiles so that the fewest steps are walked, then into the fewest tiles.

    A cut repeats just the steps that the two rows beside it share. Returns where each tile's rows
    and steps start, both [tiles + 1].
    """
    count = len(lengths)
    cost = np.zeros(count + 1, np.int64)  # of the best cuts up to each row, one before it included
    previous = np.zeros(count + 1, np.int64)
    best = 0  # the cheapest place, in reach, for the cut before this one
    for cut in range(1, count + 1):
        if cost[cut - 1] <= cost[best]:
            best = cut - 1
        elif best < cut - max_rows:
            best = cut - 1
            for other in range(cut - 2, cut - max_rows - 1, -1):
                if cost[other] < cost[best]:
                    best = other
        repeated = shared[cut] // step_tokens if cut < count else 0
        cost[cut], previous[cut] = cost[best] + repeated * count + 1, best

    tiles, cut = 0, count
    while cut:
        tiles, cut = tiles + 1, previous[cut]
    first_rows, first_steps = np.full(tiles + 1, count), np.zeros(tiles + 1, np.int64)
    for tile in range(tiles - 1, -1, -1):
        first_rows[tile] = previous[first_rows[tile + 1]]
    for tile in range(tiles):
        steps = first_steps[tile] + shared[first_rows[tile]] // step_tokens
        for row in range(first_rows[tile], first_rows[tile + 1]):
            steps += -(-lengths[row] // step_tokens) - shared[row] // step_tokens
        first_steps[tile + 1] = steps
    return first_rows, first_steps


@native
def write_steps(
    steps: Ints,
    table: Ints,
    rows: Ints,
    lengths: Ints,
    shared: Ints,
    first_rows: Ints,
    step_tokens: int,
    block_size: int,
) -> int:
    """Fill `steps` with the walk of every tile. Returns how many tokens they load."""
    spans = steps.shape[1] - STEP_BLOCKS
    span_size = step_tokens // spans
    step = loaded = 0
    for tile in range(len(first_rows) - 1):
        first, last = first_rows[tile], first_rows[tile + 1]
        for row in range(first, last):
            # The row walks what it does not share with the one before. Later rows see that too,
            # fewer and fewer of them as it goes on.
            start = shared[row] // step_tokens * step_tokens if row > first else 0
            length, blocks = lengths[row], table[rows[row]]
            last_column = (length - 1) // block_size
            column, offset = divmod(start, block_size)
            stop = reach = 0
            for position in range(start, length, step_tokens):
                if position + step_tokens > reach:
                    stop, reach = row + 1, length + step_tokens
                    while stop < last and shared[stop] >= position + step_tokens:
                        stop, reach = stop + 1, min(reach, shared[stop])
                tokens = min(step_tokens, length - position)
                steps[step, STEP_MASK] = row - first | stop - first << 8 | tokens << 16
                steps[step, STEP_POSITION] = position
                for span in range(spans):
                    steps[step, STEP_BLOCKS + span] = blocks[min(column, last_column)]
                    offset += span_size
                    if offset == block_size:
                        column, offset = column + 1, 0
                step += 1
            loaded += length - start
    return loaded
