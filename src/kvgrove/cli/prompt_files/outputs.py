"""The JSON Lines of results: written as they finish, and read back to resume a run."""

import base64
import json
import math
import os
import sys
from codecs import BOM_UTF8
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from kvgrove.bench.report import is_stdout, is_stream
from kvgrove.cli.prompt_files.jobs import Job
from kvgrove.engine.outputs import Logprob, RequestOutput, ScoreOutput

Result = RequestOutput | ScoreOutput

_LINE_START = b'{"index": '
_LOWEST = -3.4028234663852886e38  # of float32, for a log-probability of minus infinity


class OutputFile:
    """The file is not touched before the first result, or `finish`.

    Attributes:
        done: the indices of the jobs that have their line.
    """

    def __init__(self, path: Path, jobs: Sequence[Job], overwrite: bool, resume: bool) -> None:
        self.path, self.done = path, set[int]()
        self.can_resume = not is_stream(path)
        self._mode = "wb" if overwrite or not self.can_resume else "xb"
        self._file: IO[bytes] | None = None
        self._read_bytes, self._kept_bytes, self._lacks_newline = 0, 0, False
        if resume and not self.can_resume:
            raise ValueError(f"--resume reads --output, which must then be a file; got {path}")
        if resume:
            self._mode = "ab"
            if path.exists():
                self._read_back(jobs)
        elif self._mode == "xb" and os.path.lexists(path):
            raise ValueError(
                f"{path} exists: pass --resume to keep its results and add those that it lacks, "
                f"or choose another name (--overwrite discards them)"
            )

    def write(self, job: Job, result: Result) -> None:
        found = _samples(result) if isinstance(result, RequestOutput) else _scores(job, result)
        line = {"index": job.index, "input": _as_json(job.row.record), **_finite(found)}
        try:
            self._append(job.index, (json.dumps(line, allow_nan=False) + "\n").encode())
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror}") from None

    def finish(self) -> None:
        """A file that had all its results may still end in a torn line."""
        self._open()

    def close(self) -> None:
        if self._file is not None and not is_stdout(self.path):
            self._file.close()

    def _open(self) -> IO[bytes]:
        if self._file is None:
            self._file = (
                sys.stdout.buffer if is_stdout(self.path) else self.path.open(self._mode, 0)
            )
            if self._mode == "ab":
                self._check_alone(self._file, self._read_bytes)
                self._file.seek(self._file.truncate(self._kept_bytes))
                self._file.write(b"\n" * self._lacks_newline)
        elif self.can_resume:
            self._check_alone(self._file, self._file.tell())
        return self._file

    def _check_alone(self, file: IO[bytes], known_bytes: int) -> None:
        """A job that is started twice would cut off the other run's lines, and double the rest."""
        if os.fstat(file.fileno()).st_size > known_bytes:
            raise ValueError(f"cannot write {self.path}: another program is writing to it")

    def _append(self, index: int, data: bytes) -> None:
        """A full disk or Ctrl-C leaves no part of a line behind, and no line uncounted."""
        file = self._open()
        start, written = file.tell() if self.can_resume else 0, 0
        try:
            while written < len(data):
                written += file.write(data[written:])
            file.flush()
            self.done.add(index)
        except BaseException:
            if self.can_resume and file.tell() == start + len(data):
                self.done.add(index)
            elif self.can_resume:
                with suppress(OSError):
                    file.truncate(start)
            raise

    def _read_back(self, jobs: Sequence[Job]) -> None:
        """One line at a time, so that results of any size open."""
        with self.path.open("rb") as file:
            place, self._read_bytes = f"cannot resume {self.path}", os.fstat(file.fileno()).st_size
            if file.peek().lstrip(BOM_UTF8 + b" \r\n")[:1] not in b"{":  # its line may have no end
                raise ValueError(f"{place}: it holds no results of kvgrove")
            for number, data in enumerate(file, 1):
                if not data.isspace():
                    line = _parse(data)
                    if line is None and _is_torn(data) and not file.read(2**16).strip():
                        return
                    self.done.add(_index_of(f"{place}, line {number}", line, jobs))
                self._kept_bytes += len(data)
                self._lacks_newline = not data.endswith(b"\n")


def _samples(result: RequestOutput) -> dict[str, Any]:
    outputs = [vars(each) | {"token_logprobs": each.token_logprobs} for each in result.outputs]
    return {"outputs": outputs, "prompt_logprobs": result.prompt_logprobs}


def _scores(job: Job, result: ScoreOutput) -> dict[str, Any]:
    """The prompt's tokens are left out, which every continuation would repeat."""
    outputs = [
        {"index": each.index, "continuation": _as_json(given)}
        | {key: value for key, value in vars(each).items() if key != "prompt_token_ids"}
        for given, each in zip(job.continuations, result.outputs, strict=True)
    ]
    return {"outputs": outputs}


def _finite(value: Any) -> Any:
    """A result in JSON's types. Minus infinity stays a number, so that it sorts."""
    if isinstance(value, Logprob):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    if isinstance(value, float):
        return None if math.isnan(value) else max(value, _LOWEST)
    return value


def _parse(data: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(data)
    return None


def _is_torn(data: bytes) -> bool:
    """A machine that loses power can leave zeros where the rest should be."""
    return _LINE_START.startswith(data.rstrip(b"\0\r\n")[: len(_LINE_START)])


def _index_of(place: str, line: Any, jobs: Sequence[Job]) -> int:
    """The index of the job that a line answers."""
    match line:
        case {"index": int(index), "input": record, "outputs": list(outputs)}:
            if not 0 <= index < len(jobs) or _as_json(record) != _as_json(jobs[index].row.record):
                raise ValueError(
                    f"{place}: it belongs to another input, whose prompt {index} is {record!r:.80}"
                )
            if problem := _mismatch(jobs[index], outputs):
                raise ValueError(f"{place}: {problem}")
            return index
    raise ValueError(f"{place}: it is not a result of kvgrove")


def _mismatch(job: Job, outputs: list[Any]) -> str | None:
    """Why a line with the job's row is still not its result."""
    objects = [each for each in outputs if isinstance(each, dict)]
    scored = [each["continuation"] for each in objects if "continuation" in each]
    if bool(scored) != bool(job.continuations):
        return f"it is a result of kvgrove {'score' if scored else 'generate'}"
    if scored != _as_json(job.continuations):
        return "it has other continuations; pass the same --continuation-field"
    if not scored and len(outputs) != job.params.n:
        return (
            f"it has n = {len(outputs)}, and this run has {job.params.n}; pass that -n, "
            f"or --own-key for a key of the row that was not a setting then"
        )
    return None


def _as_json(value: Any) -> Any:
    """Parquet has bytes, dates and decimals, and JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isinf(value):
        return None if math.isnan(value) else value
    return value if isinstance(value, str | int | None) else str(value)
