"""The tables that the planning kernels hand to each other, and how they all are compiled.

Rows and query tiles are stored field by field, as (pointer, entries in a field).
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from kvgrove.runtime.kernels import griddep_wait

# What changes from batch to batch, int64. Only the first kernel has it as arguments, so that one
# CUDA graph of the others serves many batches.
BATCH_TABLE = tl.constexpr(0)  # the block table's address
BATCH_STRIDE = tl.constexpr(1)
BATCH_ROWS = tl.constexpr(2)
BATCH_Q_TILES = tl.constexpr(3)
BATCH_WORK = tl.constexpr(4)  # the KV tiles of all of those, added up
BATCH_ITEMS = tl.constexpr(5)  # in deterministic mode: the segments' work items, or 0 if unsplit
BATCH_PARTIALS = tl.constexpr(6)  # that those have taken so far
BATCH_FIELDS = 7

# The rows, int32. These fields are in the caller's order:
GIVEN_START = tl.constexpr(0)  # the first token that any of its queries sees
GIVEN_LENGTH = tl.constexpr(1)
GIVEN_QUERIES = tl.constexpr(2)
GIVEN_TOKEN = tl.constexpr(3)  # the caller's index of its first query
GIVEN_RANK = tl.constexpr(4)
# And these in sorted order. From ROW_FIRST_QUERY on, an entry after the last has the total.
ROW_SOURCE = tl.constexpr(5)  # the caller's index
ROW_START = tl.constexpr(6)
ROW_LENGTH = tl.constexpr(7)
ROW_REPEATED = tl.constexpr(8)  # tokens that the row before it has too
ROW_REUSE_START = tl.constexpr(9)  # the KV tiles that it reuses from that row
ROW_REUSE_STOP = tl.constexpr(10)
ROW_BEST_START = tl.constexpr(11)  # the first row of the best row tile that would end with it
ROW_TILE_START = tl.constexpr(12)  # the rows of its row tile
ROW_TILE_STOP = tl.constexpr(13)
ROW_FIRST_QUERY = tl.constexpr(14)
ROW_FIRST_KV_TILE = tl.constexpr(15)
ROW_FIRST_Q_TILE = tl.constexpr(16)
ROW_FIRST_ITEM = tl.constexpr(17)  # these two only if split into segments
ROW_FIRST_SOURCE = tl.constexpr(18)
ROW_FIELDS = 19

# The query tiles, int32, in the order in which they are balanced.
Q_TILE_FIRST_KV_TILE = tl.constexpr(0)
Q_TILE_KV_TILES = tl.constexpr(1)
Q_TILE_QUERY = tl.constexpr(2)
Q_TILE_QUERIES = tl.constexpr(3)
Q_TILE_FIELDS = 4

# A candidate's schedule, int32: a header, then an entry for each work item.
SCHEDULE_ITEMS = tl.constexpr(0)
SCHEDULE_MERGES = tl.constexpr(1)
SCHEDULE_HEADER = tl.constexpr(2)
WORK_Q_TILE = tl.constexpr(0)
WORK_OFFSET = tl.constexpr(1)  # into its KV tiles
WORK_KV_TILES = tl.constexpr(2)
WORK_WORKER = tl.constexpr(3)
WORK_FIRST_ITEM = tl.constexpr(4)  # of the query tile, whose items follow each other
WORK_MERGE = tl.constexpr(5)  # that of the tile's first query, if the tile is split
WORK_WIDTH = tl.constexpr(6)

CHUNK = tl.constexpr(256)  # entries that a CTA handles at once


def planning_kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, such that the binary depends on `C`, a `build.Constants`, alone."""
    names = [name for name in inspect.signature(function).parameters if name != "C"]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


@triton.jit
def begin(batch_ptr: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Waits for the kernel before, and returns the number of rows. The grid may have more."""
    griddep_wait(C.overlap)
    return tl.load(batch_ptr + BATCH_ROWS).to(tl.int32)


@triton.jit
def block_table(batch_ptr: tl.tensor) -> tl.tuple:
    """[rows, columns] int32, and its stride."""
    address = tl.load(batch_ptr + BATCH_TABLE)
    return address.to(tl.pointer_type(tl.int32)), tl.load(batch_ptr + BATCH_STRIDE)


@triton.jit
def at(table: tl.tuple, FIELD: tl.constexpr, index: tl.tensor) -> tl.tensor:
    return table[0] + FIELD * table[1] + index


@triton.jit
def read(table: tl.tuple, FIELD: tl.constexpr, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at(table, FIELD, index), mask=mask, other=0)


@triton.jit
def work_entry(schedule_ptr: tl.tensor, item: tl.tensor) -> tl.tensor:
    return schedule_ptr + SCHEDULE_HEADER + item * WORK_WIDTH


@triton.jit
def pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def search(table: tl.tuple, FIELD: tl.constexpr, last: tl.tensor, values: tl.tensor) -> tl.tensor:
    """For each value, the last index up to `last` at which a rising field is no greater."""
    found = tl.full(values.shape, 0, tl.int32)
    width = last + 1
    while width > 1:
        half = width // 2
        found = tl.where(tl.load(at(table, FIELD, found + half)) <= values, found + half, found)
        width -= half
    return found
