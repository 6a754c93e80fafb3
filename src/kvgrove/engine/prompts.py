"""Prompts in each of their forms, read into tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from jinja2 import TemplateError

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.keys import as_tokens
from kvgrove.models.images import Picture, Vision

_FORMS = ("prompt", "prompt_token_ids", "messages")
_IMAGE_PARTS = ("image", "image_pil")


@dataclass(eq=False)
class Prompt:
    text: str | None
    tokens: list[int]
    pictures: Sequence[Picture] = ()
    positions: Ids | None = None  # [3, tokens], if there are pictures
    delta: int = 0  # a later token's position, less its index


def list_prompts(prompts: Any) -> list[Any]:
    """One prompt, or several, as a list."""
    if isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    if not isinstance(prompts, Iterable):
        raise TypeError(f"prompts must be a prompt or a list of them, got {type(prompts).__name__}")
    listed = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    is_one = listed and (isinstance(listed[0], Integral) or _is_message(listed[0]))
    return [listed] if is_one else listed


class PromptReader:
    def __init__(self, tokenizer: Any, vision: Vision | None, vocab_size: int) -> None:
        self._tokenizer, self._vision, self._vocab_size = tokenizer, vision, vocab_size

    def read(self, prompt: Any, variables: Mapping[str, Any]) -> Prompt:
        """`variables` are for the chat template."""
        fields = prompt if isinstance(prompt, Mapping) else {_form_of(prompt): prompt}
        forms = [form for form in _FORMS if form in fields]
        if not forms or set(fields) - {*_FORMS, "multi_modal_data"}:
            raise ValueError(
                f"its keys must be one of {', '.join(_FORMS)}, and perhaps multi_modal_data; "
                f"got {list(fields)!r:.80}"
            )
        text, images = fields.get("prompt"), _attached_images(fields.get("multi_modal_data"))
        if "messages" in fields:
            if len(forms) > 1:
                raise ValueError(f"it must have one of {' and '.join(forms)}, got both")
            text, inline = self._render(fields["messages"], variables)
            if inline and images is not None:
                raise ValueError("its images must be in messages or multi_modal_data, got both")
            tokens, images = self._encode(text, add_special_tokens=False), inline or images
        elif "prompt_token_ids" in fields:
            tokens = as_tokens(fields["prompt_token_ids"]).tolist()
        else:
            tokens = self._encode(text, add_special_tokens=True)

        if not tokens:
            raise ValueError("it is empty")
        if (largest := max(tokens)) >= self._vocab_size:
            raise ValueError(f"its tokens must be below {self._vocab_size:,}, got {largest:,}")
        if images is None:
            return Prompt(text, tokens)
        if self._vision is None:
            raise ValueError("it has images, which only Qwen2-VL and Qwen2.5-VL can take")
        return Prompt(text, *self._vision.place(tokens, images))

    def _encode(self, text: Any, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"its text must be a string, got {type(text).__name__}")
        if not text:
            return []
        if self._tokenizer is None:
            raise ValueError("text needs a tokenizer: pass tokenizer= to LLM, or give token ids")
        text.encode()  # a lone surrogate gets a clearer error here than in the tokenizer
        tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(tokens)

    def _render(self, messages: Any, variables: Mapping[str, Any]) -> tuple[str, list[Any]]:
        """A conversation's text, up to the start of the reply, and its images."""
        if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
            raise TypeError(f"messages must be a list of dicts with a role, got {messages!r:.60}")
        images: list[Any] = []
        plain = [_take_images(message, images) for message in messages]
        if not any(message.get("content") for message in plain):
            raise ValueError("it is empty")
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError("messages need a tokenizer with a chat template")
        options = {"add_generation_prompt": True, **variables}
        try:
            text = self._tokenizer.apply_chat_template(plain, tokenize=False, **options)
        except TemplateError as error:
            raise ValueError(f"the chat template refuses it: {error}") from None
        return text, images


def _form_of(prompt: Any) -> str:
    if isinstance(prompt, str):
        return "prompt"
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes):
        raise TypeError(f"it must be text, token ids, messages or a dict, got {prompt!r:.60}")
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    return "messages" if is_chat else "prompt_token_ids"


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str)


def _attached_images(data: Any) -> Any:
    if data is not None and (not isinstance(data, Mapping) or set(data) - {"image"}):
        raise ValueError(f"multi_modal_data must be {{'image': ...}}, got {data!r:.60}")
    images = data.get("image") if data else None
    return None if isinstance(images, list | tuple) and not images else images


def _take_images(message: Mapping[str, Any], images: list[Any]) -> Mapping[str, Any]:
    """Move a message's images to `images`. One of text alone gets a string, as templates expect."""
    content = message.get("content")
    if isinstance(content, str) or (content is None and "tool_calls" in message):
        return message
    if not isinstance(content, list | tuple):
        raise TypeError(f"a message's content must be text or a list of parts, got {content!r:.60}")
    parts = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", *_IMAGE_PARTS) or not (kind in part or set(part) == {"type"}):
            raise ValueError(
                "a message's parts must be {'type': 'text', 'text': ...} or "
                f"{{'type': 'image', 'image': ...}}, got {part!r:.60}"
            )
        if kind in _IMAGE_PARTS and kind in part:
            images.append(part[kind])
        parts.append(part if kind == "text" else {"type": "image"})
    if all(part["type"] == "text" for part in parts):
        return {**message, "content": "\n".join(part.get("text", "") for part in parts)}
    return {**message, "content": parts}
