"""`plan` and `Planner`: find a batch's prefixes, and divide the work."""

from operator import le

import torch

from kvgrove.attn.arguments import Indices, check_geometry, check_rules, largest
from kvgrove.attn.device_batches import DeviceBatch, check_device_batch, plans_on_device
from kvgrove.attn.host_planning import HostBatch, check_host_batch, draft_plan
from kvgrove.attn.limits import MAX_PLAN_WORDS, MAX_QUERY_TOKENS, MAX_ROW_TOKENS, MAX_ROWS
from kvgrove.attn.offers import list_offers
from kvgrove.attn.plans import Capacity, Plan, Recipe, check_plan_size, fixed_layout
from kvgrove.attn.shapes import Geometry, Gpu, Rules, describe_gpu, tile_shapes, twin_shape
from kvgrove.runtime.backend import CPU, device_type, resolve_device, uses_triton
from kvgrove.runtime.checks import check_int
from kvgrove.runtime.compiled import outside_compiler
from kvgrove.runtime.uploads import stage, upload_array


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
    geometry = check_geometry(num_q_heads, num_kv_heads, head_dim, block_size)
    rules = check_rules(window, causal, deterministic, share)
    if device is None and isinstance(block_table, torch.Tensor) and block_table.is_cuda:
        device = block_table.device
    target = resolve_device(device)
    # Where the GPU was only a guess, CPU tensors are welcome too: the twin can follow any plan.
    devices = (target,) if device is not None else (target, CPU)
    gpu = gpu_for(target)

    if gpu and plans_on_device(block_table, target):
        given = check_device_batch(
            block_table, seq_lens, query_lens, geometry.block_size, rules.causal
        )
        recipe = _fixed_recipe(geometry, rules, given.size, gpu)
        if fixed_layout(recipe, given.size, gpu).words <= MAX_PLAN_WORDS:
            blank = blank_plan(recipe, given.size, gpu, devices)
            return plan_on_device(blank, given, given.size, gpu)

    batch = check_host_batch(block_table, seq_lens, query_lens, geometry, rules)
    draft = draft_plan(batch, list_offers(geometry, rules, gpu))
    buffer = upload_array(draft.words, target)
    return Plan(draft.recipe, draft.layout, buffer, devices, draft.stats)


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
        geometry = check_geometry(num_q_heads, num_kv_heads, head_dim, block_size)
        rules = check_rules(window, causal, deterministic, share)
        tokens = max_rows if max_query_tokens is None else max_query_tokens
        self._capacity = Capacity(
            check_int("max_rows", max_rows, 1, MAX_ROWS),
            check_int("max_seq_len", max_seq_len, 1, MAX_ROW_TOKENS),
            check_int("max_query_tokens", tokens, 1, MAX_QUERY_TOKENS),
        )
        target = resolve_device(device)
        self._gpu = gpu_for(target)
        recipe = _fixed_recipe(geometry, rules, self._capacity, self._gpu)
        with torch.inference_mode(False):  # so that it can be rewritten in either mode
            self._plan = blank_plan(recipe, self._capacity, self._gpu, (target,))

    @outside_compiler
    def plan(
        self, block_table: Indices, seq_lens: Indices, query_lens: Indices | None = None
    ) -> Plan:
        """Plan a batch, in place of the last one: the result is always the same object.

        The buffer is rewritten on the current stream, after the work that is queued there.
        Lengths that are only on the GPU are cut to the capacity; `plan.stats` then raises.
        """
        plan, gpu = self._plan, self._gpu
        geometry, rules, _ = plan._recipe
        if gpu and plans_on_device(block_table, plan._devices[0]):
            given = check_device_batch(
                block_table, seq_lens, query_lens, geometry.block_size, rules.causal
            )
            self._check_room(given.size.rows, given.least_row_tokens, given.least_tokens)
            return plan_on_device(plan, given, self._capacity, gpu)

        batch = check_host_batch(block_table, seq_lens, query_lens, geometry, rules)
        _, lengths, counts = batch
        tokens = len(counts) if query_lens is None else int(counts.sum())
        self._check_room(len(lengths), largest(lengths), tokens)
        return plan_on_host(plan, batch, gpu)

    def _check_room(self, *sizes: int) -> None:
        if all(map(le, sizes, self._capacity)):
            return
        words = (
            ("rows", "max_rows"),
            ("tokens in its longest row", "max_seq_len"),
            ("queries", "max_query_tokens"),
        )
        for size, room, (what, name) in zip(sizes, self._capacity, words, strict=True):
            if size > room:
                raise ValueError(
                    f"the batch has {size:,} {what}, but this Planner's {name} is {room:,}"
                )


def blank_plan(
    recipe: Recipe, capacity: Capacity, gpu: Gpu | None, devices: tuple[torch.device, ...]
) -> Plan:
    """A plan with a fixed layout, for the two functions below to fill."""
    layout = fixed_layout(recipe, capacity, gpu)
    check_plan_size(layout.words, f"{capacity.rows:,} rows of up to {capacity.row_tokens:,} tokens")
    buffer = torch.empty(layout.words, dtype=torch.int32, device=devices[0])
    return Plan(recipe, layout, buffer, devices)


def plan_on_host(plan: Plan, batch: HostBatch, gpu: Gpu | None) -> Plan:
    geometry, rules, shape = plan._recipe
    draft = draft_plan(batch, list_offers(geometry, rules, gpu, shape), plan._layout)
    staging = stage(torch.from_numpy(draft.words), plan._devices[0])
    plan._buffer[: len(draft.words)].copy_(staging, non_blocking=True)
    plan._describe(draft.layout, draft.stats)
    return plan


def plan_on_device(plan: Plan, batch: DeviceBatch, capacity: Capacity, gpu: Gpu) -> Plan:
    from kvgrove.attn import device_planning  # which imports Triton

    device_planning.write_plan(plan._buffer, batch, plan._recipe, plan._layout, capacity, gpu)
    plan._describe(plan._layout._replace(least_tokens=batch.least_tokens, max_block=-1), None)
    return plan


def gpu_for(device: torch.device) -> Gpu | None:
    """The GPU to plan for, or None for the twin."""
    return describe_gpu(device) if device_type(device) == "cuda" or uses_triton(device) else None


def _fixed_recipe(geometry: Geometry, rules: Rules, capacity: Capacity, gpu: Gpu | None) -> Recipe:
    """Before any batch is known, the wide shape is the safe one."""
    shape = tile_shapes(geometry, rules, gpu)[0] if gpu else twin_shape(rules)
    recipe = Recipe(geometry, rules, shape)
    if gpu and shape.hopper and fixed_layout(recipe, capacity, gpu).words > MAX_PLAN_WORDS:
        portable = _fixed_recipe(geometry, rules, capacity, gpu._replace(hopper=False))
        if portable.shape.step_tokens > shape.step_tokens:  # and so it needs fewer steps
            return portable
    return recipe
