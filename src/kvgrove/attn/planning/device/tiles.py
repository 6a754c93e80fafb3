"""Cuts the sorted rows into row tiles and query tiles, by the rule of `host/tiles.py`."""

import triton
import triton.language as tl

from kvgrove.attn.plan import fields
from kvgrove.attn.planning.device import scratch
from kvgrove.attn.planning.device.scratch import CHUNK, at, planning_kernel, read, search

_UNREACHED = tl.constexpr(3 * 2**29)
_UNROLL = tl.constexpr(8)


@planning_kernel
def cut_row_tiles(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    room: tl.int32,
    C: tl.constexpr,
) -> None:
    """The serial part of planning. It is one warp, whose reductions take a single instruction."""
    rows, count = (rows_ptr, room), scratch.begin(batch_ptr, C)
    _find_best_starts(rows, count, C)
    tl.debug_barrier()
    _mark_row_tiles(rows, count, C)


@planning_kernel
def list_q_tiles(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    q_tiles_ptr: tl.tensor,  # [Q_TILE_FIELDS, q_tile_stride]
    plan_ptr: tl.tensor,
    room: tl.int32,
    q_tile_stride: tl.int32,
    queries_at: tl.int32,
    C: tl.constexpr,
) -> None:
    rows, count = (rows_ptr, room), scratch.begin(batch_ptr, C)
    q_tiles, attended, repeated, loaded = _count_tiles(rows, count, C)
    tl.debug_barrier()
    table = (q_tiles_ptr, q_tile_stride)
    work, loaded_alone = _list_q_tiles(rows, count, table, q_tiles, plan_ptr + queries_at, C)
    tl.store(batch_ptr + scratch.BATCH_Q_TILES, q_tiles)
    tl.store(batch_ptr + scratch.BATCH_WORK, tl.sum(work))

    stats = plan_ptr.to(tl.pointer_type(tl.int64)) + fields.HEADER_STATS
    tl.store(stats, tl.sum(attended))
    tl.store(stats + 1, tl.sum(attended - repeated))
    tl.store(stats + 2, tl.sum(loaded + loaded_alone))


@triton.jit
def _spread(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """One of the values, in every place. This shuffle takes half the time of `pick`."""
    return tl.gather(values, tl.full(values.shape, index, tl.int32), 0)


@triton.jit
def _find_best_starts(rows: tl.tuple, count: tl.tensor, C: tl.constexpr) -> None:
    """`cut_row_tiles` in registers: each row is tried as the start for the later rows that fit.

    A start's key is the cost of the best cuts up to it, times UNIT, plus how far it lies before the
    chunk's last row. So one minimum finds the cheapest start, and the latest of those.
    """
    WIDTH: tl.constexpr = C.padded_queries  # of a chunk
    UNIT: tl.constexpr = 2 * WIDTH
    # Longer prefixes all count as this many KV tiles, 4,096 or more, to keep a chunk within int32.
    MOST_REUSED: tl.constexpr = 2**27 // (WIDTH * UNIT)
    offset = tl.arange(0, WIDTH)
    near = tl.full([WIDTH], _UNREACHED, tl.int32)  # each row's least key so far
    key = tl.full([WIDTH], WIDTH - 1, tl.int32)  # the current row's
    ahead = _read_cuts(rows, offset, count, C)
    share = tl.cdiv(tl.load(at(rows, scratch.ROW_FIRST_QUERY, count)), C.workers)
    share = tl.minimum(tl.maximum(share, 1), C.queries_per_tile)
    # Rows that share nothing go together, a worker's share at a time, if tiles can be split later.
    together = 1 if C.deterministic else share
    limit = _row_tile_limit(rows, count, share, C) if C.deterministic else C.queries_per_tile
    for base in range(0, count, WIDTH):
        row = base + offset
        firsts, near_ends, far_ends, reuse_start, reuse_stop = ahead
        ahead = _read_cuts(rows, row + WIDTH, count, C)
        charges = 4 * tl.minimum(reuse_stop - reuse_start, MOST_REUSED)
        charges += tl.where((row + 1) % together == 0, -1, 1)
        charges = charges * UNIT + (UNIT - 2 - offset) % WIDTH
        far = tl.full([WIDTH], _UNREACHED, tl.int32)  # as `near`, for the next chunk
        for first in range(0, tl.minimum(WIDTH, count - base), _UNROLL):
            for step in tl.static_range(_UNROLL):
                index = first + step
                most = _spread(firsts + limit, index)
                fits = (offset == index) | ((offset > index) & (near_ends <= most))
                earlier = _spread(near, index)  # before the update, so as not to wait for it
                near = tl.where(fits, tl.minimum(near, key), near)
                far = tl.where((offset < index) & (far_ends <= most), tl.minimum(far, key), far)
                key = (tl.minimum(earlier, key) & -UNIT) + _spread(charges, index)
        best = base + WIDTH - 1 - (near & UNIT - 1)
        tl.store(at(rows, scratch.ROW_BEST_START, row), best, mask=row < count)
        near, key = far + WIDTH - (key & -UNIT), key & UNIT - 1


@triton.jit
def _row_tile_limit(
    rows: tl.tuple, count: tl.tensor, share: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The most queries in a deterministic row tile: too few full ones would leave workers idle.

    Tiles of a worker's `share` each repeat a prefix. Full ones must be split into segments, which
    costs each row half a segment of what it shares, and the merge as long as a whole segment.
    """
    limit = C.queries_per_tile
    if share < C.queries_per_tile:
        prefixes = tl.full([CHUNK], 0, tl.int32)
        for base in range(0, count, CHUNK):
            row = base + tl.arange(0, CHUNK)
            prefixes = tl.maximum(prefixes, read(rows, scratch.ROW_REPEATED, row, row < count))
        repeating = tl.max(prefixes) * (1 - share / C.queries_per_tile)
        splitting = (count / (2 * C.workers) + 1) * C.segment_tokens
        limit = tl.where(repeating < splitting, share, limit)
    return limit


@triton.jit
def _read_cuts(rows: tl.tuple, row: tl.tensor, count: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Each row's queries, where those of the row a chunk later end, and what the next reuses."""
    far_row = row + C.padded_queries
    return (
        read(rows, scratch.ROW_FIRST_QUERY, row, row < count),
        read(rows, scratch.ROW_FIRST_QUERY, row + 1, row < count),
        read(rows, scratch.ROW_FIRST_QUERY, far_row + 1, far_row < count),
        read(rows, scratch.ROW_REUSE_START, row + 1, row + 1 < count),
        read(rows, scratch.ROW_REUSE_STOP, row + 1, row + 1 < count),
    )


@triton.jit
def _mark_row_tiles(rows: tl.tuple, stop: tl.tensor, C: tl.constexpr) -> None:
    """Follow the best starts back from the last row, and tell each row its row tile."""
    while stop > 0:
        start = tl.load(at(rows, scratch.ROW_BEST_START, stop - 1))
        row = start + tl.arange(0, C.padded_queries)
        tl.store(at(rows, scratch.ROW_TILE_START, row), start, mask=row < stop)
        tl.store(at(rows, scratch.ROW_TILE_STOP, row), stop, mask=row < stop)
        stop = start


@triton.jit
def _count_tiles(rows: tl.tuple, count: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Number the KV tiles and query tiles. Returns the query tiles, and terms of the stats."""
    kv_tiles, q_tiles = 0, 0
    attended = tl.full([CHUNK], 0, tl.int64)
    repeated, loaded = attended, attended
    for base in range(0, count, CHUNK):
        row = base + tl.arange(0, CHUNK)
        valid = row < count
        start = read(rows, scratch.ROW_START, row, valid)
        length = read(rows, scratch.ROW_LENGTH, row, valid)
        tile_start = read(rows, scratch.ROW_TILE_START, row, valid)
        tile_stop = read(rows, scratch.ROW_TILE_STOP, row, valid)
        leads = valid & (row == tile_start)
        reuse_start = read(rows, scratch.ROW_REUSE_START, row, valid & ~leads)
        reuse_stop = read(rows, scratch.ROW_REUSE_STOP, row, valid & ~leads)
        queries = read(rows, scratch.ROW_FIRST_QUERY, tile_stop, leads)
        queries -= read(rows, scratch.ROW_FIRST_QUERY, row, leads)

        own = tl.cdiv(length, C.block_n) - start // C.block_n - (reuse_stop - reuse_start)
        own_at = at(rows, scratch.ROW_FIRST_KV_TILE, row)
        tl.store(own_at, kv_tiles + tl.cumsum(own, 0) - own, mask=valid)
        led = tl.cdiv(queries, C.queries_per_tile)
        led_at = at(rows, scratch.ROW_FIRST_Q_TILE, row)
        tl.store(led_at, q_tiles + tl.cumsum(led, 0) - led, mask=valid)
        kv_tiles, q_tiles = kv_tiles + tl.sum(own), q_tiles + tl.sum(led)

        taken = tl.maximum(reuse_stop * C.block_n - tl.maximum(reuse_start * C.block_n, start), 0)
        tokens = (length - start).to(tl.int64)
        attended += tokens
        repeated += read(rows, scratch.ROW_REPEATED, row, valid)
        loaded += tl.where(tile_stop - tile_start > 1, tokens - taken, 0)
    tl.store(at(rows, scratch.ROW_FIRST_KV_TILE, count), kv_tiles)
    tl.store(at(rows, scratch.ROW_FIRST_Q_TILE, count), q_tiles)
    return q_tiles, attended, repeated, loaded


@triton.jit
def _list_q_tiles(
    rows: tl.tuple,
    count: tl.tensor,
    q_tiles: tl.tuple,
    total: tl.tensor,
    queries_ptr: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Fill in the query tiles, from the last, with each chunk sorted as in `_by_priority`.

    Returns terms of their KV tiles, and of the tokens loaded by those whose row tile is one row.
    """
    work = tl.full([CHUNK], 0, tl.int64)
    loaded = work
    for base in range(total - tl.cdiv(total, CHUNK) * CHUNK, total, CHUNK):
        valid = base + tl.arange(0, CHUNK) >= 0
        number = tl.where(valid, total - 1 - base - tl.arange(0, CHUNK), 0)
        row = search(rows, scratch.ROW_FIRST_Q_TILE, count - 1, number)
        tile_stop = tl.load(at(rows, scratch.ROW_TILE_STOP, row))
        query = (number - tl.load(at(rows, scratch.ROW_FIRST_Q_TILE, row))) * C.queries_per_tile
        query += tl.load(at(rows, scratch.ROW_FIRST_QUERY, row))
        left = tl.load(at(rows, scratch.ROW_FIRST_QUERY, tile_stop)) - query
        size = tl.minimum(left, C.queries_per_tile)
        first_kv_tile = tl.load(at(rows, scratch.ROW_FIRST_KV_TILE, row))
        listed = tl.load(at(rows, scratch.ROW_FIRST_KV_TILE, tile_stop)) - first_kv_tile

        # A query tile of a lone row runs only as far as its own queries see.
        alone = valid & (tile_stop == row + 1)
        entry = queries_ptr + query * fields.QUERY_WIDTH
        begin = tl.load(entry + fields.QUERY_START, mask=alone, other=0) // C.block_n
        entry += (size - 1) * fields.QUERY_WIDTH
        end = tl.cdiv(tl.load(entry + fields.QUERY_STOP, mask=alone, other=0), C.block_n)
        start = read(rows, scratch.ROW_START, row, alone)
        first_kv_tile += begin - start // C.block_n
        kv_tiles = tl.where(alone, end - begin, listed)
        last = tl.minimum(end * C.block_n, read(rows, scratch.ROW_LENGTH, row, alone))
        loaded += last - tl.maximum(begin * C.block_n, start)
        work += tl.where(valid, kv_tiles, 0)

        priority = tl.minimum(tl.exp2(tl.ceil(tl.log2(tl.maximum(kv_tiles, 1.0)))), listed)
        key = tl.minimum(priority, 2**22).to(tl.int32) * CHUNK - tl.arange(0, CHUNK)
        key = tl.where(valid, key, -CHUNK)
        q_tile = tl.maximum(base, 0) + tl.sum((key[:, None] > key[None, :]).to(tl.int32), 0)
        tl.store(at(q_tiles, scratch.Q_TILE_FIRST_KV_TILE, q_tile), first_kv_tile, mask=valid)
        tl.store(at(q_tiles, scratch.Q_TILE_KV_TILES, q_tile), kv_tiles, mask=valid)
        tl.store(at(q_tiles, scratch.Q_TILE_QUERY, q_tile), query, mask=valid)
        tl.store(at(q_tiles, scratch.Q_TILE_QUERIES, q_tile), size, mask=valid)
    return work, loaded
