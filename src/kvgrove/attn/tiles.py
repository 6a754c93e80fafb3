"""Tiles, and the steps that they walk.

A tile is a run of sorted rows whose queries fill one matrix. It walks its part of the forest
depth first, a fixed number of tokens a step, and each step says which of its queries see it:

    rows 0 1 2 | a a a b b c      step      a    a    a    b    b    c    d    e
               | a a a b b d      queries  0:3  0:3  0:3  0:2  0:2  0:1  1:2  2:3
               | a a a e

Steps start at multiples of their size, and only whole steps are shared. So a query meets the same
steps, in the same order, whatever its neighbours are.

A row with more queries than fit is a tile on its own, and is cut into bands that walk the same
steps, each as far as its queries see. Any other tile is one band.
"""

from typing import NamedTuple

import numpy as np

from kvgrove.attn.forest import Forest
from kvgrove.attn.native import Ints, native
from kvgrove.attn.shapes import Rules, TileShape
from kvgrove.attn.tables import (
    QUERY_START,
    QUERY_STOP,
    QUERY_TOKEN,
    QUERY_WIDTH,
    STEP_BLOCKS,
    STEP_MASK,
    STEP_POSITION,
)

BAND_FIRST_STEP = 0
BAND_STEPS = 1
BAND_QUERY = 2  # its first sorted query
BAND_QUERIES = 3
BAND_WIDTH = 4


class Queries(NamedTuple):
    """A batch's queries, in the order of its sorted rows."""

    firsts: Ints  # [rows + 1]: where each row's start
    table: Ints  # [tokens, QUERY_WIDTH]


class Tiling(NamedTuple):
    shape: TileShape
    links: Ints  # [rows, 2]: the steps start:stop of each row that it shares with the one before
    first_rows: Ints  # [tiles + 1]
    bands: Ints  # [bands, BAND_WIDTH]
    steps: int  # that the tiles list
    work: int  # that the bands walk


def list_queries(forest: Forest, query_lens: Ints, rules: Rules) -> Queries:
    return Queries(
        *_list_queries(forest.rows, forest.lengths, query_lens, rules.window, rules.causal)
    )


def tile(
    forest: Forest, queries: Queries, links: Ints, shape: TileShape, room: int, pack: bool = True
) -> Tiling:
    """Tiles of at most `room` queries. `pack` puts rows together even if they share nothing."""
    walks = (forest.starts, forest.lengths, links)
    return Tiling(shape, links, *_tile(*walks, *queries, shape.step_tokens, room, pack))


@native
def find_links(starts: Ints, shared: Ints, step_tokens: int, in_order: bool) -> Ints:
    """The steps that each row takes from the row before it.

    If that row's window starts later, this one has steps of its own on both sides of the link, and
    meets them all after it. `in_order` leaves such links out.
    """
    links = np.empty((len(starts), 2), np.int64)
    for row in range(len(starts)):
        begin = start = starts[row] // step_tokens
        stop = shared[row] // step_tokens
        if row and starts[row - 1] > starts[row]:
            start = -(-starts[row - 1] // step_tokens)
        if stop <= start or (in_order and start > begin):
            start = stop = begin
        links[row, 0], links[row, 1] = start, stop
    return links


@native
def cut_tiles(links: Ints, firsts: Ints, room: int, pack: bool) -> Ints:
    """Cut the rows into tiles so that the fewest steps are walked. Returns where each starts.

    A cut repeats just the steps of the link that it breaks.
    """
    count = len(links)
    cost = np.zeros(count + 1, np.int64)  # of the best cuts up to each row, one before it included
    previous = np.zeros(count + 1, np.int64)
    best = reach = 0  # the cheapest place for the cut before this one, and the earliest
    for cut in range(1, count + 1):
        while reach < cut - 1 and firsts[cut] - firsts[reach] > room:
            reach += 1
        if cost[cut - 1] <= cost[best]:
            best = cut - 1
        elif best < reach:
            best = cut - 1
            for other in range(cut - 2, reach - 1, -1):
                if cost[other] < cost[best]:
                    best = other
        repeated = links[cut, 1] - links[cut, 0] if cut < count else 0
        cost[cut], previous[cut] = cost[best] + repeated * count + (1 if pack else -1), best

    tiles, cut = 0, count
    while cut:
        tiles, cut = tiles + 1, previous[cut]
    first_rows = np.full(tiles + 1, count)
    for index in range(tiles - 1, -1, -1):
        first_rows[index] = previous[first_rows[index + 1]]
    return first_rows


@native
def write_steps(
    steps: Ints,
    table: Ints,
    rows: Ints,
    starts: Ints,
    lengths: Ints,
    links: Ints,
    firsts: Ints,
    first_rows: Ints,
    step_tokens: int,
    block_size: int,
) -> None:
    """Fill `steps` with the walk of every tile."""
    spans = steps.shape[1] - STEP_BLOCKS
    span_size = step_tokens // spans
    step = 0
    for index in range(len(first_rows) - 1):
        first, last = first_rows[index], first_rows[index + 1]
        for row in range(first, last):
            # The row walks what it does not take from the one before. Later rows see that too,
            # for as long as the links between them hold.
            start, length, blocks = starts[row], lengths[row], table[rows[row]]
            first_column, last_column = start // block_size, (length - 1) // block_size
            begin, end = start // step_tokens, -(-length // step_tokens)
            gap_start, gap_stop = (links[row, 0], links[row, 1]) if row > first else (end, end)
            for low, high in ((begin, gap_start), (gap_stop, end)):
                column, offset = divmod(low * step_tokens, block_size)
                seen_by = change = 0
                for at in range(low, high):
                    if at >= change:
                        stop, change = row + 1, high
                        while stop < last and links[stop, 0] <= at < links[stop, 1]:
                            stop, change = stop + 1, min(change, links[stop, 1])
                        if stop < last and at < links[stop, 0]:
                            change = min(change, links[stop, 0])
                        seen_by = firsts[row] - firsts[first]
                        seen_by |= min(firsts[stop] - firsts[first], 255) << 8
                    position = at * step_tokens
                    tokens, skip = min(step_tokens, length - position), max(start - position, 0)
                    steps[step, STEP_MASK] = seen_by | tokens << 16 | skip << 24
                    steps[step, STEP_POSITION] = position
                    for span in range(spans):
                        used = min(max(column, first_column), last_column)
                        steps[step, STEP_BLOCKS + span] = blocks[used]
                        offset += span_size
                        if offset == block_size:
                            column, offset = column + 1, 0
                    step += 1


@native
def count_loaded(steps: Ints, bands: Ints) -> int:
    """The tokens that the bands load."""
    loaded = np.zeros(len(steps) + 1, np.int64)
    for step in range(len(steps)):
        mask = steps[step, STEP_MASK]
        loaded[step + 1] = loaded[step] + (mask >> 16 & 255) - (mask >> 24)
    total = 0
    for band in bands:
        total += loaded[band[BAND_FIRST_STEP] + band[BAND_STEPS]] - loaded[band[BAND_FIRST_STEP]]
    return total


@native
def _list_queries(
    rows: Ints, lengths: Ints, query_lens: Ints, window: int, causal: bool
) -> tuple[Ints, Ints]:
    ends = query_lens.cumsum()
    firsts = np.zeros(len(rows) + 1, np.int64)
    table = np.empty((query_lens.sum(), QUERY_WIDTH), np.int32)
    for index, row in enumerate(rows):
        firsts[index + 1] = firsts[index] + query_lens[row]
        for later in range(query_lens[row]):  # queries after this one in its row
            query, reach = firsts[index + 1] - 1 - later, lengths[index] - later
            table[query, QUERY_TOKEN] = ends[row] - 1 - later
            table[query, QUERY_START] = max(reach - window, 0)
            table[query, QUERY_STOP] = max(reach, 0) if causal else lengths[index]
    return firsts, table


@native
def _tile(
    starts: Ints,
    lengths: Ints,
    links: Ints,
    firsts: Ints,
    queries: Ints,
    step_tokens: int,
    room: int,
    pack: bool,
) -> tuple[Ints, Ints, int, int]:
    first_rows = cut_tiles(links, firsts, room, pack)
    bands = np.empty((len(first_rows) + len(queries) // room, BAND_WIDTH), np.int64)
    count = listed = 0
    for index in range(len(first_rows) - 1):
        first, last = first_rows[index], first_rows[index + 1]
        steps = links[first, 1] - links[first, 0]
        for row in range(first, last):
            steps += -(-lengths[row] // step_tokens) - starts[row] // step_tokens
            steps -= links[row, 1] - links[row, 0]
        for query in range(firsts[first], firsts[last], room):
            size = min(room, firsts[last] - query)
            if last - first > 1:
                bands[count] = listed, steps, query, size
            else:
                begin = queries[query, QUERY_START] // step_tokens
                end = -(-queries[query + size - 1, QUERY_STOP] // step_tokens)
                skipped = begin - starts[first] // step_tokens
                bands[count] = listed + skipped, end - begin, query, size
            count += 1
        listed += steps
    return first_rows, bands[:count], listed, bands[:count, BAND_STEPS].sum()
