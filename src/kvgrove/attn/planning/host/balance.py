"""Deals bands out to the programs that run at once, and predicts how long that takes."""

import numpy as np

from kvgrove.attn.planning.cost import BLEND, MERGE_US, CostModel
from kvgrove.attn.planning.host.heaps import heapify, pack, sink, unpack
from kvgrove.attn.planning.host.tiles import Q_TILE_FIRST_KV_TILE, Q_TILE_KV_TILES
from kvgrove.runtime.numba_jit import Ints, numba_jit, numba_leaf

NEVER = 2**40  # a share of steps that no band reaches

# A piece is a run of a band's steps. It starts as a band does, so pieces can be dealt as bands.
PIECE_FIRST_STEP = Q_TILE_FIRST_KV_TILE
PIECE_STEPS = Q_TILE_KV_TILES
PIECE_BAND = 2
PIECE_WIDTH = 3


@numba_leaf
def set_piece(pieces: Ints, index: int, first_kv_tile: int, kv_tiles: int, q_tile: int) -> None:
    pieces[index, PIECE_FIRST_STEP], pieces[index, PIECE_STEPS] = first_kv_tile, kv_tiles
    pieces[index, PIECE_BAND] = q_tile


@numba_jit
def balance_q_tiles(
    q_tiles: Ints, workers: int, share: int, cost: CostModel
) -> tuple[Ints, int, int, int]:
    """Deal the bands out to `places` programs that run at once, about `share` steps to each.

    The longest remaining work goes to the idlest place, and is cut where that place is full.
    Equal bands are cut at equal positions, so they read a common prefix at the same time, and L2
    serves all of them but one.

    The shares must add up to all the bands' steps and overheads, at least.
    Returns the pieces in the order in which they would start, the load of the busiest place, the
    number of cuts, and the most cuts in one band.
    """
    count, overhead = len(q_tiles), cost.overhead
    waiting, cuts = np.empty(count, np.int64), np.zeros(count, np.int64)
    for q_tile in range(count):
        waiting[q_tile] = pack(-q_tiles[q_tile, Q_TILE_KV_TILES], q_tile)
    heapify(waiting, count)
    loads = np.zeros(workers, np.int64)
    least = max(min(overhead, share // 2), 1)
    # One cut fills each place. What those cuts' overheads displace is then cut `least` at a time.
    pieces = np.empty((count + workers * (overhead + 2), PIECE_WIDTH), np.int64)
    dealt = busiest = deepest = 0
    while count:
        negated, q_tile = unpack(waiting[0])
        left, kv_tiles = -negated, max(share - loads[0], least)
        kv_tiles += -kv_tiles & (cost.iteration_tiles - 1)
        if left - kv_tiles < least:
            kv_tiles, count = left, count - 1
            sink(waiting, count, 0, waiting[count])
        else:
            sink(waiting, count, 0, pack(kv_tiles - left, q_tile))
            cuts[q_tile] += 1
        load = loads[0] + kv_tiles + overhead
        sink(loads, workers, 0, load)
        end = q_tiles[q_tile, Q_TILE_FIRST_KV_TILE] + q_tiles[q_tile, Q_TILE_KV_TILES]
        set_piece(pieces, dealt, end - left, kv_tiles, q_tile)
        dealt, busiest, deepest = dealt + 1, max(busiest, load), max(deepest, cuts[q_tile])
    return pieces[:dealt], busiest, dealt - len(q_tiles), deepest


@numba_jit
def best_balance(
    q_tiles: Ints,
    cost: CostModel,
    distinct: int,
    tokens: int,
    crossing: float,
    budget: int,
    fill: bool,
) -> tuple[Ints, int, float]:
    """The bands left whole, or dealt evenly to all the places, or to fewer if the batch is small.

    `crossing` is the queries that see an average step, and `budget` the most slots to use.
    With `fill`, a deal that leaves places empty counts as infinitely slow.
    Returns the fastest deal's pieces, a bound on its slots, and its time.
    """
    count, work = len(q_tiles), 0
    for q_tile in range(count):
        work += q_tiles[q_tile, Q_TILE_KV_TILES] + cost.overhead
    slowing = 1 + cost.pairing * min(crossing / cost.queries_per_tile, 1.0)
    best, busiest, _, _ = balance_q_tiles(q_tiles, cost.workers, NEVER, cost)
    best_slots, best_us = 0, predict(cost, slowing * busiest, count, distinct, 0.0, 0)
    if fill and count < cost.workers:
        best_us = np.inf
    parts = max(cost.resident, 2)
    for part in range(parts if fill else 1, parts + 1 if budget else 0):
        workers = max(cost.workers * part // parts, 1)
        if count >= workers and part < parts:
            continue
        pieces, busiest, cuts, depth = balance_q_tiles(q_tiles, workers, -(-work // workers), cost)
        # A split band needs a slot for each query, and another for each that a cut crosses.
        split = min(cuts, count)
        partials = split * tokens / max(count, 1) + cuts * min(crossing, cost.queries_per_tile)
        time = predict(cost, slowing * busiest, len(pieces), distinct, partials, depth)
        if time < best_us and (split + cuts) * cost.queries_per_tile <= budget:
            best, best_slots, best_us = pieces, (split + cuts) * cost.queries_per_tile, time
    return best, best_slots, best_us


@numba_leaf
def predict(
    cost: CostModel, busiest: float, items: int, distinct: int, partials: float, depth: int
) -> float:
    """The time of a launch whose busiest place walks so many steps."""
    crowd = min(max(items * cost.crowd_per_item, 1), cost.resident)
    computing = busiest * cost.kv_tile_us * (1 + cost.crowding * (crowd - 1))
    time: float = (computing**BLEND + (distinct * cost.token_us) ** BLEND) ** (1 / BLEND)
    if partials:
        time += MERGE_US + partials * cost.partial_us + depth * cost.link_us
    return cost.start_us + time
