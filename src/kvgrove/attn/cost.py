"""The cost model: how long a launch takes, from the steps of its busiest program.

The constants are a least-squares fit to timings on an H100, over many head shapes and batches.
They affect speed only. Times are in microseconds.
"""

from functools import lru_cache
from typing import NamedTuple

from kvgrove.attn.shapes import NARROW_LANES, Geometry, Gpu, TileShape

BLEND = 3.6  # the norm that adds reading to computing: 1 is their sum, infinity the larger
MERGE_US = 0.9
MERGE_US_PER_LINK = 0.035  # in one query's chain of slots
SHORT_READ_US = 25  # over a longer read, how soon a tile starts does not matter

_BYTES_PER_US = 22_400  # from memory to one multiprocessor, while all of them are reading
_SMALL_STEP = 0.72  # the time of a step with half the usual 8,192 elements of K
_ITEM_ELEMENTS = 12_288  # starting and finishing an item takes as long as this much of K
_MERGE_BYTES_PER_US = 1_250_000  # of partial results, written and read again


class Pace(NamedTuple):
    """How fast one tile shape runs for one model on one GPU."""

    start_us: float
    step_us: float  # alone on a multiprocessor
    crowding: float  # the share of that added by each other program there
    crowd_per_item: float  # the programs that an item puts on each multiprocessor
    resident: int
    overhead: int  # of an item, in steps
    token_us: float  # to read one from memory
    slot_us: float
    room: int  # the most queries in a band
    places: tuple[int, ...]  # with 1, 2, ... `resident` programs on each multiprocessor

    def predict(self, busiest: int, items: int, distinct: int, slots: float, depth: int) -> float:
        crowd = min(max(items * self.crowd_per_item, 1), self.resident)
        computing = busiest * self.step_us * (1 + self.crowding * (crowd - 1))
        time: float = (computing**BLEND + (distinct * self.token_us) ** BLEND) ** (1 / BLEND)
        if slots:
            time += MERGE_US + slots * self.slot_us + depth * MERGE_US_PER_LINK
        return self.start_us + time


@lru_cache(maxsize=256)
def pace(shape: TileShape, geometry: Geometry, gpu: Gpu) -> Pace:
    elements = shape.step_tokens * geometry.padded_dim
    start_us, step_us, crowding = (
        (0, 0.9, 0.47) if shape.lanes == NARROW_LANES else (0.2, 0.94, 0.34)
    )
    if geometry.latent:
        step_us *= 1.6
    elif elements < 8192:
        step_us *= _SMALL_STEP
    return Pace(
        start_us,
        step_us,
        crowding,
        crowd_per_item=shape.programs_per_item(geometry) / gpu.multiprocessors,
        resident=shape.resident,
        overhead=max(_ITEM_ELEMENTS // elements, 1),
        token_us=geometry.token_bytes / (_BYTES_PER_US * gpu.multiprocessors),
        slot_us=4 * geometry.q_heads * geometry.head_dim / _MERGE_BYTES_PER_US,
        room=shape.room(geometry),
        places=tuple(shape.places(geometry, gpu, 1 + more) for more in range(shape.resident)),
    )
