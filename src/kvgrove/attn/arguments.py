"""Checks what `plan` is given, and turns it into the forms that the planner reads."""

from collections.abc import Sequence, Sized
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.attn.limits import (
    MAX_COPIED_ENTRIES,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LATENT_DIM,
    MAX_QUERY_TOKENS,
    MAX_ROPE_DIM,
    MAX_ROW_TOKENS,
    MAX_ROWS,
)
from kvgrove.attn.native import Ints, native_entry
from kvgrove.attn.shapes import NO_WINDOW, Geometry, Rules
from kvgrove.runtime.checks import check_int

Indices = torch.Tensor | NDArray[np.integer[Any]] | Sequence[Any]

_ONE = np.ones(1, np.int64)
_READABLE = (np.dtype(np.int32), np.dtype(np.int64))  # where they lie


def check_geometry(q_heads: int, kv_heads: int, head_dim: int, block_size: int) -> Geometry:
    plain = type(q_heads) is type(kv_heads) is type(head_dim) is type(block_size) is int
    return (_known_geometry if plain else _check_geometry)(q_heads, kv_heads, head_dim, block_size)


def _check_geometry(q_heads: int, kv_heads: int, head_dim: int, block_size: int) -> Geometry:
    kv_heads = check_int("num_kv_heads", kv_heads, 1, MAX_HEADS)
    widest = MAX_LATENT_DIM + MAX_ROPE_DIM if kv_heads == 1 else MAX_HEAD_DIM
    geometry = Geometry(
        check_int("num_q_heads", q_heads, 1, MAX_HEADS),
        kv_heads,
        check_int("head_dim", head_dim, 1, widest),
        check_int("block_size", block_size, 1, MAX_ROW_TOKENS),
    )
    if geometry.q_heads % geometry.kv_heads:
        raise ValueError(
            f"num_q_heads must be a multiple of num_kv_heads, got {q_heads} and {kv_heads}"
        )
    return geometry


_known_geometry = lru_cache(maxsize=256)(_check_geometry)


def check_rules(window: int | None, causal: bool, deterministic: bool, share: bool) -> Rules:
    width = NO_WINDOW if window is None else min(check_int("window", window, 1), NO_WINDOW)
    return Rules(width, bool(causal), bool(deterministic), bool(share))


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


@native_entry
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
