"""The three classes that vLLM asks of a backend. What they do not declare, vLLM refuses."""

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from kvgrove import __version__
from kvgrove.attn.plan.limits import MAX_HEAD_DIM
from kvgrove.cache.fp8 import FORMATS
from kvgrove.integrations.vllm.layer import AttentionLayer, PlanMetadata
from kvgrove.integrations.vllm.planning import StepPlanner
from kvgrove.runtime.checks import FLOAT_DTYPES

_logger = init_logger("vllm.kvgrove")  # vLLM prints only the loggers below its own


class KvgroveImpl(AttentionLayer, AttentionImpl):
    pass


class KvgroveBuilder(AttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = get_layers_from_vllm_config(vllm_config, AttentionLayerBase, layer_names)
        rows = vllm_config.scheduler_config.max_num_seqs
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        length = vllm_config.model_config.max_model_len
        if chunk := getattr(layers[layer_names[0]], "attention_chunk_size", None):
            # vLLM gives a request a row for each chunk that its queries touch.
            rows, length = 2 * rows + tokens // chunk, chunk
        self._planner = StepPlanner(
            (layer.impl for layer in layers.values()),
            max_rows=rows,
            max_query_tokens=tokens,
            max_seq_len=length,
            block_size=kv_cache_spec.block_size,
            deterministic=envs.VLLM_BATCH_INVARIANT,
            device=device,
        )
        _logger.info_once("Using kvgrove %s for attention.", __version__)

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec
    ) -> AttentionCGSupport:
        return AttentionCGSupport.ALWAYS

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PlanMetadata:
        return self._planner.plan(common_attn_metadata)


class KvgroveBackend(AttentionBackend):
    supported_dtypes: ClassVar = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FORMATS]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[KvgroveImpl]:
        return KvgroveImpl

    @staticmethod
    def get_builder_cls() -> type[KvgroveBuilder]:
        return KvgroveBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return max(head_size, head_size_v) <= MAX_HEAD_DIM

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        if current_platform.is_rocm():
            return "ROCm not supported"
        if kv_cache_dtype in ("float16", "bfloat16") and dtype != getattr(torch, kv_cache_dtype):
            return f"a {kv_cache_dtype} cache for a {dtype} model not supported"
        return None
