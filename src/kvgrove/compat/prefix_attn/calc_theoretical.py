"""The least time in which a batch's decode attention can run."""

import numpy as np
import torch

from kvgrove.attn.planning.host.forest import find_forest
from kvgrove.attn.planning.inputs import Indices, check_batch, check_heads
from kvgrove.runtime.timing import Ceilings, ceilings
from kvgrove.workloads.work import work

_H100 = Ceilings(read_bytes=3.05e6, copy_bytes=3.0e6, flops=7.6e8)


def calc_theoretical(
    block_table: Indices,
    nheads_q: int,
    nheads_kv: int,
    head_dim: int,
    block_size: int = 32,
    dtype: torch.dtype = torch.float16,
    seq_lens: Indices | None = None,
) -> float:
    """The floor in milliseconds, on the table's GPU, or on an H100 for a table on the host.

    Without `seq_lens`, every entry of the table counts as a full block.
    """
    heads = check_heads(nheads_q, nheads_kv, head_dim, block_size)
    if seq_lens is None:
        seq_lens = np.array([len(row) * block_size for row in block_table], np.int64)
    forest = find_forest(*check_batch(block_table, seq_lens, block_size), block_size)
    limits = _H100
    if isinstance(block_table, torch.Tensor) and block_table.is_cuda:
        limits = ceilings(block_table.device, dtype)
    return limits.floor(*work(forest.attended, forest.distinct, heads, dtype)) / 1000
