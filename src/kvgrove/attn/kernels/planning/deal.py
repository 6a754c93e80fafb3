"""Deals the bands out: they are laid end to end, and each place takes an equal stretch."""

import triton
import triton.language as tl

from kvgrove.attn import cost
from kvgrove.attn.kernels import fields
from kvgrove.attn.kernels.planning import scratch
from kvgrove.attn.kernels.planning.scratch import at, planning_kernel, read, search

# A candidate is one of these ways to cut, on all the places, or a half or a quarter of them.
WHOLE = tl.constexpr(0)  # only between bands
EVEN = tl.constexpr(1)  # anywhere
ALIGNED = tl.constexpr(2)  # on as many places for each band, so that equal bands are cut alike
WAYS = tl.constexpr(3)
CANDIDATES = 9

_BLEND = tl.constexpr(cost.BLEND)
_MERGE_US = tl.constexpr(cost.MERGE_US)


@planning_kernel
def deal_bands(
    rows_ptr: tl.tensor,
    bands_ptr: tl.tensor,
    deals_ptr: tl.tensor,
    times_ptr: tl.tensor,  # [candidates] float32
    plan_ptr: tl.tensor,
    count: tl.int32,
    band_stride: tl.int32,
    C: tl.constexpr,
) -> None:
    """One program works out one candidate, and predicts its time as `dealing.predict` does."""
    candidate, bands = tl.program_id(0), (bands_ptr, band_stride)
    total = tl.load(at((rows_ptr, count + 1), scratch.ROW_FIRST_BAND, count))
    work = tl.load(at(bands, scratch.BAND_WORK, total))
    whole = candidate % WAYS == WHOLE
    used = tl.full([], C.places, tl.int32) >> candidate // WAYS
    used = tl.maximum(tl.minimum(used, work // (C.overhead + 1)).to(tl.int32), 1)
    some = tl.maximum(total, 1)
    if whole:  # as few places as need no more rounds
        used = tl.cdiv(some, tl.cdiv(some, used))
    if (candidate % WAYS == ALIGNED) & (used > some):
        used -= used % some

    place = tl.arange(0, C.padded_places)
    band, offset, begin = _boundary(bands, total, work, place, used, whole, C)
    next_band, next_offset, end = _boundary(bands, total, work, place + 1, used, whole, C)
    deal = (deals_ptr + candidate * scratch.DEAL_FIELDS * C.padded_places, C.padded_places)
    tl.store(at(deal, scratch.DEAL_BAND, place), band)
    tl.store(at(deal, scratch.DEAL_OFFSET, place), offset)

    busiest = tl.max(end - begin + tl.where(offset > 0, C.overhead, 0)).to(tl.float32)
    crowd = tl.minimum(tl.maximum(used * C.crowd_per_item, 1.0), C.resident)
    computing = busiest * C.step_us * (1 + C.crowding * (crowd - 1))
    distinct = tl.load(plan_ptr.to(tl.pointer_type(tl.int64)) + fields.HEADER_STATS + 1)
    reading = distinct.to(tl.float32) * C.token_us
    time = _power(_power(computing, _BLEND) + _power(reading, _BLEND), 1 / _BLEND)
    cut = next_offset > 0
    cuts = tl.sum(cut.to(tl.int32))
    if cuts > 0:
        opens = cut & ((offset == 0) | (band != next_band))
        queries = read(bands, scratch.BAND_QUERIES, next_band, cut).to(tl.float32)
        slots = tl.sum(tl.where(opens, 1.5, 0.5) * queries)  # about half cross a cut
        depth = cuts / tl.sum(opens.to(tl.int32))
        time += _MERGE_US + slots * C.slot_us + depth * C.link_us
    tl.store(times_ptr + candidate, time)


@triton.jit
def _boundary(
    bands: tl.tuple,
    total: tl.tensor,
    work: tl.tensor,
    place: tl.tensor,
    used: tl.tensor,
    whole: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Where each place starts: the band, the step within it, and the work before that."""
    ideal = tl.minimum(place, used) * work // used
    band = search(bands, scratch.BAND_WORK, total, ideal)
    steps = read(bands, scratch.BAND_STEPS, band, band < total)
    into = ideal - tl.load(at(bands, scratch.BAND_WORK, band))
    offset = into - C.overhead
    least = tl.where(whole, work, tl.maximum(tl.minimum(work // used // 2, C.overhead), 1))
    cut = (offset >= least) & (steps - offset >= least)
    band += (~cut & (2 * into > steps + C.overhead)).to(tl.int32)  # or else the nearer end
    if whole & (used == total):
        band = tl.minimum(place, total)
    before = tl.where(cut, ideal, tl.load(at(bands, scratch.BAND_WORK, band)))
    return band, tl.where(cut, offset, 0).to(tl.int32), before


@triton.jit
def _power(x: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    return tl.exp2(tl.log2(x + 1e-3) * exponent)
