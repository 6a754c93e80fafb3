"""What each row of `kvgrove score` wants scored.

A continuation is text, a list of token ids, a list of messages, or a sample that `kvgrove generate`
wrote: an object with its `text` and `token_ids`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kvgrove.cli.prompt_files import settings
from kvgrove.cli.prompt_files.formats import Format, Row
from kvgrove.cli.prompt_files.jobs import MESSAGES_IN_A_CELL, Job, JobReader, keys_of, naming
from kvgrove.cli.prompt_files.settings import PROMPT_FORMS, TEMPLATE_KEYS
from kvgrove.engine.encoding import encode
from kvgrove.engine.text import common_length

if TYPE_CHECKING:
    from kvgrove.engine.chat import ChatRenderer

_LISTS = ("continuations", "choices", "completions")
_SINGLES = ("continuation", "completion")
_PAIR = ("chosen", "rejected")
_USED = {*PROMPT_FORMS, *TEMPLATE_KEYS, "multi_modal_data"}
_NO_REPLY = {"add_generation_prompt": False, "continue_final_message": False}


@dataclass(frozen=True)
class ScoreReader:
    """Reads a row's prompt as `prompts` does, and its continuations from `keys` or the usual ones.

    Attributes:
        unused: the settings for sampling that the rows have had so far.
    """

    prompts: JobReader
    keys: Sequence[str] = ()
    unused: set[str] = field(default_factory=set)

    def read(self, index: int, row: Row) -> Job:
        with naming(row.place):
            asking, samples = _unwrapped(row)
            keys = self.keys or ([] if samples else self._usual_keys(asking))
            found = [each for key in keys for each in _under(key, row, asking)] or samples
            own_keys = [*self.prompts.own_keys, *self.keys]
            reader = replace(self.prompts, own_keys=own_keys) if self.keys else self.prompts
            if tuple(keys) == _PAIR and reader.field is None and not _has_prompt(asking):
                prompt, found = _split_off_prompt(found)
                asking = asking._replace(record=asking.record | {"prompt": prompt})
                reader = replace(reader, raw=True)
            job, asked = reader.read_prompt(index, asking)
        for number, each in enumerate(found):
            if not each:
                raise ValueError(f"{row.place}, continuation {number}: it is empty")
        self.unused.update(asked.keys() - _USED)
        return replace(job, row=row, continuations=found)

    def _usual_keys(self, row: Row) -> Sequence[str]:
        known = [key for key in (*_LISTS, *_SINGLES, *_PAIR) if key not in self.prompts.own_keys]
        given = [key for key in known if settings.is_given(_look_up(key, row))]
        if not given:
            raise ValueError(
                f"it has no continuations; {keys_of(row)}. One of continuations, choices, "
                f"completion, or chosen with rejected needs a value, or --continuation-field must "
                f"name another key"
            )
        if set(given) <= set(_PAIR):
            return _PAIR
        if len(given) > 1:
            raise ValueError(f"it has {' and '.join(given)}: choose with --continuation-field")
        return given


def for_engine(
    jobs: Sequence[Job], prompts: Sequence[dict[str, Any]], tokenizer: Any, max_len: int
) -> list[list[Any]]:
    """Each job's continuations as text or token ids. `prompts` are what the engine gets."""
    from kvgrove.engine.chat import ChatRenderer

    renderer = ChatRenderer(tokenizer)
    tokens_of = partial(encode, tokenizer, max_len=max_len, add_special_tokens=False)

    def plain(job: Job, prompt: dict[str, Any]) -> Iterator[Any]:
        for number, each in enumerate(job.continuations):
            with naming(f"{job.row.place}, continuation {number}"):
                if isinstance(each, dict):
                    each = {"input_ids": _tokens_of_sample(each, tokenizer)}
                elif _is_messages(each):
                    each = _beyond(*_without_and_with(prompt, each, renderer), tokens_of)
            yield each

    return [list(plain(*pair)) for pair in zip(jobs, prompts, strict=True)]


def _unwrapped(row: Row) -> tuple[Row, list[Any]]:
    """A line that `kvgrove generate` wrote is its input's row, and its samples."""
    match row.record:
        case {"index": int(), "input": dict(record), "outputs": [*outputs]} if outputs and all(
            isinstance(each, dict) and {"text", "token_ids"} <= each.keys() for each in outputs
        ):
            were_cells = all(isinstance(value, str) for value in record.values())
            samples = [{key: each[key] for key in ("text", "token_ids")} for each in outputs]
            return Row(row.place, record, Format.csv if were_cells else row.format), samples
    return row, []


def _look_up(key: str, row: Row) -> Any:
    """`key` may be a path with dots, which goes through every item of a list on its way."""
    if row.has_cells:
        cells = {name.lower(): cell for name, cell in row.record.items()} | row.record
        name = key if key in cells else key.lower()
        if name in cells or not (cell := cells.get(name.partition(".")[0])):
            return cells.get(name) or None
        value, path = settings.parse_cell(key, cell), key.split(".")[1:]
    else:
        value, path = row.record, [key] if key in row.record else key.split(".")
    for step in path:
        if isinstance(value, list):
            value = [each.get(step) if isinstance(each, dict) else None for each in value]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return settings.without_nulls(value) if row.format == Format.parquet else value


def _under(key: str, line: Row, row: Row) -> list[Any]:
    """The continuations under `key`. `line` differs from `row` if `kvgrove generate` wrote it."""
    row = line if key.startswith(("outputs.", "input.")) else row
    if not settings.is_given(value := _look_up(key, row)) or value == []:
        raise ValueError(f"it has nothing under {key!r}; {keys_of(row)}")
    if isinstance(value, str) and _spells_a_list(key, value, row.has_cells):
        value = settings.parse_cell(key, value)
    may_be_ids = key in (*_SINGLES, *_PAIR) or key.endswith("ids")  # [1, 2] may be two answers
    if _is_one(value) and key not in _LISTS and (may_be_ids or not _is_ids(value)):
        return [value]
    if key not in (*_SINGLES, *_PAIR) and isinstance(value, list) and all(map(_is_one, value)):
        return value
    expected = "text, messages or token ids" if may_be_ids else "text, messages or a list of texts"
    expected = "a list of texts, of messages or of token ids" if key in _LISTS else expected
    advice = "; --continuation-field takes dots for a nested key" * isinstance(value, dict)
    raise TypeError(f"{key} must be {expected}, got {value!r:.60}{advice}")


def _spells_a_list(key: str, text: str, is_cell: bool) -> bool:
    if key in _LISTS or key.endswith("ids"):
        return text.lstrip().startswith("[")
    is_list = key not in (*_SINGLES, *_PAIR) and settings.LIST_OF_TEXT.fullmatch(text.strip())
    return is_cell and bool(is_list or MESSAGES_IN_A_CELL.match(text))


def _is_one(value: Any) -> bool:
    return isinstance(value, str) or _is_ids(value) or _is_messages(value)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


def _is_messages(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(each, dict) and "role" in each for each in value)


def _has_prompt(row: Row) -> bool:
    return any(settings.is_given(_look_up(form, row)) for form in PROMPT_FORMS)


def _split_off_prompt(pair: list[Any]) -> tuple[Any, list[Any]]:
    """TRL's implicit prompt is what both begin with: whole messages, or whole words."""
    if all(map(_is_messages, pair)):
        size = common_length(pair[0][:-1], pair[1][:-1])
    elif all(isinstance(each, str) for each in pair):
        words = re.match(r".*\S(?=\s)", pair[0][: common_length(*pair)], re.DOTALL)
        size = words.end() if words else 0
    else:
        size = 0
    if not size:
        raise ValueError(
            "it has no prompt, and chosen and rejected do not begin with one; "
            "--prompt-field names its key"
        )
    return pair[0][:size], [each[size:] for each in pair]


def _without_and_with(
    prompt: dict[str, Any], reply: list[Any], renderer: "ChatRenderer"
) -> tuple[str, str]:
    """The prompt's text, and the same with the messages and the end of their turn."""
    from kvgrove.engine.chat import template_arguments

    if not (messages := prompt.get("messages")):
        raise ValueError("messages need a chat template, and this prompt goes through none")
    for repeated in (messages, messages[1:]):  # a row's `system` is not among them
        if repeated and reply[: len(repeated)] == repeated:
            reply = reply[len(repeated) :]
            break
    if not reply or reply[0]["role"] != "assistant":
        raise ValueError("its messages must begin with the assistant's, or with the prompt's")
    arguments = template_arguments(prompt)
    start, _ = renderer.render(messages, arguments)
    whole, _ = renderer.render([*messages, *reply], arguments | _NO_REPLY)
    if not whole.startswith(start):
        raise ValueError(
            "the chat template writes the prompt in another way once it has a reply; "
            "give the continuation as text"
        )
    return start, whole


def _beyond(start: str, whole: str, tokens_of: Callable[[str], list[int]]) -> Any:
    """The tokens after the prompt's, as in TRL. If one spans both, the engine splits the text."""
    own, both = tokens_of(start), tokens_of(whole)
    return {"input_ids": both[len(own) :]} if both[: len(own)] == own else whole[len(start) :]


def _tokens_of_sample(sample: dict[str, Any], tokenizer: Any) -> Any:
    """Another tokenizer would take the ids without complaint, and read them as nonsense."""
    tokens = sample["token_ids"]
    if not _is_ids(tokens):
        raise TypeError(f"token_ids must be a list of integers, got {tokens!r:.60}")
    if tokenizer is not None and sample["text"]:
        known = [token for token in tokens if 0 <= token < len(tokenizer)]
        texts = (tokenizer.decode(known, skip_special_tokens=skip) for skip in (True, False))
        if not any(_letters(str(sample["text"])) in _letters(text) for text in texts):
            raise ValueError(
                "its token_ids do not spell its text in this model's tokenizer; "
                "pass --continuation-field outputs.text"
            )
    return tokens


def _letters(text: str) -> str:
    """Those that decode the same whatever came before."""
    return re.sub(r"[^A-Za-z0-9]", "", text)
