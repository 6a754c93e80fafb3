"""The forward pass: one CTA for each tile of queries and each head."""

import triton
import triton.language as tl

from kvgrove.attn.backends.triton.kernels.softmax import LN_2, empty_state, finalize
from kvgrove.runtime.kernels import dot, narrow
from kvgrove.tree.kernels.common import fold_keys, load_tile, query_tile, store_tile, to_logits


@triton.jit(do_not_specialize=["tokens", "window", "heads", "group"])
def tree_attention_forward(
    q: tl.tensor_descriptor,  # [T, heads, dim]
    k: tl.tensor_descriptor,  # [T, KV heads, dim]
    v: tl.tensor_descriptor,  # [T, KV heads, value dim]
    out: tl.tensor_descriptor,  # [T, heads, value dim]
    sinks_ptr: tl.tensor,  # [heads], or None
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
    first, head = query_tile(heads, C)
    operands = (load_tile(q, first, head, C.block_m, C.dim), k, v, head // group, (scale, softcap))
    state = empty_state(C.block_m, C.v_dim)
    state = fold_keys(_attend, state, operands, (links_ptr, tokens, window), first, C)

    result, lse = finalize(state, None if sinks_ptr is None else tl.load(sinks_ptr + head), 1.0)
    store_tile(out, first, head, result)
    query = first + tl.arange(0, C.block_m)
    tl.store(lse_ptr + head * lse_stride + query, lse * LN_2, mask=query < tokens)


@triton.jit
def _attend(
    state: tl.tuple, operands: tl.tuple, at: tl.tensor, visible: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """One step of the online softmax. `visible` is [queries, keys], or None for all."""
    row_max, row_sum, acc = state
    q, k, v, kv_head, scaling = operands
    keys = load_tile(k, at, kv_head, C.block_n, C.dim)
    logits, _ = to_logits(dot(q, keys.T, None), scaling, C)
    if visible is not None:
        logits = tl.where(visible, logits, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    probs, rescale = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
    values = load_tile(v, at, kv_head, C.block_n, C.v_dim)
    acc = dot(narrow(probs, q.dtype), values, acc * rescale[:, None])
    return new_max, row_sum * rescale + tl.sum(probs, 1), acc
