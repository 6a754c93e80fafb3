"""Planning on the host: sort the rows, divide the work, and write the tables out for one upload."""

import torch

from kvgrove.attn.arguments import Indices, check_batch, check_queries
from kvgrove.attn.cost import item_overhead
from kvgrove.attn.divisions import Division, SortedBatch
from kvgrove.attn.forest import find_forest
from kvgrove.attn.plans import PlanStats, check_plan_size
from kvgrove.attn.schedule import chain_items, write_items, write_merges
from kvgrove.attn.shapes import Geometry, Rules
from kvgrove.attn.tables import (
    HEADER_TOKENS,
    Layout,
    place_tables,
    step_width,
    view_tables,
)
from kvgrove.attn.tiles import count_loaded, list_queries


def sort_batch(
    block_table: Indices,
    seq_lens: Indices,
    query_lens: Indices | None,
    geometry: Geometry,
    rules: Rules,
) -> SortedBatch:
    table, lengths = check_batch(block_table, seq_lens, geometry.block_size)
    counts, lengths = check_queries(query_lens, lengths, rules.causal)
    forest = find_forest(table, lengths, geometry.block_size, counts, rules)
    return SortedBatch(table, forest, list_queries(forest, counts, rules), geometry, rules)


def write_plan(
    batch: SortedBatch, division: Division, pinned: bool, fixed: Layout | None = None
) -> tuple[torch.Tensor, Layout, PlanStats]:
    """The used part of a plan's buffer, laid out tightly or as `fixed` says."""
    _, forest, queries, geometry, rules = batch
    tiling, pieces, most_slots, _ = division
    tokens, width = len(queries.table), step_width(tiling.shape.step_tokens, geometry.block_size)
    step_words = (tiling.steps + 1) * width  # an item with no steps still peeks at one
    if fixed is None:
        offsets = place_tables(
            len(pieces), tokens, tokens * (most_slots > 0), most_slots, step_words
        )
        check_plan_size(offsets[-1], "block_table and seq_lens")
    else:
        offsets = (*fixed[:4], fixed.steps_at + step_words)

    # PyTorch does not hand pinned memory out again until the uploads that read it have finished.
    staging = torch.empty(offsets[-1], dtype=torch.int32, device="cpu", pin_memory=pinned)
    tables = view_tables(staging.numpy(), offsets, width)
    batch.write_steps(tables.steps, tiling)
    loaded = count_loaded(tables.steps, tiling.bands)
    tables.queries[:tokens] = queries.table
    items = tables.items[: len(pieces)]
    slots = write_items(items, pieces, tiling.bands, tables.steps, rules.deterministic)
    merges, depth = write_merges(tables.merges, tables.sources, items, queries.table)
    tables.header[HEADER_TOKENS] = tokens

    if fixed is None:
        found = (len(pieces), merges, slots, tokens, tokens)
        layout = Layout(*offsets, *found, merge_depth=depth, max_block=forest.max_block)
    else:
        chain_items(tables.items, len(pieces), fixed.places, item_overhead(tiling.shape, geometry))
        layout = fixed._replace(least_tokens=tokens, max_block=forest.max_block)
    return staging, layout, PlanStats(forest.attended, forest.distinct, loaded)
