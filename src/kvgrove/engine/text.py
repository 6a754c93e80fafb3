"""A sample's tokens as text, and the watch for its stop strings."""

from collections.abc import Sequence
from typing import Any

from kvgrove.engine.params import SamplingParams

_CONTEXT_TOKENS = 4
_MARGIN = 8  # characters at either end of a piece, which may decode differently in the whole


class Transcript:
    """Decodes one sample. Without a tokenizer its text is empty."""

    def __init__(self, tokenizer: Any, prompt: list[int], params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._context = prompt[-_CONTEXT_TOKENS:]
        self._stops: Sequence[str] = params.stop or ()
        self._reach = max(map(len, self._stops), default=0) + _MARGIN
        self._searched = 0  # no stop string can begin in this many tokens

    def text(self, tokens: list[int]) -> str:
        """Decoded after the end of the prompt, or some tokenizers would drop a leading space."""
        before, whole = self._decode(self._context), self._decode(self._context + tokens)
        return whole[len(before) :] if whole.startswith(before) else self._decode(tokens)

    def find_stop(self, tokens: list[int]) -> tuple[str, str] | None:
        """After each new token: the stop string that it completes, and the text to return."""
        if not self._stops:
            return None
        tail = self._decode(tokens[self._searched :] if self._searched else self._context + tokens)
        if any(stop in tail for stop in self._stops):
            text = self.text(tokens)
            if found := [(text.find(s) + len(s), -len(s), s) for s in self._stops if s in text]:
                end, _, stop = min(found)
                return stop, text[: end - len(stop) * (not self._params.include_stop_str_in_output)]
        if len(tail) > 3 * self._reach:
            middle = (self._searched + len(tokens)) // 2
            if len(self._decode(tokens[middle:])) >= self._reach:
                self._searched = middle
        return None

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        text: str = self._tokenizer.decode(
            tokens,
            skip_special_tokens=self._params.skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text
