"""The three classes that vLLM asks of the backend KVGROVE."""

from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from kvgrove.attn.plan.limits import MAX_HEAD_DIM, widest_values
from kvgrove.integrations.vllm.layer import CACHE_DTYPES, AttentionLayer, PlanMetadata
from kvgrove.integrations.vllm.support import CommonBackend, make_planner


class KvgroveImpl(AttentionLayer, AttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config_or_none()
        KvgroveBackend.check_layer(self.head_size, self.kv_cache_dtype, config)


class KvgroveBuilder(AttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._planner = make_planner(kv_cache_spec, layer_names, vllm_config, device, mla=False)
        self.supports_draft_decode_metadata_update = self._planner.can_replan

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec
    ) -> AttentionCGSupport:
        """A step with an image has plans of its own, so then full graphs may hold no prefill."""
        if vllm_config.model_config.is_mm_prefix_lm:
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.ALWAYS

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec
    ) -> int | None:
        support = cls.get_cudagraph_support(vllm_config, kv_cache_spec)
        decodes_only = support is AttentionCGSupport.UNIFORM_BATCH
        return max_decode_query_len(vllm_config) if decodes_only else None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PlanMetadata:
        return self._planner.plan(common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: PlanMetadata) -> None:
        self._planner.replan(metadata)


class KvgroveBackend(CommonBackend):
    supported_kv_cache_dtypes: ClassVar = CACHE_DTYPES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "KVGROVE"

    @staticmethod
    def get_impl_cls() -> type[KvgroveImpl]:
        return KvgroveImpl

    @staticmethod
    def get_builder_cls() -> type[KvgroveBuilder]:
        return KvgroveBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size <= MAX_HEAD_DIM and head_size_v <= widest_values(head_size)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
