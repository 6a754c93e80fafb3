"""What each row asks of the model: a prompt, and how to sample from it."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from random import Random
from typing import Any
from urllib.parse import unquote

from kvgrove.cli.prompt_files import settings
from kvgrove.cli.prompt_files.formats import Format, Row
from kvgrove.cli.prompt_files.settings import PROMPT_FORMS, TEMPLATE_KEYS, TEMPLATE_VARIABLES
from kvgrove.engine.params import BeamSearchParams, SamplingParams
from kvgrove.runtime.lines import MAX_LINE_CHARS

_ENDPOINTS = ("/chat/completions", "/completions", "/responses")
_RESPONSES_NAMES = {"input": "prompt", "instructions": "system"}
MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


@dataclass(frozen=True, slots=True)
class Job:
    index: int
    row: Row
    prompt: dict[str, Any]  # one of PROMPT_FORMS, and perhaps multi_modal_data
    template: dict[str, Any]  # some of TEMPLATE_KEYS
    params: SamplingParams
    is_raw: bool  # text is continued as it is
    model: Any  # the one that an OpenAI request names
    beams: BeamSearchParams | None = None  # a search, of which `params.n` beams are kept
    continuations: Sequence[Any] = ()  # to score, in place of sampling

    def for_engine(self, has_template: bool) -> dict[str, Any]:
        prompt, options = dict(self.prompt), dict(self.template)
        if "prompt" in prompt and not self.is_raw and (has_template or "chat_template" in options):
            prompt["messages"] = [{"role": "user", "content": prompt.pop("prompt")}]
        if options and "messages" not in prompt:
            raise ValueError(
                f"{self.row.place}: {next(iter(options))} needs a chat template, "
                f"and this prompt goes through none"
            )
        if system := options.pop("system", None):
            message = {"role": "system", "content": system}
            if prompt["messages"][:1] != [message]:
                prompt["messages"] = [message, *prompt["messages"]]
        if variables := {name: options.pop(name) for name in TEMPLATE_VARIABLES if name in options}:
            options["chat_template_kwargs"] = variables | options.get("chat_template_kwargs", {})
        return prompt | options

    def files(self) -> Iterator[Path]:
        """Every file that the engine may open for it."""
        values = list(self.prompt.values())
        for value in values:
            if isinstance(value, list):
                values += [each for each in value if not isinstance(each, int)]
            elif isinstance(value, dict):
                values += [each for key, each in value.items() if key not in ("role", "type")]
            elif isinstance(value, str) and "\0" not in value and len(value) < 4096:
                yield Path(unquote(value[7:]) if value.startswith("file://") else value)


@dataclass(frozen=True)
class JobReader:
    """Reads rows as the command's options say."""

    params: SamplingParams
    seed: int | None = None
    raw: bool = False
    field: str | None = None
    own_keys: Collection[str] = ()
    options: Mapping[str, Any] | None = None  # those with a value, by a setting's name

    def read(self, index: int, row: Row) -> Job:
        with naming(row.place):
            job, asked = self.read_prompt(index, row)
            params = settings.sampling_params(asked, self.params)
            params, beams = settings.beam_search_params(asked, self.options or {}, params)
        if params.seed is None and self.seed is not None:  # the same whichever rows are done
            params = replace(params, seed=Random(f"{self.seed} {index}").getrandbits(63))
        return replace(job, params=params, beams=beams)

    def read_prompt(self, index: int, row: Row) -> tuple[Job, dict[str, Any]]:
        """A job that has none of the row's settings for sampling yet, and all of its settings."""
        record = {key: value for key, value in row.record.items() if key not in self.own_keys}
        if row.has_cells:
            record = {key: cell for key, cell in record.items() if cell}
        elif row.format == Format.parquet:
            record = settings.without_nulls(record)
        body = _request_body(record) if (self.field or "body.").startswith("body.") else {}
        is_raw = self.raw or settings.is_given(body.get("prompt"))
        body = {_RESPONSES_NAMES.get(key, key): value for key, value in body.items()}
        if isinstance(text := body.get("text"), dict) and text.keys() == {"format"}:  # Responses
            body["response_format"] = body.pop("text")["format"]
        if self.field is not None:
            record = _with_prompt_from(self.field, record, row)
            is_request = "url" in record or "custom_id" in record
            body = {k: v for k, v in body.items() if is_request and k not in PROMPT_FORMS}

        asked = settings.read_settings(record, row.has_cells, body)
        prompt = _prompt(asked, row)
        if "prompt_token_ids" in prompt and settings.is_given(mask := record.get("attention_mask")):
            prompt = _without_padding(prompt["prompt_token_ids"], mask)
        template = _template(asked, prompt)
        if "multi_modal_data" in asked:
            prompt["multi_modal_data"] = asked["multi_modal_data"]
        return Job(index, row, prompt, template, self.params, is_raw, body.get("model")), asked


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from None


def _request_body(record: dict[str, Any]) -> dict[str, Any]:
    """Of a line in one of OpenAI's batch files. Beside a prompt, `body` is the user's own."""
    has_prompt = any(settings.is_given(record.get(form)) for form in PROMPT_FORMS)
    if has_prompt or not isinstance(body := record.get("body"), dict):
        return {}
    if not str(url := record.get("url") or _ENDPOINTS[0]).endswith(_ENDPOINTS):
        raise ValueError(f"url must end in one of {', '.join(_ENDPOINTS)}; got {url!r:.60}")
    return body


def _with_prompt_from(field: str, record: dict[str, Any], row: Row) -> dict[str, Any]:
    """`field` is a key, or a path of keys with dots between. Other prompts are then only data."""
    if row.has_cells and field not in row.record:
        field = next((key for key in row.record if key.lower() == field.lower()), field)
    path = [field] if field in row.record else field.split(".")
    value: Any = record
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    if not settings.is_given(value):
        raise ValueError(f"it has nothing under {field!r}; {keys_of(row)}")
    others = {
        key: each
        for key, each in record.items()
        if key != path[0] and settings.setting_name(key, row.has_cells) not in PROMPT_FORMS
    }
    if row.has_cells and path[-1].endswith("ids"):  # elsewhere, [1, 2] may well be text
        value = settings.parse_cell(field, value)
    return others | {"prompt": value}


def _prompt(asked: dict[str, Any], row: Row) -> dict[str, Any]:
    """Under `prompt`, the value tells its form."""
    if not (forms := [form for form in PROMPT_FORMS if form in asked]):
        raise ValueError(
            f"it has no prompt; {keys_of(row)}. One of {', '.join(PROMPT_FORMS)} needs a value, or "
            f"--prompt-field must name another key"
        )
    if len(forms) > 1:
        raise ValueError(f"it has {' and '.join(forms)}: choose one with --prompt-field")
    form, value = forms[0], asked[forms[0]]
    if len(str(value)) > MAX_LINE_CHARS:
        raise ValueError(f"its prompt is over the limit of {MAX_LINE_CHARS:,} characters")
    if row.has_cells and isinstance(value, str) and MESSAGES_IN_A_CELL.match(value):
        value = settings.parse_cell(form, value)
    if form == "prompt" and isinstance(value, list) and value and not isinstance(value[0], str):
        form = "messages" if isinstance(value[0], dict) else "prompt_token_ids"
    if not isinstance(value, str if form == "prompt" else list):
        expected = "text, messages or token ids" if form == "prompt" else "a list"
        raise TypeError(f"{form} must be {expected}, got {value!r:.60}")
    return {form: value}


def _without_padding(tokens: list[Any], mask: Any) -> dict[str, Any]:
    mask = settings.parse_cell("attention_mask", mask) if isinstance(mask, str) else mask
    if not isinstance(mask, list) or len(mask) != len(tokens):
        raise ValueError(f"attention_mask must be a list of {len(tokens):,}, got {mask!r:.60}")
    return {"prompt_token_ids": list(compress(tokens, mask))}


def _template(asked: dict[str, Any], prompt: dict[str, Any]) -> dict[str, Any]:
    template = {key: asked[key] for key in TEMPLATE_KEYS if asked.get(key, "") not in ("", [], {})}
    if not isinstance(variables := template.get("chat_template_kwargs", {}), dict):
        raise TypeError(f"chat_template_kwargs must be an object, got {variables!r:.60}")
    messages = [each for each in prompt.get("messages", ()) if isinstance(each, dict)]
    if messages and "system" in template:
        role, content = messages[0].get("role"), messages[0].get("content")
        if role in ("system", "developer") and content != template["system"]:
            raise ValueError("it has system and also a system message, and they differ")
    is_unfinished = messages and "prompt" in asked and messages[-1].get("role") == "assistant"
    if is_unfinished and {"add_generation_prompt", "continue_final_message"}.isdisjoint(
        template | variables
    ):  # as TRL reads a prompt
        template |= {"add_generation_prompt": False, "continue_final_message": True}
    return template


def keys_of(row: Row) -> str:
    keys = f"{', '.join(map(repr, row.record)):.400}" or "none"
    if row.has_cells:
        return f"the first row, which must be the header, has {keys} (see also --input-format)"
    return f"its keys are {keys}"
