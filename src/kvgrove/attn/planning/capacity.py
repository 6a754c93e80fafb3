"""The room that a plan needs, if it is to fit any batch up to some size."""

from functools import lru_cache
from typing import NamedTuple

from kvgrove.attn.plan.limits import MAX_ROW_TOKENS, MAX_ROWS
from kvgrove.attn.plan.spec import PlanOptions, PlanSpec
from kvgrove.attn.plan.tables import PlanLayout, place_tables
from kvgrove.attn.planning.cost import CostModel, cost_model
from kvgrove.runtime.gpu import Gpu
from kvgrove.runtime.numba_jit import numba_jit


class Capacity(NamedTuple):
    """The largest batch that a fixed layout has room for."""

    rows: int
    row_tokens: int
    query_tokens: int
    kv_tokens: int = MAX_ROWS * MAX_ROW_TOKENS  # that the row tiles list, added up

    def q_tiles(self, spec: PlanSpec) -> int:
        whole = self.query_tokens // spec.config.queries_per_tile(spec.heads)
        return min(self.rows + whole, self.query_tokens)


@lru_cache(maxsize=256)
def fixed_layout(spec: PlanSpec, capacity: Capacity, gpu: Gpu | None) -> PlanLayout:
    """Room for every batch within `capacity`, and a launch that suits them all."""
    heads, options, config = spec
    rows, row_tokens, tokens, kv_tokens = capacity
    workers = config.workers(heads, gpu) if gpu else 1
    partials = partial_budget(cost_model(config, heads, gpu), options) if gpu else 0
    merges = min(tokens, partials if options.deterministic else partials // 2)
    kv_tiles = min(
        rows * -(-row_tokens // config.block_n),
        rows * (options.window // config.block_n + 3) + tokens // config.block_n,
        rows + kv_tokens // config.block_n,
    )
    items = capacity.q_tiles(spec) + 2 * workers + partials
    offsets = place_tables(items, tokens, merges, partials, (kv_tiles + 1) * spec.kv_tile_width)
    return PlanLayout(
        *offsets, workers, merges, partials, least_tokens=0, most_tokens=tokens, fixed=True
    )


@numba_jit
def partial_budget(cost: CostModel, options: PlanOptions) -> int:
    """The most partials that a plan may use: a few query tiles' worth for each worker."""
    return (8 if options.deterministic else 4) * cost.workers * cost.queries_per_tile
