"""Sorts the rows by their blocks, and finds what each shares with the one before."""

import triton
import triton.language as tl

from kvgrove.attn.plan import fields
from kvgrove.attn.planning.device import scratch
from kvgrove.attn.planning.device.scratch import (
    CHUNK,
    at,
    begin,
    block_table,
    planning_kernel,
    read,
)


@planning_kernel
def clamp_lengths(
    table_ptr: tl.tensor,  # [count, columns] int32
    seq_lens_ptr: tl.tensor,  # [count]
    query_lens_ptr: tl.tensor,  # [count]
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    plan_ptr: tl.tensor,
    count: tl.int32,
    row_stride: tl.int64,
    ragged: tl.int32,  # 0 if every row has one query
    most_length: tl.int32,
    most_tokens: tl.int32,
    room: tl.int32,
    C: tl.constexpr,
) -> None:
    """One CTA clamps the lengths to what fits, so that later kernels can trust them."""
    tl.store(batch_ptr + scratch.BATCH_TABLE, table_ptr.to(tl.int64))
    tl.store(batch_ptr + scratch.BATCH_STRIDE, row_stride)
    tl.store(batch_ptr + scratch.BATCH_ROWS, count)
    rows = (rows_ptr, room)
    tokens, faults = tl.full([], 0, tl.int64), tl.full([], 0, tl.int32)
    for base in range(0, count, CHUNK):
        row = base + tl.arange(0, CHUNK)
        valid = row < count
        claimed_length = tl.load(seq_lens_ptr + row, mask=valid, other=0)
        claimed = tl.load(query_lens_ptr + row, mask=row < count * ragged, other=1)
        claimed = tl.where(valid, claimed, 0)
        wanted = tl.maximum(claimed, 0).to(tl.int64)
        ends = tokens + tl.cumsum(wanted, 0)
        first = tl.minimum(ends - wanted, most_tokens).to(tl.int32)
        queries = tl.minimum(ends, most_tokens).to(tl.int32) - first
        length = tl.minimum(tl.maximum(claimed_length, 0), most_length)
        wrong = (length != claimed_length) | (queries != claimed)
        if C.causal:
            wrong |= (queries > length) & (length > 0)
        faults += tl.sum(wrong.to(tl.int32))
        tokens += tl.sum(wanted)

        length = tl.where(queries > 0, length, 0)
        start = tl.maximum(length - queries + 1 - C.window, 0)
        tl.store(at(rows, scratch.GIVEN_START, row), start, mask=valid)
        tl.store(at(rows, scratch.GIVEN_LENGTH, row), length, mask=valid)
        tl.store(at(rows, scratch.GIVEN_QUERIES, row), queries, mask=valid)
        tl.store(at(rows, scratch.GIVEN_TOKEN, row), first, mask=valid)
        tl.store(at(rows, scratch.GIVEN_RANK, row), 0, mask=valid)
    total = tl.minimum(tokens, most_tokens).to(tl.int32)
    tl.store(at(rows, scratch.ROW_FIRST_QUERY, count), total)
    tl.store(plan_ptr + fields.HEADER_TOKENS, total)
    tl.store(plan_ptr + fields.HEADER_FAULTS, faults)


@planning_kernel
def rank_rows(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    room: tl.int32,
    C: tl.constexpr,
) -> None:
    """Counts the rows that sort before each. One CTA compares its own with half of the others.

    Two rows of a prefix cache never agree again once they differ, so bisection finds where they do.
    Any other table just gets a worse order: `scatter_rows` compares exactly.
    """
    rows, own, count = (rows_ptr, room), tl.program_id(0), begin(batch_ptr, C)
    table_ptr, row_stride = block_table(batch_ptr)
    own_length = tl.load(at(rows, scratch.GIVEN_LENGTH, own))
    own_anchor = tl.cdiv(tl.load(at(rows, scratch.GIVEN_START, own)), C.anchor_tokens)
    if own >= count:
        return
    first_column = own_anchor * (C.anchor_tokens // C.block_size)
    others = (count - tl.where(2 * own < count, 0, 1)) // 2  # the next so many, round the end
    # Most pairs part at one column, say after a system prompt. With many rows, try that first.
    mine_ptr, guess = table_ptr + own * row_stride, -1
    if others > CHUNK // 2:
        far = (own + others) % count
        both = tl.minimum(own_length, tl.load(at(rows, scratch.GIVEN_LENGTH, far)))
        pair = (mine_ptr, table_ptr + far * row_stride)
        guess = _common_tokens(pair, first_column, both, C) // C.block_size
    rank = 0
    for base in range(0, others, CHUNK):
        valid = base + tl.arange(0, CHUNK) < others
        other = (own + 1 + base + tl.arange(0, CHUNK)) % count
        length = read(rows, scratch.GIVEN_LENGTH, other, valid)
        anchor = tl.cdiv(read(rows, scratch.GIVEN_START, other, valid), C.anchor_tokens)
        before = tl.where(length == own_length, other < own, length < own_length)
        before = tl.where(anchor == own_anchor, before, anchor < own_anchor)
        low = first_column + tl.full([CHUNK], 0, tl.int32)
        high = tl.cdiv(tl.minimum(length, own_length), C.block_size)
        high = tl.where(anchor == own_anchor, high, 0)
        pair, search = (mine_ptr, table_ptr + other * row_stride), (low, high, before)
        if guess >= 0:
            search = _probe(pair, low * 0 + guess, search)
            search = _probe(pair, low * 0 + guess - 1, search)
        left = tl.cdiv(own_length, C.block_size) - first_column
        while left > 0:
            search = _probe(pair, (search[0] + search[1]) // 2, search)
            left //= 2
        before = search[2]
        rank += tl.sum((before & valid).to(tl.int32))
        tl.atomic_add(at(rows, scratch.GIVEN_RANK, other), 1, mask=~before & valid, sem="relaxed")
    tl.atomic_add(at(rows, scratch.GIVEN_RANK, own), rank, sem="relaxed")


@triton.jit
def _probe(pair: tl.tuple, column: tl.tensor, search: tl.tuple) -> tl.tuple:
    """Narrows the columns low:high in which two rows part, and notes if the second sorts first."""
    low, high, before = search
    inside = (low <= column) & (column < high)
    mine = tl.load(pair[0] + column, mask=inside, other=0)
    theirs = tl.load(pair[1] + column, mask=inside, other=0)
    same = mine == theirs
    low = tl.where(same & inside, column + 1, low)
    return low, tl.where(same, high, column), tl.where(same, before, theirs < mine)


@triton.jit
def _common_tokens(pair: tl.tuple, done: tl.tensor, most: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The first position at which two rows differ, from column `done` on, or else `most`."""
    while done * C.block_size < most:
        column = done + tl.arange(0, CHUNK)
        both = column < tl.cdiv(most, C.block_size)
        mine = tl.load(pair[0] + column, mask=both, other=0)
        theirs = tl.load(pair[1] + column, mask=both, other=0)
        most = tl.min(tl.where(mine == theirs, most, column * C.block_size))
        done += CHUNK
    return most


@planning_kernel
def scatter_rows(
    batch_ptr: tl.tensor,  # [BATCH_FIELDS]
    rows_ptr: tl.tensor,  # [ROW_FIELDS, room]
    plan_ptr: tl.tensor,
    room: tl.int32,
    queries_at: tl.int32,
    C: tl.constexpr,
) -> None:
    """One CTA writes its row and queries in sorted order. See `host.tiles.find_kv_ranges`."""
    rows, own, count = (rows_ptr, room), tl.program_id(0), begin(batch_ptr, C)
    table_ptr, row_stride = block_table(batch_ptr)
    start = tl.load(at(rows, scratch.GIVEN_START, own))
    length = tl.load(at(rows, scratch.GIVEN_LENGTH, own))
    own_key = tl.load(at(rows, scratch.GIVEN_RANK, own)) * count + own
    if own >= count:
        return
    earlier = tl.full([CHUNK], 0, tl.int32)
    earlier_queries, last_keys = tl.zeros_like(earlier), tl.zeros_like(earlier)
    for base in range(0, count, CHUNK):
        other = base + tl.arange(0, CHUNK)
        key = read(rows, scratch.GIVEN_RANK, other, other < count) * count + other
        their_queries = read(rows, scratch.GIVEN_QUERIES, other, other < count)
        before = (key < own_key) & (other < count)
        earlier += before.to(tl.int32)
        earlier_queries += tl.where(before, their_queries, 0)
        last_keys = tl.maximum(last_keys, tl.where(before, key, 0))

    index, first_query = tl.sum(earlier), tl.sum(earlier_queries)
    previous = tl.max(last_keys) % count
    previous_start = tl.load(at(rows, scratch.GIVEN_START, previous))
    common_start = tl.maximum(start, previous_start)
    shared = tl.minimum(length, read(rows, scratch.GIVEN_LENGTH, previous, index > 0))
    pair = (table_ptr + own * row_stride, table_ptr + previous * row_stride)
    shared = _common_tokens(pair, common_start // C.block_size, shared, C)

    first_tile, reuse_stop = start // C.block_n, shared // C.block_n
    reuse_start = tl.where(previous_start > start, tl.cdiv(previous_start, C.block_n), first_tile)
    reuses = (reuse_start < reuse_stop) & (shared > common_start)
    if C.deterministic:
        reuses &= reuse_start == first_tile
    if not C.share:
        reuses = False
    tl.store(at(rows, scratch.ROW_SOURCE, index), own)
    tl.store(at(rows, scratch.ROW_START, index), start)
    tl.store(at(rows, scratch.ROW_LENGTH, index), length)
    tl.store(at(rows, scratch.ROW_REPEATED, index), tl.maximum(shared - common_start, 0))
    tl.store(at(rows, scratch.ROW_REUSE_START, index), tl.where(reuses, reuse_start, first_tile))
    tl.store(at(rows, scratch.ROW_REUSE_STOP, index), tl.where(reuses, reuse_stop, first_tile))
    tl.store(at(rows, scratch.ROW_FIRST_QUERY, index), first_query)

    queries = tl.load(at(rows, scratch.GIVEN_QUERIES, own))
    first_token = tl.load(at(rows, scratch.GIVEN_TOKEN, own))
    for base in range(0, queries, CHUNK):
        query = base + tl.arange(0, CHUNK)
        entry = plan_ptr + queries_at + (first_query + query) * fields.QUERY_WIDTH
        reach, valid = length - queries + 1 + query, query < queries
        tl.store(entry + fields.QUERY_TOKEN, first_token + query, mask=valid)
        tl.store(entry + fields.QUERY_START, tl.maximum(reach - C.window, 0), mask=valid)
        stop = tl.maximum(reach, 0) if C.causal else length
        tl.store(entry + fields.QUERY_STOP, stop, mask=valid)
