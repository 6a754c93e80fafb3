"""Writes the plan's KV tiles, and the work items and merges of the fastest candidate."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kvgrove.attn.plan import fields
from kvgrove.attn.planning.device import scratch
from kvgrove.attn.planning.device.balance import CANDIDATES
from kvgrove.attn.planning.device.scratch import CHUNK, at, planning_kernel, read
from kvgrove.runtime.kernels import griddep_wait

KV_TILES_AT_ONCE = tl.constexpr(64)
_MOST_CANDIDATES = tl.constexpr(CANDIDATES)


@planning_kernel
def write_kv_tiles(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    plan_ptr: tl.tensor,
    room: tl.int32,
    kv_tiles_at: tl.int32,
    C: tl.constexpr,
) -> None:
    """A few CTAs write the KV tiles that one row does not reuse from the row before it.

    Outside deterministic mode they need nothing from the kernel just before, and run beside it.
    That kernel lets them start only once all earlier ones have ended. One CTA waits for it before
    ending, since the next kernel waits only for this one.
    """
    if C.deterministic:
        griddep_wait(C.overlap)
    elif C.overlap:
        gdc_launch_dependents()
    _write_row(batch_ptr, (rows_ptr, room), plan_ptr + kv_tiles_at, C)
    if tl.program_id(0) + tl.program_id(1) == 0:
        griddep_wait(C.overlap)


@triton.jit
def _write_row(
    batch_ptr: tl.tensor, rows: tl.tuple, kv_tiles_ptr: tl.tensor, C: tl.constexpr
) -> None:
    row, count = tl.program_id(0), tl.load(batch_ptr + scratch.BATCH_ROWS)
    table_ptr, row_stride = scratch.block_table(batch_ptr)
    blocks = table_ptr + tl.load(at(rows, scratch.ROW_SOURCE, row)) * row_stride
    start = tl.load(at(rows, scratch.ROW_START, row))
    length = tl.load(at(rows, scratch.ROW_LENGTH, row))
    tile_start = tl.load(at(rows, scratch.ROW_TILE_START, row))
    tile_stop = tl.load(at(rows, scratch.ROW_TILE_STOP, row))
    gap_start = read(rows, scratch.ROW_REUSE_START, row, row > tile_start)
    gap = read(rows, scratch.ROW_REUSE_STOP, row, row > tile_start) - gap_start
    first_kv_tile = tl.load(at(rows, scratch.ROW_FIRST_KV_TILE, row))
    kv_tiles = tl.load(at(rows, scratch.ROW_FIRST_KV_TILE, row + 1)) - first_kv_tile
    if (row >= count) | (tl.program_id(1) * KV_TILES_AT_ONCE >= kv_tiles):
        return
    tile_query = tl.load(at(rows, scratch.ROW_FIRST_QUERY, tile_start))
    first = tl.load(at(rows, scratch.ROW_FIRST_QUERY, row)) - tile_query

    later = tl.minimum(row + 1 + tl.arange(0, C.padded_queries), tile_stop)
    reuse_start = read(rows, scratch.ROW_REUSE_START, later, later < tile_stop)[None, :]
    reuse_stop = read(rows, scratch.ROW_REUSE_STOP, later, later < tile_stop)[None, :]
    later_first = tl.load(at(rows, scratch.ROW_FIRST_QUERY, later))[None, :] - tile_query
    fragment = tl.arange(0, C.block_n // C.fragment_tokens)[None, :]

    first_base = tl.program_id(1) * KV_TILES_AT_ONCE
    for base in range(first_base, kv_tiles, tl.num_programs(1) * KV_TILES_AT_ONCE):
        index = base + tl.arange(0, KV_TILES_AT_ONCE)
        valid = index < kv_tiles
        kv_tile = start // C.block_n + index
        kv_tile += tl.where(kv_tile >= gap_start, gap, 0)
        # Whether each later row reuses it: [KV tiles, later rows]
        reuses = (reuse_start <= kv_tile[:, None]) & (kv_tile[:, None] < reuse_stop)
        last = tl.minimum(tl.min(tl.where(reuses, 255, later_first), 1), 255)
        position = kv_tile * C.block_n
        tokens = tl.minimum(length - position, C.block_n)
        mask = first | last << 8 | tokens << 16 | tl.maximum(start - position, 0) << 24

        token = position[:, None] + fragment * C.fragment_tokens
        token = tl.minimum(tl.maximum(token, start), length - 1)
        ids = tl.load(blocks + token // C.block_size, mask=valid[:, None])
        entry = kv_tiles_ptr + (first_kv_tile + index) * C.kv_tile_width
        tl.store(entry + fields.KV_TILE_MASK, mask, mask=valid)
        tl.store(entry + fields.KV_TILE_POSITION, position, mask=valid)
        tl.store(entry[:, None] + fields.KV_TILE_BLOCKS + fragment, ids, mask=valid[:, None])


@planning_kernel
def write_items(
    q_tiles_ptr: tl.tensor,  # [Q_TILE_FIELDS, q_tile_stride]
    schedules_ptr: tl.tensor,  # [candidates, schedule_stride]
    times_ptr: tl.tensor,  # [candidates] float32
    plan_ptr: tl.tensor,
    q_tile_stride: tl.int32,
    schedule_stride: tl.int32,
    candidates: tl.int32,
    merges: tl.int32,
    queries_at: tl.int32,
    merges_at: tl.int32,
    sources_at: tl.int32,
    kv_tiles_at: tl.int32,
    C: tl.constexpr,
) -> None:
    """The CTAs take the items of the fastest schedule in turn. Its first ones start work lists."""
    griddep_wait(C.overlap)
    cta, ctas, each = tl.program_id(0), tl.num_programs(0), tl.arange(0, _MOST_CANDIDATES)
    best = tl.argmin(tl.load(times_ptr + each, mask=each < candidates, other=float("inf")), 0)
    schedule_ptr = schedules_ptr + best * schedule_stride
    items = tl.load(schedule_ptr + scratch.SCHEDULE_ITEMS)
    q_tiles = (q_tiles_ptr, q_tile_stride)
    offsets = (queries_at, merges_at, sources_at, kv_tiles_at)
    for index in range(cta, items, ctas):
        work = _resolve_work(q_tiles, schedule_ptr, index, plan_ptr, offsets, C)
        write_item(plan_ptr, index, work, _next_item(schedule_ptr, index, items))
    for idle in range(items + cta, C.workers, ctas):
        write_item(plan_ptr, idle, (0, 0, 1, 0, 0, 0, -1), -1)

    used = tl.load(schedule_ptr + scratch.SCHEDULE_MERGES)
    for base in range(used + cta * CHUNK, merges, ctas * CHUNK):
        unused = base + tl.arange(0, CHUNK)
        tokens = plan_ptr + merges_at + unused * fields.MERGE_WIDTH + fields.MERGE_TOKEN
        tl.store(tokens, -1, mask=unused < merges)


@triton.jit
def _resolve_work(
    q_tiles: tl.tuple,
    schedule_ptr: tl.tensor,
    index: tl.tensor,
    plan_ptr: tl.tensor,
    offsets: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    """An item's fields. If it is split, its partials are listed, and the last adds the merges.

    Each split item has a number n under twice the workers, and query q's partial is sources[q, n].
    """
    queries_at, merges_at, sources_at, kv_tiles_at = offsets
    entry = scratch.work_entry(schedule_ptr, index)
    q_tile, offset = tl.load(entry + scratch.WORK_Q_TILE), tl.load(entry + scratch.WORK_OFFSET)
    kv_tiles = tl.load(entry + scratch.WORK_KV_TILES)
    first_item = tl.load(entry + scratch.WORK_FIRST_ITEM)
    first = tl.load(at(q_tiles, scratch.Q_TILE_FIRST_KV_TILE, q_tile)) + offset
    size = tl.load(at(q_tiles, scratch.Q_TILE_KV_TILES, q_tile))
    query = tl.load(at(q_tiles, scratch.Q_TILE_QUERY, q_tile))
    queries = tl.load(at(q_tiles, scratch.Q_TILE_QUERIES, q_tile))
    start, stop, partial = 0, queries, -1
    if kv_tiles < size:
        start, stop = seen_by(plan_ptr + kv_tiles_at, first, first + kv_tiles, queries, C)
        first_number, each = 2 * (first_item - q_tile), tl.arange(0, C.padded_queries)
        number, valid = first_number + index - first_item, each < queries
        partial, row = number * C.queries_per_tile, each * 2 * C.workers
        own = tl.where((each >= start) & (each < stop), partial + each - start, -1)
        tl.store(plan_ptr + sources_at + row + number, own, mask=valid)
        if offset + kv_tiles == size:
            listed = plan_ptr + queries_at + (query + each) * fields.QUERY_WIDTH
            merge = tl.load(entry + scratch.WORK_MERGE) + each
            to = plan_ptr + merges_at + merge * fields.MERGE_WIDTH
            token = tl.load(listed + fields.QUERY_TOKEN, mask=valid)
            tl.store(to + fields.MERGE_TOKEN, token, mask=valid)
            tl.store(to + fields.MERGE_FIRST, row + first_number, mask=valid)
            tl.store(to + fields.MERGE_COUNT, index + 1 - first_item, mask=valid)
    may_reverse = 0 if C.deterministic else q_tile % 2  # see `host.write.write_items`
    backwards = 2 * kv_tiles * may_reverse > size
    first += tl.where(backwards, kv_tiles - 1, 0)
    return first, kv_tiles, tl.where(backwards, -1, 1), query, start, stop, partial


@triton.jit
def _next_item(schedule_ptr: tl.tensor, index: tl.tensor, items: tl.tensor) -> tl.tensor:
    """The next of the same worker, or -1."""
    worker = tl.load(scratch.work_entry(schedule_ptr, index) + scratch.WORK_WORKER)
    base, found = index + 1, items
    while base < found:
        later = base + tl.arange(0, CHUNK)
        workers_ptr = scratch.work_entry(schedule_ptr, later) + scratch.WORK_WORKER
        is_own = tl.load(workers_ptr, mask=later < items, other=-1) == worker
        base, found = base + CHUNK, tl.min(tl.where(is_own, later, items))
    return tl.where(found < items, found, -1)


@triton.jit
def seen_by(
    kv_tiles_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, queries: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The range of a tile's `queries` that see any of the KV tiles first:end."""
    masks_ptr, stops = kv_tiles_ptr + fields.KV_TILE_MASK, tl.full([CHUNK], 0, tl.int32)
    start = tl.load(masks_ptr + first * C.kv_tile_width) & 255  # as they are listed depth first
    for base in range(first, end, CHUNK):
        kv_tile = tl.minimum(base + tl.arange(0, CHUNK), end - 1)
        stops = tl.maximum(stops, tl.load(masks_ptr + kv_tile * C.kv_tile_width) >> 8 & 255)
    return start, tl.minimum(tl.max(stops), queries)


@triton.jit
def write_item(plan_ptr: tl.tensor, index: tl.tensor, work: tl.tuple, following: tl.tensor) -> None:
    item = plan_ptr + fields.HEADER_WIDTH + index * fields.ITEM_WIDTH
    first_kv_tile, kv_tiles, direction, query, start, stop, partial = work
    tl.store(item + fields.ITEM_FIRST_KV_TILE, first_kv_tile)
    tl.store(item + fields.ITEM_KV_TILES, kv_tiles)
    tl.store(item + fields.ITEM_DIRECTION, direction)
    tl.store(item + fields.ITEM_QUERY, query)
    tl.store(item + fields.ITEM_START, start)
    tl.store(item + fields.ITEM_STOP, stop)
    tl.store(item + fields.ITEM_PARTIAL, partial)
    tl.store(item + fields.ITEM_NEXT, following)


@planning_kernel
def publish(C: tl.constexpr) -> None:
    """Does nothing. Attention may start before the writes of the kernel just before it are
    visible, and reads its plan at once; so that kernel must not be one that writes the plan."""
    return
