"""In deterministic mode, makes every segment a work item, if that is quicker than whole tiles.

`host/segments.py` says why the bits are the same. Rows then reuse only whole segments, so each
segment of a row's own KV tiles is one item for each query tile of its row tile.
"""

import triton
import triton.language as tl

from kvgrove.attn.plan import fields
from kvgrove.attn.planning.device import scratch
from kvgrove.attn.planning.device.balance import predict, predict_merge
from kvgrove.attn.planning.device.scratch import CHUNK, at, planning_kernel, read
from kvgrove.attn.planning.device.write import seen_by, write_item

_PER_DOUBLING = tl.constexpr(2 ** (fields.SEGMENT_BITS.value - 1))


@planning_kernel
def choose_segments(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    time_ptr: tl.tensor,  # of whole query tiles
    plan_ptr: tl.tensor,
    room: tl.int32,
    budget: tl.int32,  # of partials
    C: tl.constexpr,
) -> None:
    """One CTA predicts the time of segments. If they win, it numbers the KV tiles anew."""
    rows, count = (rows_ptr, room), scratch.begin(batch_ptr, C)
    items, partials, work, _, longest = _count(rows, count, C, False)
    wins = (items > 0) & (partials <= budget)
    if wins:
        last, waves = _segment(longest - 1, C), tl.cdiv(items, C.workers)
        widest = (_segment_start(last + 1, C) - _segment_start(last, C)) // C.block_n
        busiest = tl.maximum(waves * work / items, widest.to(tl.float32)) + waves * C.overhead
        time = predict(plan_ptr, busiest, items, C)
        wins = time + predict_merge(partials, last + 1, C) < tl.load(time_ptr)
    tl.store(batch_ptr + scratch.BATCH_ITEMS, tl.where(wins, items, 0))
    tl.store(batch_ptr + scratch.BATCH_PARTIALS, 0)
    if wins:
        loaded = _count(rows, count, C, True)[3]
        tl.store(plan_ptr.to(tl.pointer_type(tl.int64)) + fields.HEADER_STATS + 2, loaded)


@triton.jit
def _count(rows: tl.tuple, count: tl.tensor, C: tl.constexpr, STORE: tl.constexpr) -> tl.tuple:
    """The items, the partials, the KV tiles run, the tokens loaded, and the longest row."""
    items = tl.full([], 0, tl.int64)
    partials, work, loaded, kv_tiles, longest = items, items, items, 0, 0
    for base in range(0, count, CHUNK):
        row = base + tl.arange(0, CHUNK)
        valid = row < count
        start, length, own_start, q_tiles = _own_part(rows, row, valid, C)
        queries = read(rows, scratch.ROW_FIRST_QUERY, row + 1, valid)
        queries -= read(rows, scratch.ROW_FIRST_QUERY, row, valid)
        own = tl.cdiv(length, C.block_n) - own_start // C.block_n
        own_items = q_tiles.to(tl.int64) * _segments(own_start, length, C)
        sources = queries.to(tl.int64) * tl.maximum(_segments(start, length, C), 1)
        if STORE:
            reuse_start = read(rows, scratch.ROW_REUSE_START, row, valid)
            reuse_stop = tl.maximum(own_start // C.block_n, reuse_start)
            tl.store(at(rows, scratch.ROW_REUSE_STOP, row), reuse_stop, mask=valid)
            _number(rows, scratch.ROW_FIRST_KV_TILE, row, valid, kv_tiles, own)
            _number(rows, scratch.ROW_FIRST_ITEM, row, valid, items, own_items)
            _number(rows, scratch.ROW_FIRST_SOURCE, row, valid, partials, sources)
        items, partials = items + tl.sum(own_items), partials + tl.sum(sources)
        work += tl.sum(q_tiles.to(tl.int64) * own)
        loaded += tl.sum(q_tiles.to(tl.int64) * (length - own_start))
        kv_tiles, longest = kv_tiles + tl.sum(own), tl.maximum(longest, tl.max(length))
    if STORE:
        tl.store(at(rows, scratch.ROW_FIRST_KV_TILE, count), kv_tiles)
    return items, partials, work, loaded, longest


@triton.jit
def _number(
    rows: tl.tuple,
    FIELD: tl.constexpr,
    row: tl.tensor,
    valid: tl.tensor,
    before: tl.tensor,
    counts: tl.tensor,
) -> None:
    tl.store(at(rows, FIELD, row), before + tl.cumsum(counts, 0) - counts, mask=valid)


@triton.jit
def _own_part(rows: tl.tuple, row: tl.tensor, valid: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A row's first token, its length, the first that it does not reuse, and its query tiles."""
    start = read(rows, scratch.ROW_START, row, valid)
    tile_start = read(rows, scratch.ROW_TILE_START, row, valid)
    tile_stop = read(rows, scratch.ROW_TILE_STOP, row, valid)
    reuse_stop = read(rows, scratch.ROW_REUSE_STOP, row, valid & (row > tile_start))
    own_start = tl.maximum(_segment_start(_segment(reuse_stop * C.block_n, C), C), start)
    queries = read(rows, scratch.ROW_FIRST_QUERY, tile_stop, valid)
    queries -= read(rows, scratch.ROW_FIRST_QUERY, tile_start, valid)
    length = read(rows, scratch.ROW_LENGTH, row, valid)
    return start, length, own_start, tl.cdiv(queries, C.queries_per_tile)


@planning_kernel
def write_segments(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    plan_ptr: tl.tensor,
    room: tl.int32,
    queries_at: tl.int32,
    merges_at: tl.int32,
    sources_at: tl.int32,
    kv_tiles_at: tl.int32,
    C: tl.constexpr,
) -> None:
    """A few CTAs write one row's items and merges, over those of `write_items`.

    The workers take the items in turn. Each query lists a partial for every segment of its row.
    """
    rows, row, count = (rows_ptr, room), tl.program_id(0), scratch.begin(batch_ptr, C)
    items = tl.load(batch_ptr + scratch.BATCH_ITEMS).to(tl.int32)
    if (row >= count) | (items == 0):
        return
    if tl.program_id(1) == 0:
        _write_merges(rows, row, plan_ptr + queries_at, plan_ptr + merges_at, C)
        for idle in range(items + row, C.workers, count):
            write_item(plan_ptr, idle, (0, 0, 1, 0, 0, 0, -1), -1)

    _start, length, own_start, q_tiles = _own_part(rows, row, row < count, C)
    segments = _segments(own_start, length, C)
    tile_start = tl.load(at(rows, scratch.ROW_TILE_START, row))
    tile_stop = tl.load(at(rows, scratch.ROW_TILE_STOP, row))
    tile_end = tl.load(at(rows, scratch.ROW_FIRST_QUERY, tile_stop))
    tile_query = tl.load(at(rows, scratch.ROW_FIRST_QUERY, tile_start))
    start = tl.load(at(rows, scratch.ROW_FIRST_QUERY, row)) - tile_query
    kv_tile_zero = tl.load(at(rows, scratch.ROW_FIRST_KV_TILE, row)) - own_start // C.block_n
    for number in range(tl.program_id(1), q_tiles * segments, tl.num_programs(1)):
        segment = _segment(own_start, C) + number // q_tiles
        query = tile_query + number % q_tiles * C.queries_per_tile
        first = kv_tile_zero + tl.maximum(_segment_start(segment, C), own_start) // C.block_n
        end = kv_tile_zero + tl.cdiv(tl.minimum(_segment_start(segment + 1, C), length), C.block_n)
        queries = tl.minimum(tile_end - query, C.queries_per_tile)
        stop = seen_by(plan_ptr + kv_tiles_at, first, end, queries, C)[1]
        partial = tl.atomic_add(batch_ptr + scratch.BATCH_PARTIALS, stop - start).to(tl.int32)

        index = tl.load(at(rows, scratch.ROW_FIRST_ITEM, row)) + number
        following = tl.where(index + C.workers < items, index + C.workers, -1)
        write_item(plan_ptr, index, (first, end - first, 1, query, start, stop, partial), following)
        offset = tl.arange(0, C.padded_queries)
        each = query + tl.minimum(start + offset, stop - 1)
        owner = scratch.search(rows, scratch.ROW_FIRST_QUERY, count - 1, each)
        source, first_segment, _ = _sources(rows, owner, each, C)
        source += sources_at + segment - first_segment
        tl.store(plan_ptr + source, partial + offset, mask=start + offset < stop)


@triton.jit
def _write_merges(
    rows: tl.tuple, row: tl.tensor, queries_ptr: tl.tensor, merges_ptr: tl.tensor, C: tl.constexpr
) -> None:
    end = tl.load(at(rows, scratch.ROW_FIRST_QUERY, row + 1))
    for base in range(tl.load(at(rows, scratch.ROW_FIRST_QUERY, row)), end, CHUNK):
        query = base + tl.arange(0, CHUNK)
        first, _, count = _sources(rows, row, query, C)
        valid, entry = query < end, merges_ptr + query * fields.MERGE_WIDTH
        token = tl.load(queries_ptr + query * fields.QUERY_WIDTH + fields.QUERY_TOKEN, mask=valid)
        tl.store(entry + fields.MERGE_TOKEN, token, mask=valid)
        tl.store(entry + fields.MERGE_FIRST, first, mask=valid)
        tl.store(entry + fields.MERGE_COUNT, count, mask=valid)


@triton.jit
def _sources(rows: tl.tuple, row: tl.tensor, query: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Where the partials of a query of `row` are listed, the first one's segment, and how many."""
    start = tl.load(at(rows, scratch.ROW_START, row))
    count = _segments(start, tl.load(at(rows, scratch.ROW_LENGTH, row)), C)
    earlier = query - tl.load(at(rows, scratch.ROW_FIRST_QUERY, row))
    return (
        tl.load(at(rows, scratch.ROW_FIRST_SOURCE, row)) + earlier * count,
        _segment(start, C),
        count,
    )


@triton.jit
def _segments(start: tl.tensor, stop: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """How many the positions start:stop touch."""
    return tl.where(start < stop, _segment(stop - 1, C) - _segment(start, C) + 1, 0)


@triton.jit
def _segment(position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The number of the segment that holds `position`."""
    shortest = tl.maximum(position, 0) // C.segment_tokens
    log2 = (shortest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    doublings = tl.maximum(log2 + 1 - fields.SEGMENT_BITS, 0)
    return doublings * _PER_DOUBLING + (shortest >> doublings)


@triton.jit
def _segment_start(segment: tl.tensor, C: tl.constexpr) -> tl.tensor:
    doublings = tl.maximum(segment // _PER_DOUBLING - 1, 0)
    return (segment - doublings * _PER_DOUBLING << doublings) * C.segment_tokens
