"""The classes of KVGROVE_MLA. kvgrove attends over the latents, and vLLM keeps long prefills."""

# mypy: allow-subclassing-any

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from kvgrove.attn.ops import mla_attention
from kvgrove.attn.plan.limits import MAX_LATENT_DIM, MAX_ROPE_DIM
from kvgrove.cache.fp8 import FORMATS
from kvgrove.cache.tokens import concat_and_cache_mla
from kvgrove.integrations.vllm.layer import PlanMetadata, PlanShape
from kvgrove.integrations.vllm.refusals import unsupported
from kvgrove.integrations.vllm.support import CommonBackend, make_planner


@dataclass
class KvgroveMLAMetadata(MLACommonMetadata):
    step: PlanMetadata | None = None  # of the rows that vLLM counts as decodes


class KvgroveMLAImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if alibi_slopes or sliding_window or logits_soft_cap:  # vLLM's prefill would ignore them
            raise unsupported("ALiBi, a window or a soft cap in MLA")
        KvgroveMLABackend.check_layer(head_size, kv_cache_dtype, get_current_vllm_config_or_none())
        options = (None, None, kv_cache_dtype, None)
        super().__init__(num_heads, head_size, scale, num_kv_heads, *options, *args, **kwargs)
        self._widths = latent, rope = self.kv_lora_rank, self.qk_rope_head_dim
        if latent > MAX_LATENT_DIM or rope > MAX_ROPE_DIM:
            raise unsupported(f"a latent of {latent} with a rotary part of {rope}")
        self.supports_quant_query_input = False
        self.shape = PlanShape(num_heads, 1, head_size, None)
        self._fp8 = kv_cache_dtype in FORMATS

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # it is then 1
    ) -> None:
        if kv_cache.numel():  # there is none while vLLM measures memory
            encoding = (kv_cache_dtype, k_scale) if self._fp8 else ("auto", None)
            slots = slot_mapping.flatten()
            concat_and_cache_mla(kv_c_normed, k_pe.squeeze(1), kv_cache, slots, *encoding)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[Tensor, None]:
        q_nope, q_pe = q.split(self._widths, -1) if isinstance(q, Tensor) else q
        ckv, kpe = kv_c_and_k_pe_cache.split(self._widths, -1)
        plan, k_scale = attn_metadata.step.plans[self.shape], layer._k_scale if self._fp8 else None
        return mla_attention(q_nope, q_pe, ckv, kpe, plan, self.scale, k_scale=k_scale), None


class KvgroveMLABuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    # The most queries in a row that counts as a decode. With DeepSeek's widths, expanding a row's
    # latents into heads saves arithmetic only from about 170 on, and it shares nothing.
    reorder_batch_threshold = 128

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        if envs.VLLM_BATCH_INVARIANT:  # a query's bits must not depend on how its row is chunked
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, KvgroveMLAMetadata)
        self._planner = make_planner(kv_cache_spec, layer_names, vllm_config, device, mla=True)
        self.supports_draft_decode_metadata_update = self._planner.can_replan

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec
    ) -> int:
        return int(max_decode_query_len(vllm_config))

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> KvgroveMLAMetadata:
        metadata: KvgroveMLAMetadata = super().build(
            common_prefix_len, common_attn_metadata, fast_build
        )
        if metadata.num_decodes:
            metadata.step = self._planner.plan(common_attn_metadata, metadata.num_decodes)
        return metadata

    def update_draft_decode_metadata(self, metadata: KvgroveMLAMetadata) -> None:
        if metadata.step:
            self._planner.replan(metadata.step)


class KvgroveMLABackend(CommonBackend, MLACommonBackend):
    # vLLM's layer takes every FP8 cache for e4m3.
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "KVGROVE_MLA"

    @staticmethod
    def get_impl_cls() -> type[KvgroveMLAImpl]:
        return KvgroveMLAImpl

    @staticmethod
    def get_builder_cls() -> type[KvgroveMLABuilder]:
        return KvgroveMLABuilder
