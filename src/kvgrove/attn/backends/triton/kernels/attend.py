"""The attention kernel: one CTA runs a work item, or a work list, for one KV head.

Q has `block_m` rows: the GQA group of the tile's first query, then of its second, and so on. MLA
has no V, as the keys serve for it, and its queries and keys have a second, rotary part. A query
tile that was cut for Hopper's kernel has too many rows, and is run in slices.
"""

import triton
import triton.language as tl

from kvgrove.attn.backends.triton.kernels.common import (
    dot,
    load_scale,
    padded_dim,
    store_output,
    vector_ptrs,
)
from kvgrove.attn.backends.triton.kernels.loads import load_cache, read_kv_tile
from kvgrove.attn.backends.triton.kernels.softmax import (
    LOG2_E,
    LOWEST,
    empty_state,
    merge_state,
    tanh,
)
from kvgrove.attn.plan.fields import (
    HEADER_WIDTH,
    ITEM_DIRECTION,
    ITEM_FIRST_KV_TILE,
    ITEM_KV_TILES,
    ITEM_NEXT,
    ITEM_PARTIAL,
    ITEM_QUERY,
    ITEM_START,
    ITEM_STOP,
    ITEM_WIDTH,
    QUERY_START,
    QUERY_STOP,
    QUERY_TOKEN,
    QUERY_WIDTH,
    SEGMENT_BITS,
)
from kvgrove.runtime.kernels import INTERPRETED, griddep_wait, narrow

# What no binary may depend on.
COMPILE_ONCE = {
    "do_not_specialize": [
        *("queries_at", "kv_tiles_at", "tokens", "blocks"),
        *("lse_stride", "k_scale_stride", "v_scale_stride"),
    ],
    "do_not_specialize_on_alignment": ["lse_ptr", "sinks_ptr", "k_scales_ptr", "v_scales_ptr"],
}


@triton.jit(**COMPILE_ONCE)
def attend_items(
    q_ptr: tl.tensor,  # [tokens, q_heads, k_dim]
    k_ptr: tl.tensor,  # [blocks, block_size, kv_heads, k_dim]
    v_ptr: tl.tensor,  # [blocks, block_size, kv_heads, v_dim], or None
    q_pe_ptr: tl.tensor,  # [tokens, q_heads, pe_dim], or None
    k_pe_ptr: tl.tensor,  # [blocks, block_size, 1, pe_dim], or None
    out_ptr: tl.tensor,  # [tokens, q_heads, v_dim]
    lse_ptr: tl.tensor,  # [tokens, q_heads] float32
    partial_ptr: tl.tensor,  # [partials, partial_width] float32: see `tables.partial_width`
    sinks_ptr: tl.tensor,  # [q_heads], or None
    k_scales_ptr: tl.tensor,  # float32: see `load_scale`
    v_scales_ptr: tl.tensor,
    plan_ptr: tl.tensor,  # int32: see `tables`
    queries_at: tl.int32,
    kv_tiles_at: tl.int32,
    tokens: tl.int32,
    blocks: tl.int32,
    lse_stride: tl.int32,  # 0 if no LSE is wanted
    k_scale_stride: tl.int32,
    v_scale_stride: tl.int32,
    k_scale: tl.float32,
    v_scale: tl.float32,
    scale: tl.float32,  # positive
    softcap: tl.float32,
    q_strides: tl.tuple,
    q_pe_strides: tl.tuple,
    out_strides: tl.tuple,
    C: tl.constexpr,  # a launch.Constants
) -> None:
    queries = (q_ptr, q_strides, q_pe_ptr, q_pe_strides, tokens)
    caches = (k_ptr, v_ptr, k_pe_ptr, blocks)
    inputs = (queries, caches, (scale, softcap, (k_scales_ptr, k_scale_stride, k_scale)))
    v_scales = (v_scales_ptr, v_scale_stride, v_scale)
    outputs = (out_ptr, out_strides, lse_ptr, lse_stride, tokens, sinks_ptr, v_scales)

    tables = (plan_ptr + queries_at, plan_ptr + kv_tiles_at)
    index = tl.program_id(0) // C.ctas_per_item
    if C.fixed:
        # Addresses hoisted out of this loop would only be spilled.
        while index >= 0 if INTERPRETED else tl.condition(index >= 0, disable_licm=True):
            item = plan_ptr + HEADER_WIDTH + index * ITEM_WIDTH
            index = tl.load(item + ITEM_NEXT)
            if tl.load(item + ITEM_STOP) == 0:  # a worker that a small batch leaves idle
                griddep_wait(C.overlap)
            else:
                _run_item(inputs, outputs, partial_ptr, tables, item, C)
    else:
        item = plan_ptr + HEADER_WIDTH + index * ITEM_WIDTH
        _run_item(inputs, outputs, partial_ptr, tables, item, C)


@triton.jit
def _run_item(
    inputs: tl.tuple,
    outputs: tl.tuple,
    partial_ptr: tl.tensor,
    tables: tl.tuple,
    item: tl.tensor,
    C: tl.constexpr,
) -> None:
    start, stop = tl.load(item + ITEM_START), tl.load(item + ITEM_STOP)
    if C.sliced:
        first_m = tl.program_id(1) * C.block_m
        start = tl.maximum(start, first_m // C.heads_per_cta)
        stop = tl.minimum(stop, (first_m + C.block_m - 1) // C.heads_per_cta + 1)
    work = (item, tables[0] + tl.load(item + ITEM_QUERY) * QUERY_WIDTH, tables[1])
    state = _attend(inputs, work, start, stop, C, RETRY=False)
    if tl.sum(tl.sum(state[2], 1), 0) * 0.0 == 0:
        _store(outputs, partial_ptr, work, state, start, stop, C)
    else:
        # Queries share an MMA, and 0 x NaN is NaN. So once anything is not finite, each is retried
        # alone, with only its own keys. A healthy one gets the bits that it would have had.
        for query in range(start, stop):
            state = _attend(inputs, work, query, query + 1, C, RETRY=True)
            _store(outputs, partial_ptr, work, state, query, query + 1, C)


@triton.jit
def _q_rows(start: tl.tensor, stop: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For each row of Q, [block_m]: its query, its head, and whether it is one of start:stop."""
    m = tl.arange(0, C.block_m)
    if C.sliced:
        m += tl.program_id(1) * C.block_m
    cta = tl.program_id(0) % C.ctas_per_item
    query = m // C.heads_per_cta
    member = cta % C.ctas_per_group * C.heads_per_cta + m % C.heads_per_cta
    head = cta // C.ctas_per_group * C.group + member
    valid = (query >= start) & (query < stop)
    if C.ctas_per_group > 1:
        valid &= member < C.group
    return query, head, valid


@triton.jit
def _attend(
    inputs: tl.tuple,
    work: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    C: tl.constexpr,
    RETRY: tl.constexpr,
) -> tl.tuple:
    """The softmax state of queries start:stop, over the item's KV tiles."""
    q_ptr, q_strides, q_pe_ptr, q_pe_strides, tokens = inputs[0]
    k_ptr, v_ptr, k_pe_ptr, blocks = inputs[1]
    scale, softcap, k_scale = inputs[2]
    item, q_tile, kv_tiles_ptr = work
    query, head, valid = _q_rows(start, stop, C)
    q_token = tl.load(q_tile + query * QUERY_WIDTH + QUERY_TOKEN, mask=valid, other=0)
    key_start = tl.load(q_tile + query * QUERY_WIDTH + QUERY_START, mask=valid, other=0)
    key_stop = tl.load(q_tile + query * QUERY_WIDTH + QUERY_STOP, mask=valid, other=0)
    kv_tile = kv_tiles_ptr + tl.load(item + ITEM_FIRST_KV_TILE) * C.kv_tile_width
    kv_tiles = tl.load(item + ITEM_KV_TILES)
    advance = tl.load(item + ITEM_DIRECTION) * C.kv_tile_width
    next_mask, next_position, next_block = read_kv_tile(kv_tile, C)
    griddep_wait(C.overlap)

    if C.fixed:
        valid &= q_token < tokens
    q_at, q_mask = vector_ptrs(q_ptr, q_token, head, valid, C.k_dim, *q_strides)
    q = tl.load(q_at, mask=q_mask, other=0.0)  # [block_m, k_dim]
    if q_pe_ptr is not None:
        pe_at, pe_mask = vector_ptrs(q_pe_ptr, q_token, head, valid, C.pe_dim, *q_pe_strides)
        q_pe = tl.load(pe_at, mask=pe_mask, other=0.0)
    kv_head = tl.program_id(0) % C.ctas_per_item // C.ctas_per_group
    if C.fp8 is not None:
        scale *= load_scale(k_scale, kv_head)
    inner_scale = scale / softcap
    scale = (softcap if C.capped else scale) * LOG2_E

    # The positions of the KV tiles that no window and no causal edge cuts through.
    all_from = tl.max(key_start, 0) if C.windowed else 0
    all_until = tl.min(tl.where(valid, key_stop, 2**30), 0) - C.block_n
    # float16 holds FP8 exactly, and is quicker to reach than bfloat16.
    V_DTYPE: tl.constexpr = tl.float16 if C.fp8 is not None and q.dtype == tl.bfloat16 else q.dtype
    # Where shared memory has no room for both, K is used up before V is loaded.
    K_FIRST: tl.constexpr = C.block_n * padded_dim(C.k_dim) * q.dtype.itemsize > 2**16

    row_max, row_sum, acc = empty_state(C.block_m, padded_dim(C.v_dim))
    folded = (row_max, row_sum, acc)  # the segments that have ended
    for iteration in tl.range(1, kv_tiles + 1, num_stages=1 if RETRY else C.stages):
        # A KV tile's entry is read one iteration ahead, and not touched until the next. Triton then
        # leaves those loads out of its pipeline, and gives all the stages to K and V.
        mask, position, block = next_mask, next_position, next_block
        next_kv_tile = kv_tile + tl.minimum(iteration, kv_tiles - 1) * advance
        next_mask, next_position, next_block = read_kv_tile(next_kv_tile, C)

        if not C.sliced or tl.maximum(mask & 255, start) < tl.minimum(mask >> 8 & 255, stop):
            live = _live_tokens(mask, position, q_tile, start, C, RETRY)
            if C.fixed:  # the host may never have seen these ids
                live &= block.to(tl.uint32).broadcast_to(C.block_n) < blocks.to(tl.uint32)
            tile = (block, position, kv_head, live)
            k = load_cache(k_ptr, tile, q.dtype, tl.constexpr(C.k_strides), C.k_dim, C)
            if K_FIRST:
                scores = dot(q, k.T, None)
            if v_ptr is None:
                v = k
            else:
                v = load_cache(v_ptr, tile, V_DTYPE, tl.constexpr(C.v_strides), C.v_dim, C)
            if not K_FIRST:
                scores = dot(q, k.T, None)  # [block_m, block_n]
            if q_pe_ptr is not None:
                k_pe = load_cache(k_pe_ptr, tile, q.dtype, tl.constexpr(C.pe_strides), C.pe_dim, C)
                # Triton gives every warpgroup all of a dot that feeds another. This sum, and the
                # branch below, hide that from it, and so the warpgroups share the work.
                scores = tl.fma(dot(q_pe, k_pe.T, None), 1.0, scores)
            if C.capped:
                scores = tanh(scores * inner_scale)

            if (position < all_from) | (position > all_until):
                token = tl.arange(0, C.block_n)[None, :]
                visible = token < (key_stop - position)[:, None]
                if C.windowed:
                    visible &= token >= (key_start - position)[:, None]
                scores = tl.where(visible, scores, -float("inf"))

            # A KV tile is shared whole or not at all, so that mask is one term in the exponent.
            sees = ((mask & 255) <= query) & (query < (mask >> 8 & 255))
            if C.deterministic and _starts_segment(position, C):
                folded = merge_state(folded, (tl.where(sees, row_max, -float("inf")), row_sum, acc))
                row_max, row_sum = tl.where(sees, LOWEST, row_max), tl.where(sees, 0.0, row_sum)
                acc *= tl.where(sees, 0.0, 1.0)[:, None]
            new_max = tl.where(sees, tl.maximum(row_max, tl.max(scores, 1) * scale), row_max)
            bias = tl.where(sees, -new_max, -float("inf"))
            probs = tl.exp2(tl.fma(scores, scale, bias[:, None]))
            rescale = tl.exp2(row_max - new_max)
            row_sum = tl.fma(row_sum, rescale, tl.sum(probs, 1))
            acc = dot(narrow(probs, v.dtype), v, acc * rescale[:, None])
            row_max = new_max

    if C.deterministic:
        return merge_state(folded, (row_max, row_sum, acc))
    else:
        return row_max, row_sum, acc


@triton.jit
def _live_tokens(
    mask: tl.tensor,
    position: tl.tensor,
    q_tile: tl.tensor,
    query: tl.tensor,
    C: tl.constexpr,
    RETRY: tl.constexpr,
) -> tl.tensor:
    """Which tokens of a KV tile to load, [block_n]: all of them, or on a retry just `query`'s."""
    skip, count = mask >> 24, mask >> 16 & 255
    if RETRY:
        skip = tl.load(q_tile + query * QUERY_WIDTH + QUERY_START) - position
        count = tl.load(q_tile + query * QUERY_WIDTH + QUERY_STOP) - position
        count = tl.where(((mask & 255) <= query) & (query < (mask >> 8 & 255)), count, 0)
    token = tl.arange(0, C.block_n)
    live = token < count
    if C.windowed:
        live &= token >= skip
    return live


@triton.jit
def _starts_segment(position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    lowest_bit = position & -position
    return (lowest_bit >= C.segment_tokens) & (lowest_bit > position >> SEGMENT_BITS)


@triton.jit
def _store(
    outputs: tl.tuple,
    partial_ptr: tl.tensor,
    work: tl.tuple,
    state: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Write the results of queries start:stop: as partials, or to the output if final."""
    item, q_tile, _ = work
    query, head, valid = _q_rows(start, stop, C)
    partial = tl.load(item + ITEM_PARTIAL)
    if partial >= 0:
        partial_ptr += (partial - tl.load(item + ITEM_START)).to(tl.int64) * C.partial_width
        at, ok = vector_ptrs(partial_ptr, query, head, valid, C.v_dim, C.partial_width, C.v_dim, 1)
        tl.store(at, state[2], mask=ok)
        max_at = partial_ptr + query * C.partial_width + C.q_heads * C.v_dim + head
        tl.store(max_at, state[0], mask=valid)
        tl.store(max_at + C.q_heads, state[1], mask=valid)
    else:
        token = tl.load(q_tile + query * QUERY_WIDTH + QUERY_TOKEN, mask=valid, other=0)
        store_output(outputs, token, head, valid, state, C)
