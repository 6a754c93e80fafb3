"""A conversation as text, through the tokenizer's chat template."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from kvgrove.engine.messages import (
    Message,
    parse_arguments,
    read_messages,
    read_tools,
)

_FLAGS = ("add_generation_prompt", "continue_final_message")
_FORMAT = "chat_template_content_format"
_FORMATS = ("auto", "string", "openai")

CHAT_OPTIONS = ("tools", "chat_template", _FORMAT, *_FLAGS, "chat_template_kwargs")


def template_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The `CHAT_OPTIONS` in `given`, checked and flat, so that a prompt's can replace a call's."""
    if not isinstance(variables := given.get("chat_template_kwargs"), Mapping | None):
        raise TypeError(f"chat_template_kwargs must be a dict, got {variables!r:.60}")
    merged = [*((name, given.get(name)) for name in CHAT_OPTIONS[:-1]), *(variables or {}).items()]
    arguments = _stated(merged)
    if "tools" in arguments:
        arguments["tools"] = read_tools(arguments["tools"]) or None
    if not isinstance(template := arguments.get("chat_template", ""), str):
        raise TypeError(f"chat_template must be a string, got {template!r:.60}")
    if (form := arguments.get(_FORMAT, "auto")) not in _FORMATS:
        raise ValueError(f"{_FORMAT} must be one of {', '.join(_FORMATS)}, got {form!r:.60}")
    flags = {name: arguments.get(name) for name in _FLAGS}
    for name, value in flags.items():
        if value not in (True, False, None):
            raise TypeError(f"{name} must be True or False, got {value!r:.60}")
    if all(flags.values()):
        raise ValueError(f"only one of {' and '.join(_FLAGS)} can be True, got both")
    return arguments | flags if any(flags.values()) else arguments  # one replaces the other


def _stated(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """None leaves an option out, but is a value like any other for a template's variable."""
    return {name: value for name, value in pairs if value is not None or name not in CHAT_OPTIONS}


class ChatRenderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._formats: dict[str, set[str]] = {}

    def render(self, given: Any, arguments: Mapping[str, Any]) -> tuple[str, list[Any]]:
        """The text up to where the model goes on, and each image part's image, or None."""
        messages, images = read_messages(given)
        options: dict[str, Any] = _stated(arguments.items()) | {"tokenize": False}
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        options["chat_template"] = template = self._template(arguments)
        form = options.pop(_FORMAT, "auto")
        formats = self._readable_formats(template) if form == "auto" else {form}
        if not re.search("""["']developer["']""", template):
            messages = _developer_as_system(messages)
        messages = [_in_format(message, formats) for message in messages]
        parsed = list(map(parse_arguments, messages))
        try:
            with suppress(TypeError):  # a few templates, such as DeepSeek's, want the JSON itself
                return self._tokenizer.apply_chat_template(parsed, **options), images
            return self._tokenizer.apply_chat_template(messages, **options), images
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template refuses it: {error}") from None

    def _template(self, arguments: Mapping[str, Any]) -> str:
        chosen, tokenizer = arguments.get("chat_template"), self._tokenizer
        if tokenizer is None or not (chosen or getattr(tokenizer, "chat_template", None)):
            raise ValueError("messages need a tokenizer with a chat template, or chat_template=")
        template: str = tokenizer.get_chat_template(chosen, arguments.get("tools"))
        if "{" not in template:
            raise ValueError(
                f"chat_template must be a template's text, or the name of one of the tokenizer's; "
                f"got {template!r:.60}"
            )
        return template

    def _readable_formats(self, template: str) -> set[str]:
        """Found by trial: given the other format, most templates print nonsense and do not fail."""
        if template not in self._formats:
            parts = [{"type": "text", "text": word} for word in ("Alder", "Birch")]
            found = set()
            for form, content in (("string", "Alder Birch"), ("openai", parts)):
                with suppress(Exception):
                    chat = [{"role": "user", "content": content}]
                    text = self._tokenizer.apply_chat_template(
                        chat, chat_template=template, tokenize=False
                    )
                    found |= {form} if re.search(r"Alder\s*Birch", text) else set()
            self._formats[template] = found or {"string"}
        return self._formats[template]


def _in_format(message: Message, formats: set[str]) -> Message:
    """An image needs parts, and templates expect a tool's answer as a string."""
    parts = message["content"]
    if any(part["type"] != "text" for part in parts):
        return message
    keeps_parts = "openai" in formats and (len(parts) > 1 or "string" not in formats)
    if keeps_parts and message["role"] != "tool":
        return message
    return message | {"content": "\n".join(part["text"] for part in parts)}


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """One that follows a system message joins it, since many templates take only one."""
    renamed: list[Message] = []
    for message in messages:
        if message["role"] != "developer":
            renamed.append(message)
        elif renamed and renamed[-1]["role"] == "system":
            renamed[-1] = renamed[-1] | {"content": renamed[-1]["content"] + message["content"]}
        else:
            renamed.append(message | {"role": "system"})
    return renamed
