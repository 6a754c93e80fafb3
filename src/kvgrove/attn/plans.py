"""A plan, and the room that one needs if it is to fit any batch up to some size."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from kvgrove.attn.cost import pace
from kvgrove.attn.divisions import slot_budget
from kvgrove.attn.limits import MAX_PLAN_WORDS
from kvgrove.attn.repeats import Repeat
from kvgrove.attn.shapes import Geometry, Gpu, Rules, TileShape
from kvgrove.attn.tables import (
    HEADER_FAULTS,
    HEADER_STATS,
    HEADER_WIDTH,
    Layout,
    place_tables,
    step_width,
)


@dataclass(frozen=True)
class PlanStats:
    """Tokens of KV, for one head of one layer."""

    attended: int  # what each row's queries see, added up: what attention without sharing reads
    distinct: int  # with each shared prefix counted once: the least that can be read
    loaded: int  # what this plan reads


class Recipe(NamedTuple):
    """What a plan is made for. No batch changes any of it."""

    geometry: Geometry
    rules: Rules
    shape: TileShape

    @property
    def step_width(self) -> int:
        return step_width(self.shape.step_tokens, self.geometry.block_size)


class Plan:
    """How to attend over one batch. `kvgrove.plan` makes it, and every layer can use it.

    It holds a copy of what it needs from the block table, and is never changed by use.
    """

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        buffer: torch.Tensor,
        devices: tuple[torch.device, ...],
        stats: PlanStats | None = None,
    ) -> None:
        self._recipe = recipe
        self._buffer = buffer
        self._devices = devices  # where the tensors may be
        self._stream = 0  # that the buffer was allocated on
        if buffer.is_cuda:
            self._stream = torch._C._cuda_getCurrentRawStream(buffer.get_device())
        self._describe(layout, stats)

    def _describe(self, layout: Layout, stats: PlanStats | None) -> None:
        self._layout, self._stats = layout, stats
        self._repeats: dict[Hashable, Repeat] = {}
        # As a tensor, these numbers can change without making torch.compile start again.
        geometry, rules, shape = self._recipe
        numbers = geometry + rules + shape + layout
        self._numbers = torch.from_numpy(np.fromiter(numbers, np.int64, len(numbers)))

    @classmethod
    def _restore(cls, buffer: torch.Tensor, numbers: torch.Tensor) -> "Plan":
        """The plan that these two tensors came from."""
        values = iter(numbers.tolist())
        geometry, rules, shape, layout = (
            list(islice(values, len(kind._fields))) for kind in (Geometry, Rules, TileShape, Layout)
        )
        recipe = Recipe(Geometry(*geometry), Rules(*rules), TileShape(*shape))
        plan = cls(recipe, Layout(*layout), buffer, (buffer.device, torch.device("cpu")))
        plan._stream = -1  # unknown
        return plan

    def _buffer_for(self, device: torch.device) -> torch.Tensor:
        """The buffer, safe to read on the current stream even if the plan is freed first."""
        buffer = self._buffer.to(device)
        if buffer.is_cuda and torch._C._cuda_getCurrentRawStream(device.index) != self._stream:
            buffer.record_stream(torch.cuda.current_stream(device))
        return buffer

    def _merge_depth(self, tokens: int) -> int:
        """The most slots in one merge. A graph needs a guess: full bands, dealt to every place."""
        (geometry, _, shape), layout = self._recipe, self._layout
        return (
            layout.places * shape.room(geometry) // tokens if layout.fixed else layout.merge_depth
        )

    @property
    def stats(self) -> PlanStats:
        """The tokens attended, distinct and loaded. Waits for the GPU if it did the planning."""
        if self._stats is not None:
            return self._stats
        header = self._buffer[:HEADER_WIDTH].cpu().numpy()
        if faults := header[HEADER_FAULTS]:
            raise ValueError(
                f"the seq_lens or query_lens of {faults} rows were negative, or beyond the row, "
                "the table or the Planner's capacity; KVGROVE_CHECK_INDICES=1 names them"
            )
        return PlanStats(*header.view(np.int64)[HEADER_STATS : HEADER_STATS + 3].tolist())

    def __repr__(self) -> str:
        return f"Plan(on {self._devices[0]}, {self._stats or 'made there'})"


class Capacity(NamedTuple):
    """The largest batch that a fixed layout has room for."""

    rows: int
    row_tokens: int
    query_tokens: int

    def bands(self, recipe: Recipe) -> int:
        whole = self.query_tokens // recipe.shape.room(recipe.geometry)
        return min(self.rows + whole, self.query_tokens)


@lru_cache(maxsize=256)
def fixed_layout(recipe: Recipe, capacity: Capacity, gpu: Gpu | None) -> Layout:
    """Room for every batch within `capacity`, and a launch that suits them all."""
    geometry, rules, shape = recipe
    rows, row_tokens, tokens = capacity
    places = shape.places(geometry, gpu) if gpu else 1
    slots = slot_budget(pace(shape, geometry, gpu), rules) if gpu else 0
    merges = min(tokens, slots if rules.deterministic else slots // 2)
    steps = min(
        rows * -(-row_tokens // shape.step_tokens),
        rows * (rules.window // shape.step_tokens + 3) + tokens // shape.step_tokens,
    )
    items = capacity.bands(recipe) + 2 * places + slots
    offsets = place_tables(items, tokens, merges, slots, (steps + 1) * recipe.step_width)
    return Layout(*offsets, places, merges, slots, least_tokens=0, most_tokens=tokens, fixed=True)


def check_plan_size(words: int, cause: str) -> None:
    if words > MAX_PLAN_WORDS:
        raise ValueError(
            f"{cause} need a plan of {4 * words:,} bytes; the limit is {4 * MAX_PLAN_WORDS:,}"
        )
