"""Checks what `plan` is given, and turns it into the forms that the planner reads."""

from collections.abc import Sequence, Sized
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.attn.plan.limits import (
    MAX_BLOCK_ID,
    MAX_COPIED_ENTRIES,
    MAX_DEVICE_QUERY_TOKENS,
    MAX_DEVICE_ROWS,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LATENT_DIM,
    MAX_QUERY_TOKENS,
    MAX_ROPE_DIM,
    MAX_ROW_TOKENS,
    MAX_ROWS,
)
from kvgrove.attn.plan.spec import NO_WINDOW, HeadShape, PlanOptions
from kvgrove.attn.planning.capacity import Capacity
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.checks import check_int
from kvgrove.runtime.environment import checking_indices
from kvgrove.runtime.numba_jit import Ints, numba_entry
from kvgrove.runtime.uploads import upload_array

Indices = torch.Tensor | NDArray[np.integer[Any]] | Sequence[Any]
HostBatch = tuple[Ints, Ints, Ints]  # table, lengths and queries, checked but for the block ids

_ONE = np.ones(1, np.int64)
_READABLE = (np.dtype(np.int32), np.dtype(np.int64))  # where they lie


def check_heads(q_heads: int, kv_heads: int, head_dim: int, block_size: int) -> HeadShape:
    plain = type(q_heads) is type(kv_heads) is type(head_dim) is type(block_size) is int
    return (_known_heads if plain else _check_heads)(q_heads, kv_heads, head_dim, block_size)


def _check_heads(q_heads: int, kv_heads: int, head_dim: int, block_size: int) -> HeadShape:
    kv_heads = check_int("num_kv_heads", kv_heads, 1, MAX_HEADS)
    widest = MAX_LATENT_DIM + MAX_ROPE_DIM if kv_heads == 1 else MAX_HEAD_DIM
    heads = HeadShape(
        check_int("num_q_heads", q_heads, 1, MAX_HEADS),
        kv_heads,
        check_int("head_dim", head_dim, 1, widest),
        check_int("block_size", block_size, 1, MAX_ROW_TOKENS),
    )
    if heads.q_heads % heads.kv_heads:
        raise ValueError(
            f"num_q_heads must be a multiple of num_kv_heads, got {q_heads} and {kv_heads}"
        )
    return heads


_known_heads = lru_cache(maxsize=256)(_check_heads)


def check_options(
    window: int | None, causal: bool, deterministic: bool, share: bool
) -> PlanOptions:
    width = NO_WINDOW if window is None else min(check_int("window", window, 1), NO_WINDOW)
    return PlanOptions(width, bool(causal), bool(deterministic), bool(share))


def check_host_batch(
    block_table: Indices,
    seq_lens: Indices,
    query_lens: Indices | None,
    heads: HeadShape,
    options: PlanOptions,
) -> HostBatch:
    table, lengths = check_batch(block_table, seq_lens, heads.block_size)
    counts, lengths = check_queries(query_lens, lengths, options.causal)
    return table, lengths, counts


def check_queries(query_lens: Indices | None, lengths: Ints, causal: bool) -> tuple[Ints, Ints]:
    """Each row's queries as int64, and its length: 0 if it has no query, as nothing is read."""
    if query_lens is None:
        return _ONE.repeat(len(lengths)), lengths
    counts = check_lengths("query_lens", query_lens, len(lengths), MAX_QUERY_TOKENS)
    if (total := counts.sum()) > MAX_QUERY_TOKENS:
        raise ValueError(f"query_lens add up to {total:,}; the limit is {MAX_QUERY_TOKENS:,}")
    if causal and (excess := (counts > lengths) & (lengths > 0)).any():
        row = int(excess.argmax())
        raise ValueError(
            f"query_lens[{row}] is {counts[row]}, but seq_lens[{row}] is only {lengths[row]}; "
            "a row's queries are its last tokens, so seq_lens counts them too"
        )
    return counts, np.where(counts > 0, lengths, 0)


def check_lengths(name: str, values: Indices, rows: int, most: int) -> Ints:
    """One count for each row, as int64."""
    given = _to_array(name, values, ("rows",))
    if len(given) != rows:
        raise ValueError(f"block_table has {rows} rows, but {name} has {len(given)}")
    counts = given.astype(np.int64)
    if largest(counts) > most:
        row = int((counts.view(np.uint64) > most).argmax())
        check_int(f"{name}[{row}]", given[row], 0, most)
    return counts


def check_batch(block_table: Indices, seq_lens: Indices, block_size: int) -> tuple[Ints, Ints]:
    """The table as dense int32 or int64, and the lengths as int64, which the table can hold."""
    for name, rows in (("block_table", block_table), ("seq_lens", seq_lens)):
        if (count := _count_rows(rows)) > MAX_ROWS:
            raise ValueError(f"{name} has {count:,} rows; the limit is {MAX_ROWS:,}")
    widths: Ints | int
    if isinstance(block_table, (list, tuple)):
        table, widths = _pad_rows(block_table)
    else:
        table = _to_array("block_table", block_table, ("rows", "blocks"))
        widths = table.shape[1]
    lengths = check_lengths("seq_lens", seq_lens, len(table), MAX_ROW_TOKENS)
    check_table_holds(lengths, widths, block_size)
    if table.dtype not in _READABLE or not table.flags.carray:
        table = table[:, : -(-lengths.max(initial=0) // block_size)]
        _check_copy(*table.shape)
        table = table.astype(np.int32 if np.can_cast(table.dtype, np.int32) else np.int64, "C")
    return table, lengths


def check_table_holds(lengths: Ints, widths: Ints | int, block_size: int) -> None:
    if isinstance(widths, int) and largest(lengths) <= widths * block_size:
        return
    if (misfits := lengths > widths * block_size).any():
        row = int(misfits.argmax())
        width = np.broadcast_to(widths, len(lengths))[row]
        raise ValueError(
            f"seq_lens[{row}] is {lengths[row]}, but that row of block_table holds only "
            f"{width * block_size} tokens ({width} blocks of {block_size})"
        )


@numba_entry
def largest(counts: Ints) -> int:
    """The largest of some int64, or 0. A negative one counts as larger than any other."""
    most = np.uint64(0)
    for index in range(len(counts)):
        most = max(most, np.uint64(counts[index]))
    return most  # type: ignore[return-value]


def _count_rows(values: Indices) -> int:
    if isinstance(values, torch.Tensor):  # whose `len` is slow
        return values.shape[0] if values.ndim else 0
    return len(values) if isinstance(values, Sized) and getattr(values, "ndim", None) != 0 else 0


def _to_array(name: str, values: Indices, axes: tuple[str, ...]) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        if values.dtype.is_floating_point and values.numel():
            raise TypeError(f"{name} must hold integers, got {values.dtype}")
        if not (values.is_cpu or values.is_cuda):
            raise ValueError(f"{name} must be on the CPU or a CUDA device, got {values.device}")
        array = values.numpy(force=True)
    else:
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise ValueError(f"{name} must have shape [{', '.join(axes)}]: {error}") from None
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(array.shape)}")
    return array


def _pad_rows(rows: Sequence[Any]) -> tuple[Ints, Ints]:
    """Rows of any lengths as one table, and those lengths."""
    arrays = [
        _to_array(f"block_table[{index}]", row, ("blocks",)) for index, row in enumerate(rows)
    ]
    widths = np.array([len(array) for array in arrays], np.int64)
    _check_copy(len(arrays), int(widths.max(initial=0)))
    table = np.zeros((len(arrays), widths.max(initial=0)), np.int64)
    for padded, array in zip(table, arrays, strict=True):
        padded[: len(array)] = array
    return table, widths


def _check_copy(rows: int, width: int) -> None:
    if rows * width > MAX_COPIED_ENTRIES:
        raise ValueError(
            f"block_table has {rows:,} x {width:,} entries; above {MAX_COPIED_ENTRIES:,}, "
            "it must be a contiguous int32 or int64 tensor"
        )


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
        and uses_triton(device)
        and not needs_host(block_table.shape[0])
    )


def needs_host(rows: int) -> bool:
    """Whether a batch of so many rows is planned on the host, wherever its table is."""
    return rows > MAX_DEVICE_ROWS or checking_indices()


def check_device_batch(
    table: Tensor, seq_lens: Indices, query_lens: Indices | None, block_size: int, causal: bool
) -> DeviceBatch:
    (rows, columns), device = table.shape, table.device
    table = _as_int32("block_table", table)
    longest, least_longest = min(columns * block_size, MAX_ROW_TOKENS), 0
    lengths: Ints | None = None
    if not _is_on(seq_lens, device):
        lengths = check_lengths("seq_lens", seq_lens, rows, MAX_ROW_TOKENS)
        check_table_holds(lengths, columns, block_size)
        longest = least_longest = int(lengths.max(initial=0))
        seq_lens = upload_array(lengths.astype(np.int32), device)

    tokens = least_tokens = rows
    if _is_on(query_lens, device):
        tokens, least_tokens = MAX_DEVICE_QUERY_TOKENS, 0
    elif query_lens is not None:
        if lengths is None:  # rows of padding may have any number of queries
            lengths = np.zeros(rows, np.int64)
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
    if values.shape[0] != rows:
        raise ValueError(f"block_table has {rows} rows, but {name} has {len(values)}")
    return _as_int32(name, values)


def _as_int32(name: str, values: Tensor) -> Tensor:
    if (dtype := values.dtype) is not torch.int32:
        if values.numel() and (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool):
            raise TypeError(f"{name} must hold integers, got {dtype}")
        values = values.long().clamp(-1, MAX_BLOCK_ID).int()  # so that nothing wraps into range
    return values if values.stride(-1) == 1 else values.contiguous()
