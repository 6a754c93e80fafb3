"""Writes a plan's KV tiles, work items and merges. `tiles.py` has a picture."""

import numpy as np

from kvgrove.attn.plan.limits import MAX_ROW_TOKENS
from kvgrove.attn.plan.tables import (
    ITEM_DIRECTION,
    ITEM_FIRST_KV_TILE,
    ITEM_KV_TILES,
    ITEM_NEXT,
    ITEM_PARTIAL,
    ITEM_QUERY,
    ITEM_START,
    ITEM_STOP,
    KV_TILE_BLOCKS,
    KV_TILE_MASK,
    KV_TILE_POSITION,
    MERGE_COUNT,
    MERGE_FIRST,
    MERGE_TOKEN,
    QUERY_TOKEN,
)
from kvgrove.attn.planning.host.balance import WORK_FIRST_KV_TILE, WORK_KV_TILES, WORK_Q_TILE
from kvgrove.attn.planning.host.forest import Forest
from kvgrove.attn.planning.host.heaps import heapify, pack_key, sift_down, unpack_key
from kvgrove.attn.planning.host.tiles import (
    Q_TILE_FIRST_KV_TILE,
    Q_TILE_KV_TILES,
    Q_TILE_QUERIES,
    Q_TILE_QUERY,
    RANGE_BEGIN,
    RANGE_END,
    RANGE_REUSE_START,
    RANGE_REUSE_STOP,
    Tiling,
)
from kvgrove.runtime.numba_jit import Ints, numba_inline, numba_jit, numba_leaf, unsigned

_POSITION_BITS = MAX_ROW_TOKENS.bit_length()


@numba_leaf
def write_kv_tiles(
    kv_tiles: Ints, table: Ints, forest: Forest, firsts: Ints, tiling: Tiling, block_size: int
) -> None:
    """Fill `kv_tiles` with the list of every row tile."""
    block_n, ranges, first_rows = tiling.block_n, tiling.ranges, tiling.first_rows
    fragment_tokens = block_n // (kv_tiles.shape[1] - KV_TILE_BLOCKS)
    # This multiply and shift divide any position by the block size exactly, and sooner.
    shift = _POSITION_BITS + int(np.log2(block_size))
    inverse = -(-(1 << shift) // block_size)
    kv_tile = 0
    for index in range(len(first_rows) - 1):
        first, last = first_rows[index], first_rows[index + 1]
        for row in range(first, last):
            # The row lists what it does not reuse from the one before.
            start, length, blocks = forest.starts[row], forest.lengths[row], table[forest.rows[row]]
            begin, end = ranges[row, RANGE_BEGIN], ranges[row, RANGE_END]
            reused = (ranges[row, RANGE_REUSE_START], ranges[row, RANGE_REUSE_STOP])
            gap_start, gap_stop = reused if row > first else (end, end)
            for low, high in ((begin, gap_start), (gap_stop, end)):
                if low == high:
                    continue
                run, kv_tile = kv_tiles[kv_tile : kv_tile + high - low], kv_tile + high - low
                at = low
                while at < high:
                    stop, change = _find_sharers(ranges, row, last, at, high)
                    seen_by = firsts[row] - firsts[first]
                    seen_by |= min(firsts[stop] - firsts[first], 255) << 8
                    while at < change:
                        position = at * block_n
                        tokens, skip = min(block_n, length - position), max(start - position, 0)
                        run[unsigned(at - low), KV_TILE_MASK] = seen_by | tokens << 16 | skip << 24
                        run[unsigned(at - low), KV_TILE_POSITION] = position
                        at += 1
                for fragment in range(kv_tiles.shape[1] - KV_TILE_BLOCKS):
                    for entry in range(high - low):
                        position = (low + entry) * block_n + fragment * fragment_tokens
                        column = min(max(position, start), length - 1) * inverse >> shift
                        run[entry, unsigned(KV_TILE_BLOCKS + fragment)] = blocks[unsigned(column)]


@numba_inline
def _find_sharers(ranges: Ints, row: int, last: int, at: int, high: int) -> tuple[int, int]:
    """Later rows see a row's KV tile too, for as long as each reuses it from the one before.

    Returns the first row that does not see KV tile `at`, and the KV tile where that may change.
    """
    change = high
    for later in range(row + 1, last):
        start, stop = ranges[later, RANGE_REUSE_START], ranges[later, RANGE_REUSE_STOP]
        if not start <= at < stop:
            return later, min(change, start) if at < start else change
        change = min(change, stop)
    return last, change


@numba_leaf
def count_loaded(kv_tiles: Ints, q_tiles: Ints) -> int:
    """The tokens that the query tiles load. Those of a long row slide along one list."""
    loaded = tokens = start = stop = 0  # the tokens are those of the KV tiles start:stop
    for q_tile in q_tiles:
        first = q_tile[Q_TILE_FIRST_KV_TILE]
        if first >= stop:
            tokens, start, stop = 0, first, first
        end = first + q_tile[Q_TILE_KV_TILES]
        tokens += _count_tokens(kv_tiles, stop, end) - _count_tokens(kv_tiles, start, first)
        loaded, start, stop = loaded + tokens, first, end
    return loaded


@numba_inline
def _count_tokens(kv_tiles: Ints, start: int, stop: int) -> int:
    tokens = 0
    for kv_tile in range(start, stop):
        mask = kv_tiles[unsigned(kv_tile), KV_TILE_MASK]
        tokens += (mask >> 16 & 255) - (mask >> 24)
    return tokens


@numba_leaf
def write_items(items: Ints, schedule: Ints, q_tiles: Ints, kv_tiles: Ints, forwards: bool) -> int:
    """Fill `items` from `schedule`. Returns how many partials they need."""
    partials = 0
    for index, work in enumerate(schedule):
        q_tile = q_tiles[work[WORK_Q_TILE]]
        first, count = work[WORK_FIRST_KV_TILE], work[WORK_KV_TILES]
        start, stop, partial = 0, q_tile[Q_TILE_QUERIES], -1
        if count < q_tile[Q_TILE_KV_TILES]:
            start, last = kv_tiles[first, KV_TILE_MASK] & 255, 0
            for kv_tile in range(first, first + count):
                last = max(last, kv_tiles[kv_tile, KV_TILE_MASK] >> 8 & 255)
            stop = min(stop, last)
            partial, partials = partials, partials + stop - start
        # Shared KV tiles come first and are bound by arithmetic; private ones are bound by memory.
        # With every other query tile running backwards, both are in use all the time.
        may_reverse = not forwards and work[WORK_Q_TILE] % 2 == 1
        backwards = may_reverse and 2 * count > q_tile[Q_TILE_KV_TILES]

        item = items[index]
        item[ITEM_FIRST_KV_TILE] = first + count - 1 if backwards else first
        item[ITEM_KV_TILES], item[ITEM_DIRECTION] = count, -1 if backwards else 1
        item[ITEM_QUERY], item[ITEM_START], item[ITEM_STOP] = q_tile[Q_TILE_QUERY], start, stop
        item[ITEM_PARTIAL], item[ITEM_NEXT] = partial, -1
    return partials


@numba_jit
def link_work_lists(items: Ints, count: int, workers: int, overhead: int) -> None:
    """Link the first `count` items into work lists: each goes to the worker that ends first."""
    items[count:workers] = 0
    items[count:workers, ITEM_NEXT] = -1
    ends = np.empty(workers, np.int64)
    for index in range(workers):
        ends[index] = pack_key(items[index, ITEM_KV_TILES] + overhead, index)
    heapify(ends, workers)
    for index in range(workers, count):
        end, before = unpack_key(ends[0])
        items[before, ITEM_NEXT] = index
        sift_down(ends, workers, 0, pack_key(end + items[index, ITEM_KV_TILES] + overhead, index))


@numba_jit
def write_merges(merges: Ints, sources: Ints, items: Ints, queries: Ints) -> tuple[int, int]:
    """List the partials of each query that no item finishes, in the order of their KV tiles.

    Returns how many such queries there are, and the most partials that one has.
    """
    counts = np.zeros(len(queries), np.int64)
    for item in items:
        for query in range(item[ITEM_START], item[ITEM_STOP]):
            counts[item[ITEM_QUERY] + query] += 1 if item[ITEM_PARTIAL] >= 0 else -1
    cursors = np.empty(len(queries), np.int64)
    merged = listed = deepest = 0
    for query in range(len(queries)):
        count = counts[query]
        if count >= 0:
            merge = merges[merged]
            merge[MERGE_TOKEN] = queries[query, QUERY_TOKEN]
            merge[MERGE_FIRST], merge[MERGE_COUNT] = listed, count
            cursors[query] = listed
            merged, listed, deepest = merged + 1, listed + count, max(deepest, count)
    merges[merged:, MERGE_TOKEN] = -1

    waiting, split = np.empty(len(items), np.int64), 0
    for index in range(len(items)):
        if items[index, ITEM_PARTIAL] >= 0:
            waiting[split], split = pack_key(items[index, ITEM_FIRST_KV_TILE], index), split + 1
    heapify(waiting, split)
    for left in range(split - 1, -1, -1):
        item = items[unpack_key(waiting[0])[1]]
        sift_down(waiting, left, 0, waiting[left])
        for offset in range(item[ITEM_STOP] - item[ITEM_START]):
            query = item[ITEM_QUERY] + item[ITEM_START] + offset
            sources[cursors[query]] = item[ITEM_PARTIAL] + offset
            cursors[query] += 1
    return merged, deepest
