"""FlashInfer's wrapper for multi-head latent attention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kvgrove.attn.ops import mla_attention
from kvgrove.compat.flashinfer._batch import read_batch
from kvgrove.compat.flashinfer._options import DType, check_choice, check_settings, refuse
from kvgrove.compat.flashinfer._states import LOG2_E, store_lse
from kvgrove.compat.flashinfer._wrapper import Result, Wrapper, lse_buffer
from kvgrove.runtime.checks import check_float, check_int

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]

Parts = Tensor | Sequence[Tensor]  # the latent and the rotary part: side by side, or as a pair


class MLAPlanMetadata(NamedTuple):
    """The first four arguments of `plan`, as one."""

    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor
    kv_len_arr: Tensor

    @classmethod
    def csr(
        cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor
    ) -> "MLAPlanMetadata":
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)


class BatchMLAPagedAttentionWrapper(Wrapper):
    """Attention over a latent cache. The workspace only says which device to run on."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        given = (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        buffers = dict(zip(MLAPlanMetadata._fields, given, strict=True))
        super().__init__(float_workspace_buffer, buffers if use_cuda_graph else None, None)
        self._latent, self._natural_lse = 0, False

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: DType | None = None,
        kv_data_type: DType | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        lse_mode: str = "none",
        output_dtype: DType | None = None,
        **options: Any,
    ) -> None:
        """Plan a batch, given as four arrays or as `metadata`. `kv_len_arr` holds whole lengths."""
        refuse(options, use_profiler=use_profiler)
        flat: tuple[Any, ...] = (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        if metadata is not None and any(array is not None for array in flat):
            raise TypeError("plan() takes metadata or the four arrays, not both")
        arrays = (metadata or MLAPlanMetadata(*flat))._asdict()
        if causal is None or q_data_type is None:
            raise TypeError(f"plan() needs {'causal' if causal is None else 'q_data_type'}")
        check_choice("lse_mode", lse_mode, "none", "base2", "basee")
        scale = check_float("sm_scale", sm_scale)
        latent = check_int("head_dim_ckv", head_dim_ckv, 1)
        self._plan(
            read_batch(arrays, check_int("page_size", page_size, 1), arrays["kv_len_arr"]),
            arrays,
            check_settings(q_data_type, kv_data_type, latent, scale, output_dtype=output_dtype),
            num_q_heads=check_int("num_heads", num_heads, 1),
            num_kv_heads=1,
            head_dim=latent + check_int("head_dim_kpe", head_dim_kpe, 0),
            causal=causal,
        )
        self._latent, self._natural_lse = latent, lse_mode == "basee"

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        *,
        query: Parts | None = None,
        kv_cache: Parts | None = None,
        return_lse_base_on_e: bool = False,
        ckv_scale: float | None = None,
        kpe_scale: float | None = None,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> Result:
        """Attend as planned. The output is [tokens, heads, latent], and the LSE in base 2."""
        plan, settings = self._last_plan()
        refuse(options)
        if kpe_scale != ckv_scale:
            raise ValueError(f"kpe_scale must equal ckv_scale, {ckv_scale}, got {kpe_scale}")
        q = self._parts("query", query, q_nope=q_nope, q_pe=q_pe)
        cache = self._parts("kv_cache", kv_cache, ckv_cache=ckv_cache, kpe_cache=kpe_cache)
        settings.check_dtypes(q[0], cache[0])
        call = (*q, *cache, plan, settings.scale)
        if lse is None and not return_lse:
            return mla_attention(*call, sinks=sinks, k_scale=ckv_scale, out=out)
        lse = lse_buffer(lse, q[0])
        out, natural = mla_attention(
            *call, sinks=sinks, k_scale=ckv_scale, out=out, return_lse=True
        )
        store_lse(natural, 1.0 if return_lse_base_on_e or self._natural_lse else LOG2_E, lse)
        return (out, lse) if return_lse else out

    def _parts(self, name: str, joined: Parts | None, **apart: Any) -> tuple[Tensor, Tensor]:
        latent, rotary = apart.values()
        if joined is None:
            return latent, rotary
        if latent is not None or rotary is not None:
            raise TypeError(f"run() takes {name} or {' and '.join(apart)}, not both")
        if isinstance(joined, Tensor):
            return joined[..., : self._latent], joined[..., self._latent :]
        if not isinstance(joined, list | tuple) or len(joined) != 2:
            raise TypeError(f"{name} must be a tensor or a pair, got {type(joined).__name__}")
        return joined[0], joined[1]
