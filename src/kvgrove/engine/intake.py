"""Checks what a call gives against the engine, and makes requests of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from kvgrove.engine.batches import list_continuations, list_prompts
from kvgrove.engine.core import Engine
from kvgrove.engine.params import BeamSearchParams, SamplingParams
from kvgrove.engine.processors import Rules
from kvgrove.engine.prompts import Continuation, Prompt, PromptReader
from kvgrove.engine.readings import Readings
from kvgrove.engine.requests import Request
from kvgrove.models.loading import end_tokens
from kvgrove.runtime.scalars import check_int

Params = SamplingParams | Sequence[SamplingParams] | None


@contextmanager
def naming(subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{subject}: {error}") from None


class Intake:
    """For one call. `chat` holds the arguments of `LLM.chat`, if that is the call."""

    def __init__(self, engine: Engine, chat: Mapping[str, Any] | None = None) -> None:
        self._engine, self._tokenizer, self._model = engine, engine.tokenizer, engine.model
        sizes = (self._model.vocab_size, self._model.max_len)
        self._reader = PromptReader(self._tokenizer, engine.vision, *sizes, chat)
        self._end_tokens = end_tokens(self._model.source, self._tokenizer)

    def requests(self, prompts: Any, params: Params) -> list[Request]:
        pairs = self._paired(
            prompts, SamplingParams() if params is None else params, "sampling_params"
        )
        return [self.request(index, *pair) for index, pair in enumerate(pairs)]

    def searches(self, prompts: Any, params: Any) -> dict[Request, BeamSearchParams]:
        """Each request draws a token, and lists the candidates."""
        found = {}
        for index, (given, own) in enumerate(self._paired(prompts, params, "params")):
            if not isinstance(own, BeamSearchParams):
                raise TypeError(f"params must be BeamSearchParams, got {type(own).__name__}")
            own = replace(own)  # the copy is checked again
            each_step = SamplingParams(
                temperature=own.temperature,
                max_tokens=own.max_tokens,
                ignore_eos=own.ignore_eos,
                logprobs=min(2 * own.beam_width, self._model.vocab_size),
            )
            found[self.request(index, given, each_step)] = own
        return found

    def request(self, index: int, given: Any, params: SamplingParams) -> Request:
        with naming(f"prompt {index}"):
            params = self._checked(params)
            prompt = self._reader.read(given)
            is_ended = params.structured_outputs or not params.ignore_eos
            ends = self._end_tokens if is_ended else frozenset()
            request = Request(index, prompt, params, self._max_tokens(prompt, params), ends)
            if params.changes_logits:
                request.rules = self._rules(prompt, params, ends)
        if params.prompt_logprobs is not None:
            targets = np.array(prompt.tokens[1:], np.int64)
            request.readings = Readings(np.arange(len(targets)), targets, params.prompt_logprobs)
        return request

    def to_score(
        self, prompts: Any, continuations: Any
    ) -> tuple[list[Prompt], list[list[Continuation]]]:
        listed, groups = self.list_prompts(prompts), list_continuations(continuations, self._pad)
        if len(listed) == 1 and len(groups) != 1:
            groups = [groups]
        if len(groups) != len(listed):
            raise ValueError(
                f"continuations must have an entry for each of the {len(listed)} prompts, "
                f"got {len(groups)}"
            )
        read: list[Prompt] = []
        found: list[list[Continuation]] = []
        for index, (given, group) in enumerate(zip(listed, groups, strict=True)):
            with naming(f"prompt {index}"):
                read.append(prompt := self._reader.read(given))
                if not (group := list_continuations(group, self._pad)):
                    raise ValueError("it has no continuation, or an empty one")
            found.append([])
            for number, each in enumerate(group):
                with naming(f"prompt {index}, continuation {number}"):
                    found[-1].append(self._fitting(self._reader.read_continuation(prompt, each)))
        return read, found

    def list_prompts(self, prompts: Any) -> list[Any]:
        return list_prompts(prompts, self._pad, self._engine.vision)

    @cached_property
    def _pad(self) -> Any:
        """A tokenizer without a pad token is usually made to pad with its end token."""
        if (tokenizer := self._tokenizer) is None:
            return getattr(self._model.config, "pad_token_id", None)
        return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def _paired(self, prompts: Any, params: Any, name: str) -> list[tuple[Any, Any]]:
        listed = self.list_prompts(prompts)
        if not isinstance(params, Sequence):
            params = [params] * len(listed)
        if len(params) != len(listed):
            raise ValueError(
                f"{name} must be one, or one for each of the {len(listed)} prompts, "
                f"got {len(params)}"
            )
        return list(zip(listed, params, strict=True))

    def _checked(self, params: SamplingParams) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"sampling_params must be SamplingParams, got {type(params).__name__}")
        params, vocab_size = replace(params), self._model.vocab_size  # the copy is checked again
        for name in ("logprobs", "prompt_logprobs"):
            check_int(name, getattr(params, name) or 0, 0, vocab_size)
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            largest = max(getattr(params, name) or (), default=0)
            check_int(f"each of {name}", largest, 0, vocab_size - 1)
        if (params.stop or params.bad_words) and self._tokenizer is None:
            what = "stop strings" if params.stop else "bad_words"
            raise ValueError(f"{what} need a tokenizer: pass tokenizer= to LLM")
        return params

    def _max_tokens(self, prompt: Prompt, params: SamplingParams) -> int:
        length, capacity, max_len = len(prompt.tokens), self._engine.capacity, self._model.max_len
        if length >= max_len:
            raise ValueError(f"its {length:,} tokens leave no room in a context of {max_len:,}")
        fits = capacity - length + 1  # the last token is never cached
        max_tokens = min(params.max_tokens or max(fits, 1), max_len - length)
        if max_tokens > fits:
            raise ValueError(
                f"its {length:,} tokens and {max_tokens:,} new ones can never fit "
                f"a cache of {capacity:,}"
            )
        return max_tokens

    def _rules(self, prompt: Prompt, params: SamplingParams, ends: frozenset[int]) -> Rules:
        size, grammar = self._model.vocab_size, None
        if params.structured_outputs:
            grammar = self._engine.grammars.compile(params.structured_outputs, size, ends)
        spellings = [
            space + word.lstrip() for word in params.bad_words or () for space in ("", " ")
        ]
        encoded = (self._tokenizer.encode(each, add_special_tokens=False) for each in spellings)
        bad_words = [tokens for tokens in encoded if tokens and tokens[-1] < size]
        stop_tokens = [token for token in {*ends, *(params.stop_token_ids or ())} if token < size]
        return Rules(params, prompt.tokens, stop_tokens, bad_words, grammar, size)

    def _fitting(self, continuation: Continuation) -> Continuation:
        length = len(continuation.context) + len(continuation.tokens)
        for room, what in ((self._model.max_len, "context"), (self._engine.capacity, "cache")):
            if length - 1 > room:  # the last token is only scored
                raise ValueError(
                    f"with its prompt it has {length:,} tokens, too many for a {what} of {room:,}"
                )
        return continuation
