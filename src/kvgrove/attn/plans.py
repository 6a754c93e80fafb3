"""A plan, and how its tables are laid out in one buffer."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from kvgrove.attn.cost import Division
from kvgrove.attn.forest import Forest
from kvgrove.attn.limits import MAX_PLAN_WORDS
from kvgrove.attn.native import Ints
from kvgrove.attn.schedule import ITEM_WIDTH, MERGE_WIDTH, write_items, write_merges
from kvgrove.attn.shapes import Geometry, TileShape
from kvgrove.attn.tiles import STEP_MASK, step_width, write_steps


@dataclass(frozen=True)
class PlanStats:
    """Tokens of KV, for one head of one layer."""

    attended: int  # the rows' lengths added up: what attention without sharing reads
    distinct: int  # with each shared prefix counted once: the least that can be read
    loaded: int  # what this plan reads


class Tables(NamedTuple):
    """A plan's int32 buffer: the items, then the tables at these offsets."""

    buffer: torch.Tensor
    stream: int  # that it was allocated on, if on a GPU
    steps_at: int
    rows_at: int  # the caller's index of each sorted row
    merges_at: int
    sources_at: int
    items: int
    merges: int
    slots: int
    merge_depth: int  # the most slots in one merge


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How to attend over one batch. `kvgrove.plan` makes it, and every layer can use it.

    It holds a copy of what it needs from the block table, and is never changed by use.
    """

    stats: PlanStats
    _geometry: Geometry
    _shape: TileShape
    _tables: Tables
    _rows: int
    _max_block: int
    _devices: tuple[torch.device, ...]  # where the tensors may be

    def __repr__(self) -> str:
        return f"Plan({self._rows} rows on {self._devices[0]}, {self.stats})"


def build_plan(
    table: Ints,
    forest: Forest,
    division: Division,
    geometry: Geometry,
    devices: tuple[torch.device, ...],
) -> Plan:
    """Write out the tables of `division`, and queue their upload to the first of `devices`."""
    (shape, first_rows, first_steps), pieces, _ = division
    rows, width = len(forest.rows), step_width(shape.step_tokens, geometry.block_size)
    steps_at = len(pieces) * ITEM_WIDTH
    rows_at = steps_at + int(first_steps[-1]) * width
    merges_at = rows_at + rows
    sources_at = merges_at + rows * MERGE_WIDTH
    words = sources_at + len(pieces) * shape.max_rows(geometry)
    if words > MAX_PLAN_WORDS:
        raise ValueError(
            f"block_table and seq_lens need a plan of {4 * words:,} bytes; "
            f"the limit is {4 * MAX_PLAN_WORDS:,}"
        )

    # PyTorch does not hand pinned memory out again until the uploads that read it have finished.
    pinned = devices[0].type == "cuda"
    staging = torch.empty(words, dtype=torch.int32, device="cpu", pin_memory=pinned)
    host = staging.numpy()
    items = host[:steps_at].reshape(-1, ITEM_WIDTH)
    steps = host[steps_at:rows_at].reshape(-1, width)
    merges = host[merges_at:sources_at].reshape(-1, MERGE_WIDTH)
    host[rows_at:merges_at] = forest.rows
    loaded = write_steps(
        steps,
        table,
        forest.rows,
        forest.lengths,
        forest.shared,
        first_rows,
        shape.step_tokens,
        geometry.block_size,
    )
    masks = np.ascontiguousarray(steps[:, STEP_MASK])
    slots = write_items(items, pieces, masks, first_rows, first_steps)
    merged, depth = write_merges(merges, host[sources_at:], items, forest.rows)

    buffer = staging.to(devices[0], non_blocking=True)
    stream = torch._C._cuda_getCurrentRawStream(devices[0].index) if pinned else 0
    tables = Tables(
        buffer, stream, steps_at, rows_at, merges_at, sources_at, len(items), merged, slots, depth
    )
    stats = PlanStats(forest.attended, forest.distinct, loaded)
    return Plan(stats, geometry, shape, tables, rows, forest.max_block, devices)
