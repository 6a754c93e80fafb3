"""What the attention wrappers share: planning, with or without CUDA graphs, and running."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.attn.ops import attention
from kvgrove.attn.plan.limits import MAX_ROW_TOKENS
from kvgrove.attn.plan.plan import Plan
from kvgrove.attn.planner import Planner, plan
from kvgrove.cache.indices import INDEX_DTYPES, upload
from kvgrove.compat.flashinfer._batch import Batch
from kvgrove.compat.flashinfer._layout import PagedKVCache, split_cache
from kvgrove.compat.flashinfer._options import Settings, check_choice, refuse
from kvgrove.compat.flashinfer._states import LOG2_E, store_lse
from kvgrove.runtime.checks import FLOAT_DTYPES, check_float, check_tensor, check_writable

Result = Tensor | tuple[Tensor, Tensor]
Buffers = Mapping[str, Tensor | None]

# A `Planner` keeps room for every row at full length. This many pages take it about 16 MB.
_LEAST_GRAPH_PAGES = 2**21


class Wrapper:
    """`buffers` are those of `use_cuda_graph=True`, in the order of `plan`'s arrays."""

    def __init__(self, workspace: Tensor, buffers: Buffers | None, max_queries: int | None) -> None:
        if not isinstance(workspace, Tensor):
            kind = type(workspace).__name__
            raise TypeError(f"float_workspace_buffer must be a torch.Tensor, got {kind}")
        self.device = workspace.device
        self._graph = None if buffers is None else _Graph(buffers, max_queries)
        self._planned: tuple[Plan, Settings] | None = None

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._graph is not None

    def _plan(
        self, batch: Batch, arrays: Mapping[str, Tensor], settings: Settings, **how: Any
    ) -> None:
        """`how` holds the keywords that `kvgrove.plan` and `Planner` have in common."""
        how |= {"block_size": batch.page_size, "device": self.device}
        queries = None if (batch.queries == 1).all() else batch.queries
        if self._graph is None:  # the host checks more, and its plans for small batches are faster
            table = batch._replace(pages=batch.pages.cpu()).table()
            made = plan(table, batch.lengths, query_lens=queries, **how)
        else:
            planner = self._graph.planner(batch, arrays, how)
            made = planner.plan(batch.table(), batch.lengths, queries)
            self._graph.fill(arrays)
        self._planned = made, settings

    def _last_plan(self) -> tuple[Plan, Settings]:
        if self._planned is None:
            raise ValueError("call plan() before run()")
        return self._planned


class _Graph:
    """The fixed buffers of a wrapper. They set its capacity, and only the caller reads them."""

    def __init__(self, buffers: Buffers, max_queries: int | None) -> None:
        self._buffers: dict[str, Tensor] = {}
        for name, buffer in buffers.items():
            if buffer is None:
                raise ValueError(f"use_cuda_graph=True needs {name}, which is missing")
            check_tensor(name, buffer, ("size",), INDEX_DTYPES)
            self._buffers[name] = buffer
        self._max_queries = max_queries
        self._fixed: tuple[Planner, dict[str, Any]] | None = None

    def planner(self, batch: Batch, arrays: Mapping[str, Tensor], how: dict[str, Any]) -> Planner:
        """The one `Planner`, once `batch` is seen to fit. The first batch fixes its settings."""
        *_, (pages_name, pages), _ = self._buffers.items()
        for name, (given, array) in zip(self._buffers, arrays.items(), strict=True):
            buffer = self._buffers[name]
            if len(array) > len(buffer) or (len(array) < len(buffer) and name != pages_name):
                raise ValueError(
                    f"with use_cuda_graph=True, {given} must fit {name}, "
                    f"which has {len(buffer):,} entries, got {len(array):,}"
                )
        rows = max(len(batch.lengths), 1)
        row_pages = min(len(pages), max(len(pages), _LEAST_GRAPH_PAGES) // rows)
        if (longest := batch.page_counts.max(initial=0)) > row_pages:
            raise ValueError(
                f"a request of {longest:,} pages needs a {pages_name} of {longest * rows:,} "
                f"entries, got {len(pages):,}"
            )
        planner, fixed = self._fixed or (None, how)
        for name in how:
            if how[name] != fixed[name]:
                raise ValueError(
                    f"with use_cuda_graph=True, the first plan() fixed {name} at {fixed[name]}, "
                    f"got {how[name]}"
                )
        if planner is None:
            planner = Planner(
                max_rows=rows,
                max_seq_len=int(np.clip(row_pages * batch.page_size, 1, MAX_ROW_TOKENS)),
                max_query_tokens=self._max_queries or max(int(batch.queries.sum()), rows),
                **how,
            )
            self._fixed = planner, how
        return planner

    def fill(self, arrays: Mapping[str, Tensor]) -> None:
        for buffer, (name, array) in zip(self._buffers.values(), arrays.items(), strict=True):
            source = upload(name, array, buffer.device) if array.is_cpu else array
            if source.data_ptr() != buffer.data_ptr():
                buffer[: len(array)].copy_(source)


class PagedWrapper(Wrapper):
    """The part of the decode and prefill wrappers that is the same."""

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        buffers: Buffers | None,
        max_queries: int | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(workspace, buffers, max_queries)
        check_choice("kv_layout", kv_layout, "NHD", "HND")
        self._kv_layout = kv_layout
        self._batch_invariant = batch_invariant
        self._promised: dict[str, int] = {}  # what `run` may repeat, and may not change

    def _deterministic(self, fixed_split_size: int | None, disable_split_kv: bool) -> bool:
        """All three options are for results that do not depend on the rest of the batch."""
        return bool(self._batch_invariant or disable_split_kv or (fixed_split_size or 0) > 0)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedKVCache,
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        sinks: Tensor | None = None,
        **options: Any,
    ) -> Result:
        """Attend from `q`, [tokens, heads, dim], as planned. The LSE is in base 2 by default."""
        planned, settings = self._last_plan()
        if options:
            for name, value in self._promised.items():
                if (repeated := options.pop(name, None)) not in (None, value):
                    raise ValueError(f"plan() was told {name}={value}, but run() got {repeated}")
            refuse(options)
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        settings.check_dtypes(q, k)
        scale = settings.scale
        for name, factor in (("q_scale", q_scale), ("k_scale", k_scale)):
            if factor is not None:
                scale *= check_float(name, factor)
        gain = 1.0 if v_scale is None else check_float("v_scale", v_scale)
        stored_gain, gain = (gain, 1.0) if v.itemsize == 1 else (None, gain)
        how: dict[str, Any] = {"softcap": settings.softcap, "sinks": sinks, "v_scale": stored_gain}

        if lse is None and not return_lse:
            out = attention(q, k, v, planned, scale, out=out, **how)
        else:
            check_choice("lse_base", lse_base, "log2", "ln")
            check_choice("lse_layout", lse_layout, "NH", "HN")
            lse = lse_buffer(lse, q, transposed=lse_layout == "HN")
            out, natural = attention(q, k, v, planned, scale, out=out, return_lse=True, **how)
            natural = natural.T if lse_layout == "HN" else natural
            store_lse(natural, LOG2_E if lse_base == "log2" else 1.0, lse)
        out = out if gain == 1 else out.mul_(gain)
        return (out, lse) if return_lse and lse is not None else out

    def run_return_lse(self, q: Tensor, paged_kv_cache: PagedKVCache, **options: Any) -> Result:
        return self.run(q, paged_kv_cache, return_lse=True, **options)


def lse_buffer(given: Tensor | None, q: Tensor, transposed: bool = False) -> Tensor:
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOAT_DTYPES)
    shape = (q.shape[1], q.shape[0]) if transposed else q.shape[:2]
    if given is None:
        return q.new_empty(shape, dtype=torch.float32)
    check_tensor("lse", given, shape, (torch.float32,), q.device)
    check_writable("lse", given)
    return given
