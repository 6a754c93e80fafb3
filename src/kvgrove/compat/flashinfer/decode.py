"""FlashInfer's decode wrapper."""

from typing import Any

from torch import Tensor

from kvgrove.compat.flashinfer._batch import read_batch
from kvgrove.compat.flashinfer._options import DType, check_settings, refuse, window_of
from kvgrove.compat.flashinfer._wrapper import PagedWrapper
from kvgrove.runtime.checks import check_int

__all__ = ["BatchDecodeWithPagedKVCacheWrapper"]


class BatchDecodeWithPagedKVCacheWrapper(PagedWrapper):
    """Attention for a batch whose requests each have the same number of queries, usually one.

    The workspace only says which device to run on.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        *,
        batch_invariant: bool = False,
        **options: Any,
    ) -> None:
        refuse(options)
        buffers = {
            "paged_kv_indptr_buffer": paged_kv_indptr_buffer,
            "paged_kv_indices_buffer": paged_kv_indices_buffer,
            "paged_kv_last_page_len_buffer": paged_kv_last_page_len_buffer,
        }
        fixed = buffers if use_cuda_graph else None
        super().__init__(float_workspace_buffer, kv_layout, fixed, None, batch_invariant)

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DType | None = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        data_type: DType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        *,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        is_causal: bool | None = None,
        **options: Any,
    ) -> None:
        """Plan a batch in which request i owns the pages indices[indptr[i] : indptr[i + 1]]."""
        refuse(options, pos_encoding_mode=pos_encoding_mode)
        dtypes = (q_data_type or data_type or "float16", kv_data_type or data_type)
        settings = check_settings(
            *dtypes, head_dim, sm_scale, logits_soft_cap, o_data_type=o_data_type
        )
        arrays = {"indptr": indptr, "indices": indices, "last_page_len": last_page_len}
        self._plan(
            read_batch(arrays, page_size, seq_lens, check_int("q_len_per_req", q_len_per_req, 1)),
            arrays,
            settings,
            num_q_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            window=window_of(window_left),
            causal=is_causal is None or is_causal,
            deterministic=self._deterministic(fixed_split_size, disable_split_kv),
        )
        self._promised = {"window_left": window_left, "q_len_per_req": q_len_per_req}

    begin_forward = plan
