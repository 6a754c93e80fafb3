"""Cuts the sorted rows into tiles and bands, as `tiles.py` does on the host."""

import triton
import triton.language as tl

from kvgrove.attn.plan import fields
from kvgrove.attn.planning.device import scratch
from kvgrove.attn.planning.device.scratch import CHUNK, at, planning_kernel, read, search

_MOST_CHARGE = tl.constexpr(2**16)  # for one cut, so that all of them add up within int32
_UNREACHED = tl.constexpr(2**30)


@planning_kernel
def cut_q_tiles(
    rows_ptr: tl.tensor,
    q_tiles_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    count: tl.int32,
    q_tile_stride: tl.int32,
    queries_at: tl.int32,
    C: tl.constexpr,
) -> None:
    """The serial part of planning. It is one warp, whose reductions take a single instruction."""
    rows = (rows_ptr, count + 1)
    _find_best_starts(rows, count, C)
    tl.debug_barrier()
    _mark_tiles(rows, count)
    tl.debug_barrier()
    q_tiles, attended, repeated, loaded = _count_steps(rows, count, C)
    tl.debug_barrier()
    loaded += _list_bands(
        rows, count, (q_tiles_ptr, q_tile_stride), q_tiles, plan_ptr + queries_at, C
    )

    stats = plan_ptr.to(tl.pointer_type(tl.int64)) + fields.HEADER_STATS
    tl.store(stats, attended)
    tl.store(stats + 1, attended - repeated)
    tl.store(stats + 2, loaded)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def _find_best_starts(rows: tl.tuple, count: tl.tensor, C: tl.constexpr) -> None:
    """Dynamic programming in registers: each row offers itself as a start to those in its reach."""
    lane = tl.arange(0, C.tile_rows)
    # The best offer so far to each row of this chunk, and who made it. `far` is the next chunk.
    near = tl.full([C.tile_rows], _UNREACHED, tl.int32), lane
    cost = 0  # of the best cuts up to the current row, the one before it included
    for base in range(0, count, C.tile_rows):
        row = base + lane
        firsts = read(rows, scratch.ROW_FIRST_QUERY, row, row < count)
        near_ends = read(rows, scratch.ROW_FIRST_QUERY, row + 1, row < count)
        far_ends = read(
            rows, scratch.ROW_FIRST_QUERY, row + C.tile_rows + 1, row + C.tile_rows < count
        )
        link = read(rows, scratch.ROW_LINK_STOP, row + 1, row + 1 < count)
        link -= read(rows, scratch.ROW_LINK_START, row + 1, row + 1 < count)
        # Rows that share nothing go together, unless bands cannot be split later.
        charges = 4 * tl.minimum(link, _MOST_CHARGE) + (-1 if C.deterministic else 1)
        far = tl.full([C.tile_rows], _UNREACHED, tl.int32), lane
        for index in range(0, tl.minimum(C.tile_rows, count - base)):
            most = _pick(firsts, lane == index) + C.queries_per_tile
            fits = (lane == index) | ((lane > index) & (near_ends <= most))
            near = _offer(near, fits, cost, base + index)
            far = _offer(far, (lane < index) & (far_ends <= most), cost, base + index)
            cost = _pick(near[0] + charges, lane == index)
        tl.store(at(rows, scratch.ROW_BEST_START, row), near[1], mask=row < count)
        near = far


@triton.jit
def _offer(best: tl.tuple, fits: tl.tensor, cost: tl.tensor, start: tl.tensor) -> tl.tuple:
    taken = fits & (cost <= best[0])
    return tl.where(taken, cost, best[0]), tl.where(taken, start, best[1])


@triton.jit
def _mark_tiles(rows: tl.tuple, count: tl.tensor) -> None:
    """Follow the best starts back from the last row, and tell each row its tile."""
    start, stop = count, count  # of the tile that holds the first row of the chunk after this one
    for done in range(0, count, CHUNK):
        base = tl.maximum(count - done - CHUNK, 0)
        row = base + tl.arange(0, CHUNK)
        real = row < count - done
        best = read(rows, scratch.ROW_BEST_START, row, real)
        starts, stops = row * 0 + start, row * 0 + stop
        while start > base:
            earlier = row < start
            stops = tl.where(earlier, start, stops)
            start = _pick(best, row == start - 1)
            starts = tl.where(earlier, start, starts)
        stop = _pick(stops, row == base)
        tl.store(at(rows, scratch.ROW_TILE_START, row), starts, mask=real)
        tl.store(at(rows, scratch.ROW_TILE_STOP, row), stops, mask=real)


@triton.jit
def _count_steps(rows: tl.tuple, count: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Number the steps and bands. Returns the bands, and tokens for the statistics."""
    kv_tiles, q_tiles = 0, 0
    attended = tl.full([], 0, tl.int64)
    repeated, loaded = attended, attended
    for base in range(0, count, CHUNK):
        row = base + tl.arange(0, CHUNK)
        real = row < count
        start = read(rows, scratch.ROW_START, row, real)
        length = read(rows, scratch.ROW_LENGTH, row, real)
        tile_start = read(rows, scratch.ROW_TILE_START, row, real)
        tile_stop = read(rows, scratch.ROW_TILE_STOP, row, real)
        leads = real & (row == tile_start)
        link_start = read(rows, scratch.ROW_LINK_START, row, real & ~leads)
        link_stop = read(rows, scratch.ROW_LINK_STOP, row, real & ~leads)
        queries = read(rows, scratch.ROW_FIRST_QUERY, tile_stop, leads)
        queries -= read(rows, scratch.ROW_FIRST_QUERY, row, leads)

        own = tl.cdiv(length, C.block_n) - start // C.block_n - (link_stop - link_start)
        tl.store(
            at(rows, scratch.ROW_FIRST_KV_TILE, row), kv_tiles + tl.cumsum(own, 0) - own, mask=real
        )
        led = tl.cdiv(queries, C.queries_per_tile)
        tl.store(
            at(rows, scratch.ROW_FIRST_Q_TILE, row), q_tiles + tl.cumsum(led, 0) - led, mask=real
        )
        kv_tiles, q_tiles = kv_tiles + tl.sum(own), q_tiles + tl.sum(led)

        taken = tl.maximum(link_stop * C.block_n - tl.maximum(link_start * C.block_n, start), 0)
        tokens = (length - start).to(tl.int64)
        attended += tl.sum(tokens)
        repeated += tl.sum(read(rows, scratch.ROW_REPEATED, row, real).to(tl.int64))
        loaded += tl.sum(tl.where(tile_stop - tile_start > 1, tokens - taken, 0))
    tl.store(at(rows, scratch.ROW_FIRST_KV_TILE, count), kv_tiles)
    tl.store(at(rows, scratch.ROW_FIRST_Q_TILE, count), q_tiles)
    return q_tiles, attended, repeated, loaded


@triton.jit
def _list_bands(
    rows: tl.tuple,
    count: tl.tensor,
    q_tiles: tl.tuple,
    total: tl.tensor,
    queries_ptr: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Fill in the bands. Returns the tokens loaded by those of tiles with one row."""
    work = tl.full([], 0, tl.int64)
    loaded = work
    for base in range(0, total, C.tile_rows):
        q_tile = base + tl.arange(0, C.tile_rows)
        real = q_tile < total
        number = _interleave(q_tile, total, C)
        row = search(rows, scratch.ROW_FIRST_Q_TILE, count - 1, number)
        tile_stop = tl.load(at(rows, scratch.ROW_TILE_STOP, row))
        query = (number - tl.load(at(rows, scratch.ROW_FIRST_Q_TILE, row))) * C.queries_per_tile
        query += tl.load(at(rows, scratch.ROW_FIRST_QUERY, row))
        size = tl.minimum(
            tl.load(at(rows, scratch.ROW_FIRST_QUERY, tile_stop)) - query, C.queries_per_tile
        )
        first_kv_tile = tl.load(at(rows, scratch.ROW_FIRST_KV_TILE, row))
        kv_tiles = tl.load(at(rows, scratch.ROW_FIRST_KV_TILE, tile_stop)) - first_kv_tile

        # A band of a lone row walks only as far as its own queries see.
        alone = real & (tile_stop == row + 1)
        entry = queries_ptr + query * fields.QUERY_WIDTH
        begin = tl.load(entry + fields.QUERY_START, mask=alone, other=0) // C.block_n
        entry += (size - 1) * fields.QUERY_WIDTH
        end = tl.cdiv(tl.load(entry + fields.QUERY_STOP, mask=alone, other=0), C.block_n)
        start = read(rows, scratch.ROW_START, row, alone)
        first_kv_tile += begin - start // C.block_n
        kv_tiles = tl.where(alone, end - begin, kv_tiles)
        last = tl.minimum(end * C.block_n, read(rows, scratch.ROW_LENGTH, row, alone))
        loaded += tl.sum((last - tl.maximum(begin * C.block_n, start)).to(tl.int64))

        costs = tl.where(real, kv_tiles + C.overhead, 0).to(tl.int64)
        tl.store(at(q_tiles, scratch.Q_TILE_FIRST_KV_TILE, q_tile), first_kv_tile, mask=real)
        tl.store(at(q_tiles, scratch.Q_TILE_KV_TILES, q_tile), kv_tiles, mask=real)
        tl.store(at(q_tiles, scratch.Q_TILE_QUERY, q_tile), query, mask=real)
        tl.store(at(q_tiles, scratch.Q_TILE_QUERIES, q_tile), size, mask=real)
        tl.store(
            at(q_tiles, scratch.Q_TILE_WORK, q_tile), work + tl.cumsum(costs, 0) - costs, mask=real
        )
        work += tl.sum(costs)
    tl.store(at(q_tiles, scratch.Q_TILE_WORK, total), work)
    return loaded


@triton.jit
def _interleave(index: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Which band to list at each index, so that neighbours fall to different places.

    They then run at the same time, and L2 serves what they share to all but one.
    """
    rounds = tl.cdiv(total, C.workers)
    workers = tl.cdiv(total, rounds)
    full = total - workers * (rounds - 1)  # the places that have a band in the last round
    early = index < full * rounds
    index, size = tl.where(early, index, index - full), tl.where(early, rounds, rounds - 1)
    return index // tl.maximum(size, 1) + index % tl.maximum(size, 1) * workers
