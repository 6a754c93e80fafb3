"""What `LLM` and `AsyncLLM` have in common."""

from collections.abc import Iterable
from dataclasses import replace
from random import Random
from typing import Any

from kvgrove.engine.config import EngineConfig
from kvgrove.engine.core import Engine
from kvgrove.engine.outputs import Stats
from kvgrove.engine.requests import Request
from kvgrove.models.loading import Device, DType, load
from kvgrove.runtime.scalars import check_int


class Front:
    def __init__(
        self,
        model: Any,
        dtype: DType = "auto",
        device: Device = None,
        *,
        tokenizer: Any = None,
        seed: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int = 8192,
        gpu_memory_utilization: float = 0.9,
        block_size: int = 16,
        num_blocks: int | None = None,
        num_host_blocks: int = 0,
        num_states: int | None = None,
        enforce_eager: bool = False,
        kv_cache_dtype: str = "auto",
        logprobs_mode: str = "raw_logprobs",
    ) -> None:
        """
        Args:
            model: a name on the Hugging Face Hub, a folder, or a loaded model; or the same of a
                peft adapter. A loaded model is left as it is, and each call follows its state.
            dtype: "auto" is the checkpoint's on a GPU, and float32 on the CPU.
            device: by default the GPU, if there is one.
            tokenizer: a name, a folder or a tokenizer. By default the model's, if it has one.
            seed: for the requests that have none of their own.
            max_model_len: tokens in a prompt and its sample together. By default the model's.
            max_num_seqs: samples in one step.
            max_num_batched_tokens: tokens in one step. Longer prompts are computed in chunks.
            gpu_memory_utilization: the share of the GPU's free memory that the engine may take.
            num_blocks: the size of the cache, in place of what there is room for.
            num_host_blocks: blocks of host memory, where evicted prefixes wait for another hit.
            num_states: for a model with recurrent layers, the states that are held or saved.
            enforce_eager: decodes without CUDA graphs.
            kv_cache_dtype: "fp8" or "fp8_e5m2" rounds the cached K and V, with a scale of 1.
            logprobs_mode: "processed_logprobs" reports the distribution that a token was drawn
                from, after the penalties, the temperature and the filters.
        """
        config = EngineConfig(
            max_model_len,
            max_num_seqs,
            max_num_batched_tokens,
            gpu_memory_utilization,
            block_size,
            num_blocks,
            num_host_blocks,
            enforce_eager,
            kv_cache_dtype,
            logprobs_mode,
            num_states,
        )
        self._seeds = Random(None if seed is None else check_int("seed", seed, 0))
        source, self._tokenizer, is_shared = load(model, dtype, device, tokenizer)
        self._engine = Engine(source, self._tokenizer, config, is_shared)

    @property
    def stats(self) -> Stats:
        """A snapshot of the totals over all calls."""
        return replace(self._engine.stats)

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    def _seed(self, requests: Iterable[Request]) -> None:
        """Only once all are accepted, so that a refused call uses up no seeds."""
        for request in requests:
            seed = request.params.seed
            request.seed = self._seeds.getrandbits(64) if seed is None else seed
