"""Planning on the host: a batch becomes a draft, whose words reach the device in one upload."""

from typing import NamedTuple

from kvgrove.attn.arguments import Indices, check_batch, check_queries
from kvgrove.attn.drafting import FASTEST, TIGHT, draft_words
from kvgrove.attn.forest import refuse_block_ids
from kvgrove.attn.native import Ints
from kvgrove.attn.offers import Offers
from kvgrove.attn.plans import PlanStats, Recipe, check_plan_size
from kvgrove.attn.shapes import Geometry, Rules
from kvgrove.attn.tables import Layout

HostBatch = tuple[Ints, Ints, Ints]  # table, lengths and queries, checked but for the block ids


class Draft(NamedTuple):
    """A plan that is still on the host."""

    recipe: Recipe
    layout: Layout
    words: Ints  # the used part of its buffer
    stats: PlanStats
    predicted_us: float
    candidates: int  # that it is one of


def check_host_batch(
    block_table: Indices,
    seq_lens: Indices,
    query_lens: Indices | None,
    geometry: Geometry,
    rules: Rules,
) -> HostBatch:
    table, lengths = check_batch(block_table, seq_lens, geometry.block_size)
    counts, lengths = check_queries(query_lens, lengths, rules.causal)
    return table, lengths, counts


def draft_plan(
    batch: HostBatch, offers: Offers, fixed: Layout | None = None, candidate: int = FASTEST
) -> Draft:
    """The plan of one of `divisions.candidates`, laid out tightly or as `fixed` says."""
    (table, lengths, query_lens), (geometry, rules, _) = batch, offers.recipes[0]
    sizes = (geometry.block_size, rules.anchor_tokens(geometry.block_size))
    room = fixed[:5] if fixed else TIGHT
    words, offsets, counts, survey, choice = draft_words(
        table, lengths, query_lens, *sizes, rules[:], offers.records, room, candidate
    )
    if not len(words):
        check_plan_size(offsets[-1], "block_table and seq_lens")
        refuse_block_ids(table, lengths, geometry.block_size, query_lens, rules)

    places, merges, slots, tokens, depth = counts
    max_block, attended, distinct, loaded = survey
    offer, predicted_us, candidates = choice
    if fixed:
        layout = fixed._replace(least_tokens=tokens, max_block=max_block)
    else:
        layout = Layout(*offsets, places, merges, slots, tokens, tokens, False, depth, max_block)
    stats = PlanStats(attended, distinct, loaded)
    return Draft(offers.recipes[offer], layout, words, stats, predicted_us, candidates)


def every_draft(batch: HostBatch, offers: Offers, fixed: Layout | None = None) -> list[Draft]:
    """The plan of each candidate, to test them all and to fit the cost model."""
    count = draft_plan(batch, offers, fixed).candidates
    return [draft_plan(batch, offers, fixed, candidate) for candidate in range(count)]
