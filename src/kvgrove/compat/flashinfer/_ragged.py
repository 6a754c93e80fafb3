"""FlashInfer's helpers that turn row offsets into lengths and positions."""

import torch
from torch import Tensor

from kvgrove.cache.indices import INDEX_DTYPES, as_indices, checkable, upload
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.checks import check_int, check_tensor, check_writable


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
    them. Rows past the last request get batch index -1, and position 0 unless that buffer
    was given.
    """
    check_tensor("append_indptr", append_indptr, ("batch + 1",), INDEX_DTYPES)
    device = append_indptr.device
    lengths = as_indices("seq_lens", seq_lens, (append_indptr.numel() - 1,), device)
    nnz = check_int("nnz", nnz, int(append_indptr[-1]) if checkable(append_indptr) else 0)
    batch_indices = _output("batch_indices", batch_indices, nnz, device)
    zero_spare = positions is None
    positions = _output("positions", positions, nnz, device)
    starts, lengths = append_indptr.contiguous(), upload("seq_lens", lengths, device)
    if uses_triton(device):
        from kvgrove.cache.kernels.ragged import number_rows

        number_rows(starts, lengths, batch_indices, positions, zero_spare)
    else:
        _number_rows_torch(starts, lengths, batch_indices, positions, zero_spare)
    return batch_indices, positions


def _number_rows_torch(
    starts: Tensor, lengths: Tensor, requests: Tensor, positions: Tensor, zero_spare: bool
) -> None:
    row = torch.arange(len(requests), dtype=starts.dtype, device=starts.device)
    request = torch.searchsorted(starts, row, right=True) - 1
    owned = (request >= 0) & (request < len(lengths))
    shifts = torch.nn.functional.pad(lengths - starts[1:], (0, 1))
    requests.copy_(torch.where(owned, request, -1))
    positions.copy_(torch.where(owned, row + shifts[request], 0 if zero_spare else positions))


def _output(name: str, given: Tensor | None, nnz: int, device: torch.device) -> Tensor:
    if given is None:
        return torch.empty(nnz, dtype=torch.int32, device=device)
    check_tensor(name, given, (nnz,), (torch.int32,), device)
    check_writable(name, given)
    return given
