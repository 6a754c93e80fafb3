"""FlashInfer's ways to hand over a paged cache."""

from collections.abc import Sequence

from torch import Tensor

PagedKVCache = Tensor | Sequence[Tensor]


def split_cache(paged_kv_cache: PagedKVCache, kv_layout: str) -> tuple[Tensor, Tensor]:
    """K and V as views [pages, page_size, heads, dim].

    The cache is a pair (K, V), or one tensor with K and V along axis 1. A page is
    [page_size, heads, dim] for "NHD" and [heads, page_size, dim] for "HND"; a page of one token
    may be just [heads, dim].
    """
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout must be 'NHD' or 'HND', got {kv_layout!r}")
    if isinstance(paged_kv_cache, Tensor):
        if paged_kv_cache.ndim not in (4, 5) or paged_kv_cache.shape[1] != 2:
            raise ValueError(
                "paged_kv_cache must have 4 or 5 axes, with K and V along axis 1, "
                f"got shape {list(paged_kv_cache.shape)}"
            )
        paged_kv_cache = paged_kv_cache.unbind(1)
    k, v = as_pair(paged_kv_cache)
    return _as_nhd(k, kv_layout), _as_nhd(v, kv_layout)


def as_pair(paged_kv_cache: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(paged_kv_cache, tuple | list) or len(paged_kv_cache) != 2:
        raise TypeError(
            f"paged_kv_cache must be a tensor or a pair (K, V), got {type(paged_kv_cache).__name__}"
        )
    return paged_kv_cache


def _as_nhd(cache: Tensor, kv_layout: str) -> Tensor:
    if not isinstance(cache, Tensor):
        raise TypeError(f"paged_kv_cache must hold tensors, got {type(cache).__name__}")
    if cache.ndim == 4:
        return cache if kv_layout == "NHD" else cache.transpose(1, 2)
    if cache.ndim == 3:
        return cache.unsqueeze(1)
    raise ValueError(f"paged_kv_cache's K and V must have 3 or 4 axes, got {list(cache.shape)}")
