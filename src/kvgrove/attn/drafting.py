"""The compiled part of planning on the host: from a checked batch to a plan's words in one call."""

import numpy as np

from kvgrove.attn.divisions import Division, Offer, SortedBatch, candidates
from kvgrove.attn.forest import sort_forest
from kvgrove.attn.limits import MAX_PLAN_WORDS
from kvgrove.attn.native import Ints, native, native_entry, native_leaf
from kvgrove.attn.schedule import chain_items, write_items, write_merges
from kvgrove.attn.shapes import Rules
from kvgrove.attn.steps import count_loaded, write_steps
from kvgrove.attn.tables import (
    HEADER_TOKENS,
    QUERY_WIDTH,
    UNUSED,
    Offsets,
    Tables,
    place_tables,
    view_tables,
)
from kvgrove.attn.tiles import list_queries

FASTEST = -1  # of the candidates
TIGHT = (0, 0, 0, 0, 0)  # in place of a fixed layout's offsets

# Plain tuples, since named ones are slow to pass to and from Python.
Counts = tuple[int, int, int, int, int]  # places, merges, slots, tokens, and the deepest merge
Survey = tuple[int, int, int, int]  # the largest block id; tokens attended, distinct and loaded
Choice = tuple[int, float, int]  # the offer's number, the predicted time, and how many candidates


@native_entry
def draft_words(
    table: Ints,
    lengths: Ints,
    query_lens: Ints,
    block_size: int,
    anchor_tokens: int,
    plain_rules: tuple[int, bool, bool, bool],
    offers: Offer,
    fixed: Offsets,
    candidate: int,
) -> tuple[Ints, Offsets, Counts, Survey, Choice]:
    """Sort the rows, divide the work, and write the tables of one candidate.

    There are no words if a block id is bad, or if the offsets show that the plan is too large.
    """
    rules = Rules(*plain_rules)
    forest = sort_forest(table, lengths, query_lens, block_size, anchor_tokens, rules)
    if not forest.sound:
        return np.empty(0, np.int32), TIGHT, (0, 0, 0, 0, 0), (0, 0, 0, 0), (0, 0.0, 0)
    batch = SortedBatch(forest, list_queries(forest, query_lens, rules), block_size, rules)
    found = candidates(table, batch, offers)
    division = found[_fastest(found) if candidate == FASTEST else candidate]
    offer, choice = offers[division.offer], (division.offer, division.predicted_us, len(found))

    offsets = _place(batch, division, offer, fixed)
    if offsets[-1] > MAX_PLAN_WORDS:
        return np.empty(0, np.int32), offsets, (0, 0, 0, 0, 0), (0, 0, 0, 0), choice
    words = np.empty(offsets[-1], np.int32)
    words[: offsets[3]] = words[-offer.step_width :] = UNUSED
    tables = view_tables(words, offsets, offer.step_width)
    write_steps(tables.steps, table, forest, batch.queries.firsts, division.tiling, block_size)
    counts = _write_rest(tables, batch, division, offer)
    items = len(division.pieces)
    if fixed != TIGHT or (offer.chained and items > offer.places):
        chain_items(tables.items, items, offer.places, offer.overhead)
    loaded = count_loaded(tables.steps, division.tiling.bands)
    survey = (forest.max_block, forest.attended, forest.distinct, loaded)
    return words, offsets, counts, survey, choice


@native
def _fastest(found: list[Division]) -> int:
    best = 0
    for index in range(1, len(found)):
        if found[index].predicted_us < found[best].predicted_us:
            best = index
    return best


@native_leaf
def _place(batch: SortedBatch, division: Division, offer: Offer, fixed: Offsets) -> Offsets:
    """Where the tables lie, and where their used part ends."""
    steps = (division.tiling.steps + 1) * offer.step_width  # an item with none still peeks at one
    if fixed != TIGHT:
        queries_at, merges_at, sources_at, steps_at, _ = fixed
        return queries_at, merges_at, sources_at, steps_at, steps_at + steps
    tokens, slots = len(batch.queries.table), division.most_slots
    return place_tables(len(division.pieces), tokens, tokens if slots else 0, slots, steps)


@native
def _write_rest(tables: Tables, batch: SortedBatch, division: Division, offer: Offer) -> Counts:
    """Fill the other tables, once the steps are written."""
    queries, pieces, bands = batch.queries.table, division.pieces, division.tiling.bands
    tables.header[HEADER_TOKENS] = len(queries)
    for query in range(len(queries)):
        for field in range(QUERY_WIDTH):
            tables.queries[query, field] = queries[query, field]
    items = tables.items[: len(pieces)]
    slots = write_items(items, pieces, bands, tables.steps, batch.rules.deterministic)
    merges, depth = write_merges(tables.merges, tables.sources, items, queries)
    places = min(len(items), offer.places) if offer.chained else len(items)
    return places, merges, slots, len(queries), depth
