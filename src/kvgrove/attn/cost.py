"""The cost model: how long a launch takes, from the steps of its busiest program.

The constants are least-squares fits to timings on an H100, over many head shapes and batches; those
of MLA were read from a few timings. They affect speed only. Times are in microseconds.
"""

from functools import lru_cache
from typing import NamedTuple

from kvgrove.attn.shapes import HOPPER_TURN_TOKENS, NARROW_LANES, Geometry, Gpu, TileShape

BLEND = 3.6  # the norm that adds reading to computing: 1 is their sum, infinity the larger
MERGE_US = 0.9
SHORT_READ_US = 25  # over a longer read, how soon a tile starts does not matter

_BYTES_PER_US = 22_400  # from memory to one multiprocessor, while all of them are reading
_SMALL_STEP = 0.72  # the time of a step with half the usual 8,192 elements of K
_ITEM_ELEMENTS = 12_288  # starting and finishing an item takes as long as this much of K
_MERGE_BYTES_PER_US = 1_250_000  # of partial results, written and read again
_HOPPER_TURN_US = {64: 0.52, 128: 0.75, 256: 1.41, 576: 1.69}  # by the width of a key
_NARROW_FAVOUR = 0.98  # they win ties, since a plan may meet an FP8 cache, which they read faster


class Pace(NamedTuple):
    """How fast one tile shape runs for one model on one GPU."""

    start_us: float
    step_us: float  # alone on a multiprocessor
    pairing: float  # the share of that added if the step keeps all the lanes busy
    crowding: float  # the share added by each other program on the multiprocessor
    crowd_per_item: float  # the programs that an item puts on each multiprocessor
    resident: int
    overhead: int  # of an item, in steps
    turn: int  # the steps that a program takes at once
    token_us: float  # to read one from memory
    slot_us: float
    link_us: float  # for each slot in the deepest merge
    room: int  # the most queries in a band
    places: int  # the items that run at once
    chained: bool  # whether just so many programs start, whatever the layout


def item_overhead(shape: TileShape, geometry: Geometry) -> int:
    """The steps that take as long as starting and finishing an item."""
    if shape.hopper:
        return 2 * HOPPER_TURN_TOKENS // shape.step_tokens
    return max(_ITEM_ELEMENTS // (shape.step_tokens * geometry.padded_dim), 1)


@lru_cache(maxsize=256)
def pace(shape: TileShape, geometry: Geometry, gpu: Gpu) -> Pace:
    elements, narrow = shape.step_tokens * geometry.padded_dim, shape.lanes == NARROW_LANES
    start_us, step_us, crowding = (0.0, 0.9, 0.47) if narrow else (0.2, 0.94, 0.34)
    if geometry.latent:
        step_us *= 1.5 if narrow else 2.1
    elif elements < 8192:
        step_us *= _SMALL_STEP
    token_us = geometry.token_bytes / (_BYTES_PER_US * gpu.multiprocessors)
    found = Pace(
        start_us,
        step_us,
        pairing=0.0,
        crowding=crowding,
        crowd_per_item=shape.programs_per_item(geometry) / gpu.multiprocessors,
        resident=shape.resident,
        overhead=item_overhead(shape, geometry),
        turn=1,
        token_us=token_us * (_NARROW_FAVOUR if narrow else 1),
        slot_us=4 * geometry.q_heads * geometry.head_dim / _MERGE_BYTES_PER_US,
        link_us=0.035,
        room=shape.room(geometry),
        places=shape.places(geometry, gpu),
        chained=shape.hopper,
    )
    if not shape.hopper:
        return found
    turn = HOPPER_TURN_TOKENS // shape.step_tokens
    step_us = _HOPPER_TURN_US[max(geometry.padded_dim, 64)] / turn
    pairing = 0.0 if geometry.latent else 0.35
    return found._replace(step_us=step_us, pairing=pairing, turn=turn, link_us=0.085)
