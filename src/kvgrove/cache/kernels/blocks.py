"""The block copy: within many tensors at once, or from one tensor to another."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.replay import Launch
from kvgrove.runtime.scalars import padded

TILE_BYTES = 8192
WARPS = 4
HOST_PROGRAMS = 64  # enough to fill the link to the host, and leaves the GPU to other streams
_MAX_TENSORS = 384  # addresses that fit in the 4 KB of a kernel's arguments


class Geometry(NamedTuple):
    """How a block maps from source to target. Axes run from the innermost out, in elements."""

    itemsize: int
    elements: int
    source_stride: int
    target_stride: int
    sizes: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]


@lru_cache(maxsize=256)
def _geometry(
    shape: torch.Size, source: tuple[int, ...], target: tuple[int, ...], itemsize: int
) -> Geometry:
    """Merges the axes that lie end to end in both tensors, so that dense blocks have just one."""
    axes: list[tuple[int, int, int]] = []
    for to_step, from_step, size in sorted(zip(target[1:], source[1:], shape[1:], strict=True)):
        if size == 1:
            continue
        if axes and (from_step, to_step) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        else:
            axes.append((size, from_step, to_step))
    sizes, from_steps, to_steps = zip(*axes or [(1, 1, 1)], strict=True)
    return Geometry(itemsize, shape[1:].numel(), source[0], target[0], sizes, from_steps, to_steps)


@triton.jit
def _offsets(element: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Where the elements of a block lie, in the source and in the target."""
    OUTERMOST: tl.constexpr = len(BLOCK.sizes) - 1
    in_source, in_target = tl.zeros_like(element), tl.zeros_like(element)
    for axis in tl.static_range(OUTERMOST + 1):
        index = element if axis == OUTERMOST else element % BLOCK.sizes[axis]
        in_source += index * BLOCK.source_strides[axis]
        in_target += index * BLOCK.target_strides[axis]
        element //= BLOCK.sizes[axis]
    return in_source, in_target


@triton.jit(do_not_specialize=["num_pairs", "source_blocks", "target_blocks"])
def copy_block_pairs(
    pairs: tl.tensor,  # [pairs, 2]: a source block and a target block
    num_pairs: tl.int64,
    source_blocks: tl.int64,
    target_blocks: tl.int64,
    addresses: tl.tuple,  # of the sources; as arguments they need no upload, and graphs keep them
    target_address: tl.tensor,  # None: each source is its own target
    BLOCK: tl.constexpr,  # a Geometry
    WORD: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # of every address, in bytes
    PAIRS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A tile is SPAN elements of each of PAIRS blocks. The grid's second axis picks the tensor."""
    address = addresses[0].to(tl.int64)
    for index in tl.static_range(1, len(addresses)):
        address = tl.where(tl.program_id(1) == index, addresses[index], address)
    source = tl.multiple_of(address.to(tl.pointer_type(WORD)), ALIGNMENT)
    if target_address is None:
        target = source
    else:
        target = tl.multiple_of(target_address.to(tl.int64).to(source.dtype), ALIGNMENT)

    SPANS: tl.constexpr = (BLOCK.elements + SPAN - 1) // SPAN
    tile = tl.program_id(0).to(tl.int64)
    while tile // SPANS * PAIRS < num_pairs:
        pair = tile // SPANS * PAIRS + tl.arange(0, PAIRS)[:, None]
        element = tile % SPANS * SPAN + tl.arange(0, SPAN)[None, :]
        old = tl.load(pairs + 2 * pair, pair < num_pairs, other=-1).to(tl.int64)
        new = tl.load(pairs + 2 * pair + 1, pair < num_pairs, other=-1).to(tl.int64)
        exists = (old >= 0) & (old < source_blocks) & (new >= 0) & (new < target_blocks)
        mask = exists & (element < BLOCK.elements)
        in_source, in_target = _offsets(element, BLOCK)
        words = tl.load(source + old * BLOCK.source_stride + in_source, mask)
        tl.store(target + new * BLOCK.target_stride + in_target, words, mask)
        tile += tl.num_programs(0)


_launch = Launcher(copy_block_pairs)
_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}


def copy_within(caches: Sequence[Tensor], pairs: Tensor) -> list[Launch]:
    """One launch serves all the tensors whose blocks lie alike in memory."""
    alike: dict[tuple[Geometry, int], list[int]] = {}
    for cache in caches:
        shape, strides = cache.shape, cache.stride()
        block = _geometry(shape, strides, strides, cache.itemsize)
        alike.setdefault((block, shape[0]), []).append(cache.data_ptr())
    return [
        _copy(pairs, tuple(addresses[first : first + _MAX_TENSORS]), None, block, count, count)
        for (block, count), addresses in alike.items()
        for first in range(0, len(addresses), _MAX_TENSORS)
    ]


def copy_between(source: Tensor, target: Tensor, pairs: Tensor) -> Launch:
    """Either tensor may be in pinned host memory, which the kernel then reaches directly."""
    shape = source.shape
    block = _geometry(shape, source.stride(), target.stride(), source.itemsize)
    limit = HOST_PROGRAMS if source.is_cpu or target.is_cpu else None
    counts = shape[0], target.shape[0]
    return _copy(pairs, (source.data_ptr(),), target.data_ptr(), block, *counts, limit)


def _copy(
    pairs: Tensor,
    addresses: tuple[int, ...],
    target_address: int | None,
    block: Geometry,
    source_blocks: int,
    target_blocks: int,
    max_programs: int | None = None,
) -> Launch:
    count, tile = pairs.shape[0], TILE_BYTES // block.itemsize
    span = min(padded(block.elements), tile)
    tiles = -(-count // (tile // span)) * -(-block.elements // span)
    grid = (min(tiles, max_programs or tiles), len(addresses), 1)
    word, alignment = _WORDS[block.itemsize], math.gcd(16, target_address or 0, *addresses)
    layout = (addresses, target_address, block, word, alignment, tile // span, span)
    scalars = (count, source_blocks, target_blocks)
    return Launch(_launch, pairs.device, grid, (pairs,), scalars, layout, WARPS)
