"""The attention kernel: one program walks one item's steps for one KV head.

A program's matrix has LANES query vectors: GROUP heads of the tile's first row, then of its
second, and so on. Softmax is online and in base 2.
"""

import triton
import triton.language as tl

from kvgrove.attn import schedule, tiles
from kvgrove.attn.kernels.common import (
    LN_2,
    LOWEST,
    await_inputs,
    dot,
    normalize,
    vectors,
)
from kvgrove.runtime.kernels import narrow

ITEM_FIRST_STEP = tl.constexpr(schedule.ITEM_FIRST_STEP)
ITEM_STEPS = tl.constexpr(schedule.ITEM_STEPS)
ITEM_DIRECTION = tl.constexpr(schedule.ITEM_DIRECTION)
ITEM_TILE_ROW = tl.constexpr(schedule.ITEM_TILE_ROW)
ITEM_START = tl.constexpr(schedule.ITEM_START)
ITEM_STOP = tl.constexpr(schedule.ITEM_STOP)
ITEM_SLOT = tl.constexpr(schedule.ITEM_SLOT)
ITEM_WIDTH = tl.constexpr(schedule.ITEM_WIDTH)
STEP_MASK = tl.constexpr(tiles.STEP_MASK)
STEP_POSITION = tl.constexpr(tiles.STEP_POSITION)
STEP_BLOCKS = tl.constexpr(tiles.STEP_BLOCKS)


@triton.jit(do_not_specialize=["steps_at", "rows_at"])
def attend_items(
    q_ptr: tl.tensor,  # [rows, q_heads, head_dim]
    k_ptr: tl.tensor,  # [blocks, block_size, kv_heads, head_dim]
    v_ptr: tl.tensor,  # like k
    out_ptr: tl.tensor,  # like q
    lse_ptr: tl.tensor,  # [rows, q_heads] float32, or None
    partial_ptr: tl.tensor,  # [slots, slot_width] float32: every head's output, then their LSEs
    plan_ptr: tl.tensor,  # int32: the items, and at the two offsets the steps and the sorted rows
    steps_at: tl.int32,
    rows_at: tl.int32,
    scale: tl.float32,  # positive, with log2(e) folded in
    q_strides: tl.tuple,
    out_strides: tl.tuple,
    C: tl.constexpr,  # a launch.Constants
) -> None:
    item = plan_ptr + tl.program_id(0) // C.programs_per_item * ITEM_WIDTH
    start, stop = tl.load(item + ITEM_START), tl.load(item + ITEM_STOP)
    inputs = (q_ptr, q_strides, k_ptr, v_ptr, scale)
    outputs = (out_ptr, out_strides, lse_ptr, partial_ptr)
    work = (item, plan_ptr + steps_at, plan_ptr + rows_at)

    out, lse = _attend(inputs, work, start, stop, C, ALONE=False)
    if tl.sum(tl.sum(out * 0.0, 1)) == 0:
        _store(outputs, work, out, lse, start, stop, C)
    else:
        # Rows share a matrix product, and 0 x NaN is NaN. So once anything is not finite, each row
        # is done again, alone with its own tokens. A healthy row gets the bits it would have had.
        for row in range(start, stop):
            out, lse = _attend(inputs, work, row, row + 1, C, ALONE=True)
            _store(outputs, work, out, lse, row, row + 1, C)


@triton.jit
def _lanes(start: tl.tensor, stop: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Each lane's row in the tile, its query head, and whether rows start:stop use it. [lanes]"""
    lane = tl.arange(0, C.lanes)
    program = tl.program_id(0) % C.programs_per_item
    row = lane // C.lanes_per_row
    member = program % C.programs_per_group * C.lanes_per_row + lane % C.lanes_per_row
    head = program // C.programs_per_group * C.group + member
    used = (row >= start) & (row < stop)
    if C.programs_per_group > 1:
        used &= member < C.group
    return row, head, used


@triton.jit
def _attend(
    inputs: tl.tuple,
    work: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    C: tl.constexpr,
    ALONE: tl.constexpr,
) -> tl.tuple:
    """The output [lanes, dim] and LSE [lanes] of rows start:stop, over the item's steps."""
    q_ptr, q_strides, k_ptr, v_ptr, scale = inputs
    item, steps_ptr, rows_ptr = work
    row, head, used = _lanes(start, stop, C)
    source = tl.load(rows_ptr + tl.load(item + ITEM_TILE_ROW) + row, mask=used, other=0)
    step = steps_ptr + tl.load(item + ITEM_FIRST_STEP) * C.step_width
    steps = tl.load(item + ITEM_STEPS)
    advance = tl.load(item + ITEM_DIRECTION) * C.step_width
    next_mask, next_position, next_block = _read_step(step, C)
    await_inputs(C.overlap)

    q_at, q_mask = vectors(q_ptr, source, head, used, C, *q_strides)
    q = tl.load(q_at, mask=q_mask, other=0.0)  # [lanes, dim]
    kv_head = tl.program_id(0) % C.programs_per_item // C.programs_per_group
    peak = tl.full([C.lanes], LOWEST, tl.float32)
    total = tl.full([C.lanes], 0.0, tl.float32)
    acc = tl.full([C.lanes, C.padded_dim], 0.0, tl.float32)

    for index in tl.range(1, steps + 1, num_stages=1 if ALONE else C.stages):
        # A step is read one turn ahead, and not touched until the next. Triton then leaves those
        # loads out of its pipeline, and gives all the stages to K and V.
        mask, position, block = next_mask, next_position, next_block
        next_step = step + tl.minimum(index, steps - 1) * advance
        next_mask, next_position, next_block = _read_step(next_step, C)

        first, last, tokens = mask & 255, mask >> 8 & 255, mask >> 16
        if ALONE:
            tokens = tl.where((first <= start) & (start < last), tokens, 0)
        live = tl.arange(0, C.step_tokens) < tokens
        k = _load_cache(k_ptr, tl.constexpr(C.k_strides), block, position, kv_head, live, C)
        v = _load_cache(v_ptr, tl.constexpr(C.v_strides), block, position, kv_head, live, C)

        scores = tl.where(live[None, :], dot(q, k.T, None), -float("inf"))  # [lanes, step_tokens]
        # A lane sees all of a step or none of it, so its mask is one term in the exponent.
        sees = (first <= row) & (row < last)
        new_peak = tl.where(sees, tl.maximum(peak, tl.max(scores, 1) * scale), peak)
        weights = tl.exp2(scores * scale - tl.where(sees, new_peak, float("inf"))[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        acc = dot(narrow(weights, v.dtype), v, acc * decay[:, None])
        peak = new_peak
    return normalize(acc, peak, total)


@triton.jit
def _read_step(step: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A step's mask, its position, and its tokens' block: one for all of them, or one each."""
    span = 0 if C.span_tokens == C.step_tokens else tl.arange(0, C.step_tokens) // C.span_tokens
    block = tl.load(step + STEP_BLOCKS + span)
    return tl.load(step + STEP_MASK), tl.load(step + STEP_POSITION), block


@triton.jit
def _load_cache(
    cache_ptr: tl.tensor,
    strides: tl.constexpr,
    block: tl.tensor,
    position: tl.tensor,
    kv_head: tl.tensor,
    live: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """A step's keys or values, [step_tokens, dim]. Tokens that are not `live` are 0."""
    token = tl.arange(0, C.step_tokens)
    if C.step_tokens % C.block_size == 0:
        token %= C.block_size
    elif C.block_size % C.step_tokens == 0:
        cache_ptr += (position % C.block_size).to(tl.int64) * strides[1]
    else:
        token = (position + token) % C.block_size
    cache_ptr += kv_head.to(tl.int64) * strides[2]
    at, mask = vectors(cache_ptr, block, token, live, C, strides[0], strides[1], strides[3])
    return tl.load(at, mask=mask, other=0.0)


@triton.jit
def _store(
    outputs: tl.tuple,
    work: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Write the results of rows start:stop: to their slots, or to the output if final."""
    out_ptr, out_strides, lse_ptr, partial_ptr = outputs
    item, _, rows_ptr = work
    row, head, used = _lanes(start, stop, C)
    slot = tl.load(item + ITEM_SLOT)
    if slot >= 0:
        partial_ptr += (slot - tl.load(item + ITEM_START)).to(tl.int64) * C.slot_width
        slot_at, slot_mask = vectors(partial_ptr, row, head, used, C, C.slot_width, C.head_dim, 1)
        tl.store(slot_at, out, mask=slot_mask)
        tl.store(partial_ptr + row * C.slot_width + C.q_heads * C.head_dim + head, lse, mask=used)
    else:
        target = tl.load(rows_ptr + tl.load(item + ITEM_TILE_ROW) + row, mask=used, other=0)
        out_at, out_mask = vectors(out_ptr, target, head, used, C, *out_strides)
        tl.store(out_at, narrow(out, out_ptr.dtype.element_ty), mask=out_mask)
        if lse_ptr is not None:
            tl.store(lse_ptr + target.to(tl.int64) * C.q_heads + head, lse * LN_2, mask=used)
