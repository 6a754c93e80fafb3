"""FlashInfer's page functions. Request i owns kv_indices[kv_indptr[i] : kv_indptr[i + 1]]."""

import torch
from torch import Tensor

from kvgrove.cache import layouts
from kvgrove.cache.fp8 import BITS
from kvgrove.cache.indices import INDEX_DTYPES, as_indices, checkable, upload
from kvgrove.cache.layouts import Cache, PageTable
from kvgrove.cache.transfer import check_rows, write
from kvgrove.compat.flashinfer._layout import PagedKVCache, as_pair, split_cache
from kvgrove.compat.flashinfer._ragged import get_batch_indices_positions, get_seq_lens
from kvgrove.runtime.autograd import refuse_backward
from kvgrove.runtime.checks import check_tensor
from kvgrove.runtime.replay import Launch, Replayable

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "get_batch_indices_positions",
    "get_seq_lens",
]


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedKVCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Copy row j of K and V, each [nnz, heads, dim], to `positions[j]` of its request's pages.

    Rows whose batch index is negative are skipped. The pages must already be allocated.
    """
    stacked = isinstance(paged_kv_cache, Tensor)
    k, v = (paged_kv_cache,) * 2 if isinstance(paged_kv_cache, Tensor) else as_pair(paged_kv_cache)
    table = (batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)
    _append(append_key, append_value, k, v, None, None, *table, str(kv_layout), stacked)
    refuse_backward("append_paged_kv_cache", (append_key, append_value), (k, v))


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """As `append_paged_kv_cache`, for rows [nnz, width] and caches [pages, page_size, width]."""
    table = (batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)
    _append(append_ckv, append_kpe, ckv_cache, kpe_cache, None, None, *table, None, False)
    refuse_backward("append_paged_mla_kv_cache", (append_ckv, append_kpe), (ckv_cache, kpe_cache))


@Replayable
def _append(
    key: Tensor,
    value: Tensor,
    k_holder: Tensor,
    v_holder: Tensor,
    _k_scale: None,
    _v_scale: None,
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str | None,
    stacked: bool,
) -> Launch | None:
    """A `kv_layout` of None means MLA. If `stacked`, both holders are one tensor of K and V."""
    if kv_layout is None:
        names = ("append_ckv", "append_kpe")
        cache = layouts.split_mla_cache(k_holder, v_holder, ("ckv_cache", "kpe_cache"))
    else:
        names = ("append_key", "append_value")
        k, v = split_cache(k_holder if stacked else (k_holder, v_holder), kv_layout)
        cache = layouts.nhd_cache(k, v, ("paged_kv_cache's K", "paged_kv_cache's V"))
    where = _locate(cache, batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)
    count, dtypes = where.requests.numel(), (cache.k.dtype,)
    check_rows(names[0], key, cache.k_layout, dtypes, cache.device, count)
    check_rows(names[1], value, cache.v_layout, dtypes, cache.device, count)
    return write(key, value, cache, where, BITS)


def _locate(
    cache: Cache,
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> PageTable:
    device = cache.device
    requests = as_indices("batch_indices", batch_indices, ("nnz",), device)
    positions = as_indices("positions", positions, requests.shape, device)
    pages = as_indices("kv_indices", kv_indices, ("pages",), device)
    starts = as_indices("kv_indptr", kv_indptr, ("batch + 1",), device)
    # The last pages' lengths play no part in addressing.
    check_tensor("kv_last_page_len", kv_last_page_len, (starts.numel() - 1,), INDEX_DTYPES)
    table = PageTable(requests, positions, pages, starts)
    if not (checkable(requests) or positions.is_cpu or pages.is_cpu or starts.is_cpu):
        return table
    names = ("batch_indices", "positions", "kv_indices", "kv_indptr")
    uploaded = PageTable(*(upload(*named, device) for named in zip(names, table, strict=True)))
    _check_owned(PageTable(*(indices.cpu() for indices in table)), cache)
    return uploaded


def _check_owned(table: PageTable, cache: Cache) -> None:
    (lost,) = torch.where((table.requests >= 0) & (table.slots(cache) < 0))
    if len(lost) == 0:
        return
    request, position = int(table.requests[lost[0]]), int(table.positions[lost[0]])
    if request >= (batch := len(table.starts) - 1):
        raise ValueError(f"batch_indices must stay below the batch size {batch}, got {request}")
    start, end = table.starts[request : request + 2].tolist()
    if not 0 <= start <= end <= len(table.pages):
        raise ValueError(
            f"kv_indptr must rise from 0 to at most {len(table.pages)}, the length of kv_indices, "
            f"got {start} and then {end}"
        )
    page_size = cache.k_layout.block_size
    capacity = (end - start) * page_size
    if not 0 <= position < capacity:
        raise ValueError(
            f"positions must lie within the {capacity} slots of request {request}, got {position}"
        )
    page = int(table.pages[start + position // page_size])
    raise ValueError(f"kv_indices must name pages 0 to {cache.num_blocks - 1}, got {page}")
