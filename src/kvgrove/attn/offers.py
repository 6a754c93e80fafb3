"""The tile shapes that a plan may take, each with its pace, in a form that compiled code reads."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kvgrove.attn.cost import Pace, item_overhead, pace
from kvgrove.attn.shapes import Geometry, Gpu, Rules, TileShape, tile_shapes, twin_shape
from kvgrove.attn.tables import step_width

Offer = Any  # a record of `_FIELDS`, which Numba takes in far sooner than a named tuple
_FIELDS = np.dtype(
    [("number", int), ("step_tokens", int), ("step_width", int), *Pace.__annotations__.items()]
)
_UNTIMED = Pace._make(0 for _ in Pace._fields)


class Offers(NamedTuple):
    shapes: tuple[TileShape, ...]
    records: np.ndarray[Any, Any]  # an `Offer` for each


@lru_cache(maxsize=256)
def list_offers(
    geometry: Geometry, rules: Rules, gpu: Gpu | None, only: TileShape | None = None
) -> Offers:
    """The shapes in the order in which `divisions.candidates` expects them."""
    shapes = (only,) if only else _shapes(geometry, rules, gpu)
    records = [
        (
            number,
            shape.step_tokens,
            step_width(shape.step_tokens, geometry.block_size),
            *(pace(shape, geometry, gpu) if gpu else _twin_pace(shape, geometry)),
        )
        for number, shape in enumerate(shapes)
    ]
    return Offers(shapes, np.array(records, _FIELDS))


def _shapes(geometry: Geometry, rules: Rules, gpu: Gpu | None) -> tuple[TileShape, ...]:
    if gpu is None:
        return (twin_shape(rules),)
    wide, narrow = tile_shapes(geometry.padded_dim, gpu)
    return (wide,) if rules.deterministic or geometry.group > narrow.lanes else (wide, narrow)


def _twin_pace(shape: TileShape, geometry: Geometry) -> Pace:
    """One place, and no multiprocessor to be resident on."""
    overhead, room = item_overhead(shape, geometry), shape.room(geometry)
    return _UNTIMED._replace(overhead=overhead, room=room, places=1)
