"""Pieces that the token kernels share. A row is one head of one token.

A program works on a tile [rows, channels]. What belongs to a row is a column [rows, 1], and the
channel numbers are [1, channels]. LAYOUT is a `layouts.CacheLayout`.
"""

import torch
import triton
import triton.language as tl

from kvgrove.cache.fp8 import Encoding
from kvgrove.cache.kernels.convert import to_fp8

FP8_NAMES = {None: None, torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def encoding_constants(encoding: Encoding) -> tuple[str | None, int, int]:
    """A kernel's FP8, K_SCALE_STRIDE and V_SCALE_STRIDE."""
    fp8, k_scales, _, v_scales, _ = encoding
    return (
        FP8_NAMES[fp8],
        0 if k_scales is None or k_scales.numel() == 1 else k_scales.stride(0),
        0 if v_scales is None or v_scales.numel() == 1 else v_scales.stride(0),
    )


@triton.jit
def tile_rows(tile: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """The token and head of each row. Tiles run on across tokens, so any head count fills them."""
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row // HEADS, row % HEADS


@triton.jit
def token_pointers(
    tokens: tl.tensor, strides: tl.tuple, token: tl.tensor, head: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    return tokens + (token * strides[0] + head * strides[1]) + channel.to(tl.int64) * strides[2]


@triton.jit
def read_slots(
    slots: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    num_blocks: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tuple:
    """Each token's place: its block, its offset there, and whether the cache has such a slot."""
    slot = tl.load(slots + token, live, other=-1).to(tl.int64)
    block = slot // BLOCK_SIZE
    return block, slot % BLOCK_SIZE, (slot >= 0) & (block < num_blocks)


@triton.jit
def cache_pointers(
    cache: tl.tensor, place: tl.tuple, head: tl.tensor, channel: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    row = place[0] * LAYOUT.block_stride + place[1] * LAYOUT.slot_stride + head * LAYOUT.head_stride
    channel = channel.to(tl.int64)
    if LAYOUT.pack:
        within = channel % LAYOUT.pack * LAYOUT.dim_stride
        column = channel // LAYOUT.pack * LAYOUT.pack_stride + within
    else:
        column = channel * LAYOUT.dim_stride
    return cache + (row + LAYOUT.start) + column


@triton.jit
def head_scale(
    scales: tl.tensor, scale: tl.tensor, head: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    if scales is None:
        found = tl.full(head.shape, scale, tl.float32)
    else:
        found = tl.load(scales + head * STRIDE)
    return found


@triton.jit
def store_cached(
    values: tl.tensor,
    cache: tl.tensor,
    place: tl.tuple,
    head: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """Store the `wanted` channels of the rows that have a slot."""
    if FP8 is not None:
        values = to_fp8(tl.div_rn(values.to(tl.float32), scale), FP8)
    tl.store(cache_pointers(cache, place, head, channel, LAYOUT), values, place[2] & wanted)
