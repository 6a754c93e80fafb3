"""Ways to divide a batch among programs. The cost model picks the fastest."""

from typing import Any, NamedTuple

import numpy as np

from kvgrove.attn.cost import SHORT_READ_US, Pace
from kvgrove.attn.dealing import NEVER, PIECE_BAND, best_deal, deal_bands, predict
from kvgrove.attn.forest import Forest
from kvgrove.attn.native import Ints, native
from kvgrove.attn.segments import split_at_segments, whole_segments
from kvgrove.attn.shapes import Rules
from kvgrove.attn.steps import write_steps
from kvgrove.attn.tiles import Queries, Tiling, find_walks, tile

Offer = Any  # a record from `offers.py`: a tile shape's sizes, and the fields of its `Pace`


class SortedBatch(NamedTuple):
    """All that the host knows of a batch, before it divides the work."""

    forest: Forest
    queries: Queries
    block_size: int
    rules: Rules


class Division(NamedTuple):
    """A batch cut into bands of one shape, and the bands into pieces."""

    offer: int  # its number
    tiling: Tiling
    pieces: Ints  # [items, PIECE_WIDTH]
    most_slots: int
    predicted_us: float


@native
def slot_budget(speed: Pace, rules: Rules) -> int:
    """The most slots that a plan may use: a few bands' worth for each place."""
    return (8 if rules.deterministic else 4) * speed.places * speed.room


@native
def candidates(table: Ints, batch: SortedBatch, offers: Offer) -> list[Division]:
    """The divisions worth predicting. `offers` has a wide shape, and perhaps a narrow one."""
    forest, queries, _, rules = batch
    offer, may_split = offers[0], not rules.deterministic
    walks = find_walks(forest, offer.step_tokens, rules.deterministic)
    if not offer.resident:  # the twin runs one thing at a time, so bands are full and stay whole
        tiling = tile(queries, walks, offer.step_tokens, offer.room, True)
        return [
            Division(offer.number, tiling, deal_bands(tiling.bands, 1, NEVER, offer)[0], 0, 0.0)
        ]

    tiling = tile(queries, walks, offer.step_tokens, offer.room, may_split)
    found = [_deal(batch, offer, tiling, may_split, False)]
    if rules.deterministic:
        _deal_segments(table, batch, offer, walks, found)

    # Narrow tiles start sooner and do less arithmetic, but repeat more of what is shared.
    short = forest.distinct * offer.token_us < SHORT_READ_US
    private = forest.attended <= 1.25 * forest.distinct
    if len(offers) > 1 and (short or private):
        narrow = offers[1]
        narrow_walks = find_walks(forest, narrow.step_tokens, rules.deterministic)
        narrower = tile(queries, narrow_walks, narrow.step_tokens, narrow.room, True)
        if narrower.work * narrow.step_tokens <= 1.25 * tiling.work * offer.step_tokens:
            # Over a long read they are even only if they fill every multiprocessor.
            found.append(_deal(batch, narrow, narrower, may_split, not short))
            if short:
                offer, walks = narrow, narrow_walks

    # Where full bands would be split, smaller ones need fewer slots, and take quicker steps.
    tokens = len(queries.table)
    if offer.chained and may_split and tokens < 2 * offer.room * offer.places:
        for room in (offer.room // 2, offer.room // 4):
            if 0 < room < tokens:
                smaller = tile(queries, walks, offer.step_tokens, room, True)
                found.append(_deal(batch, offer, smaller, True, False))

    # Bands with fewer queries than fit can fill the GPU with no splits, and so with no merge.
    room = -(-tokens // max(offer.places * min(offer.resident, 2) // offer.resident, 1))
    if 0 < room < offer.room:
        thinner = tile(queries, walks, offer.step_tokens, room, may_split)
        found.append(_deal(batch, offer, thinner, False, False))
    return found


@native
def _deal(
    batch: SortedBatch, offer: Offer, tiling: Tiling, may_split: bool, fill: bool
) -> Division:
    forest, tokens = batch.forest, len(batch.queries.table)
    walked = float(len(forest.rows)) * tiling.work * offer.step_tokens
    crossing = float(forest.attended) * tokens / max(walked, 1.0)
    budget = slot_budget(offer, batch.rules) if may_split else 0
    pieces, slots, time = best_deal(
        tiling.bands, offer, forest.distinct, tokens, crossing, budget, fill
    )
    return Division(offer.number, tiling, pieces, slots, time)


@native
def _deal_segments(
    table: Ints, batch: SortedBatch, offer: Offer, walks: Ints, found: list[Division]
) -> None:
    """Add every band cut into its segments, then only the bands that are longer than a share."""
    forest, queries, block_size, rules = batch
    step_tokens, budget = offer.step_tokens, slot_budget(offer, rules)
    tiling = tile(queries, whole_segments(walks, step_tokens), step_tokens, offer.room, False)
    steps = np.empty((tiling.steps, offer.step_width), np.int32)
    write_steps(steps, table, forest, queries.firsts, tiling, block_size)
    for longest in (0, tiling.work // offer.places):
        pieces, slots, deepest = split_at_segments(
            tiling.bands, steps, step_tokens, longest, budget
        )
        if 0 < slots <= budget:
            dealt, busiest, _, _ = deal_bands(pieces, offer.places, NEVER, offer)
            for index in range(len(dealt)):
                dealt[index, PIECE_BAND] = pieces[dealt[index, PIECE_BAND], PIECE_BAND]
            time = predict(
                offer, float(busiest), len(pieces), forest.distinct, float(slots), deepest
            )
            found.append(Division(offer.number, tiling, dealt, slots, time))
