"""What the two backends have in common: what they declare to vLLM, and the limits they plan for."""

# mypy: allow-subclassing-any

import math
from functools import cache
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, MultipleOf, max_decode_query_len
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec

from kvgrove import __version__
from kvgrove.integrations.vllm.planning import StepPlanner
from kvgrove.integrations.vllm.refusals import unsupported, with_way_round
from kvgrove.integrations.vllm.savings import SavingsLog
from kvgrove.runtime.checks import FLOAT_DTYPES

logger = init_logger("vllm.kvgrove")  # vLLM prints only the loggers below its own

_TABLE_ALIGNMENT = 128  # a row of vLLM's block tables holds a multiple of so many tokens
# Each sample computes its prompt's last block again, and keeps its own. So small blocks share more,
# down to one KV tile. But vLLM hashes every block of every sample, on the host, and a small model
# waits for the host more than for the GPU.
_SMALL_BLOCK_SIZE = 32
_LARGE_HIDDEN_SIZE = 4096


class CommonBackend(AttentionBackend):
    """What a backend does not declare, vLLM refuses."""

    supported_dtypes: ClassVar = list(FLOAT_DTYPES)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """A pipeline's stages must agree, and one with another backend too keeps the default."""
        config = get_current_vllm_config_or_none()
        if config is None or config.parallel_config.pipeline_parallel_size > 1:
            return default_block_size
        is_large = config.model_config.get_hidden_size() >= _LARGE_HIDDEN_SIZE
        return min(default_block_size, _SMALL_BLOCK_SIZE) if is_large else default_block_size

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_non_causal(cls) -> bool:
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
            return f"kv_cache_dtype {kv_cache_dtype} for a {dtype} model not supported"
        return None

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        reasons = super().validate_configuration(*args, **kwargs)
        # What the other name can do must not be blamed on the model.
        wrong_name = [each for each in reasons if each.startswith(("MLA ", "non-MLA "))]
        return [with_way_round(reason) for reason in wrong_name or reasons]

    @classmethod
    def check_layer(cls, head_size: int, kv_cache_dtype: str, config: VllmConfig | None) -> None:
        """Some models name a backend's class themselves, and then vLLM validates nothing."""
        if config is None or config.model_config is None:
            return
        settings = AttentionSelectorConfig(
            head_size,
            torch.get_default_dtype(),  # the layer's, while a model is built
            kv_cache_dtype,
            block_size=None,
            use_mla=cls.is_mla(),
            use_rswa=config.model_config.rswa_window is not None,
        )
        # Off a GPU, attention is plain PyTorch, which asks for no capability.
        capability = current_platform.get_device_capability() or DeviceCapability(8, 0)
        reasons = cls.validate_configuration(device_capability=capability, **settings._asdict())
        if reasons:
            raise ValueError(f"kvgrove cannot run this model: {', '.join(reasons)}")
        if config.model_config.is_diffusion:
            raise unsupported("diffusion models, whose batches mix causal and non-causal rows")


def make_planner(
    spec: AttentionSpec, names: list[str], config: VllmConfig, device: torch.device, mla: bool
) -> StepPlanner:
    """For a group of layers, and for any batch that this config allows."""
    layers = [config.compilation_config.static_forward_context[name] for name in names]
    rows = config.scheduler_config.max_num_seqs
    tokens = config.scheduler_config.max_num_batched_tokens
    alignment = math.lcm(spec.block_size, _TABLE_ALIGNMENT)
    longest = -(-config.model_config.max_model_len // alignment) * alignment
    block_size = max(spec.block_size, config.cache_config.block_size)
    blocks = config.cache_config.num_gpu_blocks  # unknown while vLLM measures its graphs' memory
    if drafting := config.speculative_config is not None:
        tokens += rows * max_decode_query_len(config)
    if chunk := getattr(layers[0], "attention_chunk_size", None):
        # vLLM gives a request a row for each chunk that its queries touch.
        rows, longest = 2 * rows + tokens // chunk, chunk
    planner = StepPlanner(
        layers,
        max_rows=rows,
        max_query_tokens=tokens,
        max_seq_len=longest,
        cache_tokens=blocks and blocks * block_size,
        graph_tokens=config.compilation_config.max_cudagraph_capture_size or 0,
        block_size=spec.block_size,
        deterministic=envs.VLLM_BATCH_INVARIANT,
        causal=not config.attention_config.use_non_causal,
        drafting=drafting,
        mla=mla,
        device=device,
    )
    if config.attention_config.use_non_causal:
        planner.check_non_causal(max_decode_query_len(config))
    if config.parallel_config.rank == 0:
        for counter in planner.counters.values():
            savings_log().follow(counter)
    logger.info_once("Using kvgrove %s for attention.", __version__)
    return planner


@cache
def savings_log() -> SavingsLog:
    log = SavingsLog(lambda line: logger.info("%s", line))
    log.report_every(envs.VLLM_LOG_STATS_INTERVAL)
    return log
