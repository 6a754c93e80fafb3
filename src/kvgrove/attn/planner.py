"""`plan` and `Planner`: find a batch's prefixes, and divide the work."""

from functools import lru_cache
from operator import le
from typing import TYPE_CHECKING

import torch

from kvgrove.attn.backends import tile_configs
from kvgrove.attn.plan.limits import (
    MAX_PLAN_WORDS,
    MAX_QUERY_TOKENS,
    MAX_ROW_TOKENS,
    MAX_ROWS,
    check_plan_size,
)
from kvgrove.attn.plan.plan import Plan, PlanData, unwrap
from kvgrove.attn.plan.spec import HeadShape, PlanOptions, PlanSpec, TileConfig
from kvgrove.attn.planning.capacity import Capacity, fixed_layout
from kvgrove.attn.planning.cost import ConfigTable, tabulate
from kvgrove.attn.planning.host.build import HostPlan, build_plan
from kvgrove.attn.planning.inputs import (
    DeviceBatch,
    HostBatch,
    Indices,
    check_device_batch,
    check_heads,
    check_host_batch,
    check_options,
    largest,
    plans_on_device,
)
from kvgrove.runtime.backend import CPU, device_type, resolve_device, uses_triton
from kvgrove.runtime.checks import check_int
from kvgrove.runtime.compiled import outside_compiler
from kvgrove.runtime.gpu import Gpu, describe_gpu
from kvgrove.runtime.uploads import stage, upload_array

if TYPE_CHECKING:
    from kvgrove.attn.planning.device.build import DevicePlanner


@outside_compiler
def plan(
    block_table: Indices,
    seq_lens: Indices,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    block_size: int,
    query_lens: Indices | None = None,
    window: int | None = None,
    causal: bool = True,
    deterministic: bool = False,
    share: bool = True,
    device: torch.device | str | int | None = None,
) -> Plan:
    """Find the prefixes that a batch shares, and plan attention that reads them once.

    Args:
        block_table: [rows, blocks] of block ids. Rows share a prefix where their ids are equal
            from the first column on. Entries that no query sees are ignored, and a list of lists
            may leave out those past a row's length.
        seq_lens: [rows] of tokens in the cache, the queries' own included.
        query_lens: [rows] of queries, which are each row's last tokens. By default one a row.
        window: how far back a query sees, in keys, its own included.
        causal: False lets a query see the later tokens of its row too.
        deterministic: makes a query's bits independent of the rest of the batch.
        share: False reads every row on its own, for comparison.
        device: where attention will run. By default the table's GPU, else the GPU if there is one.

    The three may be tensors, arrays or lists of any integer type. A table on the GPU is planned
    there, and any other on the host. Both work on the current stream, and neither waits for it.
    Values that are only on the GPU are made safe and not checked, unless KVGROVE_CHECK_INDICES=1.
    """
    heads = check_heads(num_q_heads, num_kv_heads, head_dim, block_size)
    options = check_options(window, causal, deterministic, share)
    if device is None and isinstance(block_table, torch.Tensor) and block_table.is_cuda:
        device = block_table.device
    target = resolve_device(device)
    # Where the GPU was only a guess, CPU tensors are welcome too: the reference follows any plan.
    devices = (target,) if device is not None else (target, CPU)
    gpu = gpu_for(target)

    if gpu and plans_on_device(block_table, target):
        given = check_device_batch(
            block_table, seq_lens, query_lens, heads.block_size, options.causal
        )
        spec = _fixed_spec(heads, options, given.size, gpu)
        if fixed_layout(spec, given.size, gpu).words <= MAX_PLAN_WORDS:
            blank = blank_plan(spec, given.size, gpu, devices)
            return Plan(plan_on_device(blank, given, given.size, gpu))

    batch = check_host_batch(block_table, seq_lens, query_lens, heads, options)
    return upload_plan(build_plan(batch, config_table(heads, options, gpu)), devices)


class Planner:
    """Plans batch after batch into one buffer, for one launch, as a CUDA graph needs.

    A graph that captured `attention` with this planner's plan follows whatever was planned last.

    Args:
        max_rows, max_seq_len: the most rows in a batch, and the most tokens in a row.
        max_query_tokens: the most queries in a batch. By default `max_rows`.

    The other arguments are those of `kvgrove.plan`.
    """

    def __init__(
        self,
        *,
        max_rows: int,
        max_seq_len: int,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        block_size: int,
        max_query_tokens: int | None = None,
        window: int | None = None,
        causal: bool = True,
        deterministic: bool = False,
        share: bool = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        heads = check_heads(num_q_heads, num_kv_heads, head_dim, block_size)
        options = check_options(window, causal, deterministic, share)
        tokens = max_rows if max_query_tokens is None else max_query_tokens
        capacity = Capacity(
            check_int("max_rows", max_rows, 1, MAX_ROWS),
            check_int("max_seq_len", max_seq_len, 1, MAX_ROW_TOKENS),
            check_int("max_query_tokens", tokens, 1, MAX_QUERY_TOKENS),
        )
        target = resolve_device(device)
        self._allocate(heads, options, capacity, gpu_for(target), target)

    def _allocate(
        self,
        heads: HeadShape,
        options: PlanOptions,
        capacity: Capacity,
        gpu: Gpu | None,
        device: torch.device,
    ) -> None:
        self._capacity, self._gpu = capacity, gpu
        spec = _fixed_spec(heads, options, capacity, gpu)
        with torch.inference_mode(False):  # so that it can be rewritten in either mode
            self._plan = Plan(blank_plan(spec, capacity, gpu, (device,)))
        self._on_device: DevicePlanner | None = None

    @outside_compiler
    def plan(
        self, block_table: Indices, seq_lens: Indices, query_lens: Indices | None = None
    ) -> Plan:
        """Plan a batch, in place of the last one: the result is always the same object.

        The buffer is rewritten on the current stream, after the work that is queued there.
        Lengths that are only on the GPU are cut to the capacity; `plan.stats` then raises.
        """
        plan, gpu = unwrap(self._plan), self._gpu
        heads, options, _ = plan.spec
        if gpu and plans_on_device(block_table, plan.devices[0]):
            given = check_device_batch(
                block_table, seq_lens, query_lens, heads.block_size, options.causal
            )
            self._check_room(given.size.rows, given.least_row_tokens, given.least_tokens)
            # A caller's graph gets scratch space of its own, as it may outlive this object.
            if gpu.hopper and given.table.is_cuda and not torch.cuda.is_current_stream_capturing():
                self._on_device = self._on_device or _device_planner(plan, self._capacity, gpu)
                self._on_device.replay(given)
                _describe_unseen(plan, given)
            else:
                plan_on_device(plan, given, self._capacity, gpu)
            return self._plan

        batch = check_host_batch(block_table, seq_lens, query_lens, heads, options)
        _, lengths, counts = batch
        tokens = len(counts) if query_lens is None else int(counts.sum())
        self._check_room(len(lengths), largest(lengths), tokens)
        plan_on_host(plan, batch, gpu)
        return self._plan

    def _check_room(self, *sizes: int) -> None:
        if all(map(le, sizes, self._capacity)):
            return
        words = (
            ("rows", "max_rows"),
            ("tokens in its longest row", "max_seq_len"),
            ("queries", "max_query_tokens"),
        )
        for size, most, (what, name) in zip(sizes, self._capacity[:3], words, strict=True):
            if size > most:
                raise ValueError(
                    f"the batch has {size:,} {what}, but this Planner's {name} is {most:,}"
                )


def upload_plan(built: HostPlan, devices: tuple[torch.device, ...]) -> Plan:
    """Into a buffer of its own, on the first device."""
    buffer = upload_array(built.words, devices[0])
    return Plan(PlanData(built.spec, built.layout, buffer, devices, built.stats))


def blank_plan(
    spec: PlanSpec, capacity: Capacity, gpu: Gpu | None, devices: tuple[torch.device, ...]
) -> PlanData:
    """A plan with a fixed layout, for the two functions below to fill."""
    layout = fixed_layout(spec, capacity, gpu)
    check_plan_size(layout.words, f"{capacity.rows:,} rows of up to {capacity.row_tokens:,} tokens")
    buffer = torch.empty(layout.words, dtype=torch.int32, device=devices[0])
    return PlanData(spec, layout, buffer, devices)


def plan_on_host(plan: PlanData, batch: HostBatch, gpu: Gpu | None) -> PlanData:
    heads, options, config = plan.spec
    configs = config_table(heads, options, gpu, config)
    built = build_plan(batch, configs, plan.layout)
    if len(built.words) > len(plan.buffer):  # the first candidate lists the fewest KV tiles
        built = build_plan(batch, configs, plan.layout, candidate=0)
    if len(built.words) > len(plan.buffer):
        raise ValueError(
            f"the batch needs a plan of {built.words.nbytes:,} bytes, "
            f"but there is room for {plan.buffer.nbytes:,}"
        )
    staging = stage(torch.from_numpy(built.words), plan.devices[0])
    plan.buffer[: len(built.words)].copy_(staging, non_blocking=True)
    plan.describe(built.layout, built.stats)
    return plan


def plan_on_device(plan: PlanData, batch: DeviceBatch, capacity: Capacity, gpu: Gpu) -> PlanData:
    _device_planner(plan, capacity, gpu).launch(batch)
    _describe_unseen(plan, batch)
    return plan


def _device_planner(plan: PlanData, capacity: Capacity, gpu: Gpu) -> "DevicePlanner":
    from kvgrove.attn.planning.device.build import DevicePlanner  # which imports Triton

    return DevicePlanner(plan.buffer, plan.spec, plan.layout, capacity, gpu)


def _describe_unseen(plan: PlanData, batch: DeviceBatch) -> None:
    """Mostly nothing changes on the host, and then the plan keeps its launches."""
    layout = plan.layout
    if plan.stats or (layout.least_tokens, layout.max_block) != (batch.least_tokens, -1):
        plan.describe(layout._replace(least_tokens=batch.least_tokens, max_block=-1), None)


@lru_cache(maxsize=256)
def config_table(
    heads: HeadShape, options: PlanOptions, gpu: Gpu | None, only: TileConfig | None = None
) -> ConfigTable:
    """The backends' tile configs, with their costs, for the host planner to choose from."""
    configs = (only,) if only else tile_configs(heads, options, gpu)
    return tabulate(tuple(PlanSpec(heads, options, config) for config in configs), gpu)


def gpu_for(device: torch.device) -> Gpu | None:
    """The GPU to plan for, or None for the reference."""
    return describe_gpu(device) if device_type(device) == "cuda" or uses_triton(device) else None


def _fixed_spec(
    heads: HeadShape, options: PlanOptions, capacity: Capacity, gpu: Gpu | None
) -> PlanSpec:
    """Before any batch is known, the wide config is the safe one."""
    config = tile_configs(heads, options, gpu)[0]
    spec = PlanSpec(heads, options, config)
    if gpu and config.hopper and fixed_layout(spec, capacity, gpu).words > MAX_PLAN_WORDS:
        portable = _fixed_spec(heads, options, capacity, gpu._replace(hopper=False))
        if portable.config.block_n > config.block_n:  # and so it needs fewer KV tiles
            return portable
    return spec
