"""Prompts in each of their forms, read into tokens."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.keys import as_tokens
from kvgrove.engine.chat import CHAT_OPTIONS, ChatRenderer, template_arguments
from kvgrove.engine.messages import is_message, without_none
from kvgrove.models.images import Picture, Vision

_FORMS = ("prompt", "prompt_token_ids", "messages")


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
    is_one = listed and (isinstance(listed[0], Integral) or is_message(listed[0]))
    return [listed] if is_one else listed


class PromptReader:
    def __init__(self, tokenizer: Any, vision: Vision | None, vocab_size: int) -> None:
        self._tokenizer, self._vision, self._vocab_size = tokenizer, vision, vocab_size
        self._chats = ChatRenderer(tokenizer)

    def read(self, prompt: Any, variables: Mapping[str, Any]) -> Prompt:
        """`variables` are for the chat template."""
        fields = _fields(prompt)
        text, images = fields.get("prompt"), _attached_images(fields.get("multi_modal_data"))
        if "messages" in fields:
            shared = template_arguments({"chat_template_kwargs": variables})
            text, inline = self._chats.render(
                fields["messages"], shared | template_arguments(fields)
            )
            tokens, images = self._encode(text, add_special_tokens=False), _either(inline, images)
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


def _fields(prompt: Any) -> dict[str, Any]:
    fields = without_none(prompt) if isinstance(prompt, Mapping) else {_form_of(prompt): prompt}
    forms = [form for form in _FORMS if form in fields]
    if not forms or set(fields) - {*_FORMS, *CHAT_OPTIONS, "multi_modal_data"}:
        raise ValueError(
            f"its keys must be one of {', '.join(_FORMS)}, and perhaps multi_modal_data or, with "
            f"messages, {', '.join(CHAT_OPTIONS)}; got {list(fields)!r:.80}"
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
