"""The options of `kvgrove generate` that say how tokens are chosen."""

import json
import os
import re
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar

from typer import Option

from kvgrove.engine.params import StructuredOutputsParams
from kvgrove.runtime import lines

_INLINE_SCHEMA = re.compile(r"\s*\{")
_INLINE_GRAMMAR = re.compile(r"::=|\bstart\s*:")


class LogprobsMode(StrEnum):
    raw = "raw_logprobs"
    processed = "processed_logprobs"


@dataclass(frozen=True)
class SamplingOptions:
    title: ClassVar = "Sampling"

    n: Annotated[
        int | None, Option("-n", "--n", help="Samples for each prompt. Default: 1, or every beam.")
    ] = None
    max_tokens: Annotated[int, Option(help="New tokens in a sample, at most.")] = 128
    min_tokens: Annotated[int, Option(help="New tokens before anything else may end it.")] = 0
    stop: Annotated[list[str] | None, Option(help="Stop at this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False
    temperature: Annotated[float | None, Option(help="0 takes the likeliest. Default: 1.")] = None
    top_p: Annotated[float, Option(help="Keep this share of the probability.")] = 1.0
    top_k: Annotated[int, Option(help="Keep this many tokens; 0 keeps all.")] = 0
    min_p: Annotated[float, Option(help="Keep tokens with this share of the likeliest's.")] = 0.0
    repetition_penalty: Annotated[
        float, Option(help="Above 1, discourages the tokens of the prompt and the sample.")
    ] = 1.0
    presence_penalty: Annotated[
        float, Option(help="Is taken from the logit of each token in the sample.")
    ] = 0.0
    frequency_penalty: Annotated[float, Option(help="The same, for each time it is there.")] = 0.0
    logit_bias: Annotated[
        list[str] | None,
        Option(metavar="ID=BIAS", help="Add to a token's logit; -inf bans it. Repeatable."),
    ] = None
    allowed_token_ids: Annotated[
        list[str] | None, Option(metavar="ID,ID,...", help="Draw no other token.")
    ] = None
    bad_words: Annotated[
        list[str] | None, Option("--bad-word", help="Never write this word. Repeatable.")
    ] = None
    seed: Annotated[int | None, Option(min=0, help="Makes the run repeatable.")] = None

    def settings(self) -> dict[str, Any]:
        """The seed is the run's, from which each row gets its own."""
        return asdict(self) | {
            "seed": None,
            "logit_bias": dict(map(_bias, self.logit_bias)) if self.logit_bias else None,
            "allowed_token_ids": _ids(self.allowed_token_ids) if self.allowed_token_ids else None,
        }


@dataclass(frozen=True)
class LogprobOptions:
    title: ClassVar = "Log-probabilities, in --output"

    logprobs: Annotated[
        int | None, Option(help="Of each new token, with this many alternatives.")
    ] = None
    prompt_logprobs: Annotated[int | None, Option(help="The same for the prompt's tokens.")] = None
    logprobs_mode: Annotated[
        LogprobsMode,
        Option(
            metavar="MODE",
            help="processed_logprobs are those after the penalties, temperature and filters.",
        ),
    ] = LogprobsMode.raw


@dataclass(frozen=True)
class BeamOptions:
    title: ClassVar = "Beam search"

    beam_width: Annotated[
        int | None, Option(min=1, help="Search with this many beams, in place of sampling.")
    ] = None
    length_penalty: Annotated[
        float, Option(help="Rank beams by log-probability over length to this power.")
    ] = 1.0


@dataclass(frozen=True)
class StructureOptions:
    title: ClassVar = "Structured outputs (one of these)"

    json_schema: Annotated[str | None, Option(help="A JSON schema, or its file.")] = None
    json_object: Annotated[bool, Option("--json-object", help="Any JSON object.")] = False
    regex: Annotated[str | None, Option(help="A pattern for the whole text.")] = None
    choice: Annotated[list[str] | None, Option(help="A text that it may be. Repeatable.")] = None
    grammar: Annotated[str | None, Option(help="A grammar in GBNF or Lark, or its file.")] = None

    def files(self) -> list[Path]:
        given = (self.json_schema, _INLINE_SCHEMA), (self.grammar, _INLINE_GRAMMAR)
        return [Path(text) for text, inline in given if text and _is_file(text, inline)]

    def params(self) -> StructuredOutputsParams | None:
        given = {name: value for name, value in asdict(self).items() if value not in (None, False)}
        if len(given) > 1:
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in given)
            raise ValueError(f"give only one of {flags}")
        if self.json_schema is not None:
            text = _text_of("--json-schema", self.json_schema, _INLINE_SCHEMA)
            try:
                json.loads(text)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"--json-schema is not JSON ({error})") from None
            given = {"json": text}
        elif self.grammar is not None:
            given = {"grammar": _text_of("--grammar", self.grammar, _INLINE_GRAMMAR)}
        return StructuredOutputsParams(**given) if given else None


def _is_file(given: str, inline: re.Pattern[str]) -> bool:
    return os.path.exists(given) or not inline.search(given)


def _text_of(flag: str, given: str, inline: re.Pattern[str]) -> str:
    if not _is_file(given, inline):
        return given
    try:
        return lines.decode(given, lines.read_bytes(Path(given)))
    except OSError as error:
        raise OSError(f"{flag}: cannot read the file {given!r:.200}: {error.strerror}") from None


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ValueError(f"--logit-bias must be like 42=-1.5, got {text!r:.60}") from None


def _ids(texts: list[str]) -> list[int]:
    try:
        return [int(each) for text in texts for each in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"--allowed-token-ids must be like 4,8,15, got {texts!r:.60}") from None
