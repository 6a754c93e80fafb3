"""Every cache layout as one set of strides, so that one write and one gather serve them all."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvgrove.runtime.checks import FLOAT_DTYPES, check_tensor, check_writable

BYTE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8)
CACHE_DTYPES = (*FLOAT_DTYPES, *BYTE_DTYPES)


class CacheLayout(NamedTuple):
    """Where K or V lies in its tensor. Channel d of head h, in slot s of block b, is element

    start + b * block_stride + s * slot_stride + h * head_stride
          + d // pack * pack_stride + d % pack * dim_stride
    """

    block_size: int
    heads: int
    dim: int
    block_stride: int
    slot_stride: int
    head_stride: int
    dim_stride: int
    pack: int = 0  # 0: the channels are not packed in groups
    pack_stride: int = 0
    start: int = 0

    def view(self, cache: Tensor) -> Tensor:
        """`cache` as [blocks, block_size, heads, groups, channels in a group]."""
        groups = (self.dim // self.pack, self.pack) if self.pack else (1, self.dim)
        outer = (self.block_stride, self.slot_stride, self.head_stride)
        return cache.as_strided(
            (len(cache), self.block_size, self.heads, *groups),
            (*outer, self.pack_stride, self.dim_stride),
            cache.storage_offset() + self.start,
        )


class Cache(NamedTuple):
    """One layer's cache, checked. For MLA, K is the latent and V the rotary part, of one head."""

    k: Tensor
    v: Tensor
    k_layout: CacheLayout
    v_layout: CacheLayout
    num_blocks: int
    device: torch.device

    @property
    def num_slots(self) -> int:
        return self.num_blocks * self.k_layout.block_size


class PageTable(NamedTuple):
    """Slots given indirectly: request r owns pages[starts[r] : starts[r + 1]], in order."""

    requests: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    pages: Tensor
    starts: Tensor  # [requests + 1]

    def slots(self, cache: Cache) -> Tensor:
        """Each token's slot, or -1 where its request, position or page does not exist."""
        requests, positions, pages, starts = (indices.long() for indices in self)
        if len(pages) == 0 or len(starts) < 2:
            return torch.full_like(requests, -1)
        block_size = cache.k_layout.block_size
        request = requests.clamp(0, len(starts) - 2)
        wanted = starts[request] + positions // block_size
        entry = wanted.clamp(0, len(pages) - 1)
        page = pages[entry]
        found = (request == requests) & (positions >= 0) & (entry == wanted)
        found &= (entry < starts[request + 1]) & (page >= 0) & (page < cache.num_blocks)
        return torch.where(found, page * block_size + positions % block_size, -1)


Names = tuple[str, str]
_NAMES = ("key_cache", "value_cache")


def nhd_cache(k: Tensor, v: Tensor, names: Names = _NAMES) -> Cache:
    """K and V shaped [blocks, block_size, heads, dim], whatever their order in memory."""
    check_tensor(names[0], k, ("blocks", "block_size", "kv_heads", "dim"), CACHE_DTYPES)
    blocks, block_size, heads, dim = k.shape
    device = k.device
    check_tensor(names[1], v, (blocks, block_size, heads, "dim"), (k.dtype,), device)
    k_layout = CacheLayout(block_size, heads, dim, *_strides(names[0], k))
    v_layout = CacheLayout(block_size, heads, v.shape[3], *_strides(names[1], v))
    return Cache(k, v, k_layout, v_layout, blocks, device)


def packed_cache(k: Tensor, v: Tensor) -> Cache:
    """K as [blocks, heads, dim / x, block_size, x], and V as [blocks, heads, dim, block_size]."""
    check_tensor("key_cache", k, ("blocks", "kv_heads", "dim / x", "block_size", "x"), CACHE_DTYPES)
    blocks, heads, groups, block_size, pack = k.shape
    device = k.device
    check_tensor("value_cache", v, (blocks, heads, "dim", block_size), (k.dtype,), device)
    block, head, group, slot, channel = _strides("key_cache", k)
    k_layout = CacheLayout(
        block_size, heads, groups * pack, block, slot, head, channel, pack, group
    )
    block, head, channel, slot = _strides("value_cache", v)
    v_layout = CacheLayout(block_size, heads, v.shape[2], block, slot, head, channel)
    return Cache(k, v, k_layout, v_layout, blocks, device)


def headed_cache(k: Tensor, v: Tensor) -> Cache:
    """`packed_cache` or `nhd_cache`, as the rank of K says."""
    return packed_cache(k, v) if isinstance(k, Tensor) and k.ndim == 5 else nhd_cache(k, v)


def split_mla_cache(latent: Tensor, rotary: Tensor, names: Names = _NAMES) -> Cache:
    """The two parts of an MLA cache, each [blocks, block_size, width]."""
    check_tensor(names[0], latent, ("blocks", "block_size", "latent_dim"), CACHE_DTYPES)
    blocks, block_size, width = latent.shape
    device = latent.device
    check_tensor(names[1], rotary, (blocks, block_size, "rotary_dim"), (latent.dtype,), device)
    block, slot, channel = _strides(names[0], latent)
    k_layout = CacheLayout(block_size, 1, width, block, slot, 0, channel)
    block, slot, channel = _strides(names[1], rotary)
    v_layout = CacheLayout(block_size, 1, rotary.shape[2], block, slot, 0, channel)
    return Cache(latent, rotary, k_layout, v_layout, blocks, device)


def joined_mla_cache(name: str, cache: Tensor, latent_dim: int, rotary_dim: int) -> Cache:
    """An MLA cache [blocks, block_size, latent_dim + rotary_dim]."""
    check_tensor(name, cache, ("blocks", "block_size", latent_dim + rotary_dim), CACHE_DTYPES)
    blocks, block_size, _ = cache.shape
    block, slot, channel = _strides(name, cache)
    k_layout = CacheLayout(block_size, 1, latent_dim, block, slot, 0, channel)
    v_layout = CacheLayout(
        block_size, 1, rotary_dim, block, slot, 0, channel, 0, 0, latent_dim * channel
    )
    return Cache(cache, cache, k_layout, v_layout, blocks, cache.device)


def _strides(name: str, tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    if 0 in strides:
        check_writable(name, tensor)
    return strides


def row_strides(tokens: Tensor, dim: int) -> tuple[int, ...]:
    """The token, head and channel strides of [tokens, heads, dim] or [tokens, heads * dim]."""
    strides = tokens.stride()
    return strides if len(strides) == 3 else (strides[0], dim * strides[1], strides[1])
