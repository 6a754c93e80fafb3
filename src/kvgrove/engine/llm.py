"""`LLM`: prompts in, samples out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from random import Random
from typing import Any

from kvgrove.engine.batches import list_prompts
from kvgrove.engine.core import Engine, EngineConfig
from kvgrove.engine.outputs import RequestOutput, Stats
from kvgrove.engine.params import SamplingParams
from kvgrove.engine.progress import progress_bar
from kvgrove.engine.prompts import PromptReader
from kvgrove.engine.requests import Request
from kvgrove.models.loading import Device, DType, end_tokens, load
from kvgrove.runtime.scalars import check_int

Params = SamplingParams | Sequence[SamplingParams] | None
OnResult = Callable[[RequestOutput], object] | None


class LLM:
    """A transformers model on a paged cache, whose prefixes are kept from call to call.

    Args:
        model: a name on the Hugging Face Hub, a folder, or a loaded model; or the same of a peft
            adapter. A loaded model is left as it is, and each call follows its latest state.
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
        config = EngineConfig(
            max_model_len,
            max_num_seqs,
            max_num_batched_tokens,
            gpu_memory_utilization,
            block_size,
            num_blocks,
            num_host_blocks,
            enforce_eager,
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
                `prompt_token_ids` or `messages`, and perhaps `multi_modal_data` or the template's
                arguments of `chat`. Or a tokenizer's batch, with its `attention_mask`.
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
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, but a string is a user's message. The other arguments are vLLM's.

        Args:
            chat_template: a template's text, or the name of one of the tokenizer's.
            chat_template_content_format: whether the template gets each content as a "string", or
                as a list of parts ("openai"). "auto" finds out which it reads.
            add_generation_prompt: begins a reply. True, unless the last message is continued.
            continue_final_message: leaves the last message open, for the model to go on with.
            tools: JSON schemas, or functions with type hints and docstrings.
            chat_template_kwargs: variables for the template, such as `enable_thinking`.
            mm_processor_kwargs: `min_pixels` and `max_pixels`, for each image.
        """
        chat = {
            "chat_template": chat_template,
            "chat_template_content_format": chat_template_content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        requests = self._read_requests(messages, sampling_params, chat)
        return self._collect(requests, use_tqdm, on_result)

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. A change to the model does that by itself."""
        self._engine.reset_prefix_cache()

    def _collect(
        self, requests: list[Request], use_tqdm: bool, on_result: OnResult
    ) -> list[RequestOutput]:
        if on_result is not None and not callable(on_result):
            raise TypeError(f"on_result must be a function, got {type(on_result).__name__}")
        results, run = {}, self._engine.run(requests)
        with progress_bar(len(requests), use_tqdm) as show, closing(run) as events:
            before = self._engine.stats.generated_tokens
            for event in events:
                if isinstance(event, RequestOutput):
                    results[event.index] = event
                    if on_result is not None:
                        on_result(event)
                else:
                    show(len(results), self._engine.stats.generated_tokens - before)
        return [results[index] for index in range(len(requests))]

    def _read_requests(
        self, prompts: Any, params: Params, chat: Mapping[str, Any] | None = None
    ) -> list[Request]:
        engine = self._engine
        engine.refresh()
        model, vision = engine.model, engine.vision
        listed = list_prompts(prompts, self._pad_token(), vision)
        if not isinstance(params, Sequence):
            params = [SamplingParams() if params is None else params] * len(listed)
        if len(params) != len(listed):
            raise ValueError(
                f"sampling_params must be one, or one for each of the {len(listed)} prompts, "
                f"got {len(params)}"
            )
        reader = PromptReader(self._tokenizer, vision, model.vocab_size, model.max_len, chat)
        requests = []
        for index, pair in enumerate(zip(listed, params, strict=True)):
            try:
                requests.append(self._read_request(reader, index, *pair))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"prompt {index}: {error}") from None
        for request in requests:  # only now, so that a refused call uses up no seeds
            seed = request.params.seed
            request.seed = self._seeds.getrandbits(64) if seed is None else seed
        return requests

    def _pad_token(self) -> int | None:
        """A tokenizer without one is usually made to pad with its end token."""
        tokenizer = self._tokenizer
        if tokenizer is None:
            return getattr(self._engine.model.config, "pad_token_id", None)
        pad: int | None = tokenizer.pad_token_id
        return tokenizer.eos_token_id if pad is None else pad

    def _read_request(
        self, reader: PromptReader, index: int, given: Any, params: SamplingParams
    ) -> Request:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"sampling_params must be SamplingParams, got {type(params).__name__}")
        params, model = replace(params), self._engine.model  # the copy is checked again
        check_int("logprobs", params.logprobs or 0, 0, model.vocab_size)
        for token in params.stop_token_ids or ():
            check_int("each of stop_token_ids", token, 0, model.vocab_size - 1)
        if params.stop and self._tokenizer is None:
            raise ValueError("stop strings need a tokenizer: pass tokenizer= to LLM")

        prompt = reader.read(given)
        length, capacity = len(prompt.tokens), self._engine.capacity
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
        ends = frozenset() if params.ignore_eos else end_tokens(model.source, self._tokenizer)
        return Request(index, prompt, params, max_tokens, ends)
