"""FlashInfer's cascade wrapper, and its functions that merge attention states."""

from collections.abc import Sequence
from functools import reduce

from torch import Tensor

from kvgrove.attn import ops
from kvgrove.compat.flashinfer._batch import join_levels, read_batch
from kvgrove.compat.flashinfer._layout import PagedKVCache, split_cache
from kvgrove.compat.flashinfer._options import (
    DType,
    check_choice,
    check_settings,
    refuse,
    window_of,
)
from kvgrove.compat.flashinfer._states import merge_state, merge_state_in_place, merge_states
from kvgrove.compat.flashinfer._wrapper import Wrapper
from kvgrove.runtime.checks import check_int

__all__ = [
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]


class MultiLevelCascadeAttentionWrapper:
    """Attention over levels of pages, the most widely shared first.

    Where the levels form a tree of full pages they run as one batch. Otherwise, and always with
    a window or CUDA graphs, each runs on its own and the results are merged.
    """

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        count = check_int("num_levels", num_levels, 1)
        check_choice("kv_layout", kv_layout, "NHD", "HND")
        buffers: Sequence[dict[str, Tensor] | None] = [None] * count
        if use_cuda_graph:
            buffers = _by_level(
                count,
                qo_indptr_buf_arr=qo_indptr_buf_arr,
                paged_kv_indptr_buf_arr=paged_kv_indptr_buf_arr,
                paged_kv_indices_buf_arr=paged_kv_indices_buf_arr,
                paged_kv_last_page_len_buf_arr=paged_kv_last_page_len_buf_arr,
            )
        self._kv_layout = kv_layout
        self._levels = [Wrapper(float_workspace_buffer, each, None) for each in buffers]
        self._in_use: list[Wrapper] = []

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._levels[0].is_cuda_graph_enabled

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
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
    ) -> None:
        """Each level cuts the same queries into groups, and gives every group its pages.

        `causal` applies to the last level only, and `window_left` within each level.
        """
        refuse({}, pos_encoding_mode=pos_encoding_mode)
        settings = check_settings(q_data_type, kv_data_type, head_dim, sm_scale, logits_soft_cap)
        window = window_of(window_left)
        arrays = _by_level(
            len(self._levels),
            qo_indptr_arr=qo_indptr_arr,
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
        )
        batches = [read_batch(level, page_size) for level in arrays]
        if len(set(totals := [int(batch.queries.sum()) for batch in batches])) > 1:
            raise ValueError(f"qo_indptr_arr must end alike on every level, got {totals}")
        if window is None and not self.is_cuda_graph_enabled:
            batches = [joined] if (joined := join_levels(batches, causal)) else batches

        self._in_use = []  # so that `run` never mixes two batches, should a level be refused
        for level, batch, named in zip(self._levels, batches, arrays, strict=False):
            level._plan(
                batch,
                named,
                settings,
                num_q_heads=num_qo_heads,
                num_kv_heads=num_kv_heads,
                head_dim=head_dim,
                window=window,
                causal=causal and batch is batches[-1],
            )
        self._in_use = self._levels[: len(batches)]

    def run(self, q: Tensor, paged_kv_cache: PagedKVCache) -> Tensor:
        """Attend from `q`, [tokens, heads, dim], to the pages of every level."""
        if not self._in_use:
            raise ValueError("call plan() before run()")
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        states = []
        for level in self._in_use:
            plan, settings = level._last_plan()
            settings.check_dtypes(q, k)
            call = (q, k, v, plan, settings.scale)
            states.append(ops.attention(*call, softcap=settings.softcap, return_lse=True))
        return reduce(lambda a, b: ops.merge_states(*a, *b), states)[0]

    begin_forward = plan
    forward = run


def _by_level(count: int, **lists: Sequence[Tensor] | None) -> list[dict[str, Tensor]]:
    levels: list[dict[str, Tensor]] = [{} for _ in range(count)]
    for name, tensors in lists.items():
        if not isinstance(tensors, list | tuple) or len(tensors) != count:
            got = len(tensors) if isinstance(tensors, list | tuple) else type(tensors).__name__
            raise ValueError(f"{name} must be a list of {count} tensors, one a level, got {got}")
        for index, tensor in enumerate(tensors):
            levels[index][f"{name}[{index}]"] = tensor
    return levels
