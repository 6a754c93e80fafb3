"""The cost model: list a few ways to divide a batch among programs, and take the fastest.

The constants are a least-squares fit to timings on an H100, over many head shapes and batches.
They affect speed only. Times are in microseconds.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kvgrove.attn.forest import Forest
from kvgrove.attn.native import Ints
from kvgrove.attn.schedule import split_tiles
from kvgrove.attn.shapes import NARROW_LANES, TWIN_SHAPE, Geometry, Gpu, TileShape, tile_shapes
from kvgrove.attn.tiles import cut_tiles

_BYTES_PER_US = 22_400  # from memory to one multiprocessor, while all of them are reading
_BLEND = 3.6  # the norm that adds reading to computing: 1 is their sum, infinity the larger
_SMALL_STEP = 0.72  # the time of a step with half the usual 8,192 elements of K
_ITEM_ELEMENTS = 12_288  # starting and finishing an item takes as long as this much of K
_MERGE_US = 0.9
_MERGE_BYTES_PER_US = 1_250_000  # of partial results, written and read again
_MERGE_US_PER_SLOT = 0.035  # in one row's chain
_SHORT_READ_US = 25  # over a longer read, narrow tiles gain nothing and are less even
_NEVER = 2**40  # a share of steps that no tile reaches


class _Pace(NamedTuple):
    start_us: float
    step_us: float  # alone on a multiprocessor
    crowding: float  # the share of that added by each other program there


_WIDE_PACE = _Pace(start_us=0.2, step_us=0.94, crowding=0.34)
_NARROW_PACE = _Pace(start_us=0.0, step_us=0.90, crowding=0.47)


class Tiling(NamedTuple):
    shape: TileShape
    first_rows: Ints  # [tiles + 1]
    first_steps: Ints  # [tiles + 1]


class Division(NamedTuple):
    """A batch cut into tiles, and the tiles into pieces."""

    tiling: Tiling
    pieces: Ints  # [items, 3]: tile, first step, steps
    predicted_us: float = 0.0


def divide_for_twin(forest: Forest, geometry: Geometry) -> Division:
    """PyTorch runs one thing at a time, so the tiles are as wide as can be and stay whole."""
    tiling = _tile(forest, TWIN_SHAPE, TWIN_SHAPE.max_rows(geometry))
    return Division(tiling, split_tiles(tiling.first_steps, 1, _NEVER, 0)[0])


def divide_for_gpu(forest: Forest, geometry: Geometry, gpu: Gpu) -> Division:
    return min(candidates(forest, geometry, gpu), key=lambda division: division.predicted_us)


def candidates(forest: Forest, geometry: Geometry, gpu: Gpu) -> Iterator[Division]:
    wide, narrow = tile_shapes(geometry.padded_dim, gpu)
    tiling = _tile(forest, wide, wide.max_rows(geometry))
    yield from _deal(tiling, forest, geometry, gpu, may_split=True)

    # Narrow tiles start and finish sooner, which counts only if they repeat few shared steps.
    if geometry.group <= narrow.lanes and _reading_us(forest, geometry, gpu) < _SHORT_READ_US:
        narrower = _tile(forest, narrow, narrow.max_rows(geometry))
        if narrower.first_steps[-1] <= 1.25 * tiling.first_steps[-1]:
            tiling = narrower
            yield from _deal(tiling, forest, geometry, gpu, may_split=True)

    # Tiles with fewer rows than fit can fill the GPU with no splits, and so with no merge.
    shape = tiling.shape
    rows = -(-len(forest.rows) // _places(2, shape, geometry, gpu))
    if 0 < rows < shape.max_rows(geometry):
        yield from _deal(_tile(forest, shape, rows), forest, geometry, gpu, may_split=False)


def _tile(forest: Forest, shape: TileShape, max_rows: int) -> Tiling:
    return Tiling(shape, *cut_tiles(forest.lengths, forest.shared, shape.step_tokens, max_rows))


def _places(resident: int, shape: TileShape, geometry: Geometry, gpu: Gpu) -> int:
    """How many items run at once, with `resident` programs on each multiprocessor."""
    return max(resident * gpu.multiprocessors // shape.programs_per_item(geometry), 1)


def _reading_us(forest: Forest, geometry: Geometry, gpu: Gpu) -> float:
    kv_bytes = 4 * forest.distinct * geometry.kv_heads * geometry.head_dim
    return kv_bytes / (_BYTES_PER_US * gpu.multiprocessors)


def _deal(
    tiling: Tiling, forest: Forest, geometry: Geometry, gpu: Gpu, may_split: bool
) -> Iterator[Division]:
    """The tiles left whole, then dealt out evenly to 1, 2, ... programs on each multiprocessor."""
    shape, _, first_steps = tiling
    tiles, steps = len(first_steps) - 1, int(first_steps[-1])
    step_elements = shape.step_tokens * geometry.padded_dim
    overhead = max(_ITEM_ELEMENTS // step_elements, 1)
    deals = [(_places(shape.resident, shape, geometry, gpu), _NEVER)]
    for resident in range(1, shape.resident + 1) if may_split else ():
        places = _places(resident, shape, geometry, gpu)
        if tiles < places or resident == shape.resident:
            deals.append((places, -(-(steps + overhead * tiles) // places)))

    pace = _NARROW_PACE if shape.lanes == NARROW_LANES else _WIDE_PACE
    step_us = pace.step_us * (1 if step_elements >= 8192 else _SMALL_STEP)
    reading = _reading_us(forest, geometry, gpu)
    crowd_per_item = shape.programs_per_item(geometry) / gpu.multiprocessors
    for places, share in deals:
        pieces, busiest, cuts, deepest = split_tiles(first_steps, places, share, overhead)
        crowd = min(max(len(pieces) * crowd_per_item, 1), shape.resident)
        computing = busiest * step_us * (1 + pace.crowding * (crowd - 1))
        time = pace.start_us + (computing**_BLEND + reading**_BLEND) ** (1 / _BLEND)
        if cuts:
            # A split tile needs a slot for each row, and another for each row that a cut crosses.
            slots = min(cuts, tiles) * len(forest.rows) / tiles
            slots += cuts * forest.attended / (steps * shape.step_tokens)
            partial_bytes = 4 * slots * geometry.q_heads * geometry.head_dim
            time += _MERGE_US + partial_bytes / _MERGE_BYTES_PER_US + deepest * _MERGE_US_PER_SLOT
        yield Division(tiling, pieces, time)
