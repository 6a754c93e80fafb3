"""FlashInfer's page functions. Request i owns kv_indices[kv_indptr[i] : kv_indptr[i + 1]]."""

import torch
from torch import Tensor

from kvgrove.cache import layouts
from kvgrove.cache.fp8 import BITS
from kvgrove.cache.indices import INDEX_DTYPES, as_indices, checkable, upload
from kvgrove.cache.layouts import Cache, Names
from kvgrove.cache.transfer import PageTable, check_rows, write
from kvgrove.compat.flashinfer.layout import PagedKVCache, split_cache
from kvgrove.runtime.backend import load_kernels, uses_triton
from kvgrove.runtime.checks import check_int, check_tensor, check_writable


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
    k, v = split_cache(paged_kv_cache, kv_layout)
    cache = layouts.nhd_cache(k, v, ("paged_kv_cache's K", "paged_kv_cache's V"))
    where = _locate(cache, batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)
    _append(("append_key", "append_value"), append_key, append_value, cache, where)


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
    cache = layouts.split_mla_cache(ckv_cache, kpe_cache, ("ckv_cache", "kpe_cache"))
    where = _locate(cache, batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)
    _append(("append_ckv", "append_kpe"), append_ckv, append_kpe, cache, where)


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """The tokens in each request, [batch]. A full last page has length `page_size`, not 0."""
    check_tensor("kv_last_page_len", kv_last_page_len, ("batch",), INDEX_DTYPES)
    shape = (len(kv_last_page_len) + 1,)
    check_tensor("kv_indptr", kv_indptr, shape, INDEX_DTYPES, kv_last_page_len.device)
    page_size = check_int("page_size", page_size, 1)
    full_pages = kv_indptr.diff().sub_(1).clamp_(min=0)
    return torch.add(kv_last_page_len, full_pages, alpha=page_size)


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The request and position of each appended token, as int32 [nnz].

    Request i appends rows append_indptr[i] to append_indptr[i + 1], and `seq_lens` already counts
    them. Rows past the last request get batch index -1 and position 0.
    """
    check_tensor("append_indptr", append_indptr, ("batch + 1",), INDEX_DTYPES)
    device = append_indptr.device
    lengths = as_indices("seq_lens", seq_lens, (append_indptr.numel() - 1,), device)
    nnz = check_int("nnz", nnz, int(append_indptr[-1]) if checkable(append_indptr) else 0)
    batch_indices = _output("batch_indices", batch_indices, nnz, device)
    positions = _output("positions", positions, nnz, device)
    starts, lengths = append_indptr.contiguous(), upload("seq_lens", lengths, device)
    if uses_triton(device):
        kernels = load_kernels("kvgrove.cache.kernels.ragged")
        kernels.number_rows(starts, lengths, batch_indices, positions)
    else:
        _number_rows_torch(starts, lengths, batch_indices, positions)
    return batch_indices, positions


def _number_rows_torch(
    starts: Tensor, lengths: Tensor, requests: Tensor, positions: Tensor
) -> None:
    row = torch.arange(len(requests), dtype=starts.dtype, device=starts.device)
    request = torch.searchsorted(starts, row, right=True) - 1
    owned = (request >= 0) & (request < len(lengths))
    shifts = torch.nn.functional.pad(lengths - starts[1:], (0, 1))
    requests.copy_(torch.where(owned, request, -1))
    positions.copy_(torch.where(owned, row + shifts[request], 0))


def _output(name: str, given: Tensor | None, nnz: int, device: torch.device) -> Tensor:
    if given is None:
        return torch.empty(nnz, dtype=torch.int32, device=device)
    check_tensor(name, given, (nnz,), (torch.int32,), device)
    check_writable(name, given)
    return given


def _append(names: Names, key: Tensor, value: Tensor, cache: Cache, where: PageTable) -> None:
    count, dtypes = where.requests.numel(), (cache.k.dtype,)
    check_rows(names[0], key, cache.k_layout, dtypes, cache.device, count)
    check_rows(names[1], value, cache.v_layout, dtypes, cache.device, count)
    write(key, value, cache, where, BITS)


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
    if not 0 <= position < (capacity := (end - start) * page_size):
        raise ValueError(
            f"positions must lie within the {capacity} slots of request {request}, got {position}"
        )
    page = int(table.pages[start + position // page_size])
    raise ValueError(f"kv_indices must name pages 0 to {cache.num_blocks - 1}, got {page}")
