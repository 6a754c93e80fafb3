"""Write tokens into a paged KV cache, read them back, and copy or move whole blocks."""

from kvgrove.cache.blocks import copy_blocks, swap_blocks
from kvgrove.cache.tokens import (
    concat_and_cache_mla,
    gather_cached_kv,
    reshape_and_cache,
    reshape_and_cache_flash,
)

__all__ = [
    "concat_and_cache_mla",
    "copy_blocks",
    "gather_cached_kv",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "swap_blocks",
]
