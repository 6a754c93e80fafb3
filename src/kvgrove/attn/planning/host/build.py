"""Planning on the host: one compiled call turns a batch into words, for one upload."""

from typing import NamedTuple

import numpy as np

from kvgrove.attn.plan.limits import MAX_PLAN_WORDS, check_plan_size
from kvgrove.attn.plan.plan import PlanStats
from kvgrove.attn.plan.spec import PlanOptions, PlanSpec
from kvgrove.attn.plan.tables import (
    HEADER_TOKENS,
    QUERY_WIDTH,
    UNUSED,
    Offsets,
    PlanLayout,
    Tables,
    place_tables,
    view_tables,
)
from kvgrove.attn.planning.cost import ConfigRecord, ConfigTable
from kvgrove.attn.planning.host.candidates import Candidate, SortedBatch, candidates
from kvgrove.attn.planning.host.forest import refuse_block_ids, sort_forest
from kvgrove.attn.planning.host.tiles import list_queries
from kvgrove.attn.planning.host.write import (
    count_loaded,
    link_work_lists,
    write_items,
    write_kv_tiles,
    write_merges,
)
from kvgrove.attn.planning.inputs import HostBatch
from kvgrove.runtime.numba_jit import Ints, numba_entry, numba_jit, numba_leaf

FASTEST = -1  # of the candidates
TIGHT = (0, 0, 0, 0, 0)  # in place of a fixed layout's offsets

# Plain tuples, since named ones are slow to pass to and from Python.
Counts = tuple[int, int, int, int, int]  # workers, merges, partials, tokens, and the deepest merge
BatchStats = tuple[int, int, int, int]  # the largest block id; tokens attended, distinct and loaded
Choice = tuple[int, float, int]  # the tile config's number, the predicted time, the candidates


class HostPlan(NamedTuple):
    """A plan that is still on the host."""

    spec: PlanSpec
    layout: PlanLayout
    words: Ints  # the used part of its buffer
    stats: PlanStats
    predicted_us: float
    candidates: int  # that it is one of


def build_plan(
    batch: HostBatch,
    configs: ConfigTable,
    fixed: PlanLayout | None = None,
    candidate: int = FASTEST,
) -> HostPlan:
    """The plan of one of `candidates`, laid out tightly or as `fixed` says."""
    (table, lengths, query_lens), (heads, options, _) = batch, configs.specs[0]
    sizes = (heads.block_size, options.anchor_tokens(heads.block_size))
    given = fixed[:5] if fixed else TIGHT
    words, offsets, counts, stats, choice = build_words(
        table, lengths, query_lens, *sizes, options[:], configs.records, given, candidate
    )
    if not len(words):
        check_plan_size(offsets[-1], "block_table and seq_lens")
        refuse_block_ids(table, lengths, heads.block_size, query_lens, options)

    workers, merges, partials, tokens, depth = counts
    max_block, attended, distinct, loaded = stats
    config, predicted_us, candidates = choice
    if fixed:
        layout = fixed._replace(least_tokens=tokens, max_block=max_block)
    else:
        layout = PlanLayout(
            *offsets, workers, merges, partials, tokens, tokens, False, depth, max_block
        )
    tokens_read = PlanStats(attended, distinct, loaded)
    return HostPlan(configs.specs[config], layout, words, tokens_read, predicted_us, candidates)


def every_plan(
    batch: HostBatch, configs: ConfigTable, fixed: PlanLayout | None = None
) -> list[HostPlan]:
    """The plan of each candidate, to test them all and to fit the cost model."""
    count = build_plan(batch, configs, fixed).candidates
    return [build_plan(batch, configs, fixed, candidate) for candidate in range(count)]


@numba_entry
def build_words(
    table: Ints,
    lengths: Ints,
    query_lens: Ints,
    block_size: int,
    anchor_tokens: int,
    plain_options: tuple[int, bool, bool, bool],
    configs: ConfigRecord,
    fixed: Offsets,
    candidate: int,
) -> tuple[Ints, Offsets, Counts, BatchStats, Choice]:
    """Sort the rows, cut and balance query tiles, and write the tables of one candidate.

    There are no words if a block id is bad, or if the offsets show that the plan is too large.
    """
    options = PlanOptions(*plain_options)
    forest = sort_forest(table, lengths, query_lens, block_size, anchor_tokens, options)
    if not forest.valid:
        return np.empty(0, np.int32), TIGHT, (0, 0, 0, 0, 0), (0, 0, 0, 0), (0, 0.0, 0)
    batch = SortedBatch(forest, list_queries(forest, query_lens, options), block_size, options)
    found = candidates(table, batch, configs)
    chosen = found[_fastest(found) if candidate == FASTEST else candidate]
    config, choice = configs[chosen.config], (chosen.config, chosen.predicted_us, len(found))

    offsets = _place(batch, chosen, config, fixed)
    if offsets[-1] > MAX_PLAN_WORDS:
        return np.empty(0, np.int32), offsets, (0, 0, 0, 0, 0), (0, 0, 0, 0), choice
    words = np.empty(offsets[-1], np.int32)
    words[: offsets[3]] = words[-config.kv_tile_width :] = UNUSED
    tables = view_tables(words, offsets, config.kv_tile_width)
    write_kv_tiles(tables.kv_tiles, table, forest, batch.queries.firsts, chosen.tiling, block_size)
    counts = _write_rest(tables, batch, chosen, config)
    items = len(chosen.schedule)
    if fixed != TIGHT or (config.persistent and items > config.workers):
        link_work_lists(tables.items, items, config.workers, config.overhead)
    loaded = count_loaded(tables.kv_tiles, chosen.tiling.q_tiles)
    stats = (forest.max_block, forest.attended, forest.distinct, loaded)
    return words, offsets, counts, stats, choice


@numba_jit
def _fastest(found: list[Candidate]) -> int:
    best = 0
    for index in range(1, len(found)):
        if found[index].predicted_us < found[best].predicted_us:
            best = index
    return best


@numba_leaf
def _place(batch: SortedBatch, chosen: Candidate, config: ConfigRecord, fixed: Offsets) -> Offsets:
    """Where the tables lie, and where their used part ends."""
    # One KV tile is spare, since a work item with none still reads its first.
    kv_tiles = (chosen.tiling.kv_tiles + 1) * config.kv_tile_width
    if fixed != TIGHT:
        queries_at, merges_at, sources_at, kv_tiles_at, _ = fixed
        return queries_at, merges_at, sources_at, kv_tiles_at, kv_tiles_at + kv_tiles
    tokens, partials = len(batch.queries.table), chosen.most_partials
    return place_tables(len(chosen.schedule), tokens, tokens if partials else 0, partials, kv_tiles)


@numba_jit
def _write_rest(
    tables: Tables, batch: SortedBatch, chosen: Candidate, config: ConfigRecord
) -> Counts:
    """Fill the other tables, once the KV tiles are written."""
    queries, schedule, q_tiles = batch.queries.table, chosen.schedule, chosen.tiling.q_tiles
    tables.header[HEADER_TOKENS] = len(queries)
    for query in range(len(queries)):
        for field in range(QUERY_WIDTH):
            tables.queries[query, field] = queries[query, field]
    items = tables.items[: len(schedule)]
    partials = write_items(items, schedule, q_tiles, tables.kv_tiles, batch.options.deterministic)
    merges, depth = write_merges(tables.merges, tables.sources, items, queries)
    workers = min(len(items), config.workers) if config.persistent else len(items)
    return workers, merges, partials, len(queries), depth
