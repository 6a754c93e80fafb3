"""MLA on Hopper, in Gluon: `attend_items` with its copies and products scheduled by hand.

Shared memory holds the queries and just two turns of keys. Triton's own pipeline then starts a
copy only when it is about to be needed; here it runs beside the whole turn before. A turn is two
steps. Each of two groups of warps scores one of them, and sums half of the output's width.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from kvgrove.attn.kernels.attend import COMPILE_ONCE
from kvgrove.attn.kernels.common import await_inputs
from kvgrove.attn.kernels.fields import (
    HEADER_WIDTH,
    ITEM_DIRECTION,
    ITEM_FIRST_STEP,
    ITEM_NEXT,
    ITEM_QUERY,
    ITEM_SLOT,
    ITEM_START,
    ITEM_STEPS,
    ITEM_STOP,
    ITEM_WIDTH,
    QUERY_START,
    QUERY_STOP,
    QUERY_TOKEN,
    QUERY_WIDTH,
    STEP_BLOCKS,
    STEP_MASK,
    STEP_POSITION,
)
from kvgrove.attn.kernels.softmax import LN_2, LOG2_E, LOWEST, conclude, tanh

TURN = gl.constexpr(64)  # tokens
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
STORES = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 2], [1, 0]))  # 16 bytes of float32
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))

# Their names differ between versions.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit(**COMPILE_ONCE)
def attend_latent(
    q_ptr: gl.tensor,  # all as for `attend_items`
    k_ptr: gl.tensor,
    v_ptr: gl.tensor,
    q_pe_ptr: gl.tensor,
    k_pe_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    partial_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    k_scales_ptr: gl.tensor,
    v_scales_ptr: gl.tensor,
    plan_ptr: gl.tensor,
    queries_at: gl.int32,
    steps_at: gl.int32,
    tokens: gl.int32,
    blocks: gl.int32,
    lse_stride: gl.int32,
    k_scale_stride: gl.int32,
    v_scale_stride: gl.int32,
    k_scale: gl.float32,
    v_scale: gl.float32,
    scale: gl.float32,
    softcap: gl.float32,
    q_strides: gl.tuple,
    q_pe_strides: gl.tuple,
    out_strides: gl.tuple,
    C: gl.constexpr,
) -> None:
    queries = (q_ptr, q_strides, q_pe_ptr, q_pe_strides, tokens)
    inputs = (queries, (k_ptr, k_pe_ptr, blocks), scale, softcap)
    outputs = (out_ptr, out_strides, lse_ptr, lse_stride, tokens, sinks_ptr, partial_ptr)
    index = gl.program_id(0) // C.programs_per_item
    while tl.condition(index >= 0, disable_licm=True):
        item = plan_ptr + HEADER_WIDTH + index * ITEM_WIDTH
        start, stop = gl.load(item + ITEM_START), gl.load(item + ITEM_STOP)
        band = plan_ptr + queries_at + gl.load(item + ITEM_QUERY) * QUERY_WIDTH
        work = (item, band, plan_ptr + steps_at)
        index = gl.load(item + ITEM_NEXT)
        state = _attend(inputs, work, start, stop, C, ALONE=False)
        if gl.sum(gl.sum(state[2], 1), 0) * 0.0 == 0:
            _store(outputs, work, state, start, stop, C)
        else:
            for query in range(start, stop):
                state = _attend(inputs, work, query, query + 1, C, ALONE=True)
                _store(outputs, work, state, query, query + 1, C)


@gluon.jit
def _lanes(start: gl.tensor, stop: gl.tensor, LAYOUT: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """Each lane's query in the band, its head, and whether queries start:stop use it. [lanes]"""
    lane = gl.arange(0, C.lanes, gl.SliceLayout(1, LAYOUT))
    query = lane // C.lanes_per_query
    head = gl.program_id(0) % C.programs_per_item * C.lanes_per_query + lane % C.lanes_per_query
    return query, head, (query >= start) & (query < stop) & (head < C.q_heads)


@gluon.jit
def _attend(
    inputs: gl.tuple,
    work: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    C: gl.constexpr,
    ALONE: gl.constexpr,
) -> gl.tuple:
    """The softmax state of queries start:stop, over the item's steps."""
    queries, caches, scale, softcap = inputs
    item, band, steps_ptr = work
    steps = gl.load(item + ITEM_STEPS)
    first_step = steps_ptr + gl.load(item + ITEM_FIRST_STEP) * C.step_width
    walk = (first_step, gl.load(item + ITEM_DIRECTION) * C.step_width, steps)
    query, _, used = _lanes(start, stop, SCORES, C)
    key_start = gl.load(band + query * QUERY_WIDTH + QUERY_START, mask=used, other=0)[:, None]
    key_stop = gl.load(band + query * QUERY_WIDTH + QUERY_STOP, mask=used, other=0)[:, None]
    inner_scale = scale / softcap
    scale = (softcap if C.capped else scale) * LOG2_E

    DTYPE: gl.constexpr = queries[0].dtype.element_ty
    q = gl.allocate_shared_memory(DTYPE, [C.lanes, C.k_dim], SHARED)
    q_pe = gl.allocate_shared_memory(DTYPE, [C.lanes, C.pe_dim], SHARED)
    keys = gl.allocate_shared_memory(DTYPE, [2, TURN, C.k_dim], SHARED)
    keys_pe = gl.allocate_shared_memory(DTYPE, [2, TURN, C.pe_dim], SHARED)

    places = _find_keys(walk, 0, band, start, C, ALONE)
    _copy_queries(q, q_pe, queries, band, start, stop, C)
    _copy_keys(keys.index(0), keys_pe.index(0), caches, places, C)
    places = _find_keys(walk, 2, band, start, C, ALONE)

    peak = gl.full([C.lanes], LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
    totals = gl.full([C.lanes, TURN], 0.0, gl.float32, SCORES)  # added up only at the end
    acc = gl.full([C.lanes, C.k_dim], 0.0, gl.float32, SUMS)
    for done in range(0, steps, 2):
        here = done // 2 % 2
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        barrier()
        _copy_keys(keys.index(1 - here), keys_pe.index(1 - here), caches, places, C)
        k, k_pe = keys.index(here), keys_pe.index(here)
        scores = gl.full([C.lanes, TURN], 0.0, gl.float32, SCORES)
        scores = hopper.warpgroup_mma(q, k.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = hopper.warpgroup_mma(q_pe, k_pe.permute((1, 0)), scores, is_async=True)
        places = _find_keys(walk, done + 4, band, start, C, ALONE)
        first, last, position = _describe_keys(walk, done, C)
        scores = hopper.warpgroup_mma_wait(0, deps=[scores])

        if C.capped:
            scores = tanh(scores * inner_scale)
        visible = (first <= query[:, None]) & (query[:, None] < last) & (position < key_stop)
        if C.windowed:
            visible &= position >= key_start
        scores = gl.where(visible, scores, -float("inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
        weights = gl.exp2(scores * scale - new_peak[:, None])
        decay = gl.exp2(peak - new_peak)
        peak, totals = new_peak, totals * decay[:, None] + weights
        weights = gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, SUMS, 2))
        acc *= _by_sums(decay)[:, None]
        running = hopper.warpgroup_mma(weights, k, acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, deps=[running])
    async_copy.wait_group(0)
    barrier()
    for buffer in gl.static_range(4):  # copies may have been writing to them until now
        (q, q_pe, keys, keys_pe)[buffer]._keep_alive()
    return _by_sums(peak), _by_sums(gl.sum(totals, 1)), acc


@gluon.jit
def _by_sums(per_lane: gl.tensor) -> gl.tensor:
    return gl.convert_layout(per_lane, gl.SliceLayout(1, SUMS), assert_trivial=True)


@gluon.jit
def _find_keys(
    walk: gl.tuple,
    done: gl.tensor,
    band: gl.tensor,
    query: gl.tensor,
    C: gl.constexpr,
    ALONE: gl.constexpr,
) -> gl.tuple:
    """Each token's step mask, step position and block, for the turn after `done` steps. [TURN]"""
    first_step, advance, steps = walk
    token = gl.arange(0, TURN, gl.SliceLayout(1, COPIES))
    index = done + token // C.step_tokens
    step, real = first_step + index * advance, index < steps
    mask = gl.load(step + STEP_MASK, mask=real, other=0)
    position = gl.load(step + STEP_POSITION, mask=real, other=0)
    block = gl.load(step + STEP_BLOCKS + token % C.step_tokens // C.span_tokens, mask=real, other=0)
    if ALONE:  # a mask that loads just the keys that `query` sees
        skip = gl.load(band + query * QUERY_WIDTH + QUERY_START) - position
        count = gl.load(band + query * QUERY_WIDTH + QUERY_STOP) - position
        skip = gl.minimum(gl.maximum(skip, 0), C.step_tokens)
        count = gl.minimum(gl.maximum(count, 0), C.step_tokens)
        sees = ((mask & 255) <= query) & (query < (mask >> 8 & 255))
        mask = gl.where(sees, count << 16 | skip << 24, 0)
    return mask, position, block


@gluon.jit
def _describe_keys(walk: gl.tuple, done: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The queries first:last whose rows have each token of a turn, and its position. [1, TURN]"""
    first_step, advance, steps = walk
    token = gl.arange(0, TURN, gl.SliceLayout(0, SCORES))
    step, paired, early = first_step + done * advance, done + 1 < steps, token < C.step_tokens
    later_mask = gl.load(step + advance + STEP_MASK, mask=paired, other=0)
    later_position = gl.load(step + advance + STEP_POSITION, mask=paired, other=0) - C.step_tokens
    mask = gl.where(early, gl.load(step + STEP_MASK), later_mask)[None, :]
    position = gl.where(early, gl.load(step + STEP_POSITION), later_position) + token
    return mask & 255, mask >> 8 & 255, position[None, :]


@gluon.jit
def _copy_queries(
    q: gl.shared_memory_descriptor,
    q_pe: gl.shared_memory_descriptor,
    queries: gl.tuple,
    band: gl.tensor,
    start: gl.tensor,
    stop: gl.tensor,
    C: gl.constexpr,
) -> None:
    q_ptr, strides, pe_ptr, pe_strides, tokens = queries
    query, head, used = _lanes(start, stop, COPIES, C)
    source = gl.load(band + query * QUERY_WIDTH + QUERY_TOKEN, mask=used, other=0)
    await_inputs(C.overlap)
    used &= source < tokens
    source, head = source.to(gl.int64), head.to(gl.int64)
    _copy_rows(q, q_ptr + source * strides[0] + head * strides[1], used)
    _copy_rows(q_pe, pe_ptr + source * pe_strides[0] + head * pe_strides[1], used)


@gluon.jit
def _copy_keys(
    k: gl.shared_memory_descriptor,
    k_pe: gl.shared_memory_descriptor,
    caches: gl.tuple,
    places: gl.tuple,
    C: gl.constexpr,
) -> None:
    k_ptr, pe_ptr, blocks = caches
    mask, position, block = places
    token = gl.arange(0, TURN, gl.SliceLayout(1, COPIES)) % C.step_tokens
    live = (token >= mask >> 24) & (token < (mask >> 16 & 255)) & (block >= 0) & (block < blocks)
    block, offset = block.to(gl.int64), ((position + token) % C.block_size).to(gl.int64)
    _copy_rows(k, k_ptr + (block * C.k_strides[0] + offset * C.k_strides[1]), live)
    _copy_rows(k_pe, pe_ptr + (block * C.pe_strides[0] + offset * C.pe_strides[1]), live)
    async_copy.commit_group()


@gluon.jit
def _copy_rows(target: gl.shared_memory_descriptor, rows: gl.tensor, used: gl.tensor) -> None:
    """Start copying from the pointers `rows`. Those not used become 0."""
    column = gl.arange(0, target.shape[1], gl.SliceLayout(0, COPIES))
    start_copy(target, rows[:, None] + column[None, :], used[:, None])


@gluon.jit
def _store(
    outputs: gl.tuple,
    work: gl.tuple,
    state: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    C: gl.constexpr,
) -> None:
    """Write the results of queries start:stop: to their slots, or to the output if final."""
    out_ptr, strides, lse_ptr, lse_stride, tokens, sinks_ptr, partial_ptr = outputs
    item, band, _ = work
    query, head, used = _lanes(start, stop, STORES, C)
    column = gl.arange(0, C.v_dim, gl.SliceLayout(0, STORES))[None, :]
    peak = gl.convert_layout(state[0], gl.SliceLayout(1, STORES))
    total = gl.convert_layout(state[1], gl.SliceLayout(1, STORES))
    acc = gl.convert_layout(state[2], STORES)
    slot = gl.load(item + ITEM_SLOT)
    if slot >= 0:
        slots = (
            partial_ptr + (slot - gl.load(item + ITEM_START) + query).to(gl.int64) * C.slot_width
        )
        gl.store((slots + head * C.v_dim)[:, None] + column, acc, mask=used[:, None])
        gl.store(slots + C.q_heads * C.v_dim + head, peak, mask=used)
        gl.store(slots + C.q_heads * (C.v_dim + 1) + head, total, mask=used)
    else:
        sink = None if sinks_ptr is None else gl.load(sinks_ptr + head, mask=used, other=0.0)
        out, lse = conclude((peak, total, acc), sink, 1.0)
        target = gl.load(band + query * QUERY_WIDTH + QUERY_TOKEN, mask=used, other=0).to(gl.int64)
        used &= target < tokens
        rows = out_ptr + target * strides[0] + head.to(gl.int64) * strides[1]
        gl.store(rows[:, None] + column, out.to(out_ptr.dtype.element_ty), mask=used[:, None])
        gl.store(lse_ptr + target * lse_stride + head, lse * LN_2, mask=used & (lse_stride > 0))
