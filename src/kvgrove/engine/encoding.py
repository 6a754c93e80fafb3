"""A prompt's text as tokens."""

from typing import Any

_PIECE = 2**16  # characters that are counted at a time
_CUT = 256  # more tokens than a cut through a word can add
_USUAL = 8  # characters for each token, at most, in usual text


def encode(tokenizer: Any, text: Any, max_len: int, *, add_special_tokens: bool) -> list[int]:
    """A text that begins as the tokenizer would begin it, as a chat's does, gets no second BOS."""
    if not isinstance(text, str):
        raise TypeError(f"its text must be a string, got {type(text).__name__}")
    if not text:
        return []
    if tokenizer is None:
        raise ValueError("text needs a tokenizer: pass tokenizer= to LLM, or give token ids")
    text.encode()  # a lone surrogate gets a clearer error here than in the tokenizer
    if len(text) > _USUAL * max_len + _PIECE and _surely_fills(tokenizer, text, max_len):
        raise ValueError(
            f"its {len(text):,} characters leave no room in a context of {max_len:,} tokens"
        )
    tokens = list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
    added = tokenizer.encode("", add_special_tokens=add_special_tokens)
    count = next((i for i, token in enumerate(added) if tokens[i] != token), len(added))
    return tokens[count:] if tokens[:count] == tokens[count : 2 * count] else tokens


def _surely_fills(tokenizer: Any, text: str, max_len: int) -> bool:
    """Counts piece by piece, and always too few, until there are enough."""
    keeps_spaces = tokenizer.is_fast and not any(
        token.lstrip or token.rstrip for token in tokenizer.added_tokens_decoder.values()
    )
    count = 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE]
        piece = piece if keeps_spaces else piece.strip()
        count += max(len(tokenizer.encode(piece, verbose=False)) - _CUT, 0)
        if count >= max_len:
            return True
    return False
