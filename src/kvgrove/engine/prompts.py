"""Prompts in each of their forms, read into tokens."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.keys import as_tokens
from kvgrove.engine.batches import encoded_rows, is_encoded
from kvgrove.engine.chat import CHAT_OPTIONS, ChatRenderer, template_arguments
from kvgrove.engine.encoding import encode
from kvgrove.engine.messages import is_message, without_none
from kvgrove.models.images import Picture, Vision

_FORMS = ("prompt", "prompt_token_ids", "messages")
_IMAGE_OPTIONS = ("multi_modal_data", "mm_processor_kwargs")


@dataclass(eq=False)
class Prompt:
    text: str | None
    tokens: list[int]
    pictures: Sequence[Picture] = ()
    positions: Ids | None = None  # [3, tokens], if there are pictures
    delta: int = 0  # a later token's position, less its index
    is_chat: bool = False
    is_text: bool = True  # whether the tokens were made from `text`


class Continuation(NamedTuple):
    context: list[int]  # its prompt's tokens
    tokens: list[int]


class PromptReader:
    """Reads the prompts of one call.

    Args:
        chat: the arguments of `LLM.chat`, if that is the call. A prompt's own replace them.
    """

    def __init__(
        self,
        tokenizer: Any,
        vision: Vision | None,
        vocab_size: int,
        max_len: int,
        chat: Mapping[str, Any] | None,
    ) -> None:
        self._vision, self._vocab_size, self._chat = vision, vocab_size, chat or {}
        self._encode = partial(encode, tokenizer, max_len=max_len)
        self._encode_context = lru_cache(2)(self._encode)
        self._renderer, self._arguments = ChatRenderer(tokenizer), template_arguments(self._chat)

    def read(self, prompt: Any) -> Prompt:
        if self._chat and isinstance(prompt, str):
            prompt = {"role": "user", "content": prompt}
        if is_encoded(prompt):
            prompt = _only_row(prompt, self._vision)
        fields = _fields([prompt] if is_message(prompt) else prompt)
        text, images = fields.get("prompt"), _attached_images(fields.get("multi_modal_data"))
        if "messages" in fields:
            arguments = self._arguments | template_arguments(fields)
            text, inline = self._renderer.render(fields["messages"], arguments)
            images, tokens = _either(inline, images), self._encode(text, add_special_tokens=False)
        elif "prompt_token_ids" in fields:
            tokens = as_tokens(fields["prompt_token_ids"]).tolist()
        else:
            tokens = self._encode(text, add_special_tokens=True)

        self._check_tokens(tokens, has_images=images is not None)
        source = ("messages" in fields, "prompt_token_ids" not in fields)
        if images is None:
            return Prompt(text, tokens, (), None, 0, *source)
        if self._vision is None:
            raise ValueError(
                "it has images, which only Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5 can take, "
                "if they are loaded with their vision tower"
            )
        options = fields.get("mm_processor_kwargs", self._chat.get("mm_processor_kwargs"))
        return Prompt(text, *self._vision.place(tokens, images, options or {}), *source)

    def read_continuation(self, prompt: Prompt, given: Any) -> Continuation:
        """Text after text is split as lm-eval splits it.

        White space at the prompt's end moves to the continuation. That is then what the tokens of
        both texts together have beyond the length of the prompt's own.
        """
        context = prompt.tokens
        if is_encoded(given):
            given = _only_row(given, None)["prompt_token_ids"]
        if not isinstance(given, str):
            tokens = as_tokens(given).tolist()
        elif not (given and prompt.is_text and prompt.text):
            tokens = self._encode(given, add_special_tokens=False)
        else:
            head = prompt.text if prompt.pictures else prompt.text.rstrip() or prompt.text
            own = self._encode_context(head, add_special_tokens=not prompt.is_chat)
            both = self._encode(prompt.text + given, add_special_tokens=not prompt.is_chat)
            context, tokens = context if prompt.pictures else own, both[len(own) :]
            if not tokens:
                raise ValueError(
                    f"{given!r:.60} merges into the prompt's last token, and adds none"
                )
        self._check_tokens(tokens, has_images=False)
        return Continuation(context, tokens)

    def _check_tokens(self, tokens: list[int], has_images: bool) -> None:
        if not tokens:
            raise ValueError("it is empty")
        if (largest := max(tokens)) >= self._vocab_size:
            raise ValueError(f"its tokens must be below {self._vocab_size:,}, got {largest:,}")
        if not has_images and self._vision is not None and self._vision.token in tokens:
            raise ValueError(f"its image placeholder (token {self._vision.token}) has no image")


def _only_row(encoded: Any, vision: Vision | None) -> Any:
    if len(rows := encoded_rows(encoded, vision)) != 1:
        raise ValueError(f"its input_ids must be one row, got {len(rows)}")
    return rows[0]


def _fields(prompt: Any) -> dict[str, Any]:
    fields = without_none(prompt) if isinstance(prompt, Mapping) else {_form_of(prompt): prompt}
    forms = [form for form in _FORMS if form in fields]
    if not forms or set(fields) - {*_FORMS, *_IMAGE_OPTIONS, *CHAT_OPTIONS}:
        raise ValueError(
            f"its keys must be one of {', '.join(_FORMS)}, and any of "
            f"{', '.join(_IMAGE_OPTIONS + CHAT_OPTIONS)}; got {list(fields)!r:.80}"
        )
    if "messages" in forms and len(forms) > 1:
        raise ValueError(f"it must have one of {' and '.join(forms)}, got both")
    if "messages" not in forms and (stray := [key for key in CHAT_OPTIONS if key in fields]):
        raise ValueError(f"{stray[0]} is for the chat template, so it needs messages")
    return fields


def _form_of(prompt: Any) -> str:
    if isinstance(prompt, str):
        return "prompt"
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes):
        raise TypeError(f"it must be text, token ids, messages or a dict, got {prompt!r:.60}")
    first = next(iter(prompt), None) if isinstance(prompt, Collection) else None
    return "messages" if isinstance(first, Mapping) or is_message(first) else "prompt_token_ids"


def _attached_images(data: Any) -> Any:
    if data is not None and (not isinstance(data, Mapping) or set(without_none(data)) - {"image"}):
        raise ValueError(f"multi_modal_data must be {{'image': ...}}, got {data!r:.60}")
    images = data.get("image") if data else None
    return None if isinstance(images, list | tuple) and not images else images


def _either(inline: list[Any], attached: Any) -> Any:
    """A chat's images are all in its parts, or all in `multi_modal_data`."""
    missing = sum(image is None for image in inline)
    if attached is not None and missing < len(inline):
        raise ValueError("its images must be in messages or multi_modal_data, got both")
    if attached is None and missing:
        raise ValueError(f"{missing} of its {len(inline)} image parts have no image")
    return (inline or None) if attached is None else attached
