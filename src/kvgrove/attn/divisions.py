"""Ways to divide a batch among programs. The cost model picks the fastest."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvgrove.attn.cost import SHORT_READ_US, Pace, pace
from kvgrove.attn.dealing import NEVER, best_deal, deal_bands, predict
from kvgrove.attn.forest import Forest
from kvgrove.attn.native import Ints
from kvgrove.attn.segments import split_at_segments, whole_segments
from kvgrove.attn.shapes import Geometry, Gpu, Rules, TileShape, tile_shapes
from kvgrove.attn.tables import step_width
from kvgrove.attn.tiles import Queries, Tiling, find_walks, tile, write_steps


class SortedBatch(NamedTuple):
    """All that the host knows of a batch, before it divides the work."""

    table: Ints
    forest: Forest
    queries: Queries
    geometry: Geometry
    rules: Rules

    def walks(self, shape: TileShape) -> Ints:
        _, starts, lengths, shared = self.forest[:4]
        return find_walks(starts, lengths, shared, shape.step_tokens, self.rules.deterministic)

    def write_steps(self, steps: Ints, tiling: Tiling) -> None:
        rows = (*self.forest[:3], tiling.walks, self.queries.firsts)
        sizes = (tiling.shape.step_tokens, self.geometry.block_size)
        write_steps(steps, self.table, *rows, tiling.first_rows, *sizes)


class Division(NamedTuple):
    """A batch cut into bands, and the bands into pieces."""

    tiling: Tiling
    pieces: Ints  # [items, 3]: band, first step, steps
    most_slots: int = 0
    predicted_us: float = 0.0


def slot_budget(speed: Pace, rules: Rules) -> int:
    """The most slots that a plan may use: a few bands' worth for each place."""
    return (8 if rules.deterministic else 4) * speed.places * speed.room


def divide_for_twin(batch: SortedBatch, shape: TileShape) -> Division:
    """PyTorch runs one thing at a time, so the bands are as wide as can be and stay whole."""
    tiling = tile(batch.queries, batch.walks(shape), shape, shape.room(batch.geometry))
    return Division(tiling, deal_bands(tiling.bands, 1, NEVER, 0)[0])


def divide_for_gpu(batch: SortedBatch, gpu: Gpu, shape: TileShape | None = None) -> Division:
    return min(candidates(batch, gpu, shape), key=attrgetter("predicted_us"))


def candidates(batch: SortedBatch, gpu: Gpu, only: TileShape | None = None) -> Iterator[Division]:
    _, forest, queries, geometry, rules = batch
    wide, narrow = tile_shapes(geometry.padded_dim, gpu)
    shape, may_split = only or wide, not rules.deterministic
    speed = pace(shape, geometry, gpu)
    tiling = tile(queries, batch.walks(shape), shape, speed.room, pack=may_split)
    yield _deal(tiling, batch, speed, may_split)

    # Narrow tiles start sooner and do less arithmetic, but repeat more of what is shared.
    short = forest.distinct * speed.token_us < SHORT_READ_US
    private = forest.attended <= 1.25 * forest.distinct
    if rules.deterministic:
        yield from _deal_segments(tiling, batch, speed)
    elif only is None and (short or private) and geometry.group <= narrow.lanes:
        walks = tiling.walks if narrow.step_tokens == wide.step_tokens else batch.walks(narrow)
        narrower = tile(queries, walks, narrow, narrow.room(geometry))
        if narrower.work * narrow.step_tokens <= 1.25 * tiling.work * wide.step_tokens:
            # Over a long read they are even only if they fill every multiprocessor.
            narrow_speed = pace(narrow, geometry, gpu)
            yield _deal(narrower, batch, narrow_speed, may_split, fill=not short)
            if short:
                tiling, speed = narrower, narrow_speed

    # Bands with fewer queries than fit can fill the GPU with no splits, and so with no merge.
    room = -(-len(queries.table) // max(speed.places * min(speed.resident, 2) // speed.resident, 1))
    if 0 < room < speed.room:
        thinner = tile(queries, tiling.walks, tiling.shape, room, pack=may_split)
        yield _deal(thinner, batch, speed, may_split=False)


def _deal(
    tiling: Tiling, batch: SortedBatch, speed: Pace, may_split: bool, fill: bool = False
) -> Division:
    forest, tokens = batch.forest, len(batch.queries.table)
    walked = len(forest.rows) * tiling.work * tiling.shape.step_tokens
    crossing = forest.attended * tokens / max(walked, 1)
    budget = slot_budget(speed, batch.rules) if may_split else 0
    return Division(
        tiling, *best_deal(tiling.bands, speed, forest.distinct, tokens, crossing, budget, fill)
    )


def _deal_segments(whole: Tiling, batch: SortedBatch, speed: Pace) -> Iterator[Division]:
    """Every band cut into its segments, then only the bands that are longer than a share."""
    _, forest, queries, geometry, rules = batch
    step_tokens, places = whole.shape.step_tokens, speed.places
    walks = whole_segments(whole.walks, step_tokens)
    tiling = tile(queries, walks, whole.shape, speed.room, pack=False)
    steps = np.empty((tiling.steps, step_width(step_tokens, geometry.block_size)), np.int32)
    batch.write_steps(steps, tiling)
    budget = slot_budget(speed, rules)
    for longest in (0, tiling.work // places):
        pieces, slots, deepest = split_at_segments(
            tiling.bands, steps, step_tokens, longest, budget
        )
        if 0 < slots <= budget:
            as_bands = np.ascontiguousarray(pieces[:, 1:])
            dealt, busiest, _, _ = deal_bands(as_bands, places, NEVER, speed.overhead)
            time = predict(speed, busiest, len(pieces), forest.distinct, float(slots), deepest)
            yield Division(tiling, pieces[dealt[:, 0]], slots, time)
