"""The backward pass, in two kernels. Each gradient has one writer, so the bits are repeatable.

With P the probabilities and delta = sum(out * d_out), the scores' gradient is
dS = P * (d_out @ V.T - delta). Then dQ = dS @ K, dK = dS.T @ Q and dV = P.T @ d_out.
"""

import triton
import triton.language as tl

from kvgrove.attn.backends.triton.kernels.softmax import LOG2_E
from kvgrove.runtime.kernels import dot, narrow
from kvgrove.tree.kernels.common import (
    ENDS,
    FAR,
    POSITIONS,
    fold_keys,
    link,
    load_tile,
    query_tile,
    sees,
    store_tile,
    to_logits,
)


@triton.jit(do_not_specialize=["tokens", "window", "heads", "group"])
def tree_attention_dq(
    q: tl.tensor_descriptor,  # [T, heads, dim], as is dq
    k: tl.tensor_descriptor,  # [T, KV heads, dim]
    v: tl.tensor_descriptor,  # [T, KV heads, value dim]
    out: tl.tensor_descriptor,  # [T, heads, value dim], as is d_out
    d_out: tl.tensor_descriptor,
    dq: tl.tensor_descriptor,
    delta_ptr: tl.tensor,  # [heads, lse_stride], written here
    lse_ptr: tl.tensor,  # [heads, lse_stride]
    lse_stride: tl.int64,
    links_ptr: tl.tensor,  # [4, T]
    tokens: tl.int32,
    window: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    C: tl.constexpr,
) -> None:
    """One CTA for each tile of queries and each head, as in the forward pass."""
    first, head = query_tile(heads, C)
    rows = head * lse_stride + first + tl.arange(0, C.block_m)
    d_o = load_tile(d_out, first, head, C.block_m, C.v_dim)
    o = load_tile(out, first, head, C.block_m, C.v_dim)
    delta = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1)
    tl.store(delta_ptr + rows, delta)

    q_tile = load_tile(q, first, head, C.block_m, C.dim)
    queries = (q_tile, d_o, tl.load(lse_ptr + rows) * LOG2_E, delta)
    operands = (queries, k, v, head // group, (scale, softcap))
    acc = tl.full([C.block_m, C.dim], 0.0, tl.float32)
    acc = fold_keys(_add_to_dq, acc, operands, (links_ptr, tokens, window), first, C)
    store_tile(dq, first, head, acc * scale)


@triton.jit
def _add_to_dq(
    acc: tl.tensor, operands: tl.tuple, at: tl.tensor, visible: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    queries, k, v, kv_head, scaling = operands
    q, d_o, lse, delta = queries
    keys = load_tile(k, at, kv_head, C.block_n, C.dim)
    values = load_tile(v, at, kv_head, C.block_n, C.v_dim)
    logits, slope = to_logits(dot(q, keys.T, None), scaling, C)
    probs = tl.exp2(logits - lse[:, None])
    d_scores = probs * (dot(d_o, values.T, None) - delta[:, None]) * slope
    if visible is not None:
        d_scores = tl.where(visible, d_scores, 0.0)
    return dot(narrow(d_scores, q.dtype), keys, acc)


@triton.jit(do_not_specialize=["tokens", "window", "heads", "group", "heads_per_cta"])
def tree_attention_dkv(
    q: tl.tensor_descriptor,  # [T, heads, dim]
    k: tl.tensor_descriptor,  # [T, KV heads, dim]
    v: tl.tensor_descriptor,  # [T, KV heads, value dim]
    d_out: tl.tensor_descriptor,  # [T, heads, value dim]
    dk: tl.tensor_descriptor,  # [T, heads / heads_per_cta, dim], float32
    dv: tl.tensor_descriptor,  # [T, heads / heads_per_cta, value dim], float32
    heads_per_cta: tl.int32,
    delta_ptr: tl.tensor,  # [heads, lse_stride]
    lse_ptr: tl.tensor,  # [heads, lse_stride]
    lse_stride: tl.int64,
    links_ptr: tl.tensor,  # [4, T]
    tokens: tl.int32,
    window: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    C: tl.constexpr,
) -> None:
    """One CTA for each KV tile and some heads of its group. Its queries are one stretch."""
    parts, tree = heads // heads_per_cta, (links_ptr, tokens, window)
    first, part = tl.program_id(0) // parts * C.block_n, tl.program_id(0) % parts
    key, kv_head = first + tl.arange(0, C.block_n), part * heads_per_cta // group
    k_tile = load_tile(k, first, kv_head, C.block_n, C.dim)
    v_tile = load_tile(v, first, kv_head, C.block_n, C.v_dim)
    ends = link(tree, ENDS, key, 0)
    stop = tl.max(ends)
    state = tl.full(k_tile.shape, 0.0, tl.float32), tl.full(v_tile.shape, 0.0, tl.float32)

    for head in range(part * heads_per_cta, (part + 1) * heads_per_cta):
        rows = head * lse_stride
        queries = (q, d_out, head, lse_ptr + rows, delta_ptr + rows)
        operands = ((key, k_tile, v_tile), queries, (scale, softcap))
        if C.windowed:
            too_deep, start = tl.max(link(tree, POSITIONS, key, 0)) + window, first
            while start < stop:
                reach = tl.maximum(too_deep - link(tree, POSITIONS, start, 0), 1)
                until = start + tl.cdiv(tl.minimum(reach, stop - start), C.block_m) * C.block_m
                state = _fold_queries(state, operands, tree, start, until, True, C)
                start = _next_in_reach(tree, until, too_deep, C)
        else:  # queries after the tile, and within all of its subtrees, need no mask
            after = tl.minimum(first + C.block_n, tl.cdiv(stop, C.block_m) * C.block_m)
            inside = tl.maximum(tl.min(ends) // C.block_m * C.block_m, after)
            state = _fold_queries(state, operands, tree, first, after, True, C)
            state = _fold_queries(state, operands, tree, after, inside, False, C)
            state = _fold_queries(state, operands, tree, inside, stop, True, C)
    store_tile(dk, first, part, state[0] * scale)
    store_tile(dv, first, part, state[1])


@triton.jit
def _next_in_reach(
    tree: tl.tuple, query: tl.tensor, too_deep: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The start of the next query tile that has a token above `too_deep`. Skips whole subtrees."""
    while link(tree, POSITIONS, query, -1) >= too_deep:
        query = link(tree, ENDS, query, 0)
    return tl.where(query < tree[1], query // C.block_m * C.block_m, FAR)


@triton.jit
def _fold_queries(
    state: tl.tuple,
    operands: tl.tuple,
    tree: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    MASKED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Add some query tiles to (dK, dV). Scores are transposed here: [keys, queries]."""
    dk, dv = state
    keys, queries, scaling = operands
    key, k, v = keys
    q, d_out, head, lse_ptr, delta_ptr = queries
    for at in range(start, stop, C.block_m):
        query = at // C.block_m * C.block_m + tl.arange(0, C.block_m)  # which shows it aligned
        q_tile = load_tile(q, at, head, C.block_m, C.dim)
        d_o = load_tile(d_out, at, head, C.block_m, C.v_dim)
        logits, slope = to_logits(dot(k, q_tile.T, None), scaling, C)
        probs = tl.exp2(logits - tl.load(lse_ptr + query)[None, :] * LOG2_E)
        if MASKED:
            probs = tl.where(sees(tree, query[None, :], key[:, None], C), probs, 0.0)
        dv = dot(narrow(probs, k.dtype), d_o, dv)
        d_scores = probs * (dot(v, d_o.T, None) - tl.load(delta_ptr + query)[None, :]) * slope
        dk = dot(narrow(d_scores, k.dtype), q_tile, dk)
    return dk, dv
