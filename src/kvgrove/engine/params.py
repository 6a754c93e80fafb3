"""How a request's tokens are drawn, and when it stops."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from kvgrove.runtime.scalars import check_float, check_int

_MAX_SAMPLES = 2**16
_MOST_PENALTY = 2
_MOST_BIAS = 1e30  # which float32 can still add to a logit


@dataclass(kw_only=True, slots=True)
class StructuredOutputsParams:
    """What a sample's text must be. Give exactly one.

    Args:
        json: a JSON schema, as a dict or as text.
        regex: in Rust's syntax. It must match the whole text.
        choice: the texts that it may be.
        grammar: in GBNF, or in llguidance's kind of Lark.
        json_object: any JSON object.
    """

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
        names = [field.name for field in fields(self)]
        if len(given := [name for name in names if getattr(self, name) not in (None, False)]) != 1:
            raise ValueError(
                f"structured_outputs must have one of {', '.join(names)}; got {given or 'none'}"
            )
        if self.choice is not None:
            self.choice = _texts("choice", self.choice, may_be_empty=True)
            if not self.choice:
                raise ValueError("choice must hold at least one text")
        kinds = {"json": str | Mapping, "regex": str, "grammar": str, "json_object": bool}
        if not isinstance(value := getattr(self, given[0]), kinds.get(given[0], list)):
            expected = {"json": "a dict or text", "json_object": "True"}.get(given[0], "text")
            raise TypeError(f"{given[0]} must be {expected}, got {value!r:.60}")

    @property
    def constraint(self) -> tuple[str, Any]:
        if self.json_object:
            return "json", {"type": "object"}
        pairs = ((field.name, getattr(self, field.name)) for field in fields(self))
        return next(pair for pair in pairs if pair[1] is not None)


@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's.

    Args:
        n: samples for each prompt.
        temperature: 0 takes the likeliest token.
        top_p: keeps the likeliest tokens until they hold this share of what `top_k` left. Of
            tokens that tie, the lower id comes first.
        top_k: keeps this many tokens, and any that tie with the last. 0 or -1 keeps all.
        min_p: first keeps the tokens with at least this share of the likeliest's probability.
        seed: with the prompt, fixes each sample's random numbers, whatever else is in the batch.
        max_tokens: None goes on until the context or the cache is full.
        min_tokens: nothing but `max_tokens` ends a sample before it has so many.
        stop: strings that end a sample. The text is cut before the first.
        stop_token_ids: tokens that end a sample. They stay in `token_ids`, but not in the text.
        ignore_eos: goes on past the model's own end tokens.
        detokenize: False leaves each `text` empty and each `decoded_token` None, which is faster.
        logprobs: reports each chosen token and this many of the likeliest.
        prompt_logprobs: the same for the prompt's tokens, which are then all computed.
        repetition_penalty: divides the positive logits of tokens in the prompt or the sample, and
            multiplies the negative ones.
        presence_penalty: is taken from the logit of each token in the sample.
        frequency_penalty: the same, for each time that it is there.
        logit_bias: is added to the logits of these token ids.
        allowed_token_ids: no other token is drawn.
        bad_words: the last token of each is never drawn after the others, with or without a space.
        structured_outputs: a schema, a regex, a choice or a grammar for the text.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        self.n = check_int("n", self.n, 1, _MAX_SAMPLES)
        if self.seed is not None:
            self.seed = check_int("seed", self.seed, -(2**63), 2**64 - 1)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                setattr(self, name, check_int(name, getattr(self, name), 0))
        _check_flags(self, "ignore_eos", "include_stop_str_in_output")
        _check_flags(self, "skip_special_tokens", "detokenize")
        self._check_filters()
        self._check_ends()
        self._check_processors()

    @property
    def changes_logits(self) -> bool:
        penalties = (self.repetition_penalty - 1, self.presence_penalty, self.frequency_penalty)
        lists = (self.logit_bias, self.allowed_token_ids, self.bad_words)
        return any((*penalties, *lists, self.min_tokens, self.structured_outputs))

    def _check_filters(self) -> None:
        self.temperature = _check_temperature(self.temperature)
        self.top_k = check_int("top_k", self.top_k, -1)
        self.top_p = check_float("top_p", self.top_p)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        self.min_p = _check_range("min_p", self.min_p, 0, 1)

    def _check_ends(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = check_int("max_tokens", self.max_tokens, 1)
        self.min_tokens = check_int("min_tokens", self.min_tokens, 0)
        if self.min_tokens > (self.max_tokens or self.min_tokens):
            raise ValueError(f"min_tokens is {self.min_tokens}, but max_tokens {self.max_tokens}")
        self.stop = _texts("stop", self.stop)
        if self.stop and not self.detokenize:
            raise ValueError("stop strings are found in the text, so they need detokenize=True")
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)

    def _check_processors(self) -> None:
        self.repetition_penalty = check_float("repetition_penalty", self.repetition_penalty)
        if self.repetition_penalty <= 0:
            raise ValueError(f"repetition_penalty must be above 0, got {self.repetition_penalty}")
        for name in ("presence_penalty", "frequency_penalty"):
            setattr(
                self, name, _check_range(name, getattr(self, name), -_MOST_PENALTY, _MOST_PENALTY)
            )
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise ValueError("allowed_token_ids must hold at least one token, or be None")
        self.bad_words = _texts("bad_words", self.bad_words)
        if isinstance(structure := self.structured_outputs, StructuredOutputsParams):
            self.structured_outputs = replace(structure)
        elif structure is not None:
            kind = type(structure).__name__
            raise TypeError(f"structured_outputs must be StructuredOutputsParams, got {kind}")

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__:
            known = ", ".join(self.__dataclass_fields__)
            raise AttributeError(f"SamplingParams has no {name}; its fields are {known}")
        super().__setattr__(name, value)


@dataclass(slots=True)
class BeamSearchParams:
    """The names and defaults are vLLM's.

    Args:
        temperature: above 0, a token drawn at it joins each beam's likeliest as a candidate.
        length_penalty: beams rank by their log-probability over their length to this power.
    """

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        self.beam_width = check_int("beam_width", self.beam_width, 1, _MAX_SAMPLES)
        self.max_tokens = check_int("max_tokens", self.max_tokens, 1)
        self.temperature = _check_temperature(self.temperature)
        self.length_penalty = _check_range("length_penalty", self.length_penalty, -32, 32)
        _check_flags(self, "ignore_eos")


def _check_flags(params: object, *names: str) -> None:
    for name in names:
        if not isinstance(value := getattr(params, name), bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")


def _check_temperature(value: Any) -> float:
    if (temperature := check_float("temperature", value)) < 0:
        raise ValueError(f"temperature must be 0 or more, got {temperature}")
    return temperature


def _check_range(name: str, value: Any, low: float, high: float) -> float:
    if not low <= (number := check_float(name, value)) <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {number}")
    return number


def _texts(name: str, values: Any, may_be_empty: bool = False) -> list[str]:
    texts = [values] if isinstance(values, str) else _listed(name, values)
    if not all(isinstance(text, str) and (text or may_be_empty) for text in texts):
        kind = "strings" if may_be_empty else "strings that are not empty"
        raise ValueError(f"{name} must hold {kind}, got {texts!r:.60}")
    "".join(texts).encode()  # refuses a lone surrogate, which no tokenizer takes
    return texts


def _token_ids(name: str, values: Any) -> list[int]:
    return [check_int(f"each of {name}", token, 0) for token in _listed(name, values)]


def _biases(given: Any) -> dict[int, float]:
    """JSON has the ids as text. A bias of minus infinity bans a token."""
    if not isinstance(given, Mapping):
        raise TypeError(f"logit_bias must be a dict from token ids to numbers, got {given!r:.60}")
    ids = (int(key) if isinstance(key, str) and key.isdecimal() else key for key in given)
    return {
        token: bias
        if bias == -math.inf
        else _check_range("a logit_bias", bias, -_MOST_BIAS, _MOST_BIAS)
        for token, bias in zip(_token_ids("logit_bias", ids), given.values(), strict=True)
    }


def _listed(name: str, values: Any) -> list[Any]:
    if values is not None and not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, got {values!r:.60}")
    return [] if values is None else list(values)
