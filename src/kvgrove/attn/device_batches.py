"""Checks a batch whose block table is on the GPU, as far as that needs no look at the GPU."""

from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from kvgrove.attn.arguments import Indices, check_lengths, check_queries, check_table_holds
from kvgrove.attn.limits import (
    MAX_BLOCK_ID,
    MAX_DEVICE_QUERY_TOKENS,
    MAX_DEVICE_ROWS,
    MAX_ROW_TOKENS,
)
from kvgrove.attn.native import Ints
from kvgrove.attn.plans import Capacity
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.environment import checking_indices
from kvgrove.runtime.uploads import upload_array


class DeviceBatch(NamedTuple):
    """The tensors are int32, and dense along their last axes."""

    table: Tensor
    seq_lens: Tensor
    query_lens: Tensor | None
    size: Capacity  # the most that it can be
    least_row_tokens: int  # of its longest row, as far as the host knows
    least_tokens: int


def plans_on_device(block_table: Indices, device: torch.device) -> TypeGuard[Tensor]:
    """Any other table is brought to the host, which checks it in full."""
    return (
        _is_on(block_table, device)
        and block_table.ndim == 2
        and len(block_table) <= MAX_DEVICE_ROWS
        and uses_triton(device)
        and not checking_indices()
    )


def check_device_batch(
    table: Tensor, seq_lens: Indices, query_lens: Indices | None, block_size: int, causal: bool
) -> DeviceBatch:
    (rows, columns), device = table.shape, table.device
    table = _as_int32("block_table", table)
    longest, least_longest = min(columns * block_size, MAX_ROW_TOKENS), 0
    lengths: Ints = np.zeros(rows, np.int64)  # as padding, which may have any number of queries
    if not _is_on(seq_lens, device):
        lengths = check_lengths("seq_lens", seq_lens, rows, MAX_ROW_TOKENS)
        check_table_holds(lengths, columns, block_size)
        longest = least_longest = int(lengths.max(initial=0))
        seq_lens = upload_array(lengths.astype(np.int32), device)

    tokens = least_tokens = rows
    if _is_on(query_lens, device):
        tokens, least_tokens = MAX_DEVICE_QUERY_TOKENS, 0
    elif query_lens is not None:
        counts, _ = check_queries(query_lens, lengths, causal)
        tokens = least_tokens = int(counts.sum())
        query_lens = upload_array(counts.astype(np.int32), device)

    return DeviceBatch(
        table,
        _check_vector("seq_lens", seq_lens, rows),
        None if query_lens is None else _check_vector("query_lens", query_lens, rows),
        Capacity(rows, longest, tokens),
        least_longest,
        least_tokens,
    )


def _is_on(values: Indices | None, device: torch.device) -> TypeGuard[Tensor]:
    return isinstance(values, Tensor) and values.is_cuda and values.device == device


def _check_vector(name: str, values: Tensor, rows: int) -> Tensor:
    if values.ndim != 1:
        raise ValueError(f"{name} must have shape [rows], got {list(values.shape)}")
    if len(values) != rows:
        raise ValueError(f"block_table has {rows} rows, but {name} has {len(values)}")
    return _as_int32(name, values)


def _as_int32(name: str, values: Tensor) -> Tensor:
    if values.numel() and (
        values.is_floating_point() or values.is_complex() or values.dtype == torch.bool
    ):
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    if values.dtype != torch.int32:  # what is out of range must not wrap back into it
        values = values.long().clamp(-1, MAX_BLOCK_ID).int()
    return values if values.stride(-1) == 1 else values.contiguous()
