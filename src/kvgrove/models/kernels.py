"""The sums of `checksum.py`, for any number of storages in one launch."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor, UntypedStorage

from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.uploads import upload_array

_CHUNK = 2**17  # words for one program
_BLOCK = 2048


@triton.jit
def sum_chunks(
    chunks: tl.tensor,  # [chunks, 4]: a storage's index and address; the first word, and the end
    sums: tl.tensor,  # [storages], added to
    BLOCK: tl.constexpr,
) -> None:
    chunk = chunks + 4 * tl.program_id(0)
    words = tl.load(chunk + 1).to(tl.pointer_type(tl.int64))
    start, end = tl.load(chunk + 2), tl.load(chunk + 3)
    total = tl.zeros([BLOCK], tl.uint64)
    words, count = words + start, (end - start).to(tl.int32)
    for offset in range(0, count, BLOCK):
        index = offset + tl.arange(0, BLOCK)
        word = tl.load(words + index, index < count)
        a = (start.to(tl.uint32) + index.to(tl.uint32) + 1) * 0x21F0AAAD
        a = (a ^ (a >> 15)) * 0x735A2D97
        b = (a ^ (a >> 15)) * 0x21F0AAAD
        low, high = word.to(tl.uint32) + a, (word >> 32).to(tl.uint32) + b
        total += tl.where(index < count, low.to(tl.uint64) * high.to(tl.uint64), 0)
    tl.atomic_add(sums + tl.load(chunk), tl.sum(total).to(tl.int64), sem="relaxed")


_launch = Launcher(sum_chunks)


def sum_storages(storages: Sequence[UntypedStorage], device: torch.device) -> Tensor:
    addresses, sizes = np.array([(each.data_ptr(), each.nbytes() // 8) for each in storages]).T
    counts = -(-sizes // _CHUNK)
    owners = np.repeat(np.arange(len(storages)), counts)
    starts = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * _CHUNK
    ends = np.minimum(starts + _CHUNK, sizes[owners])
    chunks = upload_array(np.stack([owners, addresses[owners], starts, ends], 1), device)
    sums = torch.zeros(len(storages), dtype=torch.int64, device=device)
    _launch(device, (len(owners), 1, 1), (chunks, sums), (), (_BLOCK,), num_warps=8)
    return sums
