"""`plan`: check a batch's description, find its prefixes, and divide the work."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.attn.cost import divide_for_gpu, divide_for_twin
from kvgrove.attn.forest import find_forest
from kvgrove.attn.limits import (
    MAX_COPIED_ENTRIES,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_ROW_TOKENS,
    MAX_ROWS,
)
from kvgrove.attn.native import Ints
from kvgrove.attn.plans import Plan, build_plan
from kvgrove.attn.shapes import Geometry, describe_gpu
from kvgrove.runtime.backend import resolve_device, uses_triton
from kvgrove.runtime.checks import check_int

Indices = torch.Tensor | NDArray[np.integer[Any]] | Sequence[Any]


def plan(
    block_table: Indices,
    seq_lens: Indices,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    block_size: int,
    share: bool = True,
    device: torch.device | str | int | None = None,
) -> Plan:
    """Find the prefixes that a batch shares, and plan attention that reads them once.

    Args:
        block_table: [rows, blocks] of block ids. Rows share a prefix where their ids are equal
            from the first column on. Entries past a row's length are ignored, and a list of lists
            may leave them out.
        seq_lens: [rows] of tokens in the cache, the newest included.
        share: False reads every row on its own, for comparison.
        device: where attention will run. By default the table's GPU, else the GPU if there is one.

    Both may be tensors, arrays or lists of any integer type. Tensors on a GPU are copied to the
    host, which waits for the GPU. The plan is uploaded on the current stream, without waiting.
    """
    geometry = check_geometry(num_q_heads, num_kv_heads, head_dim, block_size)
    table, lengths = check_batch(block_table, seq_lens, geometry.block_size)
    if device is None and isinstance(block_table, torch.Tensor) and block_table.is_cuda:
        device = block_table.device
    target = resolve_device(device)
    # Where the GPU was only a guess, CPU tensors are welcome too: the twin can follow any plan.
    devices = (target,) if device is not None else (target, torch.device("cpu"))

    forest = find_forest(table, lengths, geometry.block_size)
    if not share:
        forest = forest._replace(shared=np.zeros_like(forest.shared))
    if target.type == "cuda" or uses_triton(target):
        division = divide_for_gpu(forest, geometry, describe_gpu(target))
    else:
        division = divide_for_twin(forest, geometry)
    return build_plan(table, forest, division, geometry, devices)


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
    # Seen as unsigned, a negative length is too long.
    too_long = lengths.view(np.uint64) > np.minimum(widths * block_size, MAX_ROW_TOKENS).astype(
        np.uint64
    )
    if too_long.any():
        row = int(too_long.argmax())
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
