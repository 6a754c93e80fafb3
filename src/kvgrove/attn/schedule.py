"""Items: the pieces of tiles that programs run, and the merges that put split tiles together."""

import heapq

import numpy as np

from kvgrove.attn.native import Ints, native

# An item is a row of int32. One program runs it for each KV head.
ITEM_FIRST_STEP = 0
ITEM_STEPS = 1
ITEM_DIRECTION = 2  # 1 or -1, from one step to the next
ITEM_TILE_ROW = 3  # the sorted row that the tile starts with
ITEM_START = 4  # the rows that see these steps, counted from the tile's first
ITEM_STOP = 5
ITEM_SLOT = 6  # where their partial results start, or -1 if the results are final
ITEM_WIDTH = 8

# A merge is a row of int32 too. It combines the slots listed at sources[first : first + count].
MERGE_ROW = 0  # the caller's index
MERGE_FIRST = 1
MERGE_COUNT = 2
MERGE_WIDTH = 3


@native
def split_tiles(
    first_steps: Ints, places: int, share: int, overhead: int
) -> tuple[Ints, int, int, int]:
    """Deal the tiles out to `places` programs that run at once, about `share` steps to each.

    The longest remaining work goes to the idlest place, and is cut where that place is full.
    Starting an item costs `overhead` steps. Equal tiles are cut at equal positions, so they read
    a common prefix at the same time, and L2 serves all of them but one.

    Returns the pieces in the order in which they would start, as (tile, first step, steps); the
    load of the busiest place; the number of cuts; and the most cuts in one tile.
    """
    tiles = len(first_steps) - 1
    waiting = [(first_steps[tile] - first_steps[tile + 1], tile) for tile in range(tiles)]
    heapq.heapify(waiting)
    loads = [0] * places
    least = max(min(overhead, share // 2), 1)
    pieces = []
    cuts = np.zeros(tiles + 1, np.int64)
    while waiting and waiting[0][0] < 0:
        negated, tile = heapq.heappop(waiting)
        left, steps = -negated, max(share - loads[0], least)
        if left - steps < least:
            steps = left
        else:
            heapq.heappush(waiting, (steps - left, tile))
            cuts[tile] += 1
        heapq.heapreplace(loads, loads[0] + steps + overhead)
        pieces.append((tile, first_steps[tile + 1] - left, steps))
    table = np.empty((len(pieces), 3), np.int64)
    for index, piece in enumerate(pieces):
        table[index] = piece
    return table, max(loads), cuts.sum(), cuts.max()


@native
def write_items(items: Ints, pieces: Ints, masks: Ints, first_rows: Ints, first_steps: Ints) -> int:
    """Fill `items` from `pieces` and the steps' `masks`. Returns how many slots they need."""
    slots = 0
    for index in range(len(pieces)):
        tile, first, steps = pieces[index, 0], pieces[index, 1], pieces[index, 2]
        tile_steps = first_steps[tile + 1] - first_steps[tile]
        start, stop = masks[first] & 255, 0
        for step in range(first, first + steps):
            stop = max(stop, masks[step] >> 8 & 255)
        # Shared steps come first and are bound by arithmetic; private ones are bound by memory.
        # With every other tile walking backwards, both are in use all the time.
        backwards = tile % 2 == 1 and 2 * steps > tile_steps

        item = items[index]
        item[:] = 0
        item[ITEM_FIRST_STEP] = first + steps - 1 if backwards else first
        item[ITEM_STEPS] = steps
        item[ITEM_DIRECTION] = -1 if backwards else 1
        item[ITEM_TILE_ROW], item[ITEM_START], item[ITEM_STOP] = first_rows[tile], start, stop
        item[ITEM_SLOT] = -1
        if steps < tile_steps:
            item[ITEM_SLOT] = slots
            slots += stop - start
    return slots


@native
def write_merges(merges: Ints, sources: Ints, items: Ints, rows: Ints) -> tuple[int, int]:
    """List the slots of each row that no item finishes; a row of length 0 is one, with no slots.

    Returns how many such rows there are, and the most slots that one has.
    """
    counts = np.zeros(len(rows), np.int64)
    for item in items:
        for row in range(item[ITEM_START], item[ITEM_STOP]):
            counts[item[ITEM_TILE_ROW] + row] += 1 if item[ITEM_SLOT] >= 0 else -1
    cursors = np.empty(len(rows), np.int64)
    merged = listed = deepest = 0
    for row in range(len(rows)):
        count = counts[row]
        if count >= 0:
            merge = merges[merged]
            merge[MERGE_ROW], merge[MERGE_FIRST], merge[MERGE_COUNT] = rows[row], listed, count
            cursors[row] = listed
            merged, listed, deepest = merged + 1, listed + count, max(deepest, count)
    for item in items:
        if item[ITEM_SLOT] >= 0:
            for row in range(item[ITEM_START], item[ITEM_STOP]):
                sorted_row = item[ITEM_TILE_ROW] + row
                sources[cursors[sorted_row]] = item[ITEM_SLOT] + row - item[ITEM_START]
                cursors[sorted_row] += 1
    return merged, deepest
