"""The format of a plan: int32 tables in one buffer, which planners write and backends follow."""

import math
from typing import NamedTuple

from kvgrove.runtime.numba_jit import Ints, numba_jit

# The header comes first.
HEADER_STATS = 0  # if planned on the GPU, three int64: tokens attended, distinct and loaded
HEADER_TOKENS = 6  # the batch's queries
HEADER_FAULTS = 7  # rows whose lengths did not fit, which only planning on the GPU lets pass
HEADER_WIDTH = 8

# A work item is a query tile over a range of its KV tiles. One CTA runs it for each KV head.
ITEM_FIRST_KV_TILE = 0
ITEM_KV_TILES = 1
ITEM_DIRECTION = 2  # 1 or -1, from one KV tile to the next
ITEM_QUERY = 3  # the sorted query that the query tile starts with
ITEM_START = 4  # the queries that see these KV tiles, counted from that one
ITEM_STOP = 5
ITEM_PARTIAL = 6  # the first of their partials, or -1 if their results are final
ITEM_NEXT = 7  # the next item in the worker's work list, or -1
ITEM_WIDTH = 8

# The queries are in the order of the sorted rows.
QUERY_TOKEN = 0  # the caller's index
QUERY_START = 1  # the positions of the keys that it sees
QUERY_STOP = 2
QUERY_WIDTH = 3

# A merge combines the partials listed at sources[first : first + count], where -1 means none.
MERGE_TOKEN = 0  # the caller's index, or -1 if the entry is unused
MERGE_FIRST = 1
MERGE_COUNT = 2
MERGE_WIDTH = 3

# A KV tile has these two fields, then the block id of each of its page fragments.
KV_TILE_MASK = 0  # four bytes: the queries first:last see it, and its tokens skip:tokens are loaded
KV_TILE_POSITION = 1  # of its first token
KV_TILE_BLOCKS = 2
MAX_TILE_QUERIES = 255

# In deterministic mode, results are folded at the starts of segments: see `segments.py`.
SEGMENT_BITS = 5  # a segment starts at a position with no more significant bits than these

UNUSED = 2**30 - 1  # what the host leaves in words that mean nothing: an index into no table

Offsets = tuple[int, int, int, int, int]  # the first five fields of a `PlanLayout`


class PlanLayout(NamedTuple):
    """Where a plan's tables lie, and what a launch must know of them."""

    queries_at: int
    merges_at: int
    sources_at: int
    kv_tiles_at: int
    words: int
    workers: int  # the first so many items each start a work list
    merges: int  # the entries that a launch looks at
    partials: int
    least_tokens: int  # that q may have
    most_tokens: int
    fixed: bool = False  # whether it serves any batch within a capacity
    merge_depth: int = 0  # the most partials in one merge, unless the layout is fixed
    max_block: int = -1  # the largest block id in use, if there is one and the host knows it


class Tables(NamedTuple):
    """Views of a buffer on the host."""

    header: Ints
    items: Ints
    queries: Ints
    merges: Ints
    sources: Ints
    kv_tiles: Ints


@numba_jit
def place_tables(items: int, tokens: int, merges: int, sources: int, kv_tiles: int) -> Offsets:
    """Where the tables lie, given their numbers of entries. `kv_tiles` is counted in words."""
    queries_at = HEADER_WIDTH + items * ITEM_WIDTH
    merges_at = queries_at + tokens * QUERY_WIDTH
    sources_at = merges_at + merges * MERGE_WIDTH
    kv_tiles_at = -(-(sources_at + sources) // 2) * 2
    return queries_at, merges_at, sources_at, kv_tiles_at, kv_tiles_at + kv_tiles


@numba_jit
def view_tables(host: Ints, offsets: Offsets | PlanLayout, width: int) -> Tables:
    queries_at, merges_at, sources_at, kv_tiles_at = offsets[:4]
    return Tables(
        host[:HEADER_WIDTH],
        host[HEADER_WIDTH:queries_at].reshape(-1, ITEM_WIDTH),
        host[queries_at:merges_at].reshape(-1, QUERY_WIDTH),
        host[merges_at:sources_at].reshape(-1, MERGE_WIDTH),
        host[sources_at:kv_tiles_at],
        host[kv_tiles_at:].reshape(-1, width),
    )


def fragment_tokens(block_n: int, block_size: int) -> int:
    """The tokens in a page fragment: the largest equal part of a KV tile that stays in a block."""
    return math.gcd(block_n, block_size)


def kv_tile_width(block_n: int, block_size: int) -> int:
    return KV_TILE_BLOCKS + block_n // fragment_tokens(block_n, block_size)


def partial_width(q_heads: int, v_dim: int) -> int:
    """The floats in one query's partial: every head's `acc`, then `row_max`, then `row_sum`."""
    return -(-q_heads * (v_dim + 2) // 32) * 32


def unpack_masks(masks: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Each KV tile's `first`, `last`, `tokens` and `skip`."""
    return masks & 255, masks >> 8 & 255, masks >> 16 & 255, masks >> 24
