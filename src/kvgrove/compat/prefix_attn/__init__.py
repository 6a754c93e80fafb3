"""PAT's `prefix_attn` package, served by kvgrove's planner and kernels."""

from kvgrove.compat.prefix_attn._prefix_attn import PrefixTreeCPP, prefix_attn_with_kvcache
from kvgrove.compat.prefix_attn.block_scheduler import (
    pack_prefix_blocks,
    pack_without_prefix,
    schedule,
    schedule_naive,
)
from kvgrove.compat.prefix_attn.calc_theoretical import calc_theoretical
from kvgrove.compat.prefix_attn.data_class import (
    KernelInfo,
    PackedBox,
    SeqGroup,
    Sequence,
    create_seq_group,
)
from kvgrove.compat.prefix_attn.prefix_tree import PrefixTree
from kvgrove.compat.prefix_attn.utils import (
    CPUTimer,
    GPUTimer,
    Timer,
    attention_ref,
    generate_random_kv_cache,
    generate_random_prefix_seqs,
    generate_tree_seqs,
    make_tensor_with_pad,
)

__all__ = [
    "CPUTimer",
    "GPUTimer",
    "KernelInfo",
    "PackedBox",
    "PrefixTree",
    "PrefixTreeCPP",
    "SeqGroup",
    "Sequence",
    "Timer",
    "attention_ref",
    "calc_theoretical",
    "create_seq_group",
    "generate_random_kv_cache",
    "generate_random_prefix_seqs",
    "generate_tree_seqs",
    "make_tensor_with_pad",
    "pack_prefix_blocks",
    "pack_without_prefix",
    "prefix_attn_with_kvcache",
    "schedule",
    "schedule_naive",
]
