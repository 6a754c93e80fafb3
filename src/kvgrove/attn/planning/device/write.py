"""Writes the plan's KV tiles, and the work items and merges of the fastest candidate."""

import triton
import triton.language as tl

from kvgrove.attn.plan import fields
from kvgrove.attn.planning.device import scratch
from kvgrove.attn.planning.device.scratch import CHUNK, at, planning_kernel, read
from kvgrove.runtime.kernels import griddep_wait

KV_TILES_AT_ONCE = tl.constexpr(64)


@planning_kernel
def write_kv_tiles(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    plan_ptr: tl.tensor,
    room: tl.int32,
    kv_tiles_at: tl.int32,
    C: tl.constexpr,
) -> None:
    """A few CTAs write the KV tiles that one row does not reuse from the row before it."""
    rows, row, count = (rows_ptr, room), tl.program_id(0), scratch.begin(batch_ptr, C)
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
        entry = plan_ptr + kv_tiles_at + (first_kv_tile + index) * C.kv_tile_width
        tl.store(entry + fields.KV_TILE_MASK, mask, mask=valid)
        tl.store(entry + fields.KV_TILE_POSITION, position, mask=valid)
        tl.store(entry[:, None] + fields.KV_TILE_BLOCKS + fragment, ids, mask=valid[:, None])


@planning_kernel
def write_items(
    q_tiles_ptr: tl.tensor,  # [Q_TILE_FIELDS, q_tile_stride]
    workers_ptr: tl.tensor,  # [candidates, WORKER_FIELDS, padded_workers]
    times_ptr: tl.tensor,  # [candidates] float32
    plan_ptr: tl.tensor,
    q_tile_stride: tl.int32,
    candidates: tl.int32,
    merges: tl.int32,
    queries_at: tl.int32,
    merges_at: tl.int32,
    sources_at: tl.int32,
    kv_tiles_at: tl.int32,
    C: tl.constexpr,
) -> None:
    """One CTA writes one work list, of which only the first and last items can be split.

    Split items are numbered in order. The partial of query q in item n is listed at sources[q, n].
    """
    griddep_wait(C.overlap)
    worker, q_tiles = tl.program_id(0), (q_tiles_ptr, q_tile_stride)
    each = tl.arange(0, C.padded_workers)
    best = tl.argmin(tl.load(times_ptr + each, mask=each < candidates, other=float("inf")), 0)
    starts = (workers_ptr + best * scratch.WORKER_FIELDS * C.padded_workers, C.padded_workers)
    first = tl.load(at(starts, scratch.WORKER_Q_TILE, worker))
    first_offset = tl.load(at(starts, scratch.WORKER_OFFSET, worker))
    last_offset = tl.load(at(starts, scratch.WORKER_OFFSET, worker + 1))
    last = tl.load(at(starts, scratch.WORKER_Q_TILE, worker + 1)) - tl.where(last_offset > 0, 0, 1)

    # Which workers start inside a query tile, and which of those are the first to.
    start_q_tile = tl.load(at(starts, scratch.WORKER_Q_TILE, each))
    split = tl.load(at(starts, scratch.WORKER_OFFSET, each)) > 0
    resplit = read(starts, scratch.WORKER_OFFSET, each - 1, split) > 0
    resplit &= read(starts, scratch.WORKER_Q_TILE, each - 1, split) == start_q_tile
    first_split = split & ~resplit
    split_items = split.to(tl.int32) + first_split.to(tl.int32)
    merged = read(q_tiles, scratch.Q_TILE_QUERIES, start_q_tile, first_split).to(tl.int32)

    bounds = (first, first_offset, last, last_offset)
    _write_work_list(plan_ptr, q_tiles, worker, bounds, C)
    tl.debug_barrier()
    tables = (plan_ptr, plan_ptr + sources_at, plan_ptr + kv_tiles_at)
    if first_offset > 0:
        number = tl.sum(tl.where(each <= worker, split_items, 0)) - 1
        _split_item(tables, worker, number, C)
    if (last_offset > 0) & ((first_offset == 0) | (last > first)):
        number = tl.sum(tl.where(each <= worker + 1, split_items, 0)) - 2
        _split_item(tables, tl.where(last > first, C.workers + last, worker), number, C)
        query = tl.arange(0, C.padded_queries)
        valid = query < tl.load(at(q_tiles, scratch.Q_TILE_QUERIES, last))
        listed = tl.load(at(q_tiles, scratch.Q_TILE_QUERY, last)) + query
        queries = plan_ptr + queries_at + listed * fields.QUERY_WIDTH
        token = tl.load(queries + fields.QUERY_TOKEN, mask=valid)
        merge = tl.sum(tl.where(each <= worker, merged, 0)) + query
        entry = plan_ptr + merges_at + merge * fields.MERGE_WIDTH
        count = tl.sum(tl.where(start_q_tile == last, split_items, 0))
        tl.store(entry + fields.MERGE_TOKEN, token, mask=valid)
        tl.store(entry + fields.MERGE_FIRST, query * 2 * C.workers + number, mask=valid)
        tl.store(entry + fields.MERGE_COUNT, count, mask=valid)

    for base in range(tl.sum(merged) + worker * CHUNK, merges, C.workers * CHUNK):
        unused = base + tl.arange(0, CHUNK)
        tokens = plan_ptr + merges_at + unused * fields.MERGE_WIDTH + fields.MERGE_TOKEN
        tl.store(tokens, -1, mask=unused < merges)


@triton.jit
def _write_work_list(
    plan_ptr: tl.tensor, q_tiles: tl.tuple, worker: tl.tensor, bounds: tl.tuple, C: tl.constexpr
) -> None:
    """A worker's items, as if none were split. An idle worker gets an item with no query."""
    first, first_offset, last, last_offset = bounds
    for base in range(first, tl.maximum(first, last) + 1, C.padded_queries):
        q_tile = base + tl.arange(0, C.padded_queries)
        valid = q_tile <= last
        size = read(q_tiles, scratch.Q_TILE_KV_TILES, q_tile, valid)
        begin = tl.where(q_tile == first, first_offset, 0)
        kv_tiles = tl.where((q_tile == last) & (last_offset > 0), last_offset, size) - begin
        first_kv_tile = read(q_tiles, scratch.Q_TILE_FIRST_KV_TILE, q_tile, valid) + begin
        may_reverse = 0 if C.deterministic else worker % 2  # see `host.write.write_items`
        backwards = 2 * kv_tiles * may_reverse > size
        first_kv_tile += tl.where(backwards, kv_tiles - 1, 0)

        index = tl.where(q_tile == first, worker, C.workers + q_tile)
        item = plan_ptr + fields.HEADER_WIDTH + index * fields.ITEM_WIDTH
        kept = valid | (q_tile == first)
        tl.store(item + fields.ITEM_FIRST_KV_TILE, first_kv_tile, mask=kept)
        tl.store(item + fields.ITEM_KV_TILES, kv_tiles, mask=kept)
        tl.store(item + fields.ITEM_DIRECTION, tl.where(backwards, -1, 1), mask=kept)
        query = read(q_tiles, scratch.Q_TILE_QUERY, q_tile, valid)
        tl.store(item + fields.ITEM_QUERY, query, mask=kept)
        tl.store(item + fields.ITEM_START, 0, mask=kept)
        queries = read(q_tiles, scratch.Q_TILE_QUERIES, q_tile, valid)
        tl.store(item + fields.ITEM_STOP, queries, mask=kept)
        tl.store(item + fields.ITEM_PARTIAL, -1, mask=kept)
        following = tl.where(q_tile < last, C.workers + q_tile + 1, -1)
        tl.store(item + fields.ITEM_NEXT, following, mask=kept)


@triton.jit
def _split_item(tables: tl.tuple, index: tl.tensor, number: tl.tensor, C: tl.constexpr) -> None:
    """Narrow an item to the queries that see its KV tiles, and give each a partial."""
    plan_ptr, sources_ptr, kv_tiles_ptr = tables
    item = plan_ptr + fields.HEADER_WIDTH + index * fields.ITEM_WIDTH
    first_kv_tile = tl.load(item + fields.ITEM_FIRST_KV_TILE)
    kv_tiles = tl.load(item + fields.ITEM_KV_TILES)
    direction, size = tl.load(item + fields.ITEM_DIRECTION), tl.load(item + fields.ITEM_STOP)
    start, stop = 255, 0
    for base in range(0, kv_tiles, CHUNK):
        offset = tl.minimum(base + tl.arange(0, CHUNK), kv_tiles - 1)
        kv_tile = first_kv_tile + direction * offset
        mask = tl.load(kv_tiles_ptr + kv_tile * C.kv_tile_width + fields.KV_TILE_MASK)
        start = tl.minimum(start, tl.min(mask & 255))
        stop = tl.maximum(stop, tl.minimum(tl.max(mask >> 8 & 255), size))
    tl.store(item + fields.ITEM_START, start)
    tl.store(item + fields.ITEM_STOP, stop)
    tl.store(item + fields.ITEM_PARTIAL, number * C.queries_per_tile)
    query = tl.arange(0, C.padded_queries)
    sees = (query >= start) & (query < stop)
    partial = tl.where(sees, number * C.queries_per_tile + query - start, -1)
    tl.store(sources_ptr + query * 2 * C.workers + number, partial, mask=query < size)


@planning_kernel
def publish(C: tl.constexpr) -> None:
    """Does nothing. Attention may start before the writes of the kernel just before it are
    visible, and reads its plan at once; so that kernel must not be one that writes the plan."""
    return
