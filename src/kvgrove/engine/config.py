"""The arguments of `LLM` that set up its engine."""

from dataclasses import dataclass

from kvgrove.cache.fp8 import FORMATS
from kvgrove.runtime.scalars import check_float, check_int

_CHOICES = {
    "kv_cache_dtype": ("auto", *FORMATS),
    "logprobs_mode": ("raw_logprobs", "processed_logprobs"),
}


@dataclass
class EngineConfig:
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    gpu_memory_utilization: float = 0.9
    block_size: int = 16
    num_blocks: int | None = None
    num_host_blocks: int = 0
    enforce_eager: bool = False
    kv_cache_dtype: str = "auto"
    logprobs_mode: str = "raw_logprobs"
    num_states: int | None = None

    def __post_init__(self) -> None:
        tokens = check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        self.max_num_batched_tokens = tokens
        self.max_num_seqs = min(check_int("max_num_seqs", self.max_num_seqs, 1), tokens)
        share = check_float("gpu_memory_utilization", self.gpu_memory_utilization)
        if not 0 < share <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, got {share}")
        self.block_size = check_int("block_size", self.block_size, 1, 256)
        if self.num_blocks is not None:
            self.num_blocks = check_int("num_blocks", self.num_blocks, 1)
        if self.num_states is not None:
            self.num_states = check_int("num_states", self.num_states, 1)
        self.num_host_blocks = check_int("num_host_blocks", self.num_host_blocks, 0)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
