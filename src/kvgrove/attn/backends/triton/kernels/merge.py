"""Kernels that combine attention over separate sets of keys into attention over them all."""

import triton
import triton.language as tl

from kvgrove.attn.backends.triton.kernels.common import (
    padded_dim,
    store_output,
    vector_ptrs,
)
from kvgrove.attn.backends.triton.kernels.softmax import (
    LN_2,
    LOWEST,
    empty_state,
    finalize,
    merge_state,
)
from kvgrove.attn.plan.fields import (
    HEADER_TOKENS,
    MERGE_COUNT,
    MERGE_FIRST,
    MERGE_TOKEN,
    MERGE_WIDTH,
)
from kvgrove.runtime.kernels import griddep_wait, narrow


@triton.jit(
    do_not_specialize=[
        *("merges_at", "sources_at", "merges"),
        *("tokens", "lse_stride", "v_scale_stride"),
    ],
    do_not_specialize_on_alignment=["lse_ptr", "sinks_ptr", "v_scales_ptr"],
)
def merge_partials(
    partial_ptr: tl.tensor,  # [partials, partial_width] float32: see `tables.partial_width`
    out_ptr: tl.tensor,  # [tokens, q_heads, v_dim]
    lse_ptr: tl.tensor,  # [tokens, q_heads] float32
    sinks_ptr: tl.tensor,  # [q_heads], or None
    v_scales_ptr: tl.tensor,  # float32: see `load_scale`
    plan_ptr: tl.tensor,  # int32: see `tables`
    merges_at: tl.int32,
    sources_at: tl.int32,
    merges: tl.int32,
    tokens: tl.int32,
    lse_stride: tl.int32,  # 0 if no LSE is wanted
    v_scale_stride: tl.int32,
    v_scale: tl.float32,
    out_strides: tl.tuple,
    C: tl.constexpr,  # a launch.MergeConstants
    HEADS: tl.constexpr,  # that one CTA merges
    UNROLL: tl.constexpr,  # partials loaded at once
) -> None:
    """One CTA finishes a few heads of one query; of more, if the batch has more than q.

    The CTAs also clear the outputs of tokens that q has and the batch has not.
    """
    first_spare = tl.load(plan_ptr + HEADER_TOKENS) + tl.program_id(0)
    v_scales = (v_scales_ptr, v_scale_stride, v_scale)
    outputs = (out_ptr, out_strides, lse_ptr, lse_stride, tokens, sinks_ptr, v_scales)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    valid = head < C.q_heads

    index = tl.program_id(0)
    merge = _read_merge(plan_ptr + merges_at, index, merges)
    while merge[0] >= 0:
        token, first, count = merge
        index += tl.num_programs(0)
        merge = _read_merge(plan_ptr + merges_at, index, merges)
        state = _fold(partial_ptr, plan_ptr + sources_at + first, count, head, C, HEADS, UNROLL)
        griddep_wait(C.overlap)
        store_output(outputs, token, head, valid, state, C)
    griddep_wait(C.overlap)
    for spare in range(first_spare, tokens, tl.num_programs(0)):
        empty = empty_state(HEADS, padded_dim(C.v_dim))
        store_output(outputs, spare + head * 0, head, valid, empty, C)


@triton.jit
def _read_merge(merges_ptr: tl.tensor, index: tl.tensor, merges: tl.tensor) -> tl.tuple:
    entry, valid = merges_ptr + index * MERGE_WIDTH, index < merges
    token = tl.load(entry + MERGE_TOKEN, mask=valid, other=-1)
    return token, tl.load(entry + MERGE_FIRST, mask=valid), tl.load(entry + MERGE_COUNT, mask=valid)


@triton.jit
def _fold(
    partial_ptr: tl.tensor,
    sources: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    C: tl.constexpr,
    HEADS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """The softmax state of the listed partials, taken in their order."""
    valid = head < C.q_heads
    state = empty_state(HEADS, padded_dim(C.v_dim))
    head_at, head_mask = vector_ptrs(partial_ptr, head, head, valid, C.v_dim, 0, C.v_dim, 1)
    max_at = partial_ptr + C.q_heads * C.v_dim + head
    for done in range(0, count, UNROLL):
        # The inner loops are unrolled, so that all their loads are in flight together.
        partials = ()  # type: tl.tuple
        for i in tl.static_range(UNROLL):
            partials += (tl.load(sources + done + i, mask=done + i < count, other=-1),)
        griddep_wait(C.overlap)
        states = ()  # type: tl.tuple
        for i in tl.static_range(UNROLL):
            at = partials[i].to(tl.int64) * C.partial_width
            listed = partials[i].broadcast_to(HEADS) >= 0
            row_max = tl.load(max_at + at, mask=listed & valid, other=-float("inf"))
            row_sum = tl.load(max_at + C.q_heads + at, mask=listed & valid, other=0.0)
            acc = tl.load(head_at + at, mask=listed[:, None] & head_mask, other=0.0)
            states += ((row_max, row_sum, acc),)
        for i in tl.static_range(UNROLL):
            state = merge_state(state, states[i])
    return state


@triton.jit(
    do_not_specialize=["count", "a_row_stride", "a_head_stride", "b_row_stride", "b_head_stride"],
    do_not_specialize_on_alignment=["lse_a_ptr", "lse_b_ptr"],
)
def merge_pairs(
    out_a_ptr: tl.tensor,  # [rows, heads, head_dim]
    lse_a_ptr: tl.tensor,  # [rows, heads] float32, natural log
    out_b_ptr: tl.tensor,
    lse_b_ptr: tl.tensor,
    out_ptr: tl.tensor,  # like out_a, and dense
    lse_ptr: tl.tensor,  # like lse_a, and dense
    count: tl.int64,  # rows x heads
    a_row_stride: tl.int64,  # of the LSEs
    a_head_stride: tl.int64,
    b_row_stride: tl.int64,
    b_head_stride: tl.int64,
    a_strides: tl.tuple,  # of the outputs
    b_strides: tl.tuple,
    C: tl.constexpr,  # a launch.PairConstants
) -> None:
    """One CTA merges a few (row, head) vectors of two results."""
    index = tl.program_id(0).to(tl.int64) * C.vectors + tl.arange(0, C.vectors)
    row, head, valid = index // C.heads, index % C.heads, index < count
    lse_a = tl.load(lse_a_ptr + row * a_row_stride + head * a_head_stride, mask=valid, other=0.0)
    lse_b = tl.load(lse_b_ptr + row * b_row_stride + head * b_head_stride, mask=valid, other=0.0)

    # An infinite LSE marks an empty result, whose output is not even read.
    has_a, has_b = tl.abs(lse_a) != float("inf"), tl.abs(lse_b) != float("inf")
    lse_a, lse_b = tl.where(has_a, lse_a, -float("inf")), tl.where(has_b, lse_b, -float("inf"))
    a_at, a_mask = vector_ptrs(out_a_ptr, row, head, valid & has_a, C.head_dim, *a_strides)
    b_at, b_mask = vector_ptrs(out_b_ptr, row, head, valid & has_b, C.head_dim, *b_strides)
    out_a = tl.load(a_at, mask=a_mask, other=0.0).to(tl.float32)  # [vectors, dim]
    out_b = tl.load(b_at, mask=b_mask, other=0.0).to(tl.float32)

    row_max = tl.maximum(tl.maximum(lse_a, lse_b), LOWEST)
    factor_a, factor_b = tl.exp(lse_a - row_max), tl.exp(lse_b - row_max)
    acc = factor_a[:, None] * out_a + factor_b[:, None] * out_b
    out, log2_sum = finalize((0.0, factor_a + factor_b, acc), None, 1.0)
    out_at, out_mask = vector_ptrs(out_ptr, index, index, valid, C.head_dim, 0, C.head_dim, 1)
    tl.store(out_at, narrow(out, out_ptr.dtype.element_ty), mask=out_mask)
    tl.store(lse_ptr + index, row_max + log2_sum * LN_2, mask=valid)
