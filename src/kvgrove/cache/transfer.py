"""The one write and the one gather: their shared checks, their dispatch and their references."""

import torch
from torch import Tensor

from kvgrove.cache.fp8 import Encoding, as_bytes, decode, encode
from kvgrove.cache.layouts import CACHE_DTYPES, Cache, CacheLayout, Names, PageTable
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.checks import check_tensor
from kvgrove.runtime.replay import Launch


def check_tokens(names: Names, key: Tensor, value: Tensor, cache: Cache, count: int) -> None:
    """Require at least `count` rows of K and V that fit `cache`, with or without a head axis."""
    check_rows(names[0], key, cache.k_layout, CACHE_DTYPES, cache.device, count)
    check_rows(names[1], value, cache.v_layout, (key.dtype,), cache.device, count)


def check_rows(
    name: str,
    rows: Tensor,
    layout: CacheLayout,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    count: int,
) -> None:
    flat = isinstance(rows, Tensor) and rows.ndim == 2
    row = (layout.heads * layout.dim,) if flat else (layout.heads, layout.dim)
    check_tensor(name, rows, ("tokens", *row), dtypes, device)
    if rows.shape[0] < count:
        raise ValueError(f"{name} must have a row for each of {count} slots, got {len(rows)} rows")


def write(
    key: Tensor, value: Tensor, cache: Cache, where: Tensor | PageTable, encoding: Encoding
) -> Launch | None:
    """Store checked rows at their slots, or return the launch that will."""
    if uses_triton(cache.device):
        from kvgrove.cache.kernels import tokens

        return tokens.write(key, value, cache, where, encoding)
    slots = where.slots(cache) if isinstance(where, PageTable) else where
    write_torch(key, value, cache, slots, encoding)
    return None


def gather(
    key: Tensor, value: Tensor, cache: Cache, slots: Tensor, encoding: Encoding
) -> Launch | None:
    """Fill checked rows from their slots, or return the launch that will."""
    if uses_triton(cache.device):
        from kvgrove.cache.kernels import tokens

        return tokens.gather(key, value, cache, slots, encoding)
    gather_torch(key, value, cache, slots, encoding)
    return None


@torch.no_grad()
def write_torch(
    key: Tensor, value: Tensor, cache: Cache, slots: Tensor, encoding: Encoding
) -> None:
    tokens, place = _locate(slots, cache)
    for rows, stored, scales, scale in _sides(key, value, cache, encoding):
        picked = rows[tokens]
        if encoding.fp8 is not None:
            picked = encode(picked, encoding.fp8, scales, scale)
        stored[place] = picked.unflatten(2, stored.shape[3:])


@torch.no_grad()
def gather_torch(
    key: Tensor, value: Tensor, cache: Cache, slots: Tensor, encoding: Encoding
) -> None:
    tokens, place = _locate(slots, cache)
    for rows, stored, scales, scale in _sides(key, value, cache, encoding):
        picked = stored[place].flatten(2)
        if encoding.fp8 is not None:
            picked = decode(picked, encoding.fp8, scales, scale).to(rows.dtype)
        rows[tokens] = picked


def _locate(slots: Tensor, cache: Cache) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The tokens whose slot exists, and the block and offset of each."""
    slots = slots.long()
    (tokens,) = torch.where((slots >= 0) & (slots < cache.num_slots))
    block_size = cache.k_layout.block_size
    return tokens, (slots[tokens] // block_size, slots[tokens] % block_size)


def _sides(
    key: Tensor, value: Tensor, cache: Cache, encoding: Encoding
) -> list[tuple[Tensor, Tensor, Tensor | None, float]]:
    """For K and for V: its rows as [tokens, heads, dim], its view of the cache, and its scales."""
    sides = (
        (key, cache.k, cache.k_layout, encoding.k_scales, encoding.k_scale),
        (value, cache.v, cache.v_layout, encoding.v_scales, encoding.v_scale),
    )
    found = []
    for rows, stored, layout, scales, scale in sides:
        by_head = as_bytes(rows).view(len(rows), layout.heads, layout.dim)
        found.append((by_head, layout.view(as_bytes(stored)), scales, scale))
    return found
