"""Items: the pieces of bands that programs run, and the merges that put split bands together."""

import numpy as np

from kvgrove.attn.dealing import PIECE_BAND, PIECE_FIRST_STEP, PIECE_STEPS
from kvgrove.attn.heaps import heapify, pack, sink, unpack
from kvgrove.attn.native import Ints, native, native_leaf
from kvgrove.attn.tables import (
    ITEM_DIRECTION,
    ITEM_FIRST_STEP,
    ITEM_NEXT,
    ITEM_QUERY,
    ITEM_SLOT,
    ITEM_START,
    ITEM_STEPS,
    ITEM_STOP,
    MERGE_COUNT,
    MERGE_FIRST,
    MERGE_TOKEN,
    QUERY_TOKEN,
    STEP_MASK,
)
from kvgrove.attn.tiles import BAND_QUERIES, BAND_QUERY, BAND_STEPS


@native_leaf
def write_items(items: Ints, pieces: Ints, bands: Ints, steps: Ints, forwards: bool) -> int:
    """Fill `items` from `pieces`. Returns how many slots they need."""
    slots = 0
    for index, piece in enumerate(pieces):
        band, first, count = bands[piece[PIECE_BAND]], piece[PIECE_FIRST_STEP], piece[PIECE_STEPS]
        start, stop, slot = 0, band[BAND_QUERIES], -1
        if count < band[BAND_STEPS]:
            start, last = steps[first, STEP_MASK] & 255, 0
            for step in range(first, first + count):
                last = max(last, steps[step, STEP_MASK] >> 8 & 255)
            stop = min(stop, last)
            slot, slots = slots, slots + stop - start
        # Shared steps come first and are bound by arithmetic; private ones are bound by memory.
        # With every other band walking backwards, both are in use all the time.
        backwards = not forwards and piece[PIECE_BAND] % 2 == 1 and 2 * count > band[BAND_STEPS]

        item = items[index]
        item[ITEM_FIRST_STEP] = first + count - 1 if backwards else first
        item[ITEM_STEPS], item[ITEM_DIRECTION] = count, -1 if backwards else 1
        item[ITEM_QUERY], item[ITEM_START], item[ITEM_STOP] = band[BAND_QUERY], start, stop
        item[ITEM_SLOT], item[ITEM_NEXT] = slot, -1
    return slots


@native
def chain_items(items: Ints, count: int, places: int, overhead: int) -> None:
    """Fit the first `count` items to a launch of just `places`: each follows the first to end."""
    items[count:places] = 0
    items[count:places, ITEM_NEXT] = -1
    ends = np.empty(places, np.int64)
    for index in range(places):
        ends[index] = pack(items[index, ITEM_STEPS] + overhead, index)
    heapify(ends, places)
    for index in range(places, count):
        end, before = unpack(ends[0])
        items[before, ITEM_NEXT] = index
        sink(ends, places, 0, pack(end + items[index, ITEM_STEPS] + overhead, index))


@native
def write_merges(merges: Ints, sources: Ints, items: Ints, queries: Ints) -> tuple[int, int]:
    """List the slots of each query that no item finishes, in the order of their steps.

    Returns how many such queries there are, and the most slots that one has.
    """
    counts = np.zeros(len(queries), np.int64)
    for item in items:
        for query in range(item[ITEM_START], item[ITEM_STOP]):
            counts[item[ITEM_QUERY] + query] += 1 if item[ITEM_SLOT] >= 0 else -1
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
        if items[index, ITEM_SLOT] >= 0:
            waiting[split], split = pack(items[index, ITEM_FIRST_STEP], index), split + 1
    heapify(waiting, split)
    for left in range(split - 1, -1, -1):
        item = items[unpack(waiting[0])[1]]
        sink(waiting, left, 0, waiting[left])
        for offset in range(item[ITEM_STOP] - item[ITEM_START]):
            query = item[ITEM_QUERY] + item[ITEM_START] + offset
            sources[cursors[query]] = item[ITEM_SLOT] + offset
            cursors[query] += 1
    return merged, deepest
