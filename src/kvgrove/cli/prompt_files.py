"""The files of `kvgrove generate`: prompts in, results out."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from kvgrove.bench.report import check_output
from kvgrove.engine.outputs import RequestOutput
from kvgrove.engine.params import SamplingParams
from kvgrove.runtime.lines import parse_object, read_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FORMS = {"prompt": str, "messages": list, "prompt_token_ids": list}
_SETTINGS = [field.name for field in fields(SamplingParams)]


class Job(NamedTuple):
    place: str  # where the user can find it
    record: dict[str, Any]
    params: SamplingParams

    def prompt(self, as_chat: bool) -> dict[str, Any]:
        prompt = _given(self.record, (*_FORMS, "multi_modal_data"))
        if as_chat and "prompt" in prompt:
            prompt["messages"] = [{"role": "user", "content": prompt.pop("prompt")}]
        return prompt


def read_jobs(path: Path, params: SamplingParams) -> list[Job]:
    """One for each line: of JSON, if the name or the first line says so, and otherwise of text."""
    if not (lines := list(read_lines(path))):
        raise ValueError(f"{path} holds no prompts")
    is_json = path.suffix.lower() in _JSON_SUFFIXES
    with suppress(ValueError):
        is_json = is_json or not _FORMS.keys().isdisjoint(parse_object(*lines[0]))
    if not is_json:
        return [Job(place, {"prompt": line}, params) for place, line in lines]
    return [_json_job(place, parse_object(place, line), params) for place, line in lines]


def _json_job(place: str, record: dict[str, Any], params: SamplingParams) -> Job:
    if len(forms := list(_given(record, _FORMS))) != 1:
        raise ValueError(
            f"{place}: it must have exactly one of {', '.join(_FORMS)}; got {record!r:.80}"
        )
    if not isinstance(value := record[forms[0]], kind := _FORMS[forms[0]]):
        raise ValueError(f"{place}: {forms[0]} must be a {kind.__name__}, got {value!r:.60}")
    try:
        own = replace(params, **_given(record, _SETTINGS))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from None
    return Job(place, record, own)


def _given(record: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """A table that is saved as JSON has null wherever a row gave no value."""
    return {key: record[key] for key in keys if record.get(key) is not None}


def check_results_path(path: Path, source: Path | None, overwrite: bool) -> None:
    check_output(path)
    if path.exists() and source is not None and path.samefile(source):
        raise ValueError(f"cannot write {path}: that would overwrite the prompts")
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} exists: choose another name, or pass --overwrite")


@contextmanager
def results_file(
    path: Path, jobs: list[Job], overwrite: bool
) -> Iterator[Callable[[RequestOutput], None]]:
    """Gives a function that writes a result. The file is not touched before the first."""
    with ExitStack() as stack:
        opened: list[IO[bytes]] = []

        def write(result: RequestOutput) -> None:
            outputs = [asdict(output) for output in result.outputs]
            line = {"index": result.index, "input": jobs[result.index].record, "outputs": outputs}
            data = (json.dumps(line) + "\n").encode()
            try:
                if not opened:
                    opened.append(stack.enter_context(path.open("wb" if overwrite else "xb", 0)))
                _write_whole(opened[0], data)
            except OSError as error:
                raise OSError(f"cannot write {path}: {error.strerror}") from None

        yield write


def _write_whole(file: IO[bytes], data: bytes) -> None:
    """A full disk or Ctrl-C leaves no part of a line behind."""
    start, written = file.tell() if file.seekable() else 0, 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except BaseException:
        with suppress(OSError):  # a pipe cannot take it back
            if file.tell() < start + len(data):
                file.truncate(start)
        raise
