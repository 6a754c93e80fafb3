"""The cost model: list a few ways to divide a batch among programs, and take the fastest.

The constants are a least-squares fit to timings on an H100, over many head shapes and batches.
They affect speed only. Times are in microseconds.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kvgrove.attn.forest import Forest
from kvgrove.attn.native import Ints
from kvgrove.attn.schedule import split_tiles
from kvgrove.attn.shapes import TWIN_SHAPE, Geometry, Gpu, TileShape, tile_shapes
from kvgrove.attn.tiles import cut_tiles

_BYTES_PER_US = 23_000  # from memory to one multiprocessor, while all of them are reading
_STEP_US = {
    16: 0.86,
    32: 0.88,
    64: 0.90,
}  # by lanes: a step of 8,192 keys' elements, with no competition
_SMALL_STEP = 0.64  # of that, for a step of half the size
_CROWDING = 0.42  # more, for each other program on the multiprocessor
_OVERLAP = 2.4  # the norm that blends reading and computing: 1 is their sum, infinity the larger
_MERGE_US = 0.25
_MERGE_BYTES_PER_US = 1_100_000  # of partial results, written and read again
_MERGE_US_PER_SLOT = 0.06  # in one row's chain
_ITEM_ELEMENTS = 12_288  # starting and finishing an item takes as long as this many of K's elements
_NEVER = 2**40  # a share of steps that no tile reaches


class Division(NamedTuple):
    """A batch cut into tiles, and the tiles into pieces."""

    shape: TileShape
    first_rows: Ints  # [tiles + 1]
    first_steps: Ints  # [tiles + 1]
    pieces: Ints  # [items, 3]: tile, first step, steps


def divide_for_twin(forest: Forest, geometry: Geometry) -> Division:
    """PyTorch runs one thing at a time, so the tiles are as wide as can be and stay whole."""
    shape = TWIN_SHAPE
    tiles = cut_tiles(forest.lengths, forest.shared, shape.step_tokens, shape.max_rows(geometry))
    return Division(shape, *tiles, split_tiles(tiles[1], 1, _NEVER, 0)[0])


def divide_for_gpu(forest: Forest, geometry: Geometry, gpu: Gpu) -> Division:
    """The candidate that is predicted to finish first."""
    kv_bytes = 4 * forest.distinct * geometry.kv_heads * geometry.head_dim
    reading = kv_bytes / (_BYTES_PER_US * gpu.multiprocessors)
    timed = (
        timing
        for shape, first_rows, first_steps, may_split in _tilings(forest, geometry, gpu)
        for timing in _splits(forest, geometry, gpu, shape, first_rows, first_steps, may_split)
    )
    return min(timed, key=lambda timing: timing.total(reading)).division


class _Timing(NamedTuple):
    division: Division
    computing: float
    merging: float

    def total(self, reading: float) -> float:
        blended: float = (self.computing**_OVERLAP + reading**_OVERLAP) ** (1 / _OVERLAP)
        return blended + self.merging


def _tilings(
    forest: Forest, geometry: Geometry, gpu: Gpu
) -> Iterator[tuple[TileShape, Ints, Ints, bool]]:
    """Shapes with their tiles, and whether those are worth splitting."""
    wide, narrow = tile_shapes(geometry.padded_dim, gpu)

    def cut(max_rows: int) -> tuple[Ints, Ints]:
        return cut_tiles(forest.lengths, forest.shared, wide.step_tokens, max_rows)

    # Narrow tiles start and finish sooner, which counts only if they repeat few shared steps.
    shape, tiles = wide, cut(wide.max_rows(geometry))
    yield shape, *tiles, True
    if geometry.group <= narrow.lanes:
        narrow_tiles = cut(narrow.max_rows(geometry))
        if narrow_tiles[1][-1] <= 1.25 * tiles[1][-1]:
            shape = narrow
            yield shape, *narrow_tiles, True

    # Tiles with fewer rows than fit can fill the GPU with no splits, and so with no merge.
    places = max(2 * gpu.multiprocessors // shape.programs_per_item(geometry), 1)
    if 0 < (rows := -(-len(forest.rows) // places)) < shape.max_rows(geometry):
        yield shape, *cut(rows), False


def _splits(
    forest: Forest,
    geometry: Geometry,
    gpu: Gpu,
    shape: TileShape,
    first_rows: Ints,
    first_steps: Ints,
    may_split: bool,
) -> Iterator[_Timing]:
    """The tiles left whole, and dealt out evenly to 1, 2, ... programs on each multiprocessor."""
    programs, step_elements = (
        shape.programs_per_item(geometry),
        shape.step_tokens * geometry.padded_dim,
    )
    tiles, steps = len(first_steps) - 1, int(first_steps[-1])
    overhead = max(_ITEM_ELEMENTS // step_elements, 1)
    step_us = _STEP_US[shape.lanes] * (1 if step_elements >= 8192 else _SMALL_STEP)
    rows_per_step = forest.attended / max(steps * shape.step_tokens, 1)
    most_places = max(shape.resident * gpu.multiprocessors // programs, 1)

    deals = [(most_places, _NEVER)]
    for resident in range(1, shape.resident + 1) if may_split else ():
        places = max(resident * gpu.multiprocessors // programs, 1)
        if tiles < places or resident == shape.resident:
            deals.append((places, -(-(steps + overhead * tiles) // places)))

    for places, share in deals:
        pieces, busiest, cuts, deepest = split_tiles(first_steps, places, share, overhead)
        crowd = min(max(len(pieces) * programs / gpu.multiprocessors, 1), shape.resident)
        computing = busiest * step_us * (1 + _CROWDING * (crowd - 1))
        merging = 0.0
        if cuts:
            slots = cuts * rows_per_step + min(cuts, tiles) * len(forest.rows) / tiles
            partial_bytes = 4 * slots * geometry.q_heads * geometry.head_dim
            merging = _MERGE_US + partial_bytes / _MERGE_BYTES_PER_US + deepest * _MERGE_US_PER_SLOT
        yield _Timing(Division(shape, first_rows, first_steps, pieces), computing, merging)
