"""The strided write and the strided gather. K and V are each a `layouts.CacheLayout`."""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.cache.fp8 import Encoding, as_bytes
from kvgrove.cache.kernels.convert import from_fp8
from kvgrove.cache.kernels.rows import (
    cache_pointers,
    encoding_constants,
    head_scale,
    read_slots,
    store_cached,
    tile_rows,
    token_pointers,
)
from kvgrove.cache.layouts import Cache, PageTable, row_strides
from kvgrove.runtime.kernels import narrow
from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.replay import Launch
from kvgrove.runtime.scalars import padded

TILE_ELEMENTS = 2048  # of K or V, whichever is wider
WARPS = 4


@triton.jit
def _program_rows(HEADS: tl.constexpr, ROWS: tl.constexpr, BY_HEAD: tl.constexpr) -> tl.tuple:
    if BY_HEAD:
        token, head = tile_rows(tl.program_id(0), 1, ROWS)
        head += tl.program_id(1)
    else:
        token, head = tile_rows(tl.program_id(0), HEADS, ROWS)
    return token, head


@triton.jit
def _read_page_table(
    table: tl.tuple, sizes: tl.tuple, token: tl.tensor, live: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tuple:
    """As `read_slots`, through a `PageTable`. Each index is checked before it is followed."""
    requests, positions, pages, starts = table
    num_requests, num_pages, num_blocks = sizes
    request = tl.load(requests + token, live, other=-1)
    position = tl.load(positions + token, live, other=-1).to(tl.int64)
    known = (request >= 0) & (request < num_requests) & (position >= 0)
    entry = tl.load(starts + request, known, other=0) + position // BLOCK_SIZE
    end = tl.load(starts + request + 1, known, other=0)
    owned = known & (entry >= 0) & (entry < end) & (entry < num_pages)
    block = tl.load(pages + entry, owned, other=-1).to(tl.int64)
    return block, position % BLOCK_SIZE, (block >= 0) & (block < num_blocks)


@triton.jit(do_not_specialize=["num_tokens", "num_blocks", "num_requests", "num_pages"])
def write_tokens(
    key: tl.tensor,  # [tokens, heads, K.dim]
    value: tl.tensor,  # [tokens, heads, V.dim]
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    k_scales: tl.tensor,  # [1], [heads] or None
    v_scales: tl.tensor,
    slots: tl.tensor,  # [tokens]; with a page table, each token's request
    positions: tl.tensor,  # the rest of a page table, or None
    pages: tl.tensor,
    starts: tl.tensor,
    num_tokens: tl.int64,
    num_blocks: tl.int64,
    num_requests: tl.int64,
    num_pages: tl.int64,
    k_scale: tl.float32,
    v_scale: tl.float32,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    K_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BY_HEAD: tl.constexpr,
    FP8: tl.constexpr,
    K_SCALE_STRIDE: tl.constexpr,
    V_SCALE_STRIDE: tl.constexpr,
) -> None:
    token, head = _program_rows(K.heads, ROWS, BY_HEAD)
    live = token < num_tokens
    k_channel, v_channel = tl.arange(0, K_WIDTH)[None, :], tl.arange(0, V_WIDTH)[None, :]
    in_k, in_v = k_channel < K.dim, v_channel < V.dim

    # The rows do not depend on the indices, so they travel while the indices are chased.
    k = tl.load(token_pointers(key, key_strides, token, head, k_channel), live & in_k)
    v = tl.load(token_pointers(value, value_strides, token, head, v_channel), live & in_v)
    if pages is None:
        place = read_slots(slots, token, live, num_blocks, K.block_size)
    else:
        table, sizes = (slots, positions, pages, starts), (num_requests, num_pages, num_blocks)
        place = _read_page_table(table, sizes, token, live, K.block_size)

    k_divisor = head_scale(k_scales, k_scale, head, K_SCALE_STRIDE)
    v_divisor = head_scale(v_scales, v_scale, head, V_SCALE_STRIDE)
    store_cached(k, k_cache, place, head, k_channel, in_k, k_divisor, K, FP8)
    store_cached(v, v_cache, place, head, v_channel, in_v, v_divisor, V, FP8)


@triton.jit
def _load_cached(pointers: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.dim_stride == 1:
        stored = tl.load(pointers, mask)
    else:
        # Flat, so that neighbouring threads read neighbouring channels. In the tile's own shape
        # each thread would take a run of channels to suit the store, and its own cache line.
        stored = tl.load(tl.ravel(pointers), tl.ravel(mask)).reshape(pointers.shape)
    return stored


@triton.jit(do_not_specialize=["num_tokens", "num_blocks"])
def gather_tokens(
    key: tl.tensor,  # [tokens, heads, K.dim], written
    value: tl.tensor,  # [tokens, heads, V.dim], written
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    k_scales: tl.tensor,  # [1], [heads] or None
    v_scales: tl.tensor,
    slots: tl.tensor,  # [tokens]
    num_tokens: tl.int64,
    num_blocks: tl.int64,
    k_scale: tl.float32,
    v_scale: tl.float32,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    K_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BY_HEAD: tl.constexpr,
    FP8: tl.constexpr,
    K_SCALE_STRIDE: tl.constexpr,
    V_SCALE_STRIDE: tl.constexpr,
) -> None:
    token, head = _program_rows(K.heads, ROWS, BY_HEAD)
    place = read_slots(slots, token, token < num_tokens, num_blocks, K.block_size)
    k_channel, v_channel = tl.arange(0, K_WIDTH)[None, :], tl.arange(0, V_WIDTH)[None, :]
    in_k, in_v = place[2] & (k_channel < K.dim), place[2] & (v_channel < V.dim)

    k = _load_cached(cache_pointers(k_cache, place, head, k_channel, K), in_k, K)
    v = _load_cached(cache_pointers(v_cache, place, head, v_channel, V), in_v, V)
    if FP8 is not None:
        k = from_fp8(k, FP8) * head_scale(k_scales, k_scale, head, K_SCALE_STRIDE)
        v = from_fp8(v, FP8) * head_scale(v_scales, v_scale, head, V_SCALE_STRIDE)
        k, v = narrow(k, key.dtype.element_ty), narrow(v, value.dtype.element_ty)
    tl.store(token_pointers(key, key_strides, token, head, k_channel), k, in_k)
    tl.store(token_pointers(value, value_strides, token, head, v_channel), v, in_v)


_launch_write = Launcher(write_tokens)
_launch_gather = Launcher(gather_tokens)


def write(
    key: Tensor, value: Tensor, cache: Cache, where: Tensor | PageTable, encoding: Encoding
) -> Launch:
    if isinstance(where, PageTable):
        indices: tuple[Tensor | None, ...] = where
        count, sizes = where.requests.numel(), (where.starts.numel() - 1, where.pages.numel())
    else:
        indices, count, sizes = (where, None, None, None), where.numel(), (0, 0)
    grid, tensors, layout = _arguments(key, value, cache, count, encoding)
    scalars = (count, cache.num_blocks, *sizes, encoding.k_scale, encoding.v_scale)
    return Launch(_launch_write, cache.device, grid, tensors + indices, scalars, layout, WARPS)


def gather(key: Tensor, value: Tensor, cache: Cache, slots: Tensor, encoding: Encoding) -> Launch:
    count = slots.numel()
    grid, tensors, layout = _arguments(key, value, cache, count, encoding)
    scalars = (count, cache.num_blocks, encoding.k_scale, encoding.v_scale)
    return Launch(_launch_gather, cache.device, grid, (*tensors, slots), scalars, layout, WARPS)


def _arguments(
    key: Tensor, value: Tensor, cache: Cache, count: int, encoding: Encoding
) -> tuple[tuple[int, int, int], tuple[Tensor | None, ...], tuple[object, ...]]:
    """The grid, tensors and layout that both kernels take."""
    k_cache, v_cache, k, v, _, _ = cache
    if k_cache.itemsize == 1:
        key, value, k_cache, v_cache = map(as_bytes, (key, value, k_cache, v_cache))
    k_width, v_width = padded(k.dim), padded(v.dim)
    rows = TILE_ELEMENTS // max(k_width, v_width) or 1
    # Where a block's tokens share cache lines, finish one head before the next: the lines that
    # one token fetched are then still in L2 when its neighbours come.
    by_head = v.slot_stride < v.dim_stride
    grid = (-(-count // rows), k.heads, 1) if by_head else (-(-count * k.heads // rows), 1, 1)
    tensors = (key, value, k_cache, v_cache, encoding.k_scales, encoding.v_scales)
    strides = (row_strides(key, k.dim), row_strides(value, v.dim))
    layout = (*strides, k, v, k_width, v_width, rows, by_head, *encoding_constants(encoding))
    return grid, tensors, layout
