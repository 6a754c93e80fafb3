"""Ways to divide a batch among programs. The cost model picks the fastest."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvgrove.attn.cost import SHORT_READ_US, pace
from kvgrove.attn.forest import Forest
from kvgrove.attn.native import Ints
from kvgrove.attn.schedule import deal_bands
from kvgrove.attn.segments import split_at_segments, whole_segments
from kvgrove.attn.shapes import Geometry, Gpu, Rules, TileShape, tile_shapes
from kvgrove.attn.tables import step_width
from kvgrove.attn.tiles import Queries, Tiling, find_links, tile, write_steps

_NEVER = 2**40  # a share of steps that no band reaches


class SortedBatch(NamedTuple):
    """All that the host knows of a batch, before it divides the work."""

    table: Ints
    forest: Forest
    queries: Queries
    geometry: Geometry
    rules: Rules

    def links(self, shape: TileShape) -> Ints:
        forest, in_order = self.forest, self.rules.deterministic
        return find_links(forest.starts, forest.shared, shape.step_tokens, in_order)

    def write_steps(self, steps: Ints, tiling: Tiling) -> None:
        rows = (self.forest.rows, self.forest.starts, self.forest.lengths, tiling.links)
        sizes = (tiling.shape.step_tokens, self.geometry.block_size)
        write_steps(steps, self.table, *rows, self.queries.firsts, tiling.first_rows, *sizes)


class Division(NamedTuple):
    """A batch cut into bands, and the bands into pieces."""

    tiling: Tiling
    pieces: Ints  # [items, 3]: band, first step, steps
    most_slots: int = 0
    predicted_us: float = 0.0


def slot_budget(shape: TileShape, geometry: Geometry, rules: Rules, gpu: Gpu) -> int:
    """The most slots that a plan may use: a few bands' worth for each place."""
    return (8 if rules.deterministic else 4) * shape.places(geometry, gpu) * shape.room(geometry)


def divide_for_twin(batch: SortedBatch, shape: TileShape) -> Division:
    """PyTorch runs one thing at a time, so the bands are as wide as can be and stay whole."""
    room = shape.room(batch.geometry)
    tiling = tile(batch.forest, batch.queries, batch.links(shape), shape, room)
    return Division(tiling, deal_bands(tiling.bands, 1, _NEVER, 0)[0])


def divide_for_gpu(batch: SortedBatch, gpu: Gpu, shape: TileShape | None = None) -> Division:
    return min(candidates(batch, gpu, shape), key=lambda division: division.predicted_us)


def candidates(batch: SortedBatch, gpu: Gpu, only: TileShape | None = None) -> Iterator[Division]:
    _, forest, queries, geometry, rules = batch
    wide, narrow = tile_shapes(geometry.padded_dim, gpu)
    shape = only or wide
    links, pack = batch.links(shape), not rules.deterministic
    tiling = tile(forest, queries, links, shape, shape.room(geometry), pack)
    yield from _deal(tiling, batch, gpu, may_split=not rules.deterministic)

    if rules.deterministic:
        yield from _deal_segments(tiling, batch, gpu)
    elif only is None and suits_narrow(geometry, gpu, forest.distinct):
        # Narrow tiles start and finish sooner, which counts only if they repeat few shared steps.
        if narrow.step_tokens != shape.step_tokens:
            links = batch.links(narrow)
        narrower = tile(forest, queries, links, narrow, narrow.room(geometry))
        if narrower.work * narrow.step_tokens <= 1.25 * tiling.work * shape.step_tokens:
            tiling, shape = narrower, narrow
            yield from _deal(tiling, batch, gpu, may_split=True)

    # Bands with fewer queries than fit can fill the GPU with no splits, and so with no merge.
    room = -(-len(queries.table) // shape.places(geometry, gpu, min(shape.resident, 2)))
    if 0 < room < shape.room(geometry):
        thinner = tile(forest, queries, tiling.links, shape, room, pack)
        yield from _deal(thinner, batch, gpu, may_split=False)


def suits_narrow(geometry: Geometry, gpu: Gpu, tokens: int) -> bool:
    """Whether narrow tiles are worth a thought for a batch that reads so many tokens."""
    narrow = tile_shapes(geometry.padded_dim, gpu)[1]
    short = tokens * pace(narrow, geometry, gpu).token_us < SHORT_READ_US
    return geometry.group <= narrow.lanes and (short or geometry.latent)


def _deal(tiling: Tiling, batch: SortedBatch, gpu: Gpu, may_split: bool) -> Iterator[Division]:
    """The bands left whole, then dealt out evenly to 1, 2, ... programs on each multiprocessor."""
    _, forest, queries, geometry, rules = batch
    shape, bands, tokens = tiling.shape, len(tiling.bands), len(queries.table)
    speed, room = pace(shape, geometry, gpu), shape.room(geometry)
    deals = [(shape.places(geometry, gpu), _NEVER)]
    for resident in range(1, shape.resident + 1) if may_split else ():
        places = shape.places(geometry, gpu, resident)
        if bands < places or resident == shape.resident:
            deals.append((places, -(-(tiling.work + speed.overhead * bands) // places)))

    for places, share in deals:
        pieces, busiest, cuts, deepest = deal_bands(tiling.bands, places, share, speed.overhead)
        split, slots = min(cuts, bands), 0.0
        if cuts:
            if (split + cuts) * room > slot_budget(shape, geometry, rules, gpu):
                continue
            # A split band needs a slot for each query, and another for each that a cut crosses.
            seen = forest.attended * tokens / len(forest.rows) / shape.step_tokens
            slots = split * tokens / bands + cuts * min(seen / tiling.work, room)
        time = speed.predict(busiest, len(pieces), forest.distinct, slots, deepest)
        yield Division(tiling, pieces, (split + cuts) * room, time)


def _deal_segments(whole: Tiling, batch: SortedBatch, gpu: Gpu) -> Iterator[Division]:
    """Every band cut into its segments, then only the bands that are longer than a share."""
    _, forest, queries, geometry, rules = batch
    shape = whole.shape
    speed, places = pace(shape, geometry, gpu), shape.places(geometry, gpu)
    links = whole_segments(whole.links, shape.step_tokens)
    tiling = tile(forest, queries, links, shape, shape.room(geometry), pack=False)
    steps = np.empty((tiling.steps, step_width(shape.step_tokens, geometry.block_size)), np.int32)
    batch.write_steps(steps, tiling)
    for longest in (0, tiling.work // places):
        pieces, slots, deepest = split_at_segments(tiling.bands, steps, shape.step_tokens, longest)
        if 0 < slots <= slot_budget(shape, geometry, rules, gpu):
            as_bands = np.ascontiguousarray(pieces[:, 1:])
            dealt, busiest, _, _ = deal_bands(as_bands, places, _NEVER, speed.overhead)
            time = speed.predict(busiest, len(pieces), forest.distinct, slots, deepest)
            yield Division(tiling, pieces[dealt[:, 0]], slots, time)
