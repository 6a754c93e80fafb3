"""The constants of `tables`, in the form in which Triton takes them."""

import triton.language as tl

from kvgrove.attn.plan import tables

HEADER_STATS = tl.constexpr(tables.HEADER_STATS)
HEADER_TOKENS = tl.constexpr(tables.HEADER_TOKENS)
HEADER_FAULTS = tl.constexpr(tables.HEADER_FAULTS)
HEADER_WIDTH = tl.constexpr(tables.HEADER_WIDTH)
ITEM_FIRST_KV_TILE = tl.constexpr(tables.ITEM_FIRST_KV_TILE)
ITEM_KV_TILES = tl.constexpr(tables.ITEM_KV_TILES)
ITEM_DIRECTION = tl.constexpr(tables.ITEM_DIRECTION)
ITEM_QUERY = tl.constexpr(tables.ITEM_QUERY)
ITEM_START = tl.constexpr(tables.ITEM_START)
ITEM_STOP = tl.constexpr(tables.ITEM_STOP)
ITEM_PARTIAL = tl.constexpr(tables.ITEM_PARTIAL)
ITEM_NEXT = tl.constexpr(tables.ITEM_NEXT)
ITEM_WIDTH = tl.constexpr(tables.ITEM_WIDTH)
QUERY_TOKEN = tl.constexpr(tables.QUERY_TOKEN)
QUERY_START = tl.constexpr(tables.QUERY_START)
QUERY_STOP = tl.constexpr(tables.QUERY_STOP)
QUERY_WIDTH = tl.constexpr(tables.QUERY_WIDTH)
MERGE_TOKEN = tl.constexpr(tables.MERGE_TOKEN)
MERGE_FIRST = tl.constexpr(tables.MERGE_FIRST)
MERGE_COUNT = tl.constexpr(tables.MERGE_COUNT)
MERGE_WIDTH = tl.constexpr(tables.MERGE_WIDTH)
KV_TILE_MASK = tl.constexpr(tables.KV_TILE_MASK)
KV_TILE_POSITION = tl.constexpr(tables.KV_TILE_POSITION)
KV_TILE_BLOCKS = tl.constexpr(tables.KV_TILE_BLOCKS)
SEGMENT_BITS = tl.constexpr(tables.SEGMENT_BITS)
