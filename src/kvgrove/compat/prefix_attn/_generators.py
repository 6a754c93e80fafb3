"""PAT's made-up batches and caches. As there, they draw on the global random generators."""

import math
import random

import torch

from kvgrove.compat.prefix_attn.data_class import Device, SeqGroup, create_seq_group
from kvgrove.runtime.checks import check_int
from kvgrove.workloads.batches import parse_tree, tree_rows


def generate_tree_seqs(tree: str, block_size: int) -> tuple[SeqGroup, int]:
    """The leaves of `n1,n2_t1,t2` in random order, and the number of blocks that they use."""
    levels = parse_tree(tree)
    table, num_blocks = tree_rows(levels, check_int("block_size", block_size, 1))
    rows = table.tolist()
    random.shuffle(rows)
    lengths = [sum(tokens for _, tokens in levels)] * len(rows)
    return create_seq_group(rows, lengths, block_size), num_blocks


def generate_random_prefix_seqs(
    min_seqlen: int,
    max_seqlen: int,
    batch_size: int,
    num_prefix: int,
    prefix_ratio: float,
    block_size: int,
    seed: int = 0,
) -> tuple[SeqGroup, int]:
    """Sequences of random lengths, and the number of blocks that they use.

    There is one prefix, `prefix_ratio` of `max_seqlen` long, shared by all that can fill it.
    """
    check_int("num_prefix", num_prefix, 0, batch_size)
    if not 0 <= prefix_ratio <= 1:
        raise ValueError(f"prefix_ratio must be between 0 and 1, got {prefix_ratio}")
    random.seed(seed)
    group = SeqGroup(block_size, min_seqlen, max_seqlen, batch_size)
    prefix = math.ceil(-(-max_seqlen // block_size) * prefix_ratio)
    group.set_common_prefix_blocks(random.sample(range(prefix), prefix))

    missing = [-(-row.seqlen // block_size) - len(row.block_ids) for row in group.sequences]
    fresh = random.sample(range(prefix, prefix + sum(missing)), sum(missing))
    for sequence, count in zip(group.sequences, missing, strict=True):
        sequence.append_blocks([fresh.pop() for _ in range(count)], tokens=0)
    return group, prefix + sum(missing)


def generate_random_kv_cache(
    seq_group: SeqGroup,
    num_blocks: int,
    block_size: int,
    nheads_kv: int,
    head_dim: int,
    dtype: torch.dtype = torch.float16,
    device: Device = "cuda",
    seed: int = 0,
) -> tuple[torch.Tensor, ...]:
    """Lengths, dense K and V, their mask (true is valid), the block table, and paged K and V."""
    rows = seq_group.get_padded_block_ids(padding_value=0)
    for row in filter(None, rows):
        for block in (min(row), max(row)):
            check_int("a block id of seq_group", block, 0, num_blocks - 1)
    torch.manual_seed(seed)
    shape = (num_blocks, block_size, nheads_kv, head_dim)
    k_paged, v_paged = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
    lengths = torch.tensor(seq_group.seqlens, dtype=torch.int32, device=device)
    table = torch.tensor(rows, dtype=torch.int32, device=device)
    k_dense, v_dense = (paged[table].flatten(1, 2) for paged in (k_paged, v_paged))
    mask = torch.arange(k_dense.shape[1], device=device) < lengths[:, None]
    return lengths, k_dense, v_dense, mask, table, k_paged, v_paged
