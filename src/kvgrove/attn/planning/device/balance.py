"""Balances the query tiles over the workers, as `host/balance.py` does."""

import triton
import triton.language as tl

from kvgrove.attn.plan import fields
from kvgrove.attn.planning.device import scratch
from kvgrove.attn.planning.device.scratch import pick, planning_kernel, read

CANDIDATES = 8  # the first splits nothing, and the others have ever larger quotas
_MOST = tl.constexpr(2**30)
_LANES = tl.constexpr(32)


@planning_kernel
def balance_q_tiles(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    q_tiles_ptr: tl.tensor,  # [Q_TILE_FIELDS, q_tile_stride]
    schedules_ptr: tl.tensor,  # [candidates, schedule_stride]
    times_ptr: tl.tensor,  # [candidates] float32
    plan_ptr: tl.tensor,
    q_tile_stride: tl.int32,
    schedule_stride: tl.int32,
    C: tl.constexpr,
) -> None:
    """One warp works out one candidate's schedule, and predicts its time."""
    # `write_kv_tiles` starts at this call, and relies on its having waited for the kernel before.
    candidate, rows = tl.program_id(0), scratch.begin(batch_ptr, C)
    total = tl.load(batch_ptr + scratch.BATCH_Q_TILES).to(tl.int32)
    work = tl.load(batch_ptr + scratch.BATCH_WORK)
    attended = tl.load(plan_ptr.to(tl.pointer_type(tl.int64)) + fields.HEADER_STATS)
    sharers = attended.to(tl.float32) * tl.load(plan_ptr + fields.HEADER_TOKENS)
    sharers /= tl.maximum(work * rows * C.block_n, 1)

    even, step = tl.cdiv(work + total * C.overhead, C.workers), candidate - 1
    quota = even + C.overhead // 2 + step + even * step * step * step * step // 512
    quota = tl.where(candidate == 0, _MOST, tl.minimum(quota, _MOST)).to(tl.int32)
    schedule_ptr = schedules_ptr + candidate * schedule_stride
    items, merges, busiest, depth = _schedule(
        (q_tiles_ptr, q_tile_stride), total, quota, schedule_ptr, C
    )
    tl.store(schedule_ptr + scratch.SCHEDULE_ITEMS, items)
    tl.store(schedule_ptr + scratch.SCHEDULE_MERGES, merges)

    sharers = tl.minimum(sharers, C.queries_per_tile)
    slowdown = 1 + C.full_tile_penalty * sharers / C.queries_per_tile
    time = predict(plan_ptr, busiest * slowdown, items, C)
    if items > total:
        time += predict_merge(merges + (items - total) * sharers, depth, C)
    tl.store(times_ptr + candidate, time)


@triton.jit
def _schedule(
    q_tiles: tl.tuple, total: tl.tensor, quota: tl.tensor, schedule_ptr: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Each query tile in turn goes to the idlest worker, and on to the next where that is full.

    Returns the items, the merges, the busiest worker's load, and the most splits of one tile.
    """
    # A worker's key is its lead over the idlest, then its number, so one reduction finds that one.
    each, lane = tl.arange(0, C.padded_workers), tl.arange(0, _LANES)
    keys, room = each, quota
    least = tl.maximum(tl.minimum(quota // 2, C.overhead), 1)
    most_splits = 0 if C.deterministic else C.workers
    items, merges, depth = 0, 0, 0
    for base in range(0, total, _LANES):
        sizes = read(q_tiles, scratch.Q_TILE_KV_TILES, base + lane, base + lane < total)
        queries = read(q_tiles, scratch.Q_TILE_QUERIES, base + lane, base + lane < total)
        for q_tile in range(base, tl.minimum(base + _LANES, total)):
            size, first_item, done = pick(sizes, base + lane == q_tile), items, 0
            while (done < size) | (items == first_item):
                idlest = tl.min(tl.where(each < C.workers, keys, 2**31 - 1))
                worker = idlest & C.padded_workers - 1
                room -= idlest // C.padded_workers
                fits = room - C.overhead + C.iteration_tiles - 1 & -C.iteration_tiles
                splits = (fits >= least) & (fits <= size - done - least)
                kv_tiles = tl.where(splits & (items - q_tile < most_splits), fits, size - done)
                load = tl.minimum(kv_tiles + C.overhead, _MOST // C.padded_workers)
                keys += tl.where(each == worker, load * C.padded_workers, 0) - (idlest - worker)

                entry = scratch.work_entry(schedule_ptr, items)
                tl.store(entry + scratch.WORK_Q_TILE, q_tile)
                tl.store(entry + scratch.WORK_OFFSET, done)
                tl.store(entry + scratch.WORK_KV_TILES, kv_tiles)
                tl.store(entry + scratch.WORK_WORKER, worker)
                tl.store(entry + scratch.WORK_FIRST_ITEM, first_item)
                tl.store(entry + scratch.WORK_MERGE, merges)
                items, done = items + 1, done + kv_tiles
            if items > first_item + 1:
                merges += pick(queries, base + lane == q_tile)
                depth = tl.maximum(depth, items - first_item - 1)
    lead = tl.max(tl.where(each < C.workers, keys, 0)) // C.padded_workers
    return items, merges, quota - room + lead, depth


@triton.jit
def predict(
    plan_ptr: tl.tensor, busiest: tl.tensor, items: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    occupancy = tl.minimum(tl.maximum(items * C.occupancy_per_item, 1.0), C.resident)
    computing = busiest * C.kv_tile_us * (1 + C.contention * (occupancy - 1))
    distinct = tl.load(plan_ptr.to(tl.pointer_type(tl.int64)) + fields.HEADER_STATS + 1)
    reading = distinct.to(tl.float32) * C.token_us
    return _power(_power(computing, C.blend) + _power(reading, C.blend), 1 / C.blend)


@triton.jit
def predict_merge(partials: tl.tensor, depth: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return C.merge_us + partials * C.partial_us + depth * C.depth_us


@triton.jit
def _power(x: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    return tl.exp2(tl.log2(x + 1e-3) * exponent)
