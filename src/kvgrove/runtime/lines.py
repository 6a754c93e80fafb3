"""The lines of a text or JSON Lines file, whatever its BOM, line ends and blank lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LINE_END = re.compile(r"\r\n?|\n")


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place: the file's name and the line's number."""
    data = path.read_bytes()
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(error.object[: error.start].decode(encoding)))
        raise ValueError(f"{path}, line {number}: not UTF-8 text ({error.reason})") from None
    for number, line in enumerate(_LINE_END.split(text), 1):
        if line.strip():
            yield f"{path}, line {number}", line


def parse_object(place: str, line: str) -> dict[str, Any]:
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
