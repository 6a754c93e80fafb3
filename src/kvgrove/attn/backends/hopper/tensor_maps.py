"""Describes a cache to the copy engine (TMA), which needs all its vectors aligned to 16 bytes."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from kvgrove.runtime import driver

Form = tuple[torch.Size, tuple[int, ...]]  # a cache's shape and `byte_strides`


def byte_strides(tensor: Tensor) -> tuple[int, ...]:
    """Of all but the last axis. One with a single entry may have any."""
    pairs = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return tuple(stride * tensor.itemsize if size > 1 else 16 for size, stride in pairs)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 and math.gcd(tensor.data_ptr(), *byte_strides(tensor)) % 16 == 0


@lru_cache(maxsize=256)
def mapper(
    first: Form, second: Form, itemsize: int, box_tokens: int
) -> Callable[[int, int], driver.TensorMaps]:
    """What gives the tensor maps of a layer's two caches, from their addresses."""
    box = (128 // itemsize, box_tokens, 1, 1)

    def tensor_map(address: int, form: Form) -> driver.TensorMap:
        (blocks, block_size, heads, dim), (block, token, head) = form
        sizes = (dim, block_size, heads, min(blocks, 2**31))
        return driver.tensor_map(address, itemsize, sizes, (token, head, block), box)

    @lru_cache(maxsize=1024)
    def tensor_maps(first_at: int, second_at: int) -> driver.TensorMaps:
        return driver.TensorMaps(tensor_map(first_at, first), tensor_map(second_at, second))

    return tensor_maps
