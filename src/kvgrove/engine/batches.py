"""A call's prompts or continuations as a list, with a tokenizer's batch cut into unpadded rows."""

from collections.abc import Iterable, Mapping
from itertools import compress, takewhile
from numbers import Integral
from typing import Any

from kvgrove.engine.messages import is_message, without_none
from kvgrove.models.images import Vision

_IMAGE_KEYS = ("pixel_values", "image_grid_thw")
_ENCODED_KEYS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", *_IMAGE_KEYS)


def list_prompts(prompts: Any, pad: int | None, vision: Vision | None) -> list[Any]:
    """One prompt, or several, as a list."""
    if is_encoded(prompts):
        return encoded_rows(prompts, vision, pad)
    if isinstance(prompts, str | bytes | Mapping) or is_message(prompts):
        return [prompts]
    listed = as_list("prompts", prompts)
    if listed and (isinstance(listed[0], Integral) or is_message(listed[0])):
        return [listed]
    _refuse_padded_prompts(listed, pad)
    return listed


def list_continuations(continuations: Any, pad: int | None) -> list[Any]:
    """A text, or a flat list of token ids, is one. A tokenizer's batch is cut into its rows."""
    if is_encoded(continuations):
        rows = [row["prompt_token_ids"] for row in encoded_rows(continuations, None)]
        if continuations.get("attention_mask") is None:
            _refuse_padded_continuations(rows, pad)
        return [{"input_ids": row} for row in rows]
    if isinstance(continuations, str | bytes | Mapping):
        return [continuations]
    listed = as_list("continuations", continuations)
    if listed and isinstance(listed[0], Integral):
        return [listed]
    _refuse_padded_continuations(listed, pad)
    return listed


def is_encoded(value: Any) -> bool:
    """Whether it is what a tokenizer or a processor returns."""
    return isinstance(value, Mapping) and value.get("input_ids") is not None


def encoded_rows(encoded: Any, vision: Vision | None, pad: int | None = None) -> list[Any]:
    fields = without_none(encoded)
    if stray := [key for key in fields if key not in _ENCODED_KEYS]:
        raise ValueError(f"input_ids may come with {', '.join(_ENCODED_KEYS[1:])}; got {stray[0]}")
    rows = _rows("input_ids", fields["input_ids"])
    if "attention_mask" in fields:
        masks = _rows("attention_mask", fields["attention_mask"])
        if list(map(len, masks)) != list(map(len, rows)):
            raise ValueError("attention_mask must have the shape of input_ids")
        rows = [list(compress(*pair)) for pair in zip(rows, masks, strict=True)]
    else:
        _refuse_padded_prompts(rows, pad)
    pixels = {key: fields[key] for key in _IMAGE_KEYS if key in fields}
    shares = vision.split(rows, pixels) if vision and pixels else [pixels or None] * len(rows)
    return [
        {"prompt_token_ids": row, "multi_modal_data": {"image": share}}
        for row, share in zip(rows, shares, strict=True)
    ]


def as_list(name: str, values: Any) -> list[Any]:
    plain = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(plain, Iterable):
        raise TypeError(f"{name} must be a list, got {type(values).__name__}")
    return list(plain)


def _rows(name: str, values: Any) -> list[list[Any]]:
    listed = as_list(name, values)
    is_flat = not listed or isinstance(listed[0], Integral)
    return [listed] if is_flat else [as_list(f"a row of {name}", row) for row in listed]


def _equal_rows(values: list[Any]) -> list[Any]:
    """Them as lists, if they are rows of one length, which padding would make them. Else none."""
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in values]
    are_equal = all(isinstance(row, list | tuple) and len(row) == len(rows[0]) for row in rows)
    return rows if are_equal else []


def _refuse_padded_prompts(prompts: list[Any], pad: int | None) -> None:
    """The pad token is often the end token too, so without a mask no run of it can be dropped."""
    rows = _equal_rows(prompts)
    for side, step in (("begins", 1), ("ends", -1)):
        runs = [len(list(takewhile(lambda token: token == pad, row[::step]))) for row in rows]
        if len(set(runs)) > 1:
            raise ValueError(
                f"prompt {runs.index(max(runs))}: it {side} with what looks like padding (token "
                f"{pad}): pass the tokenizer's whole batch, with its attention_mask, or keep every "
                f"token with {{'prompt_token_ids': ...}}"
            )


def _refuse_padded_continuations(continuations: list[Any], pad: int | None) -> None:
    """One pad token proves nothing: it is often the end token, with which a sample ends."""
    if len(rows := _equal_rows(continuations)) < 2 or len(rows[0]) < 2:
        return
    for number, row in enumerate(rows):
        for pair in (row[:2], row[-2:]):
            if all(isinstance(token, Integral) and token == pad for token in pair):
                raise ValueError(
                    f"continuation {number}: it has what looks like padding (token {pad}): pass "
                    f"input_ids with their attention_mask, or keep every token of a row with "
                    f"{{'input_ids': row}}"
                )
