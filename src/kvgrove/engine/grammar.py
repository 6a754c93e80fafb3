"""Structured outputs: the tokens that a schema, regex, choice or grammar allows, by llguidance."""

import json
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgrove.engine.params import StructuredOutputsParams
from kvgrove.runtime.extras import require

Matcher = Any  # llguidance's, which follows one sample

_SAMPLES_PER_LEXER, _LEXERS = 8, 32
# At most a space, after a comma or a colon. A model can otherwise fill a sample with white space.
_JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Sets of tokens that llguidance can allow at once, without a look at each. A JSON string with a
# `maxLength` has room for whole sets only if some are this short.
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (4, 6, 8, 10, 13, 30)),
    r'[^"\\\x00-\x1F\x7F]+',
]


class Grammar:
    """Copies of a matcher share its lexer, and wait for each other to use it. A new one takes
    longer to make, so each serves a few samples in a row."""

    def __init__(self, make: Callable[[], Matcher], vocab_size: int) -> None:
        self.vocab_size = vocab_size  # that its masks cover
        self._original = cache(lambda _: make())
        self._count = count()

    def start(self) -> Matcher:
        return self._original(next(self._count) // _SAMPLES_PER_LEXER % _LEXERS).deep_copy()


class _Vocabulary:
    """A tokenizer as llguidance takes it. By itself that would allow no added token as text.

    Here `<think>` is text, unless it is special. The text of a special token is spelled in others.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, eos_token_id: int) -> None:
        from llguidance.hf import from_tokenizer

        whole = from_tokenizer(tokenizer, eos_token=eos_token_id)
        added = tokenizer.added_tokens_decoder
        self.eos_token_id, self._spell = eos_token_id, lru_cache(4096)(whole.tokenize_str)
        self.tokens = [whole.decode_bytes([token]) for token in range(whole.vocab_size)]
        self.special_token_ids = [token for token, each in added.items() if each.special]
        self._added = {
            each.content: self._spell(each.content[0]) + self._spell(each.content[1:])
            if each.special
            else [token]
            for token, each in added.items()
        }
        longest_first = sorted(self._added, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '$^'})").split

    def __call__(self, text: str) -> list[int]:
        pieces = self._split(text)
        return [token for each in pieces for token in self._added.get(each) or self._spell(each)]


class Grammars:
    """Compiles grammars for one tokenizer, and keeps the latest."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = lru_cache(1)(self._read_vocabulary)
        self._compiled = lru_cache(256)(self._compile)

    def compile(
        self, params: StructuredOutputsParams, vocab_size: int, end_tokens: frozenset[int]
    ) -> Grammar:
        require("llguidance", "structured_outputs")
        if self._tokenizer is None or not end_tokens:
            raise ValueError("structured_outputs needs a tokenizer with an end token")
        kind, value = params.constraint
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return self._compiled(kind, text, vocab_size, end_tokens)

    def _read_vocabulary(self, size: int, end_tokens: frozenset[int]) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        vocabulary = _Vocabulary(self._tokenizer, min(end_tokens))
        size = max(size, len(vocabulary.tokens))
        return LLTokenizer(TokenizerWrapper(vocabulary), size, sorted(end_tokens), _SLICES)

    def _compile(self, kind: Any, text: str, size: int, end_tokens: frozenset[int]) -> Grammar:
        from llguidance import LLMatcher, grammar_from

        vocabulary = self._vocabulary(size, end_tokens)
        try:
            if kind == "json":
                grammar = LLMatcher.grammar_from_json_schema(text, defaults=_JSON_SPACING)
            else:
                grammar = grammar_from(kind, text)
            make = partial(LLMatcher, vocabulary, grammar, log_level=0)
            compiled = Grammar(make, vocabulary.vocab_size)
            (matcher := compiled.start()).compute_bitmask()
            if matcher.is_error():
                raise ValueError(fault(matcher))
        except ValueError as error:
            raise ValueError(f"structured_outputs has a bad {kind}: {error}") from None
        return compiled


def fault(matcher: Matcher) -> str:
    return str(matcher.get_error()).partition("\n<state>")[0].strip()


def fill_masks(masks: NDArray[np.int32], matchers: list[tuple[Matcher, int]]) -> None:
    """Each matcher's row of `masks` gets a bit for each token. They are worked out in parallel."""
    from llguidance.numpy import fill_next_token_bitmask_par

    for matcher, _ in matchers:  # which calls `_Vocabulary`: slow on any thread but Python's own
        matcher.compute_ff_tokens()
    fill_next_token_bitmask_par(_threads(), matchers, masks)


@cache
def _threads() -> Any:
    from llguidance import LLExecutor

    return LLExecutor()
