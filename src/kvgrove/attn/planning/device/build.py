"""Planning on the GPU, from a block table that the host never sees."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kvgrove.attn.plan import fields
from kvgrove.attn.plan.spec import PlanSpec
from kvgrove.attn.plan.tables import PlanLayout, fragment_tokens
from kvgrove.attn.planning.capacity import Capacity
from kvgrove.attn.planning.cost import cost_model
from kvgrove.attn.planning.device import balance, scratch, sorting, tiles, write
from kvgrove.attn.planning.inputs import DeviceBatch
from kvgrove.runtime.gpu import Gpu
from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.scalars import padded

_clamp_lengths = Launcher(sorting.clamp_lengths)
_rank_rows = Launcher(sorting.rank_rows)
_scatter_rows = Launcher(sorting.scatter_rows)
_cut_q_tiles = Launcher(tiles.cut_q_tiles)
_balance_q_tiles = Launcher(balance.balance_q_tiles)
_write_kv_tiles = Launcher(write.write_kv_tiles)
_write_items = Launcher(write.write_items)
_publish = Launcher(write.publish)

_ONE = (1, 1, 1)
_KV_TILE_CTAS = 8  # for one row, at most


class Constants(NamedTuple):
    """What the planning kernels are compiled for: `PlanOptions`, `CostModel` and some sizes."""

    window: int
    causal: bool
    deterministic: bool
    share: bool
    start_us: float
    kv_tile_us: float
    full_tile_penalty: float
    contention: float
    occupancy_per_item: float
    resident: int
    overhead: int
    iteration_tiles: int
    token_us: float
    partial_us: float
    depth_us: float
    queries_per_tile: int
    workers: int
    persistent: bool
    block_size: int
    anchor_tokens: int
    block_n: int
    fragment_tokens: int
    kv_tile_width: int
    padded_workers: int
    padded_queries: int  # no query tile has more queries, and no row tile more rows
    numbering: tuple[int, ...]  # of the tables' fields, which Triton's cache would not see change


def build_plan(
    buffer: Tensor,
    batch: DeviceBatch,
    spec: PlanSpec,
    layout: PlanLayout,
    capacity: Capacity,
    gpu: Gpu,
) -> None:
    """Queue the kernels that fill `buffer`, which has the fixed `layout` for `capacity`."""
    table, seq_lens, query_lens, size, _, _ = batch
    device, count, stride = buffer.device, size.rows, table.stride(0)
    constants = _configure(spec, gpu)
    fixed, each_row = (constants,), (count, 1, 1)
    candidates = 1 if spec.options.deterministic else balance.CANDIDATES  # the first: no splits
    q_tile_stride = capacity.q_tiles(spec) + 1
    rows = buffer.new_empty(scratch.ROW_FIELDS, count + 1)
    q_tiles = buffer.new_empty(scratch.Q_TILE_FIELDS, q_tile_stride, dtype=torch.int64)
    starts = buffer.new_empty(candidates, scratch.WORKER_FIELDS.value, constants.padded_workers)
    times = buffer.new_empty(candidates, dtype=torch.float32)

    longest = min(size.row_tokens, capacity.row_tokens)
    lengths = (seq_lens, seq_lens if query_lens is None else query_lens)
    limits = (int(query_lens is not None), longest, capacity.query_tokens)
    _clamp_lengths(device, _ONE, (*lengths, rows, buffer), (count, *limits), fixed, num_warps=1)
    _rank_rows(device, each_row, (table, rows), (count, stride), fixed)
    counts, queries_at = (count, q_tile_stride), layout.queries_at
    _scatter_rows(device, each_row, (table, rows, buffer), (count, stride, queries_at), fixed)
    _cut_q_tiles(device, _ONE, (rows, q_tiles, buffer), (*counts, queries_at), fixed, num_warps=1)
    _balance_q_tiles(
        device, (candidates, 1, 1), (rows, q_tiles, starts, times, buffer), counts, fixed
    )

    at_once = write.KV_TILES_AT_ONCE.value * constants.block_n
    grid = (count, min(-(-longest // at_once), _KV_TILE_CTAS), 1)
    _write_kv_tiles(device, grid, (table, rows, buffer), (count, stride, layout.kv_tiles_at), fixed)
    numbers = (q_tile_stride, candidates, layout.merges, *layout[:4])
    _write_items(device, (layout.workers, 1, 1), (q_tiles, starts, times, buffer), numbers, fixed)
    _publish(device, _ONE, (), (), fixed, num_warps=1)


@lru_cache(maxsize=256)
def _configure(spec: PlanSpec, gpu: Gpu) -> Constants:
    heads, options, config = spec
    workers = config.workers(heads, gpu)
    return Constants(
        **options._asdict(),
        **cost_model(config, heads, gpu)._asdict(),
        block_size=heads.block_size,
        anchor_tokens=options.anchor_tokens(heads.block_size),
        block_n=config.block_n,
        fragment_tokens=fragment_tokens(config.block_n, heads.block_size),
        kv_tile_width=spec.kv_tile_width,
        padded_workers=padded(max(workers + 1, balance.CANDIDATES)),
        padded_queries=max(padded(config.queries_per_tile(heads)), 64),
        numbering=tuple(
            each.value
            for each in (vars(fields) | vars(scratch)).values()
            if isinstance(each, tl.constexpr)
        ),
    )
