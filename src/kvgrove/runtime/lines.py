"""The lines of a text or JSON Lines file, whatever its BOM, line ends and blank lines."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

DASH = Path("-")  # standard input or output
MAX_FILE_BYTES = 2**30
MAX_LINE_CHARS = 2**25


def input_name(path: Path) -> str:
    return "standard input" if path == DASH else str(path)


def read_bytes(path: Path) -> bytes:
    """A file that is too large is refused unread, and a pipe as soon as it passes the limit."""
    data, size = io.BytesIO(), 0 if path == DASH else path.stat().st_size
    with nullcontext(sys.stdin.buffer) if path == DASH else path.open("rb") as file:
        while max(size, data.tell()) <= MAX_FILE_BYTES:
            if not data.write(file.read(2**20)):
                return data.getvalue()
    raise ValueError(f"{input_name(path)} is over the limit of {MAX_FILE_BYTES:,} bytes")


def decode(name: str, data: bytes) -> str:
    """The text, with a line feed for each line end."""
    encoding = json.detect_encoding(data)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {number}: not UTF-8 text ({error.reason}); unpack or save it as UTF-8"
        ) from None


def split_lines(name: str, text: str) -> Iterator[str]:
    """Every line, with its line feed. Unicode's other line breaks are part of a line."""
    start, number = 0, 1
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        if end - start > MAX_LINE_CHARS:
            raise ValueError(
                f"{name}, line {number}: it is over the limit of {MAX_LINE_CHARS:,} characters"
            )
        yield text[start:end]
        start, number = end, number + 1


def filled_lines(name: str, text: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place: the file's name and the line's number."""
    for number, line in enumerate(split_lines(name, text), 1):
        if not line.isspace():
            yield f"{name}, line {number}", line.removesuffix("\n")


def read_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file, after its place."""
    name = input_name(path)
    for place, line in filled_lines(name, decode(name, read_bytes(path))):
        yield place, _parse_object(place, line)


def _parse_object(place: str, line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise ValueError(
            f"{place}: not JSON ({problem}); each line must be one object, got {line!r:.40}"
        ) from None
    except (ValueError, RecursionError) as error:  # too many digits, or too deeply nested
        raise ValueError(f"{place}: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{place}: expected a JSON object, got {type(fields).__name__}")
    return fields
