"""Cuts the sorted rows into query tiles, and counts the KV tiles of each.

A row tile is a run of sorted rows whose queries fit in `block_m` together. It lists its part of the
forest depth first, in KV tiles of `block_n` tokens, each with the range of queries that see it:

    rows 0 1 2 | a a a b b c      KV tile   a    a    a    b    b    c    d    e
               | a a a b b d      queries  0:3  0:3  0:3  0:2  0:2  0:1  1:2  2:3
               | a a a e

KV tiles start at multiples of `block_n`, and are shared whole or not at all. So a query sees the
same KV tiles, in the same order, whatever its neighbours are.

A row tile is one query tile, except that a row with more queries than fit stands alone and makes
several. Those run over the same list of KV tiles, each as far as its queries see.
"""

from typing import NamedTuple

import numpy as np

from kvgrove.attn.plan.spec import PlanOptions
from kvgrove.attn.plan.tables import QUERY_START, QUERY_STOP, QUERY_TOKEN, QUERY_WIDTH
from kvgrove.attn.planning.host.forest import Forest
from kvgrove.runtime.numba_jit import Ints, divide, numba_entry, numba_jit, unsigned

# A row's KV tiles, counted from position 0, and those of them that it reuses from the row before.
RANGE_BEGIN = 0
RANGE_REUSE_START = 1
RANGE_REUSE_STOP = 2
RANGE_END = 3

Q_TILE_FIRST_KV_TILE = 0
Q_TILE_KV_TILES = 1
Q_TILE_QUERY = 2  # its first sorted query
Q_TILE_QUERIES = 3
Q_TILE_WIDTH = 4


class Queries(NamedTuple):
    """A batch's queries, in the order of its sorted rows."""

    firsts: Ints  # [rows + 1]: each row's first query
    table: Ints  # [tokens, QUERY_WIDTH]


class Tiling(NamedTuple):
    block_n: int
    ranges: Ints  # [rows, 4]: the RANGE_ fields
    first_rows: Ints  # [row tiles + 1]
    q_tiles: Ints  # [query tiles, Q_TILE_WIDTH]
    kv_tiles: int  # that the row tiles list
    work: int  # the KV tiles of all the query tiles, added up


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
def find_kv_ranges(forest: Forest, block_n: int, in_order: bool) -> Ints:
    """Each row's KV tiles, and those of them that it reuses from the row before it.

    If that row's window starts later, this one has KV tiles of its own on both sides of the reused
    ones, and sees them all afterwards. With `in_order`, such a row reuses nothing.
    """
    starts, lengths, shared = forest.starts, forest.lengths, forest.shared
    ranges, shift = np.empty((len(starts), 4), np.int64), int(np.log2(block_n))
    for row in range(len(starts)):
        begin = start = starts[row] >> shift
        stop = shared[row] >> shift
        if row and starts[row - 1] > starts[row]:
            start = -(-starts[row - 1] >> shift)
        if stop <= start or (in_order and start > begin):
            start = stop = begin
        ranges[row, RANGE_BEGIN], ranges[row, RANGE_END] = begin, -(-lengths[row] >> shift)
        ranges[row, RANGE_REUSE_START], ranges[row, RANGE_REUSE_STOP] = start, stop
    return ranges


@numba_jit
def cut_q_tiles(
    queries: Queries, ranges: Ints, block_n: int, queries_per_tile: int, pack: bool
) -> Tiling:
    """Cut the batch into query tiles. `pack` puts rows together even if they share nothing."""
    firsts, table = queries
    reused = np.empty(len(ranges), np.int64)
    for row in range(len(ranges)):
        reused[row] = ranges[row, RANGE_REUSE_STOP] - ranges[row, RANGE_REUSE_START]
    first_rows = cut_row_tiles(reused, firsts, queries_per_tile, pack)
    q_tiles = np.empty((len(first_rows) + len(table) // queries_per_tile, Q_TILE_WIDTH), np.int64)
    count = listed = work = 0
    for index in range(len(first_rows) - 1):
        first, last = first_rows[index], first_rows[index + 1]
        kv_tiles = reused[first]
        for row in range(first, last):
            kv_tiles += ranges[row, RANGE_END] - ranges[row, RANGE_BEGIN] - reused[row]
        query = firsts[first]
        while query < firsts[last]:
            size, skipped, seen = min(queries_per_tile, firsts[last] - query), 0, kv_tiles
            if last - first == 1:
                begin = divide(table[query, QUERY_START], block_n)
                end = divide(table[query + size - 1, QUERY_STOP] + block_n - 1, block_n)
                skipped, seen = begin - ranges[first, RANGE_BEGIN], end - begin
            q_tiles[count, Q_TILE_FIRST_KV_TILE] = listed + skipped
            q_tiles[count, Q_TILE_KV_TILES] = seen
            q_tiles[count, Q_TILE_QUERY], q_tiles[count, Q_TILE_QUERIES] = query, size
            count, query, work = count + 1, query + queries_per_tile, work + seen
        listed += kv_tiles
    return Tiling(block_n, ranges, first_rows, q_tiles[:count], listed, work)


@numba_entry
def cut_row_tiles(reused: Ints, firsts: Ints, queries_per_tile: int, pack: bool) -> Ints:
    """Cut the rows into row tiles that load the fewest KV tiles. Returns each one's first row.

    A cut before a row repeats just the KV tiles that it would have reused: `reused`, [rows].
    """
    count = len(reused)
    cost = np.zeros(count + 1, np.int64)  # of the best cuts up to each row, one before it included
    previous = np.zeros(count + 1, np.int64)
    best = reach = 0  # the cheapest row for the cut before this one, and the earliest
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
        repeated = reused[cut] if cut < count else 0
        cost[cut], previous[cut] = cost[best] + repeated * count + (1 if pack else -1), best

    tiles, cut = 0, count
    while cut:
        tiles, cut = tiles + 1, previous[cut]
    first_rows = np.empty(tiles + 1, np.int64)
    first_rows[tiles] = count
    for index in range(tiles - 1, -1, -1):
        first_rows[index] = previous[first_rows[index + 1]]
    return first_rows
