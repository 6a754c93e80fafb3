"""`plan`: find a batch's prefixes, and divide the work."""

import numpy as np
import torch

from kvgrove.attn.arguments import Indices, check_batch, check_geometry
from kvgrove.attn.cost import divide_for_gpu, divide_for_twin
from kvgrove.attn.forest import find_forest
from kvgrove.attn.plans import Plan, build_plan
from kvgrove.attn.shapes import describe_gpu
from kvgrove.runtime.backend import resolve_device, uses_triton


def plan(
    block_table: Indices,
    seq_lens: Indices,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    block_size: int,
    share: bool = True,
    device: torch.device | str | int | None = None,
) -> Plan:
    """Find the prefixes that a batch shares, and plan attention that reads them once.

    Args:
        block_table: [rows, blocks] of block ids. Rows share a prefix where their ids are equal
            from the first column on. Entries past a row's length are ignored, and a list of lists
            may leave them out.
        seq_lens: [rows] of tokens in the cache, the newest included.
        share: False reads every row on its own, for comparison.
        device: where attention will run. By default the table's GPU, else the GPU if there is one.

    Both may be tensors, arrays or lists of any integer type. Tensors on a GPU are copied to the
    host, which waits for the GPU. The plan is uploaded on the current stream, without waiting.
    """
    geometry = check_geometry(num_q_heads, num_kv_heads, head_dim, block_size)
    table, lengths = check_batch(block_table, seq_lens, geometry.block_size)
    if device is None and isinstance(block_table, torch.Tensor) and block_table.is_cuda:
        device = block_table.device
    target = resolve_device(device)
    # Where the GPU was only a guess, CPU tensors are welcome too: the twin can follow any plan.
    devices = (target,) if device is not None else (target, torch.device("cpu"))

    forest = find_forest(table, lengths, geometry.block_size)
    if not share:
        forest = forest._replace(shared=np.zeros_like(forest.shared))
    if target.type == "cuda" or uses_triton(target):
        division = divide_for_gpu(forest, geometry, describe_gpu(target))
    else:
        division = divide_for_twin(forest, geometry)
    return build_plan(table, forest, division, geometry, devices)
