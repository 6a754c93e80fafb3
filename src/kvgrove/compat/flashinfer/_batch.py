"""FlashInfer's ragged description of a batch, and the block table that it amounts to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.cache.indices import INDEX_DTYPES, upload
from kvgrove.runtime.checks import check_int, check_tensor

Counts = NDArray[np.int64]


class Batch(NamedTuple):
    """Request i has lengths[i] tokens, in the pages from pages[starts[i]] on."""

    pages: Tensor
    starts: Counts
    lengths: Counts
    queries: Counts
    page_size: int

    @property
    def page_counts(self) -> Counts:
        return -(-self.lengths // self.page_size)

    def table(self) -> Tensor:
        """Where `pages` is. A short row runs on into its neighbours' pages, which are not read."""
        width = int(self.page_counts.max(initial=1))
        windows = torch.nn.functional.pad(self.pages, (0, width)).unfold(0, width, 1)
        return windows[upload("indptr", torch.from_numpy(self.starts), self.pages.device)]


def read_batch(
    arrays: Mapping[str, Tensor], page_size: int, seq_lens: Tensor | None = None, each: int = 1
) -> Batch:
    """Check the arrays that `plan` was given, by its names for them and in its order.

    They are the queries' offsets (left out if every request has `each` queries), the pages'
    offsets, the pages, and the last pages' lengths. `seq_lens`, if given, overrules the last.
    """
    *qo_names, indptr_name, pages_name, last_name = arrays
    page_size = check_int("page_size", page_size, 1)
    pages = arrays[pages_name]
    check_tensor(pages_name, pages, ("pages",), INDEX_DTYPES)
    last = _read(last_name, arrays[last_name], "batch")
    offsets = _read_offsets(indptr_name, arrays[indptr_name], len(last))
    if offsets[-1] > len(pages):
        raise ValueError(f"{indptr_name} ends at {offsets[-1]}, but {pages_name} has {len(pages)}")

    room = np.diff(offsets) * page_size
    if seq_lens is None:
        _check_range(last_name, last, np.full_like(last, page_size))
        lengths = np.where(room > 0, room - page_size + last, 0)
    elif seq_lens is arrays[last_name]:
        lengths = _check_range(last_name, last, room)
    else:
        lengths = _check_range("seq_lens", _read("seq_lens", seq_lens, len(last)), room)

    queries = np.full_like(last, each)
    for name in qo_names:
        bounds = _read_offsets(name, arrays[name], len(last))
        if bounds[0]:
            raise ValueError(f"{name} must start at 0, got {bounds[0]}")
        queries = np.diff(bounds)
    if arrays[indptr_name].is_cuda:  # the wait is paid, and the host checks more and plans better
        pages = pages[: offsets[-1]].cpu()
    return Batch(pages, offsets[:-1], lengths, queries, page_size)


def join_levels(levels: Sequence[Batch], causal: bool) -> Batch | None:
    """A cascade as one batch, in which each last-level group lists its ancestors' pages too.

    None if that would differ: groups do not nest, a shared page is partly filled, or a causal mask
    would reach into the shared levels.
    """
    *shared, leaves = levels
    ends = leaves.queries.cumsum()
    if not ends.any() or (causal and (leaves.queries > np.maximum(leaves.lengths, 1)).any()):
        return None
    owners = []
    for level in shared:
        bounds = level.queries.cumsum()
        owner = bounds.searchsorted(ends)
        nested = (bounds - level.queries)[owner] <= ends - leaves.queries
        if not nested.all() or (level.lengths % level.page_size).any():
            return None
        owners.append(owner)

    paths = list(zip(levels, [*owners, np.arange(len(ends))], strict=True))
    shifts = np.cumsum([0, *(len(level.pages) for level in shared)])
    firsts = np.stack([level.starts[owner] for level, owner in paths], 1) + shifts
    counts = np.stack([level.page_counts[owner] for level, owner in paths], 1)
    targets = counts.cumsum().reshape(counts.shape) - counts
    sources = np.arange(counts.sum()) + (firsts - targets).repeat(counts.ravel())
    pages = torch.cat([level.pages.cpu() for level in levels])[torch.from_numpy(sources)]
    lengths = np.sum([level.lengths[owner] for level, owner in paths], 0)
    return Batch(pages, targets[:, 0], lengths, leaves.queries, leaves.page_size)


def _read(name: str, values: Tensor, size: int | str) -> Counts:
    check_tensor(name, values, (size,), (*INDEX_DTYPES, torch.uint32))
    return values.numpy(force=True).astype(np.int64)


def _read_offsets(name: str, values: Tensor, requests: int) -> Counts:
    offsets = _read(name, values, requests + 1)
    if (falls := np.diff(offsets, prepend=0) < 0).any():
        at = falls.argmax()
        raise ValueError(f"{name} must rise from 0, but {name}[{at}] falls to {offsets[at]}")
    return offsets


def _check_range(name: str, values: Counts, most: Counts) -> Counts:
    if (outside := (values < 0) | (values > most)).any():
        at = outside.argmax()
        check_int(f"{name}[{at}]", values[at], 0, int(most[at]))
    return values
