"""FlashInfer's paged prefill wrapper."""

from typing import Any

from torch import Tensor

from kvgrove.compat.flashinfer._batch import read_batch
from kvgrove.compat.flashinfer._options import DType, check_settings, refuse, window_of
from kvgrove.compat.flashinfer._wrapper import PagedWrapper

__all__ = ["BatchPrefillWithPagedKVCacheWrapper"]


class BatchPrefillWithPagedKVCacheWrapper(PagedWrapper):
    """Attention for a batch whose requests have any number of queries: their last tokens.

    The workspace only says which device to run on.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        *,
        max_total_num_rows: int | None = None,
        batch_invariant: bool = False,
        **options: Any,
    ) -> None:
        # In FlashInfer, a mask that is written into the buffer applies without being planned.
        refuse(options, custom_mask_buf=custom_mask_buf if use_cuda_graph else None)
        buffers = {
            "qo_indptr_buf": qo_indptr_buf,
            "paged_kv_indptr_buf": paged_kv_indptr_buf,
            "paged_kv_indices_buf": paged_kv_indices_buf,
            "paged_kv_last_page_len_buf": paged_kv_last_page_len_buf,
        }
        fixed = buffers if use_cuda_graph else None
        super().__init__(
            float_workspace_buffer, kv_layout, fixed, max_total_num_rows, batch_invariant
        )

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        *,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        **options: Any,
    ) -> None:
        """Plan a batch in which request i has the queries qo_indptr[i] to qo_indptr[i + 1].

        It is not causal unless told so. The output is as wide as the V that `run` is given.
        """
        masks = {"custom_mask": custom_mask, "packed_custom_mask": packed_custom_mask}
        refuse(options, pos_encoding_mode=pos_encoding_mode, **masks)
        arrays = {
            "qo_indptr": qo_indptr,
            "paged_kv_indptr": paged_kv_indptr,
            "paged_kv_indices": paged_kv_indices,
            "paged_kv_last_page_len": paged_kv_last_page_len,
        }
        dtypes = (q_data_type, kv_data_type)
        self._plan(
            read_batch(arrays, page_size, seq_lens),
            arrays,
            check_settings(
                *dtypes, head_dim_qk, sm_scale, logits_soft_cap, o_data_type=o_data_type
            ),
            num_q_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim_qk,
            window=window_of(window_left),
            causal=causal,
            deterministic=self._deterministic(fixed_split_size, disable_split_kv),
        )
        self._promised = {"window_left": window_left}

    begin_forward = plan
