"""How a request's tokens are drawn, and when it stops."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvgrove.runtime.scalars import check_float, check_int

_MAX_SAMPLES = 2**16


@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's.

    Args:
        n: samples for each prompt.
        temperature: 0 takes the likeliest token.
        top_p: keeps the likeliest tokens until they hold this share of what `top_k` left. Of
            tokens that tie, the lower id comes first.
        top_k: keeps this many tokens, and any that tie with the last. 0 or -1 keeps all.
        seed: with the prompt, fixes each sample's random numbers, whatever else is in the batch.
        max_tokens: None goes on until the context or the cache is full.
        stop: strings that end a sample. The text is cut before the first.
        stop_token_ids: tokens that end a sample. They stay in `token_ids`, but not in the text.
        ignore_eos: goes on past the model's own end tokens.
        logprobs: reports each chosen token and this many of the likeliest, before temperature.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    max_tokens: int | None = 16
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None

    def __post_init__(self) -> None:
        self.n = check_int("n", self.n, 1, _MAX_SAMPLES)
        self.top_k = check_int("top_k", self.top_k, -1)
        self.temperature = check_float("temperature", self.temperature)
        if self.temperature < 0:
            raise ValueError(f"temperature must be 0 or more, got {self.temperature}")
        self.top_p = check_float("top_p", self.top_p)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if self.seed is not None:
            self.seed = check_int("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None:
            self.max_tokens = check_int("max_tokens", self.max_tokens, 1)
        if self.logprobs is not None:
            self.logprobs = check_int("logprobs", self.logprobs, 0)
        self.stop = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop must hold strings that are not empty, got {self.stop!r:.60}")
        "".join(self.stop).encode()  # refuses a lone surrogate, which no tokenizer takes
        ids = _listed("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [check_int("each of stop_token_ids", token, 0) for token in ids]
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {getattr(self, name)!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__:
            known = ", ".join(self.__dataclass_fields__)
            raise AttributeError(f"SamplingParams has no {name}; its fields are {known}")
        super().__setattr__(name, value)


def _listed(name: str, values: Any) -> list[Any]:
    if values is not None and not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, got {values!r:.60}")
    return [] if values is None else list(values)
