"""Planning on the GPU, from a block table that the host never sees."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kvgrove.attn.cost import pace
from kvgrove.attn.device_batches import DeviceBatch
from kvgrove.attn.kernels import fields
from kvgrove.attn.kernels.planning import cut, deal, scratch, sort, write
from kvgrove.attn.plans import Capacity, Recipe
from kvgrove.attn.shapes import Gpu
from kvgrove.attn.tables import Layout, span_tokens
from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.scalars import padded

_measure_rows = Launcher(sort.measure_rows)
_rank_rows = Launcher(sort.rank_rows)
_link_rows = Launcher(sort.link_rows)
_cut_bands = Launcher(cut.cut_bands)
_deal_bands = Launcher(deal.deal_bands)
_write_steps = Launcher(write.write_steps)
_write_items = Launcher(write.write_items)
_publish = Launcher(write.publish)

_ONE = (1, 1, 1)
_STEP_PROGRAMS = 8  # for one row, at most


class Constants(NamedTuple):
    """What the planning kernels are compiled for: `Rules`, `cost.Pace`, and a few sizes."""

    window: int
    causal: bool
    deterministic: bool
    share: bool
    start_us: float
    step_us: float
    pairing: float
    crowding: float
    crowd_per_item: float
    resident: int
    overhead: int
    turn: int
    token_us: float
    slot_us: float
    link_us: float
    room: int
    places: int
    chained: bool
    block_size: int
    anchor_tokens: int
    step_tokens: int
    span_tokens: int
    step_width: int
    padded_places: int
    tile_rows: int  # no tile has more rows, and no band more queries
    numbering: tuple[int, ...]  # of the fields, which Triton's cache would not see change


def write_plan(
    buffer: Tensor, batch: DeviceBatch, recipe: Recipe, layout: Layout, capacity: Capacity, gpu: Gpu
) -> None:
    """Queue the kernels that fill `buffer`, which has the fixed `layout` for `capacity`."""
    table, seq_lens, query_lens, size, _, _ = batch
    device, count, stride = buffer.device, size.rows, table.stride(0)
    constants = _configure(recipe, gpu)
    fixed, each_row = (constants,), (count, 1, 1)
    candidates = 1 if recipe.rules.deterministic else deal.CANDIDATES  # the first cuts no band
    band_stride = capacity.bands(recipe) + 1
    rows = buffer.new_empty(scratch.ROW_FIELDS, count + 1)
    bands = buffer.new_empty(scratch.BAND_FIELDS, band_stride, dtype=torch.int64)
    deals = buffer.new_empty(candidates, scratch.DEAL_FIELDS.value, constants.padded_places)
    times = buffer.new_empty(candidates, dtype=torch.float32)

    longest = min(size.row_tokens, capacity.row_tokens)
    lengths = (seq_lens, seq_lens if query_lens is None else query_lens)
    limits = (int(query_lens is not None), longest, capacity.query_tokens)
    _measure_rows(device, _ONE, (*lengths, rows, buffer), (count, *limits), fixed, num_warps=1)
    _rank_rows(device, each_row, (table, rows), (count, stride), fixed)
    _link_rows(device, each_row, (table, rows, buffer), (count, stride, layout.queries_at), fixed)
    counts = (count, band_stride)
    _cut_bands(
        device, _ONE, (rows, bands, buffer), (*counts, layout.queries_at), fixed, num_warps=1
    )
    _deal_bands(device, (candidates, 1, 1), (rows, bands, deals, times, buffer), counts, fixed)

    at_once = write.STEPS_AT_ONCE.value * constants.step_tokens
    grid = (count, min(-(-longest // at_once), _STEP_PROGRAMS), 1)
    _write_steps(device, grid, (table, rows, buffer), (count, stride, layout.steps_at), fixed)
    numbers = (band_stride, candidates, layout.merges, *layout[:4])
    _write_items(device, (layout.places, 1, 1), (bands, deals, times, buffer), numbers, fixed)
    _publish(device, _ONE, (), (), fixed, num_warps=1)


@lru_cache(maxsize=256)
def _configure(recipe: Recipe, gpu: Gpu) -> Constants:
    geometry, rules, shape = recipe
    places = shape.places(geometry, gpu)
    return Constants(
        **rules._asdict(),
        **pace(shape, geometry, gpu)._asdict(),
        block_size=geometry.block_size,
        anchor_tokens=rules.anchor_tokens(geometry.block_size),
        step_tokens=shape.step_tokens,
        span_tokens=span_tokens(shape.step_tokens, geometry.block_size),
        step_width=recipe.step_width,
        padded_places=padded(max(places + 1, deal.CANDIDATES)),
        tile_rows=max(padded(shape.room(geometry)), 64),
        numbering=tuple(
            each.value
            for each in (vars(fields) | vars(scratch)).values()
            if isinstance(each, tl.constexpr)
        ),
    )
