"""Reads a KV tile's entry in the plan, and its keys and values from the cache."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from kvgrove.attn.backends.triton.kernels.common import vector_ptrs
from kvgrove.attn.plan.fields import KV_TILE_BLOCKS, KV_TILE_MASK, KV_TILE_POSITION
from kvgrove.cache.kernels.convert import from_fp8
from kvgrove.runtime.kernels import INTERPRETED, narrow


@triton.jit
def read_kv_tile(kv_tile: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A KV tile's mask, its position, and its block ids: one for all tokens, or [block_n]."""
    fragment = 0 if C.fragment_tokens == C.block_n else tl.arange(0, C.block_n) // C.fragment_tokens
    block = tl.load(kv_tile + KV_TILE_BLOCKS + fragment)
    return tl.load(kv_tile + KV_TILE_MASK), tl.load(kv_tile + KV_TILE_POSITION), block


@triton.jit
def load_cache(
    cache_ptr: tl.tensor,  # [blocks, block_size, kv_heads, DIM]
    tile: tl.tuple,  # the KV tile's blocks and position, the KV head, and its live tokens
    DTYPE: tl.constexpr,
    STRIDES: tl.constexpr,
    DIM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """A KV tile's keys or values as DTYPE, [block_n, dim]. Tokens that are not live are 0."""
    block, position, kv_head, live = tile
    token = tl.arange(0, C.block_n)
    if C.block_n % C.block_size == 0:
        token %= C.block_size
    elif C.block_size % C.block_n == 0:
        cache_ptr += (position % C.block_size).to(tl.int64) * STRIDES[1]
    else:
        token = (position + token) % C.block_size
    cache_ptr += kv_head.to(tl.int64) * STRIDES[2]
    at, mask = vector_ptrs(cache_ptr, block, token, live, DIM, STRIDES[0], STRIDES[1], STRIDES[3])
    stored = tl.load(at, mask=mask, other=0)
    if C.fp8 is None:
        return stored
    elif not INTERPRETED and cuda_capability_geq(8, 9):
        kind: tl.constexpr = tl.float8e4nv if C.fp8 == "e4m3" else tl.float8e5
        return stored.to(kind, bitcast=True).to(tl.float16).to(DTYPE)
    else:
        return narrow(from_fp8(stored, C.fp8), DTYPE)
