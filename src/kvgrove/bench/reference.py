"""Attention one row at a time, with no plan: what results are checked against."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn.functional import scaled_dot_product_attention


def exact_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    table: ArrayLike,
    lengths: ArrayLike,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and LSE in float64, straight from the definition."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out = q.new_zeros(q.shape, dtype=torch.float64)
    lse = out.new_full(q.shape[:2], -math.inf)
    for row, query, keys, values in _gather_rows(q, k_cache, v_cache, table, lengths):
        scores = query.double() @ keys.double().mT * scale
        out[row] = (scores.softmax(-1) @ values.double()).flatten(0, 1)
        lse[row] = scores.logsumexp(-1).flatten()
    return out, lse


def gather_and_sdpa(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    table: ArrayLike,
    lengths: ArrayLike,
) -> torch.Tensor:
    """The output in q's dtype, from PyTorch's own attention."""
    out = torch.zeros_like(q)
    for row, query, keys, values in _gather_rows(q, k_cache, v_cache, table, lengths):
        out[row] = scaled_dot_product_attention(query[None], keys[None], values[None]).flatten(0, 2)
    return out


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    """The norm of the error over the norm of `exact`. NaN if `result` has one."""
    return float((result.double() - exact).norm() / exact.norm().clamp(min=1e-300))


def _gather_rows(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    table: ArrayLike,
    lengths: ArrayLike,
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Each row with tokens: its queries [kv_heads, group, dim], and K and V [kv_heads, n, dim]."""
    _, block_size, kv_heads, _ = k_cache.shape
    ids = torch.as_tensor(np.asarray(table), dtype=torch.int64, device=q.device)
    for row, length in enumerate(np.asarray(lengths).tolist()):
        if length:
            blocks = ids[row, : -(-length // block_size)]
            keys, values = (
                cache.index_select(0, blocks).flatten(0, 1)[:length].transpose(0, 1)
                for cache in (k_cache, v_cache)
            )
            yield row, q[row].unflatten(0, (kv_heads, -1)), keys, values
