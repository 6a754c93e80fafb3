"""Balances query tiles over the workers as work items, and predicts how long those take."""

import numpy as np

from kvgrove.attn.planning.cost import CostModel
from kvgrove.attn.planning.host.heaps import heapify, pack_key, sift_down, unpack_key
from kvgrove.attn.planning.host.tiles import Q_TILE_FIRST_KV_TILE, Q_TILE_KV_TILES
from kvgrove.runtime.numba_jit import Ints, numba_jit, numba_leaf

NEVER = 2**40  # a quota that no query tile reaches, so that none is split

# A schedule lists work items in the order in which they start. An entry begins as a query tile's
# does, so a schedule can itself be balanced.
WORK_FIRST_KV_TILE = Q_TILE_FIRST_KV_TILE
WORK_KV_TILES = Q_TILE_KV_TILES
WORK_Q_TILE = 2
WORK_WIDTH = 3


@numba_leaf
def set_work(schedule: Ints, index: int, first_kv_tile: int, kv_tiles: int, q_tile: int) -> None:
    schedule[index, WORK_FIRST_KV_TILE], schedule[index, WORK_KV_TILES] = first_kv_tile, kv_tiles
    schedule[index, WORK_Q_TILE] = q_tile


@numba_jit
def balance_q_tiles(
    q_tiles: Ints, workers: int, quota: int, cost: CostModel
) -> tuple[Ints, int, int, int]:
    """Give each worker about `quota` KV tiles. The quotas must cover all work and overheads.

    The longest remaining work goes to the idlest worker, and is split where that one is full.
    Equal query tiles are split at equal positions, so they read a common prefix at the same time,
    and L2 serves all of them but one.

    Returns the schedule, the busiest worker's load, the splits, and the most in one query tile.
    """
    count, overhead = len(q_tiles), cost.overhead
    last, remaining = count - 1, q_tiles[:, Q_TILE_KV_TILES].copy()
    waiting, splits = _by_priority(q_tiles), np.zeros(count, np.int64)
    loads = np.zeros(workers, np.int64)
    least = max(min(overhead, quota // 2), 1)
    # One split fills each worker. What their overheads displace is then split `least` at a time.
    schedule = np.empty((count + workers * (overhead + 2), WORK_WIDTH), np.int64)
    items = busiest = deepest = 0
    while count:
        q_tile = last - unpack_key(waiting[0])[1]
        left, kv_tiles = remaining[q_tile], max(quota - loads[0], least)
        kv_tiles += -kv_tiles & (cost.iteration_tiles - 1)
        if left - kv_tiles < least:
            kv_tiles, count = left, count - 1
            sift_down(waiting, count, 0, waiting[count])
        else:
            sift_down(waiting, count, 0, pack_key(kv_tiles - left, last - q_tile))
            remaining[q_tile], splits[q_tile] = left - kv_tiles, splits[q_tile] + 1
        load = loads[0] + kv_tiles + overhead
        sift_down(loads, workers, 0, load)
        end = q_tiles[q_tile, Q_TILE_FIRST_KV_TILE] + q_tiles[q_tile, Q_TILE_KV_TILES]
        set_work(schedule, items, end - left, kv_tiles, q_tile)
        items, busiest, deepest = items + 1, max(busiest, load), max(deepest, splits[q_tile])
    return schedule[:items], busiest, items - len(q_tiles), deepest


@numba_jit
def _by_priority(q_tiles: Ints) -> Ints:
    """A heap of the query tiles, counted from the last, with the longest on top.

    But a row's tiles count as equal within each power of two. They then run together, and find
    that row in L2, where the tiles of many rows at once would not.
    """
    count = len(q_tiles)
    heap, row_start, longest = np.empty(count, np.int64), -1, 0
    for index in range(count):
        q_tile = q_tiles[count - 1 - index]
        priority = size = q_tile[Q_TILE_KV_TILES]
        if q_tile[Q_TILE_FIRST_KV_TILE] == row_start:
            priority = min(1 << int(np.ceil(np.log2(max(size, 1)))), max(longest, size))
        else:
            row_start, longest = q_tile[Q_TILE_FIRST_KV_TILE], size
        heap[index] = pack_key(-priority, index)
    heapify(heap, count)
    return heap


@numba_jit
def best_balance(
    q_tiles: Ints,
    cost: CostModel,
    distinct: int,
    tokens: int,
    sharers: float,
    budget: int,
    fill: bool,
) -> tuple[Ints, int, float]:
    """Leave the query tiles whole, or split them evenly over all the workers, or over fewer.

    `sharers` is how many queries see an average KV tile, and `budget` the most partials to use.
    With `fill`, a schedule that leaves workers idle counts as infinitely slow.
    Returns the fastest schedule, a bound on its partials, and its time.
    """
    count, work = len(q_tiles), 0
    for q_tile in range(count):
        work += q_tiles[q_tile, Q_TILE_KV_TILES] + cost.overhead
    slowdown = full_tile_slowdown(cost, sharers)
    best, busiest, _, _ = balance_q_tiles(q_tiles, cost.workers, NEVER, cost)
    best_partials, best_us = 0, predict(cost, slowdown * busiest, count, distinct, 0.0, 0)
    if fill and count < cost.workers:
        best_us = np.inf
    parts = max(cost.resident, 2)
    for part in range(parts if fill else 1, parts + 1 if budget else 0):
        workers = max(cost.workers * part // parts, 1)
        if count >= workers and part < parts:
            continue
        quota = -(-work // workers)
        schedule, busiest, splits, depth = balance_q_tiles(q_tiles, workers, quota, cost)
        # Each query of a split tile needs a partial, and one more for each split in its keys.
        divided = min(splits, count)
        partials = divided * tokens / max(count, 1) + splits * min(sharers, cost.queries_per_tile)
        time = predict(cost, slowdown * busiest, len(schedule), distinct, partials, depth)
        most_partials = (divided + splits) * cost.queries_per_tile
        if time < best_us and most_partials <= budget:
            best, best_partials, best_us = schedule, most_partials, time
    return best, best_partials, best_us


@numba_leaf
def full_tile_slowdown(cost: CostModel, sharers: float) -> float:
    return 1 + cost.full_tile_penalty * min(sharers / cost.queries_per_tile, 1.0)


@numba_leaf
def predict(
    cost: CostModel, busiest: float, items: int, distinct: int, partials: float, depth: int
) -> float:
    """The time of a launch whose busiest worker has so many KV tiles."""
    occupancy = min(max(items * cost.occupancy_per_item, 1), cost.resident)
    computing = busiest * cost.kv_tile_us * (1 + cost.contention * (occupancy - 1))
    reading = distinct * cost.token_us
    time: float = (computing**cost.blend + reading**cost.blend) ** (1 / cost.blend)
    if partials:
        time += cost.merge_us + partials * cost.partial_us + depth * cost.depth_us
    return cost.start_us + time
