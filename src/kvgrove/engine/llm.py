"""`LLM`: prompts in, samples out."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from random import Random
from threading import Lock
from typing import Any

import torch

from kvgrove.blocks.prefix_cache import PrefixCache
from kvgrove.engine import memory
from kvgrove.engine.graphs import DecodeGraphs
from kvgrove.engine.loading import Device, DType, end_tokens, load_model, load_tokenizer
from kvgrove.engine.loop import first_samples, run_steps
from kvgrove.engine.model import PagedModel
from kvgrove.engine.outputs import RequestOutput, Stats
from kvgrove.engine.params import SamplingParams
from kvgrove.engine.planning import Planning
from kvgrove.engine.progress import progress_bar
from kvgrove.engine.prompts import PromptReader, list_prompts
from kvgrove.engine.requests import Request
from kvgrove.engine.runner import Runner
from kvgrove.engine.scheduler import Scheduler, Work
from kvgrove.engine.selfcheck import check_against_transformers
from kvgrove.runtime.scalars import check_float, check_int

Params = SamplingParams | Sequence[SamplingParams] | None
OnResult = Callable[[RequestOutput], object] | None


class LLM:
    """A transformers model on a paged cache, whose prefixes are kept from call to call.

    Args:
        model: a name on the Hugging Face Hub, a folder, or a loaded model. That one is left as it
            is, and its weights are shared.
        dtype: "auto" is the checkpoint's on a GPU, and float32 on the CPU.
        device: by default the GPU, if there is one.
        tokenizer: a name, a folder or a tokenizer. By default the model's, if it has one.
        seed: for the requests that have none of their own.
        max_model_len: tokens in a prompt and its sample together. By default the model's limit.
        max_num_seqs: samples in one step.
        max_num_batched_tokens: tokens in one step. Longer prompts are computed in chunks.
        gpu_memory_utilization: the share of the GPU's free memory that the engine may take.
        num_blocks: the size of the cache, in place of what there is room for.
        num_host_blocks: blocks of host memory, where evicted prefixes wait for another hit.
        enforce_eager: decodes without CUDA graphs.
    """

    @torch.inference_mode(False)  # the cache outlives the caller's mode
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
        enforce_eager: bool = False,
    ) -> None:
        self._max_tokens = check_int("max_num_batched_tokens", max_num_batched_tokens, 1)
        self._max_rows = min(check_int("max_num_seqs", max_num_seqs, 1), self._max_tokens)
        self._seeds = Random(None if seed is None else check_int("seed", seed, 0))
        if not 0 < (share := check_float("gpu_memory_utilization", gpu_memory_utilization)) <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, got {share}")
        block_size = check_int("block_size", block_size, 1, 256)
        num_blocks = None if num_blocks is None else check_int("num_blocks", num_blocks, 1)
        num_host_blocks = check_int("num_host_blocks", num_host_blocks, 0)

        source = load_model(model, dtype, device)
        with torch.no_grad(), torch.autocast(source.device.type, enabled=False):
            self._model = paged = PagedModel(source, max_model_len)
            check_against_transformers(paged, block_size)
        self._tokenizer = load_tokenizer(tokenizer, source, must_download=source is not model)
        self._end_tokens = end_tokens(source, self._tokenizer)

        size = memory.block_bytes(paged.layers, paged.dtype, block_size)
        memory.check_room("num_blocks", num_blocks or 0, size, paged.device)
        memory.check_room("num_host_blocks", num_host_blocks, size, torch.device("cpu"))
        num_blocks = num_blocks or self._blocks_that_fit(block_size, share)
        self._blocks = PrefixCache(num_blocks, block_size, num_host_blocks=num_host_blocks)
        layers, place, longest = paged.layers, paged.device, num_blocks * block_size
        cache = memory.KVCache(layers, paged.dtype, place, block_size, num_blocks, num_host_blocks)
        planning = Planning(layers, place, block_size, self._max_rows, min(paged.max_len, longest))
        graphs = None if enforce_eager or place.type == "cpu" else DecodeGraphs(self._max_rows)
        self._stats = Stats()
        self._runner = Runner(paged, cache, planning, graphs, self._stats)
        self._reader = PromptReader(self._tokenizer, self._runner.vision, paged.vocab_size)
        self._addresses = paged.addresses()
        self._lock = Lock()
        self._interrupted = False

    @property
    def stats(self) -> Stats:
        """A snapshot of the totals over all calls."""
        return replace(self._stats)

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        on_result: OnResult = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in their order. All are checked before any is started.

        Args:
            prompts: one or a list. Each is text, token ids, chat messages, or a dict with `prompt`,
                `prompt_token_ids` or `messages`, and perhaps `multi_modal_data`.
            sampling_params: one for all prompts, or a list with one for each.
            use_tqdm: shows a progress bar, on a terminal.
            on_result: is called with each result as soon as it is complete.
        """
        return self._collect(self._read_requests(prompts, sampling_params), use_tqdm, on_result)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        on_result: OnResult = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, with variables for the chat template, such as `tools`."""
        requests = self._read_requests(messages, sampling_params, chat_template_kwargs)
        return self._collect(requests, use_tqdm, on_result)

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Call it after the weights have changed."""
        with self._alone():
            self._forget()

    def _collect(
        self, requests: list[Request], use_tqdm: bool, on_result: OnResult
    ) -> list[RequestOutput]:
        if on_result is not None and not callable(on_result):
            raise TypeError(f"on_result must be a function, got {type(on_result).__name__}")
        results = {}
        with progress_bar(len(requests), use_tqdm) as show, closing(self._run(requests)) as events:
            before = self._stats.generated_tokens
            for event in events:
                if isinstance(event, RequestOutput):
                    results[event.index] = event
                    if on_result is not None:
                        on_result(event)
                else:
                    show(len(results), self._stats.generated_tokens - before)
        return [results[index] for index in range(len(requests))]

    def _run(self, requests: list[Request]) -> Generator[RequestOutput | Work, None, None]:
        """An exception can strike in the middle of the bookkeeping, so that is then begun anew."""
        runner, stats, device = self._runner, self._stats, self._model.device
        with self._alone(), torch.cuda.device(device if device.type == "cuda" else -1):
            if self._interrupted:
                self._forget()
            self._follow_weights()
            samples = first_samples(requests, self._tokenizer)
            scheduler = Scheduler(self._blocks, samples, self._max_rows, self._max_tokens, stats)
            self._interrupted, start = True, time.perf_counter()
            try:
                yield from run_steps(scheduler, runner, self._tokenizer, stats)
                self._interrupted = False
            except SystemError as error:  # what Numba makes of a Ctrl-C in one of its calls
                if _began_as_interrupt(error):
                    raise KeyboardInterrupt from None
                raise
            finally:
                stats.seconds += time.perf_counter() - start
                if self._interrupted:
                    self._forget()

    def _alone(self) -> Lock:
        """The bare lock: Ctrl-C inside a wrapper written in Python could leave it held."""
        if self._lock.locked():
            raise RuntimeError("this LLM is in the middle of a call, and takes one at a time")
        return self._lock

    def _forget(self) -> None:
        old = self._blocks
        self._blocks = PrefixCache(
            old.num_blocks, old.block_size, num_host_blocks=old.num_host_blocks
        )
        self._interrupted = False

    def _follow_weights(self) -> None:
        model = self._model
        model.check_source()
        if self._runner.graphs is not None and (addresses := model.addresses()) != self._addresses:
            self._runner.graphs, self._addresses = DecodeGraphs(self._max_rows), addresses

    def _blocks_that_fit(self, block_size: int, share: float) -> int:
        model = self._model
        working = memory.working_bytes(model.config, model.dtype, self._max_tokens, self._max_rows)
        spare = memory.spare_bytes(model.device, share, working)
        if (count := spare // memory.block_bytes(model.layers, model.dtype, block_size)) < 1:
            raise ValueError(
                f"{model.device} has no room for a cache beside the {working / 2**30:.1f} GiB of a "
                f"step: raise gpu_memory_utilization, or lower max_num_batched_tokens"
            )
        return min(count, self._max_rows * -(-model.max_len // block_size))

    def _read_requests(
        self, prompts: Any, params: Params, variables: Mapping[str, Any] | None = None
    ) -> list[Request]:
        listed = list_prompts(prompts)
        if not isinstance(params, Sequence):
            params = [SamplingParams() if params is None else params] * len(listed)
        if len(params) != len(listed):
            raise ValueError(
                f"sampling_params must be one, or one for each of the {len(listed)} prompts, "
                f"got {len(params)}"
            )
        requests = []
        for index, pair in enumerate(zip(listed, params, strict=True)):
            try:
                requests.append(self._read_request(index, *pair, variables or {}))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"prompt {index}: {error}") from None
        for request in requests:  # only now, so that a refused call uses up no seeds
            seed = request.params.seed
            request.seed = self._seeds.getrandbits(64) if seed is None else seed
        return requests

    def _read_request(
        self, index: int, given: Any, params: SamplingParams, variables: Mapping[str, Any]
    ) -> Request:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"sampling_params must be SamplingParams, got {type(params).__name__}")
        params, model = replace(params), self._model  # the copy is checked again
        check_int("logprobs", params.logprobs or 0, 0, model.vocab_size)
        for token in params.stop_token_ids or ():
            check_int("each of stop_token_ids", token, 0, model.vocab_size - 1)
        if params.stop and self._tokenizer is None:
            raise ValueError("stop strings need a tokenizer: pass tokenizer= to LLM")

        prompt = self._reader.read(given, variables)
        length, capacity = len(prompt.tokens), self._blocks.num_blocks * self._blocks.block_size
        if length >= model.max_len:
            raise ValueError(
                f"its {length:,} tokens leave no room in a context of {model.max_len:,}"
            )
        fits = capacity - length + 1  # the last token is never cached
        max_tokens = min(params.max_tokens or max(fits, 1), model.max_len - length)
        if max_tokens > fits:
            raise ValueError(
                f"its {length:,} tokens and {max_tokens:,} new ones can never fit "
                f"a cache of {capacity:,}"
            )
        ends = frozenset() if params.ignore_eos else self._end_tokens
        return Request(index, prompt, params, max_tokens, ends)


def _began_as_interrupt(error: BaseException) -> bool:
    while error.__cause__ is not None:
        error = error.__cause__
    return isinstance(error, KeyboardInterrupt)
