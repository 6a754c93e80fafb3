"""Deals bands out to the programs that run at once, and predicts how long that takes."""

import numpy as np

from kvgrove.attn.cost import BLEND, MERGE_US, Pace
from kvgrove.attn.heaps import heapify, pack, sink, unpack
from kvgrove.attn.native import Ints, native, native_leaf
from kvgrove.attn.tiles import BAND_FIRST_STEP, BAND_STEPS

NEVER = 2**40  # a share of steps that no band reaches

# A piece is a run of a band's steps. It starts as a band does, so pieces can be dealt as bands.
PIECE_FIRST_STEP = BAND_FIRST_STEP
PIECE_STEPS = BAND_STEPS
PIECE_BAND = 2
PIECE_WIDTH = 3


@native_leaf
def set_piece(pieces: Ints, index: int, first_step: int, steps: int, band: int) -> None:
    pieces[index, PIECE_FIRST_STEP], pieces[index, PIECE_STEPS] = first_step, steps
    pieces[index, PIECE_BAND] = band


@native
def deal_bands(bands: Ints, places: int, share: int, pace: Pace) -> tuple[Ints, int, int, int]:
    """Deal the bands out to `places` programs that run at once, about `share` steps to each.

    The longest remaining work goes to the idlest place, and is cut where that place is full.
    Equal bands are cut at equal positions, so they read a common prefix at the same time, and L2
    serves all of them but one.

    The shares must add up to all the bands' steps and overheads, at least.
    Returns the pieces in the order in which they would start, the load of the busiest place, the
    number of cuts, and the most cuts in one band.
    """
    count, overhead = len(bands), pace.overhead
    waiting, cuts = np.empty(count, np.int64), np.zeros(count, np.int64)
    for band in range(count):
        waiting[band] = pack(-bands[band, BAND_STEPS], band)
    heapify(waiting, count)
    loads = np.zeros(places, np.int64)
    least = max(min(overhead, share // 2), 1)
    # One cut fills each place. What those cuts' overheads displace is then cut `least` at a time.
    pieces = np.empty((count + places * (overhead + 2), PIECE_WIDTH), np.int64)
    dealt = busiest = deepest = 0
    while count:
        negated, band = unpack(waiting[0])
        left, steps = -negated, max(share - loads[0], least)
        steps += -steps & (pace.turn - 1)
        if left - steps < least:
            steps, count = left, count - 1
            sink(waiting, count, 0, waiting[count])
        else:
            sink(waiting, count, 0, pack(steps - left, band))
            cuts[band] += 1
        load = loads[0] + steps + overhead
        sink(loads, places, 0, load)
        end = bands[band, BAND_FIRST_STEP] + bands[band, BAND_STEPS]
        set_piece(pieces, dealt, end - left, steps, band)
        dealt, busiest, deepest = dealt + 1, max(busiest, load), max(deepest, cuts[band])
    return pieces[:dealt], busiest, dealt - len(bands), deepest


@native
def best_deal(
    bands: Ints, pace: Pace, distinct: int, tokens: int, crossing: float, budget: int, fill: bool
) -> tuple[Ints, int, float]:
    """The bands left whole, or dealt evenly to all the places, or to fewer if the batch is small.

    `crossing` is the queries that see an average step, and `budget` the most slots to use.
    With `fill`, a deal that leaves places empty counts as infinitely slow.
    Returns the fastest deal's pieces, a bound on its slots, and its time.
    """
    count, work = len(bands), 0
    for band in range(count):
        work += bands[band, BAND_STEPS] + pace.overhead
    slowing = 1 + pace.pairing * min(crossing / pace.room, 1.0)
    best, busiest, _, _ = deal_bands(bands, pace.places, NEVER, pace)
    best_slots, best_us = 0, predict(pace, slowing * busiest, count, distinct, 0.0, 0)
    if fill and count < pace.places:
        best_us = np.inf
    parts = max(pace.resident, 2)
    for part in range(parts if fill else 1, parts + 1 if budget else 0):
        places = max(pace.places * part // parts, 1)
        if count >= places and part < parts:
            continue
        pieces, busiest, cuts, depth = deal_bands(bands, places, -(-work // places), pace)
        # A split band needs a slot for each query, and another for each that a cut crosses.
        split = min(cuts, count)
        slots = split * tokens / max(count, 1) + cuts * min(crossing, pace.room)
        time = predict(pace, slowing * busiest, len(pieces), distinct, slots, depth)
        if time < best_us and (split + cuts) * pace.room <= budget:
            best, best_slots, best_us = pieces, (split + cuts) * pace.room, time
    return best, best_slots, best_us


@native_leaf
def predict(
    pace: Pace, busiest: float, items: int, distinct: int, slots: float, depth: int
) -> float:
    """The time of a launch whose busiest place walks so many steps."""
    crowd = min(max(items * pace.crowd_per_item, 1), pace.resident)
    computing = busiest * pace.step_us * (1 + pace.crowding * (crowd - 1))
    time: float = (computing**BLEND + (distinct * pace.token_us) ** BLEND) ** (1 / BLEND)
    if slots:
        time += MERGE_US + slots * pace.slot_us + depth * pace.link_us
    return pace.start_us + time
