"""A sample's tokens as text, and the watch for its stop strings.

Tokens cannot be decoded apart from those before them. A tokenizer with a mark for spaces drops the
space at the start. A character's bytes may span tokens, and with byte fallback, one stray byte
turns its whole run of byte tokens into U+FFFD.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from typing import Any

from kvgrove.engine.outputs import Logprob
from kvgrove.engine.params import SamplingParams

Context = tuple[int, ...]

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # enough for any character
_MID_TEXT = (0,)  # a context that ends on a whole character
_MARGIN = 8  # characters at the start of a piece, which may decode differently in the whole


class Detokenizer:
    """A tokenizer's `decode`, for tokens in the middle of a text. Without one, text is empty."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._short = lru_cache(2**16)(self.decode)
        self.piece = lru_cache(2**16)(self.after)
        self.spell = cache(self._spell)
        self.specials_in = cache(self._specials_in)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        if self._tokenizer is None:
            return ""
        text: str = self._tokenizer.decode(
            list(tokens),
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text

    def after(self, context: Context, tokens: Sequence[int], skip: bool = False) -> str:
        """What `tokens` add to the text of `context`, with any character that they complete.

        Only the tokenizer knows where a character begins. So each end of the context is tried, and
        the one that breaks the fewest characters is right.
        """
        texts = []
        for end in [*(context[-size:] for size in range(1, len(context) + 1)), ()]:
            before, whole = self._short(end, skip), self.decode([*end, *tokens], skip)
            texts.append(whole[common_length(before, whole) :])
            if _BROKEN not in texts[-1] or (whole.startswith(before) and before[-1:] != _BROKEN):
                break
        return min(texts, key=lambda text: text.count(_BROKEN))

    def context(self, prompt: Sequence[int], skip: bool) -> Context:
        """The last tokens of `prompt` that take part in its text."""
        shown = (token for token in reversed(prompt) if not self._is_silent(token, skip))
        return tuple(islice(shown, _CONTEXT_TOKENS if self._tokenizer is not None else 0))[::-1]

    def _spell(self, token: int) -> str | None:
        return None if self._tokenizer is None else self.after(_MID_TEXT, [token])

    def _specials_in(self, text: str) -> frozenset[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return frozenset(token for token in tokens if self._is_silent(token, True))

    def _is_silent(self, token: int, skip: bool) -> bool:
        return not self._short((token, token), skip)  # twice, as a first space is dropped


class Transcript:
    """Decodes one sample."""

    def __init__(self, detokenizer: Detokenizer, prompt: list[int], params: SamplingParams) -> None:
        self._detokenizer, self._prompt, self._params = detokenizer, prompt, params
        self._skip = params.skip_special_tokens
        self._stops: Sequence[str] = params.stop or ()
        self._endings = {stop[-1] for stop in self._stops}
        self._endings |= {_BROKEN for char in self._endings if not char.isascii()}
        self._reach = max(map(len, self._stops), default=0) + _MARGIN
        self._searched = 0  # no stop string can begin in this many tokens
        self._mark = (0, 0)  # the next `_searched`, and the characters between the two
        # A stop that names a special token must see it. Any other must not look inside one.
        self._special_stops = [s for s in self._stops if self._skip and detokenizer.specials_in(s)]
        self._specials = frozenset().union(*map(detokenizer.specials_in, self._special_stops))
        self._met_special = False
        self._floors = (0, 0)  # a stop must end beyond them: in the text, and with special tokens

    def text(self, tokens: list[int]) -> str:
        return self._detokenizer.after(self._context, tokens, self._skip)

    def settled_text(self, tokens: list[int]) -> str:
        """Of a sample that goes on: without the start of a character, or of a stop string."""
        text = _whole_characters(self.text, tokens)
        if self._params.include_stop_str_in_output:
            return text
        starts = (stop[:n] for stop in self._stops for n in range(1, len(stop)))
        return text[: len(text) - max(map(len, filter(text.endswith, starts)), default=0)]

    def find_stop(self, tokens: list[int]) -> tuple[str, str] | None:
        """After each new token: the stop string that it completes, and the text to return."""
        if not self._stops:
            return None
        self._met_special |= tokens[-1] in self._specials
        if len(tokens) <= self._params.min_tokens:
            if len(tokens) == self._params.min_tokens:
                full = self._detokenizer.after(self._full_context, tokens)
                self._floors = len(self.text(tokens).rstrip(_BROKEN)), len(full.rstrip(_BROKEN))
            return None
        # Most tokens cannot end a stop. Some tokenizers put a space before one that spells none.
        if self._endings.isdisjoint(f" {self._detokenizer.spell(tokens[-1])}"):
            return None
        found = self._find_special_stop(tokens) if self._met_special else None
        if found := self._find_plain_stop(tokens) or found:
            stop, before = found
            return stop, before + stop * self._params.include_stop_str_in_output
        return None

    def respell(
        self, tokens: list[int], logprobs: list[dict[int, Logprob]], goes_on: bool = False
    ) -> None:
        """Give a character that spans tokens to the last of them, in place of U+FFFD in each.

        The list gets new dicts, as other results may share the old ones.
        """
        spell, piece = self._detokenizer.spell, self._detokenizer.piece
        if not any(_BROKEN in (spell(token) or "") for token in tokens):
            return
        context = self._full_context
        decode = partial(self._detokenizer.after, context)
        rest = _whole_characters(decode, tokens) if goes_on else decode(tokens)
        run: Context = ()  # the tokens since the text last ended on a whole character
        given = 0  # the characters that those have had
        for place, token in enumerate(tokens):
            listed = logprobs[place] = dict(logprobs[place])
            before = (context + run)[-_CONTEXT_TOKENS:]
            run += (token,)
            text = piece(context, run)
            settled = text[: common_length(text, rest)]
            for each, entry in listed.items():
                if each == token and settled[given:] != entry.decoded_token:
                    listed[each] = replace(entry, decoded_token=settled[given:])
                elif each != token and _BROKEN in (entry.decoded_token or ""):
                    listed[each] = replace(entry, decoded_token=piece(before, (each,)))
            given = max(given, len(settled))
            if text and settled == text and not text.endswith(_BROKEN):
                context, rest, run, given = _MID_TEXT, rest[len(text) :], (), 0

    @cached_property
    def _context(self) -> Context:
        return self._detokenizer.context(self._prompt, self._skip)

    @cached_property
    def _full_context(self) -> Context:
        return self._detokenizer.context(self._prompt, False)

    def _find_plain_stop(self, tokens: list[int]) -> tuple[str, str] | None:
        """Decodes only the last few tokens, unless a stop shows up in them."""
        decode, start = self._detokenizer.decode, self._searched
        tail = decode(tokens[start:], self._skip) if start else self.text(tokens)
        if any(stop in tail for stop in self._stops) and (
            found := _first_stop(self.text(tokens), self._stops, self._floors[0])
        ):
            return found
        mark, length = self._mark
        if len(tail) - length >= self._reach and not tail.endswith(_BROKEN):
            self._searched, self._mark = mark, (len(tokens), len(tail) - length)
            self._met_special = not self._specials.isdisjoint(tokens[mark:])
        return None

    def _find_special_stop(self, tokens: list[int]) -> tuple[str, str] | None:
        after, context = self._detokenizer.after, self._full_context
        tail = self._detokenizer.decode(tokens[self._searched :], False)
        if self._searched and not any(stop in tail for stop in self._special_stops):
            return None
        if not (found := _first_stop(after(context, tokens), self._special_stops, self._floors[1])):
            return None
        (stop, before), count = found, len(tokens) - 1
        while not before.startswith(head := after(context, tokens[:count])):
            count -= 1
        return stop, self.text(tokens[:count]) + before[len(head) :]


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of what both begin with."""
    length = min(len(one), len(other))
    return next((place for place in range(length) if one[place] != other[place]), length)


def _whole_characters(decode: Callable[[list[int]], str], tokens: list[int]) -> str:
    """The text of `tokens`, without a character that later ones may complete."""
    for cut in range(min(_CONTEXT_TOKENS, len(tokens) + 1)):
        if not (text := decode(tokens[: len(tokens) - cut])).endswith(_BROKEN):
            return text
    return decode(tokens).rstrip(_BROKEN)


def _first_stop(text: str, stops: Sequence[str], floor: int) -> tuple[str, str] | None:
    """The stop that is complete first beyond `floor`, the longest of those, and the text before."""
    places = ((text.find(stop, max(floor + 1 - len(stop), 0)), stop) for stop in stops)
    found = [(place + len(stop), -len(stop), stop) for place, stop in places if place >= 0]
    if not found:
        return None
    end, _, stop = min(found)
    return stop, text[: end - len(stop)]
