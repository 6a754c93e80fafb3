"""Planning on the GPU, from a block table that the host never sees."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kvgrove.attn.plan import fields
from kvgrove.attn.plan.limits import MAX_DEVICE_ROWS
from kvgrove.attn.plan.spec import PlanSpec
from kvgrove.attn.plan.tables import PlanLayout, fragment_tokens
from kvgrove.attn.planning.capacity import Capacity
from kvgrove.attn.planning.cost import cost_model
from kvgrove.attn.planning.device import balance, scratch, segments, sorting, tiles, write
from kvgrove.attn.planning.inputs import DeviceBatch
from kvgrove.runtime import driver, internals
from kvgrove.runtime.gpu import Gpu
from kvgrove.runtime.internals import Grid, Start
from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.replay import LaunchCache
from kvgrove.runtime.scalars import padded

_clamp_lengths = Launcher(sorting.clamp_lengths)
_rank_rows = Launcher(sorting.rank_rows)
_scatter_rows = Launcher(sorting.scatter_rows)
_cut_row_tiles = Launcher(tiles.cut_row_tiles)
_list_q_tiles = Launcher(tiles.list_q_tiles)
_balance_q_tiles = Launcher(balance.balance_q_tiles)
_write_kv_tiles = Launcher(write.write_kv_tiles)
_write_items = Launcher(write.write_items)
_choose_segments = Launcher(segments.choose_segments)
_write_segments = Launcher(segments.write_segments)
_publish = Launcher(write.publish)

_ONE = (1, 1, 1)
_ROW_CTAS = 16  # that write one row's entries, if there are few rows
_LEAST_GRID_ROWS = 16
_WIDE_WARPS = 8  # of a CTA that has the whole batch to itself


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
    blend: float
    merge_us: float
    partial_us: float
    depth_us: float
    queries_per_tile: int
    workers: int
    persistent: bool
    block_size: int
    anchor_tokens: int
    segment_tokens: int
    block_n: int
    fragment_tokens: int
    kv_tile_width: int
    padded_workers: int
    padded_queries: int  # no query tile has more queries, and no row tile more rows
    overlap: bool  # whether a kernel may start before the last has finished
    numbering: tuple[int, ...]  # of the tables' fields, which Triton's cache would not see change


class DevicePlanner:
    """Fills `buffer`, which has the fixed `layout` for `capacity`, with batch after batch."""

    def __init__(
        self, buffer: Tensor, spec: PlanSpec, layout: PlanLayout, capacity: Capacity, gpu: Gpu
    ) -> None:
        self._buffer, self._layout, self._capacity = buffer, layout, capacity
        self._constants = constants = _configure(spec, gpu)
        self._room = max(padded(min(capacity.rows, MAX_DEVICE_ROWS)), _LEAST_GRID_ROWS) + 1
        candidates = 1 if spec.options.deterministic else balance.CANDIDATES  # the first: no splits
        new, q_tiles = buffer.new_empty, capacity.q_tiles(spec) + 1
        self._batch = new(scratch.BATCH_FIELDS, dtype=torch.int64)
        self._rows = new(scratch.ROW_FIELDS, self._room)
        self._q_tiles = new(scratch.Q_TILE_FIELDS, q_tiles)
        entries = (
            q_tiles + constants.workers
        ) * scratch.WORK_WIDTH.value  # a split for each worker
        self._schedules = new(candidates, scratch.SCHEDULE_HEADER.value + entries)
        self._item_ctas = 2 * gpu.multiprocessors
        self._times = new(candidates, dtype=torch.float32)
        self._graphs: LaunchCache[tuple[Start, Callable[[int], None]]] = LaunchCache()

    def launch(self, batch: DeviceBatch) -> Start | None:
        """Queue each kernel in turn. Returns what starts the first."""
        tensors, numbers = self._first_arguments(batch)
        device, fixed = self._buffer.device, (self._constants,)
        start = _clamp_lengths(device, _ONE, tensors, numbers, fixed, num_warps=_WIDE_WARPS)
        self._launch_rest(batch.size.rows)
        return start

    def replay(self, batch: DeviceBatch) -> None:
        """The same in two launches, from the second batch on that has about so many rows."""
        grid_rows = max(padded(batch.size.rows), _LEAST_GRID_ROWS)
        index = self._buffer.get_device()
        if index != internals.current_device():
            self.launch(batch)
        elif known := self._graphs.get(grid_rows):
            (start, graph), (tensors, numbers) = known, self._first_arguments(batch)
            stream = internals.current_stream(index)
            start(_ONE, stream, (*map(Tensor.data_ptr, tensors), *numbers, self._constants))
            graph(stream)
        elif first := self.launch(batch):
            self._graphs[grid_rows] = first, driver.Graph(partial(self._launch_rest, grid_rows))

    def _first_arguments(self, batch: DeviceBatch) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        (table, seq_lens, query_lens, size, _, _), capacity = batch, self._capacity
        lengths = (seq_lens, seq_lens if query_lens is None else query_lens)
        limits = (min(size.row_tokens, capacity.row_tokens), capacity.query_tokens, self._room)
        numbers = (size.rows, table.stride(0), int(query_lens is not None), *limits)
        return (table, *lengths, self._batch, self._rows, self._buffer), numbers

    def _launch_rest(self, grid_rows: int) -> None:
        plan, layout, constants = self._buffer, self._layout, self._constants
        q_tiles, schedules, times = self._q_tiles, self._schedules, self._times
        rows, room, stride = (self._batch, self._rows), self._room, q_tiles.shape[1]
        fixed, wide = (constants,), _WIDE_WARPS

        def run(
            kernel: Launcher, grid: Grid, tensors: tuple[Tensor, ...], *numbers: int, warps: int = 4
        ) -> None:
            options = {"num_warps": warps, "launch_pdl": constants.overlap}
            kernel(plan.device, grid, tensors, numbers, fixed, **options)

        each_row = (grid_rows, 1, 1)
        row_parts = (grid_rows, min(max(1024 // max(grid_rows, 1), 2), _ROW_CTAS), 1)
        run(_rank_rows, each_row, rows, room)
        run(_scatter_rows, each_row, (*rows, plan), room, layout.queries_at)
        run(_cut_row_tiles, _ONE, rows, room, warps=1)
        run(
            _list_q_tiles, _ONE, (*rows, q_tiles, plan), room, stride, layout.queries_at, warps=wide
        )
        choices, strides = (q_tiles, schedules, times, plan), (stride, schedules.shape[1])
        run(_balance_q_tiles, (len(times), 1, 1), (self._batch, *choices), *strides, warps=1)
        if constants.deterministic:
            run(_choose_segments, _ONE, (*rows, times, plan), room, layout.partials, warps=wide)
        run(_write_kv_tiles, row_parts, (*rows, plan), room, layout.kv_tiles_at)
        item_ctas = (self._item_ctas, 1, 1)
        run(_write_items, item_ctas, choices, *strides, len(times), layout.merges, *layout[:4])
        if constants.deterministic:
            run(_write_segments, row_parts, (*rows, plan), room, *layout[:4])
        _publish(plan.device, _ONE, (), (), fixed, num_warps=1)


@lru_cache(maxsize=256)
def _configure(spec: PlanSpec, gpu: Gpu) -> Constants:
    heads, options, config = spec
    workers = config.workers(heads, gpu)
    return Constants(
        **options._asdict(),
        **cost_model(config, heads, gpu)._asdict(),
        block_size=heads.block_size,
        anchor_tokens=options.anchor_tokens(heads.block_size),
        segment_tokens=heads.segment_tokens,
        block_n=config.block_n,
        fragment_tokens=fragment_tokens(config.block_n, heads.block_size),
        kv_tile_width=spec.kv_tile_width,
        padded_workers=max(padded(workers), 32),
        padded_queries=max(padded(config.queries_per_tile(heads)), 32),
        overlap=gpu.has_pdl,
        numbering=tuple(
            each.value
            for each in (vars(fields) | vars(scratch)).values()
            if isinstance(each, tl.constexpr)
        ),
    )
