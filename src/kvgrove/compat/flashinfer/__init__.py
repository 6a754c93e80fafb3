"""FlashInfer's call shapes, served by kvgrove: `import kvgrove.compat.flashinfer as flashinfer`."""

from kvgrove.compat.flashinfer import mla
from kvgrove.compat.flashinfer.cascade import (
    MultiLevelCascadeAttentionWrapper,
    merge_state,
    merge_state_in_place,
    merge_states,
)
from kvgrove.compat.flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
from kvgrove.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper
from kvgrove.compat.flashinfer.page import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
)
from kvgrove.compat.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "get_batch_indices_positions",
    "get_seq_lens",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "mla",
]
