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

from kvgrove.attn.plan.spec import PlanOptions
from kvgrove.attn.plan.tables import QUERY_START, QUERY_STOP, QUERY_TOKEN, QUERY_WIDTH
from kvgrove.attn.planning.host.forest import Forest
from kvgrove.runtime.numba_jit import Ints, divide, numba_entry, numba_jit, unsigned

# A row's walk, in steps from position 0. It takes the link from the row before it.
WALK_BEGIN = 0
WALK_LINK_START = 1
WALK_LINK_STOP = 2
WALK_END = 3

Q_TILE_FIRST_KV_TILE = 0
Q_TILE_KV_TILES = 1
Q_TILE_QUERY = 2  # its first sorted query
Q_TILE_QUERIES = 3
Q_TILE_WIDTH = 4


class Queries(NamedTuple):
    """A batch's queries, in the order of its sorted rows."""

    firsts: Ints  # [rows + 1]: where each row's start
    table: Ints  # [tokens, QUERY_WIDTH]


class Tiling(NamedTuple):
    block_n: int
    walks: Ints  # [rows, 4]
    first_rows: Ints  # [tiles + 1]
    q_tiles: Ints  # [bands, Q_TILE_WIDTH]
    kv_tiles: int  # that the tiles list
    work: int  # that the bands walk


@numba_jit
def list_queries(forest: Forest, query_lens: Ints, options: PlanOptions) -> Queries:
    count, tokens = len(query_lens), 0
    ends, firsts = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    for row in range(count):
        ends[row] = tokens = tokens + query_lens[row]
    table = np.empty((tokens, QUERY_WIDTH), np.int32)
    for index in range(count):
        row, length = forest.rows[index], forest.lengths[index]
        firsts[index + 1] = firsts[index] + query_lens[row]
        for later in range(query_lens[row]):  # queries after this one in its row
            query, reach = firsts[index + 1] - 1 - later, length - later
            table[query, QUERY_TOKEN] = ends[row] - 1 - later
            table[query, QUERY_START] = max(reach - options.window, 0)
            table[query, QUERY_STOP] = max(reach, 0) if options.causal else length
    return Queries(firsts, table)


@numba_jit
def find_walks(forest: Forest, block_n: int, in_order: bool) -> Ints:
    """Each row's steps, and those of them that it takes from the row before it.

    If that row's window starts later, this one has steps of its own on both sides of the link, and
    meets them all after it. `in_order` leaves such links out.
    """
    starts, lengths, shared = forest.starts, forest.lengths, forest.shared
    walks, shift = np.empty((len(starts), 4), np.int64), int(np.log2(block_n))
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


@numba_jit
def tile(queries: Queries, walks: Ints, block_n: int, queries_per_tile: int, pack: bool) -> Tiling:
    """Tiles of at most `room` queries. `pack` puts rows together even if they share nothing."""
    firsts, table = queries
    links = np.empty(len(walks), np.int64)
    for row in range(len(walks)):
        links[row] = walks[row, WALK_LINK_STOP] - walks[row, WALK_LINK_START]
    first_rows = cut_tiles(links, firsts, queries_per_tile, pack)
    q_tiles = np.empty((len(first_rows) + len(table) // queries_per_tile, Q_TILE_WIDTH), np.int64)
    count = listed = work = 0
    for index in range(len(first_rows) - 1):
        first, last = first_rows[index], first_rows[index + 1]
        kv_tiles = links[first]
        for row in range(first, last):
            kv_tiles += walks[row, WALK_END] - walks[row, WALK_BEGIN] - links[row]
        query = firsts[first]
        while query < firsts[last]:
            size, skipped, walked = min(queries_per_tile, firsts[last] - query), 0, kv_tiles
            if last - first == 1:
                begin = divide(table[query, QUERY_START], block_n)
                end = divide(table[query + size - 1, QUERY_STOP] + block_n - 1, block_n)
                skipped, walked = begin - walks[first, WALK_BEGIN], end - begin
            q_tiles[count, Q_TILE_FIRST_KV_TILE], q_tiles[count, Q_TILE_KV_TILES] = (
                listed + skipped,
                walked,
            )
            q_tiles[count, Q_TILE_QUERY], q_tiles[count, Q_TILE_QUERIES] = query, size
            count, query, work = count + 1, query + queries_per_tile, work + walked
        listed += kv_tiles
    return Tiling(block_n, walks, first_rows, q_tiles[:count], listed, work)


@numba_entry
def cut_tiles(links: Ints, firsts: Ints, queries_per_tile: int, pack: bool) -> Ints:
    """Cut the rows into tiles so that the fewest steps are walked. Returns where each starts.

    A cut repeats just the steps of the link that it breaks: `links` is how many each row has.
    """
    count = len(links)
    cost = np.zeros(count + 1, np.int64)  # of the best cuts up to each row, one before it included
    previous = np.zeros(count + 1, np.int64)
    best = reach = 0  # the cheapest place for the cut before this one, and the earliest
    for cut in range(1, count + 1):
        while reach < cut - 1 and firsts[cut] - firsts[unsigned(reach)] > queries_per_tile:
            reach += 1
        if cost[cut - 1] <= cost[unsigned(best)]:
            best = cut - 1
        elif best < reach:
            best = cut - 1
            for other in range(cut - 2, reach - 1, -1):
                if cost[unsigned(other)] < cost[unsigned(best)]:
                    best = other
        repeated = links[cut] if cut < count else 0
        cost[cut], previous[cut] = cost[best] + repeated * count + (1 if pack else -1), best

    tiles, cut = 0, count
    while cut:
        tiles, cut = tiles + 1, previous[cut]
    first_rows = np.empty(tiles + 1, np.int64)
    first_rows[tiles] = count
    for index in range(tiles - 1, -1, -1):
        first_rows[index] = previous[first_rows[index + 1]]
    return first_rows
