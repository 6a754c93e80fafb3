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
from kvgrove.attn.native import Ints, native, native_leaf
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

# A row's walk, in steps from position 0. It takes the link from the row before it.
WALK_BEGIN = 0
WALK_LINK_START = 1
WALK_LINK_STOP = 2
WALK_END = 3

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
    walks: Ints  # [rows, 4]
    first_rows: Ints  # [tiles + 1]
    bands: Ints  # [bands, BAND_WIDTH]
    steps: int  # that the tiles list
    work: int  # that the bands walk


def list_queries(forest: Forest, query_lens: Ints, rules: Rules) -> Queries:
    return Queries(
        *_list_queries(forest.rows, forest.lengths, query_lens, rules.window, rules.causal)
    )


def tile(queries: Queries, walks: Ints, shape: TileShape, room: int, pack: bool = True) -> Tiling:
    """Tiles of at most `room` queries. `pack` puts rows together even if they share nothing."""
    return Tiling(shape, walks, *_tile(walks, *queries, shape.step_tokens, room, pack))


@native
def find_walks(starts: Ints, lengths: Ints, shared: Ints, step_tokens: int, in_order: bool) -> Ints:
    """Each row's steps, and those of them that it takes from the row before it.

    If that row's window starts later, this one has steps of its own on both sides of the link, and
    meets them all after it. `in_order` leaves such links out.
    """
    walks, shift = np.empty((len(starts), 4), np.int64), int(np.log2(step_tokens))
    for row in range(len(starts)):
        begin = start = starts[row] >> shift
        stop = shared[row] >> shift
        if row and starts[row - 1] > starts[row]:
            start = -(-starts[row - 1] >> shift)
        if stop <= start or (in_order and start > begin):
            start = stop = begin
        walks[row, WALK_BEGIN], walks[row, WALK_END] = begin, -(-lengths[row] >> shift)
        walks[row, WALK_LINK_START], walks[row, WALK_LINK_STOP] = start, stop
    return walks


@native
def cut_tiles(links: Ints, firsts: Ints, room: int, pack: bool) -> Ints:
    """Cut the rows into tiles so that the fewest steps are walked. Returns where each starts.

    A cut repeats just the steps of the link that it breaks: `links` is how many each row has.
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
        repeated = links[cut] if cut < count else 0
        cost[cut], previous[cut] = cost[best] + repeated * count + (1 if pack else -1), best

    tiles, cut = 0, count
    while cut:
        tiles, cut = tiles + 1, previous[cut]
    first_rows = np.full(tiles + 1, count)
    for index in range(tiles - 1, -1, -1):
        first_rows[index] = previous[first_rows[index + 1]]
    return first_rows


@native_leaf
def write_steps(
    steps: Ints,
    table: Ints,
    rows: Ints,
    starts: Ints,
    lengths: Ints,
    walks: Ints,
    firsts: Ints,
    first_rows: Ints,
    step_tokens: int,
    block_size: int,
) -> None:
    """Fill `steps` with the walk of every tile."""
    link_starts, link_stops = walks[:, WALK_LINK_START], walks[:, WALK_LINK_STOP]
    spans = steps.shape[1] - STEP_BLOCKS
    span_size = step_tokens // spans
    step = 0
    for index in range(len(first_rows) - 1):
        first, last = first_rows[index], first_rows[index + 1]
        for row in range(first, last):
            # The row walks what it does not take from the one before. Later rows see that too,
            # for as long as the links between them hold.
            start, length, blocks = starts[row], lengths[row], table[rows[row]]
            first_column, last_column = _floor(start, block_size), _floor(length - 1, block_size)
            begin, end = walks[row, WALK_BEGIN], walks[row, WALK_END]
            gap_start, gap_stop = (link_starts[row], link_stops[row]) if row > first else (end, end)
            for low, high in ((begin, gap_start), (gap_stop, end)):
                if low == high:
                    continue
                column = _floor(low * step_tokens, block_size)
                offset = low * step_tokens - column * block_size
                seen_by = change = 0
                for at in range(low, high):
                    if at >= change:
                        stop, change = row + 1, high
                        while stop < last and link_starts[stop] <= at < link_stops[stop]:
                            stop, change = stop + 1, min(change, link_stops[stop])
                        if stop < last and at < link_starts[stop]:
                            change = min(change, link_starts[stop])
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


@native_leaf
def count_loaded(steps: Ints, bands: Ints) -> int:
    """The tokens that the bands load."""
    loaded = 0
    for band in bands:
        for mask in steps[band[BAND_FIRST_STEP] :][: band[BAND_STEPS], STEP_MASK]:
            loaded += (mask >> 16 & 255) - (mask >> 24)
    return loaded


@native_leaf
def _floor(tokens: int, size: int) -> int:
    """Division of 32 unsigned bits, which is several times as fast as Python's kind."""
    return int(np.int64(np.uint32(tokens) // np.uint32(size)))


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
    walks: Ints, firsts: Ints, queries: Ints, step_tokens: int, room: int, pack: bool
) -> tuple[Ints, Ints, int, int]:
    links = walks[:, WALK_LINK_STOP] - walks[:, WALK_LINK_START]
    first_rows = cut_tiles(links, firsts, room, pack)
    bands = np.empty((len(first_rows) + len(queries) // room, BAND_WIDTH), np.int64)
    count = listed = 0
    for index in range(len(first_rows) - 1):
        first, last = first_rows[index], first_rows[index + 1]
        steps = links[first]
        for row in range(first, last):
            steps += walks[row, WALK_END] - walks[row, WALK_BEGIN] - links[row]
        query = firsts[first]
        while query < firsts[last]:
            size = min(room, firsts[last] - query)
            if last - first > 1:
                bands[count] = listed, steps, query, size
            else:
                begin = queries[query, QUERY_START] // step_tokens
                end = -(-queries[query + size - 1, QUERY_STOP] // step_tokens)
                skipped = begin - walks[first, WALK_BEGIN]
                bands[count] = listed + skipped, end - begin, query, size
            count, query = count + 1, query + room
        listed += steps
    return first_rows, bands[:count], listed, bands[:count, BAND_STEPS].sum()
