"""Describes a cache to the copy engine (TMA), which needs all its vectors aligned to 16 bytes."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from kvgrove.runtime import driver


def byte_strides(tensor: Tensor) -> tuple[int, ...]:
    """Of all but the last axis. One with a single entry may have any."""
    pairs = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return tuple(stride * tensor.itemsize if size > 1 else 16 for size, stride in pairs)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 and math.gcd(tensor.data_ptr(), *byte_strides(tensor)) % 16 == 0


@lru_cache(maxsize=256)
def mapper(
    shape: torch.Size, strides: tuple[int, ...], itemsize: int, box_tokens: int
) -> Callable[[int], driver.TensorMap]:
    """What gives the tensor map of a cache of this form, from its address."""
    (blocks, block_size, heads, dim), (block, token, head) = shape, strides
    sizes, box = (dim, block_size, heads, min(blocks, 2**31)), (128 // itemsize, box_tokens, 1, 1)

    @lru_cache(maxsize=1024)
    def tensor_map(address: int) -> driver.TensorMap:
        return driver.tensor_map(address, itemsize, sizes, (token, head, block), box)

    return tensor_map
