"""Checks what `plan` is given, and turns it into the forms that the planner reads."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.attn.limits import (
    MAX_COPIED_ENTRIES,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_ROW_TOKENS,
    MAX_ROWS,
)
from kvgrove.attn.native import Ints
from kvgrove.attn.shapes import Geometry
from kvgrove.runtime.checks import check_int

Indices = torch.Tensor | NDArray[np.integer[Any]] | Sequence[Any]


def check_geometry(q_heads: int, kv_heads: int, head_dim: int, block_size: int) -> Geometry:
    geometry = Geometry(
        check_int("num_q_heads", q_heads, 1, MAX_HEADS),
        check_int("num_kv_heads", kv_heads, 1, MAX_HEADS),
        check_int("head_dim", head_dim, 1, MAX_HEAD_DIM),
        check_int("block_size", block_size, 1, MAX_ROW_TOKENS),
    )
    if geometry.q_heads % geometry.kv_heads:
        raise ValueError(
            f"num_q_heads must be a multiple of num_kv_heads, got {q_heads} and {kv_heads}"
        )
    return geometry


def check_batch(block_table: Indices, seq_lens: Indices, block_size: int) -> tuple[Ints, Ints]:
    """The table as dense int32 or int64, and the lengths as int64, which the table can hold."""
    for name, rows in (("block_table", block_table), ("seq_lens", seq_lens)):
        if isinstance(rows, Sized) and getattr(rows, "ndim", None) != 0 and len(rows) > MAX_ROWS:
            raise ValueError(f"{name} has {len(rows):,} rows; the limit is {MAX_ROWS:,}")
    given = _to_array("seq_lens", seq_lens, ("rows",))
    widths: Ints | int
    if isinstance(block_table, list | tuple):
        table, widths = _pad_rows(block_table)
    else:
        table = _to_array("block_table", block_table, ("rows", "blocks"))
        widths = table.shape[1]
    if len(table) != len(given):
        raise ValueError(f"block_table has {len(table)} rows, but seq_lens has {len(given)}")

    lengths = given.astype(np.int64)
    misfits = (lengths < 0) | (lengths > np.minimum(widths * block_size, MAX_ROW_TOKENS))
    if misfits.any():
        row = int(misfits.argmax())
        check_int(f"seq_lens[{row}]", given[row], 0, MAX_ROW_TOKENS)
        width = np.broadcast_to(widths, len(table))[row]
        raise ValueError(
            f"seq_lens[{row}] is {given[row]}, but that row of block_table holds only "
            f"{width * block_size} tokens ({width} blocks of {block_size})"
        )
    if table.dtype not in (np.int32, np.int64) or not table.flags.carray:
        table = table[:, : -(-lengths.max(initial=0) // block_size)]
        _check_copy(*table.shape)
        table = table.astype(np.int32 if np.can_cast(table.dtype, np.int32) else np.int64, "C")
    return table, lengths


def _to_array(name: str, values: Indices, axes: tuple[str, ...]) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        if values.is_floating_point() and values.numel():
            raise TypeError(f"{name} must hold integers, got {values.dtype}")
        if values.device.type not in ("cpu", "cuda"):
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
