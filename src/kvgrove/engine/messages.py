"""Messages and tools, from how OpenAI's clients and data sets hold them to plain dicts."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

Message = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_IMAGE_PARTS = ("image", "image_url", "image_pil", "input_image")
_IMAGE_KEYS = ("image", "image_url", "image_pil", "url", "path")


def is_message(value: Any) -> bool:
    role = value.get("role") if isinstance(value, Mapping) else getattr(value, "role", None)
    return isinstance(role, str)


def read_messages(given: Any) -> tuple[list[Message], list[Any]]:
    """Copies whose content is a list of parts, and each image part's image, or None."""
    listed = _plain(given)
    if not isinstance(listed, list) or not all(map(is_message, listed)):
        raise TypeError(f"messages must be a list of dicts with a role, got {given!r:.60}")
    images: list[Any] = []
    messages = [_read_message(without_none(message), images) for message in listed]
    has_text = any(part.get("text") for message in messages for part in message["content"])
    if not (has_text or images or any("tool_calls" in message for message in messages)):
        raise ValueError("it is empty")
    return messages, images


def read_tools(given: Any) -> list[Any]:
    """Schemas or functions. A data set keeps its schemas as one string of JSON."""
    tools = _parse_json("tools", given) if isinstance(given, str) else _plain(given)
    if not isinstance(tools, list) or not all(isinstance(t, dict) or callable(t) for t in tools):
        raise TypeError(f"tools must be a list of JSON schemas or functions, got {given!r:.60}")
    return tools


def parse_arguments(message: Message) -> Message:
    """OpenAI writes a call's arguments as JSON, which templates would quote a second time."""

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(function := call.get("function"), dict):
            return call | {"function": parsed(function)}
        if isinstance(text := call.get("arguments") or "{}", str):
            with suppress(ValueError):  # a model's own call may be malformed, and stays as it was
                return call | {"arguments": json.loads(text)}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(parsed, calls))} if calls else message


def without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table has None wherever a row gave no value, and a client wherever a reply gave none."""
    return {key: value for key, value in fields.items() if value is not None}


def _read_message(message: Message, images: list[Any]) -> Message:
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise TypeError(f"tool_calls must be a list of dicts, got {calls!r:.60}")
    if "function_call" in message:  # this and the role "function" are OpenAI's older names
        calls.append({"type": "function", "function": message.pop("function_call")})
    if message["role"] == "function":
        message["role"] = "tool"
    if calls:  # templates ask only whether the key is there
        message["tool_calls"] = list(map(without_none, calls))
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])

    is_reply = message["role"] == "assistant"
    content = message.get("content", message.get("refusal", "") if is_reply else None)
    if not isinstance(content, str | list):
        raise TypeError(f"a message's content must be text or a list of parts, got {content!r:.60}")
    parts = [content] if isinstance(content, str) else content
    return message | {"content": [_read_part(part, images) for part in parts]}


def _read_part(given: Any, images: list[Any]) -> dict[str, str]:
    if isinstance(given, str):
        return {"type": "text", "text": given}
    part = without_none(given) if isinstance(given, dict) else {}
    kind, text = part.get("type"), part.get("text", part.get("refusal"))
    if kind in _TEXT_PARTS and isinstance(text, str):
        return {"type": "text", "text": text}
    image = next((part[key] for key in _IMAGE_KEYS if key in part), None)
    if kind in _IMAGE_PARTS and (image is not None or set(part) == {"type"}):
        images.append(image.get("url", image) if isinstance(image, dict) else image)
        return {"type": "image"}
    raise ValueError(
        "a message's parts must be {'type': 'text', 'text': ...}, {'type': 'image', 'image': ...} "
        f"or {{'type': 'image_url', 'image_url': {{'url': ...}}}}, got {given!r:.60}"
    )


def _plain(value: Any) -> Any:
    """A copy in dicts and lists, of pydantic's objects, dataclasses and pandas' arrays too."""
    if hasattr(value, "model_dump"):
        value = without_none(value.model_dump())
    elif is_dataclass(value) and not isinstance(value, type):
        value = {name: getattr(value, name) for name in value.__dataclass_fields__}
    elif isinstance(value, SimpleNamespace) or (is_message(value) and not hasattr(value, "keys")):
        value = vars(value)
    elif isinstance(value, np.ndarray) and value.ndim == 1:
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(f"{name} must be valid JSON, got {text!r:.60}") from None
