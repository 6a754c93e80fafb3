"""The tile shapes that a plan may take, each with its pace, in a form that compiled code reads."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kvgrove.attn.cost import Pace, item_overhead, pace
from kvgrove.attn.plans import Recipe
from kvgrove.attn.shapes import Geometry, Gpu, Rules, TileShape, tile_shapes, twin_shape

# Of a `divisions.Offer`. Numba takes in an array of records far sooner than named tuples.
_FIELDS = np.dtype(
    [("number", int), ("step_tokens", int), ("step_width", int), *Pace.__annotations__.items()]
)
_UNTIMED = Pace._make(0 for _ in Pace._fields)


class Offers(NamedTuple):
    recipes: tuple[Recipe, ...]
    records: np.ndarray[Any, Any]  # one for each


@lru_cache(maxsize=256)
def list_offers(
    geometry: Geometry, rules: Rules, gpu: Gpu | None, only: TileShape | None = None
) -> Offers:
    """The shapes in the order in which `divisions.candidates` expects them."""
    shapes = (only,) if only else _shapes(geometry, rules, gpu)
    recipes = tuple(Recipe(geometry, rules, shape) for shape in shapes)
    records = [
        (number, recipe.shape.step_tokens, recipe.step_width, *_pace(recipe.shape, geometry, gpu))
        for number, recipe in enumerate(recipes)
    ]
    return Offers(recipes, np.array(records, _FIELDS))


def _shapes(geometry: Geometry, rules: Rules, gpu: Gpu | None) -> tuple[TileShape, ...]:
    return tile_shapes(geometry, rules, gpu) if gpu else (twin_shape(rules),)


def _pace(shape: TileShape, geometry: Geometry, gpu: Gpu | None) -> Pace:
    """The twin has one place, and no multiprocessor to be resident on."""
    if gpu:
        return pace(shape, geometry, gpu)
    overhead, room = item_overhead(shape, geometry), shape.room(geometry)
    return _UNTIMED._replace(overhead=overhead, turn=1, room=room, places=1)
