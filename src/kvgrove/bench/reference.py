"""Attention with no plan and no sharing: what results are checked against."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_QUERIES_AT_ONCE = 512
_ELEMENTS_AT_ONCE = 2**25  # of K


def exact_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: ArrayLike,
    lengths: ArrayLike,
    scale: float | None = None,
    *,
    query_lens: ArrayLike = 1,
    window: int | None = None,
    causal: bool = True,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and LSE in float64, straight from the definition."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out = q.new_zeros(*q.shape[:2], v_cache.shape[-1], dtype=torch.float64)
    lse = out.new_full(q.shape[:2], -math.inf)
    rows = _gather_rows(q, k_cache, v_cache, table, lengths, query_lens, window, causal)
    for tokens, queries, keys, values, seen in rows:
        scores = queries.double() @ keys.double().mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if seen is not None:
            scores.masked_fill_(~seen, -math.inf)
        out[tokens] = _by_token(scores.softmax(-1) @ values.double(), tokens)
        lse[tokens] = _by_token(scores.logsumexp(-1), tokens)
    if sinks is not None:
        with_sinks = torch.logaddexp(lse, sinks.double())
        out, lse = out * (lse - with_sinks).exp().nan_to_num()[..., None], with_sinks
    return out, lse


def exact_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: ArrayLike, lengths: ArrayLike
) -> Tensor:
    """`exact_attention`'s output for one query a row, from many rows at once. V must be finite."""
    _, block_size, kv_heads, head_dim = k_cache.shape
    order = np.argsort(lengths)[::-1]
    sizes = np.asarray(lengths)[order]
    rows, ends, ids = (
        torch.tensor(each.astype(np.int64), device=q.device)
        for each in (order, sizes, np.asarray(table)[order])
    )
    out = q.new_zeros(*q.shape[:2], v_cache.shape[-1], dtype=torch.float64)
    first, filled = 0, int(np.count_nonzero(sizes))
    while first < filled:
        width = -(-int(sizes[first]) // block_size)
        room = max(_ELEMENTS_AT_ONCE // (width * block_size * kv_heads * head_dim), 1)
        some = slice(first, min(first + room, filled))
        keys, values = (
            cache[ids[some, :width]].flatten(1, 2).transpose(1, 2).contiguous().double()
            for cache in (k_cache, v_cache)
        )
        scores = q[rows[some]].unflatten(1, (kv_heads, -1)).double() @ keys.mT * head_dim**-0.5
        beyond = torch.arange(width * block_size, device=q.device) >= ends[some, None, None, None]
        out[rows[some]] = (scores.masked_fill_(beyond, -math.inf).softmax(-1) @ values).flatten(
            1, 2
        )
        first = some.stop
    return out


def gather_and_sdpa(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: ArrayLike,
    lengths: ArrayLike,
    query_lens: ArrayLike = 1,
) -> Tensor:
    """The output in q's dtype, from PyTorch's own attention."""
    out = q.new_zeros(*q.shape[:2], v_cache.shape[-1])
    rows = _gather_rows(q, k_cache, v_cache, table, lengths, query_lens)
    for tokens, queries, keys, values, seen in rows:
        result = scaled_dot_product_attention(queries[None], keys[None], values[None], seen)
        out[tokens] = _by_token(result[0], tokens)
    return out


def relative_error(result: Tensor, exact: Tensor) -> float:
    """The norm of the error over the norm of `exact`. NaN if `result` has one."""
    return float((result.double() - exact).norm() / exact.norm().clamp(min=1e-300))


def _gather_rows(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: ArrayLike,
    lengths: ArrayLike,
    query_lens: ArrayLike,
    window: int | None = None,
    causal: bool = True,
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor | None]]:
    """Some queries of a row that has tokens, with its keys and values and which of them each sees.

    The shapes are [kv_heads, m, dim], [kv_heads, keys, dim] twice, and [m, keys].
    """
    _, block_size, kv_heads, _ = k_cache.shape
    ids = torch.as_tensor(np.asarray(table), dtype=torch.int64, device=q.device)
    sizes = np.asarray(lengths).tolist()
    counts = np.broadcast_to(np.asarray(query_lens, np.int64), len(sizes))
    for row, (length, count, end) in enumerate(zip(sizes, counts, counts.cumsum(), strict=True)):
        if not (length and count):
            continue
        start = 0 if window is None else max(length - count + 1 - window, 0)
        blocks = ids[row, start // block_size : -(-length // block_size)]
        held = slice(start % block_size, start % block_size + length - start)
        keys, values = (
            cache.index_select(0, blocks).flatten(0, 1)[held].transpose(0, 1)
            for cache in (k_cache, v_cache)
        )
        for first in range(end - count, end, _QUERIES_AT_ONCE):
            tokens = slice(first, min(first + _QUERIES_AT_ONCE, end))
            queries = q[tokens].unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
            seen = None
            if count > 1:
                position = torch.arange(first, tokens.stop, device=q.device) + (length - end)
                behind = position[:, None] - torch.arange(start, length, device=q.device)
                seen = (behind < (window or length + count)) & ((behind >= 0) | (not causal))
                seen = seen.repeat_interleave(q.shape[1] // kv_heads, 0)
            yield tokens, queries, keys, values, seen


def _by_token(result: Tensor, tokens: slice) -> Tensor:
    """From [kv_heads, m, ...] to [tokens, q_heads, ...]."""
    return (
        torch.unflatten(result, 1, (tokens.stop - tokens.start, -1)).transpose(0, 1).flatten(1, 2)
    )
