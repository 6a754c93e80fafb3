"""Balances the query tiles as stream-K does: laid end to end, an equal range to each worker."""

import triton
import triton.language as tl

from kvgrove.attn.plan import fields
from kvgrove.attn.planning.device import scratch
from kvgrove.attn.planning.device.scratch import at, planning_kernel, read, search

# A candidate is one of these ways to split, on all the workers, or a half or a quarter of them.
WHOLE = tl.constexpr(0)  # only between query tiles
EVEN = tl.constexpr(1)  # anywhere
ALIGNED = tl.constexpr(2)  # on as many workers for each query tile, so equal ones split alike
WAYS = tl.constexpr(3)
CANDIDATES = 9


@planning_kernel
def balance_q_tiles(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    q_tiles_ptr: tl.tensor,  # [Q_TILE_FIELDS, q_tile_stride]
    workers_ptr: tl.tensor,  # [candidates, WORKER_FIELDS, padded_workers]
    times_ptr: tl.tensor,  # [candidates] float32
    plan_ptr: tl.tensor,
    room: tl.int32,
    q_tile_stride: tl.int32,
    C: tl.constexpr,
) -> None:
    """One CTA works out one candidate, and predicts its time as the host's `predict` does."""
    candidate, q_tiles = tl.program_id(0), (q_tiles_ptr, q_tile_stride)
    count = scratch.begin(batch_ptr, C)
    total = tl.load(at((rows_ptr, room), scratch.ROW_FIRST_Q_TILE, count))
    work = tl.load(at(q_tiles, scratch.Q_TILE_WORK, total))
    whole = candidate % WAYS == WHOLE
    used = tl.full([], C.workers, tl.int32) >> candidate // WAYS
    used = tl.maximum(tl.minimum(used, work // (C.overhead + 1)).to(tl.int32), 1)
    some = tl.maximum(total, 1)
    if whole:  # as few workers as need no more waves
        used = tl.cdiv(some, tl.cdiv(some, used))
    if (candidate % WAYS == ALIGNED) & (used > some):
        used -= used % some

    worker = tl.arange(0, C.padded_workers)
    q_tile, offset, begin = _worker_start(q_tiles, total, work, worker, used, whole, C)
    next_q_tile, next_offset, end = _worker_start(q_tiles, total, work, worker + 1, used, whole, C)
    starts = (workers_ptr + candidate * scratch.WORKER_FIELDS * C.padded_workers, C.padded_workers)
    tl.store(at(starts, scratch.WORKER_Q_TILE, worker), q_tile)
    tl.store(at(starts, scratch.WORKER_OFFSET, worker), offset)

    busiest = tl.max(end - begin + tl.where(offset > 0, C.overhead, 0)).to(tl.float32)
    time = predict(plan_ptr, busiest, used, C)
    split = next_offset > 0
    splits = tl.sum(split.to(tl.int32))
    if splits > 0:
        first_split = split & ((offset == 0) | (q_tile != next_q_tile))
        queries = read(q_tiles, scratch.Q_TILE_QUERIES, next_q_tile, split).to(tl.float32)
        partials = tl.sum(tl.where(first_split, 1.5, 0.5) * queries)  # about half see both sides
        depth = splits / tl.sum(first_split.to(tl.int32))
        time += predict_merge(partials, depth, C)
    tl.store(times_ptr + candidate, time)


@triton.jit
def predict(plan_ptr: tl.tensor, busiest: tl.tensor, used: tl.tensor, C: tl.constexpr) -> tl.tensor:
    occupancy = tl.minimum(tl.maximum(used * C.occupancy_per_item, 1.0), C.resident)
    computing = busiest * C.kv_tile_us * (1 + C.contention * (occupancy - 1))
    distinct = tl.load(plan_ptr.to(tl.pointer_type(tl.int64)) + fields.HEADER_STATS + 1)
    reading = distinct.to(tl.float32) * C.token_us
    return _power(_power(computing, C.blend) + _power(reading, C.blend), 1 / C.blend)


@triton.jit
def predict_merge(partials: tl.tensor, depth: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return C.merge_us + partials * C.partial_us + depth * C.depth_us


@triton.jit
def _worker_start(
    q_tiles: tl.tuple,
    total: tl.tensor,
    work: tl.tensor,
    worker: tl.tensor,
    used: tl.tensor,
    whole: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Where each worker starts: the query tile, the KV tile in it, and the work before that."""
    ideal = tl.minimum(worker, used) * work // used
    q_tile = search(q_tiles, scratch.Q_TILE_WORK, total, ideal)
    kv_tiles = read(q_tiles, scratch.Q_TILE_KV_TILES, q_tile, q_tile < total)
    into = ideal - tl.load(at(q_tiles, scratch.Q_TILE_WORK, q_tile))
    offset = into - C.overhead
    least = tl.where(whole, work, tl.maximum(tl.minimum(work // used // 2, C.overhead), 1))
    split = (offset >= least) & (kv_tiles - offset >= least)
    q_tile += (~split & (2 * into > kv_tiles + C.overhead)).to(tl.int32)  # or else the nearer end
    if whole & (used == total):
        q_tile = tl.minimum(worker, total)
    before = tl.where(split, ideal, tl.load(at(q_tiles, scratch.Q_TILE_WORK, q_tile)))
    return q_tile, tl.where(split, offset, 0).to(tl.int32), before


@triton.jit
def _power(x: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    return tl.exp2(tl.log2(x + 1e-3) * exponent)
