"""The rows of a prompt file, in each of its formats."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from kvgrove.runtime import lines
from kvgrove.runtime.extras import require

MAX_ROWS = 2_000_000


class Format(StrEnum):
    text = "text"
    json = "json"
    jsonl = "jsonl"
    csv = "csv"
    tsv = "tsv"
    parquet = "parquet"


class Row(NamedTuple):
    place: str  # where the user can find it
    record: dict[str, Any]
    format: Format

    @property
    def has_cells(self) -> bool:
        """Whether every value is text, whatever it stands for."""
        return self.format in (Format.csv, Format.tsv)


Records = Iterator[tuple[str, dict[str, Any]]]  # each after its place

_SUFFIXES = {f".{each}": each for each in Format if each != "text"} | {".ndjson": Format.jsonl}
_JSON_START = re.compile(r'[\s\[]*\{\s*"|\s*\[\s*["\]]')
_JSON_ROW = re.compile(r"""\s*(\{.*)?["'](prompt|messages)["']\s*:""")
_PROMPT_COLUMN = re.compile(r'(?i)^"?prompt"?[,;\t]\S|[,;\t]"?prompt"?([,;\t]|$)')
_FILLED = re.compile(r"\S")
_COLUMN_NAME = re.compile(r"([a-z_][a-z0-9_.-]*( [\w()#%/-]+){0,3})?")
_PROSE = re.compile(r"[.?!:](\s|$)|[^\t]{40}")
_EXCEL_SEPARATOR = re.compile(r"sep=(.)\n")
_NO_SEPARATOR = "\x1f"


def read_rows(path: Path, format: Format | None = None, field: str | None = None) -> list[Row]:
    """By default the suffix tells the format, or else the content. `field` holds the prompt."""
    name, data = lines.input_name(path), lines.read_bytes(path)
    format = format or _SUFFIXES.get(path.suffix.lower())
    if format == Format.parquet or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        format, records = Format.parquet, _parquet_records(name, data)
    else:
        text = lines.decode(name, data)
        format = format or _format_of(name, text, field)
        if _fewest_rows(text, format) > MAX_ROWS:
            raise _too_many(name)
        records = _READERS[format](name, text)
    if len(found := list(islice(records, MAX_ROWS + 1))) > MAX_ROWS:
        raise _too_many(name)
    if not found:
        raise ValueError(f"{name} holds no prompts")
    return [Row(place, record, format) for place, record in found]


def _too_many(name: str) -> ValueError:
    return ValueError(f"{name} is over the limit of {MAX_ROWS:,} prompts")


def _fewest_rows(text: str, format: Format) -> int:
    """A count that needs no parsing, to refuse a long file at once."""
    if format == Format.text:
        return sum(1 for _ in islice(re.finditer(r"\n *\S", text), MAX_ROWS + 1))
    return text.count('\n{"') if format in (Format.json, Format.jsonl) else 0


def _format_of(name: str, text: str, field: str | None) -> Format:
    """Rows beneath a title or a comment are still rows, so that they are not run as text."""
    top = [line for _, line in islice(lines.filled_lines(name, text), 8)] or [""]
    if _JSON_START.match(text) or any(map(_JSON_ROW.match, top)):
        return Format.text if _is_json_then_prose(top[0]) else Format.json
    separator = _separator(text)
    names = [cell.strip('"').lower() for cell in top[0].split(separator)]
    are_names = all(map(_COLUMN_NAME.fullmatch, names)) and separator in "".join(top[1:2])
    has_prompt = "prompt" in map(str.strip, names) or any(map(_PROMPT_COLUMN.search, top))
    is_tabbed = len(top) > 1 and _is_tabbed(top) and not _PROSE.search(top[0])
    is_table = field or are_names or is_tabbed or has_prompt or _EXCEL_SEPARATOR.match(text)
    return Format.csv if is_table else Format.text


def _is_tabbed(rows: Iterable[str]) -> bool:
    counts = {row.count("\t") for row in rows}
    return len(counts) == 1 and 0 not in counts


def _is_json_then_prose(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        _, end = json.JSONDecoder().raw_decode(line := line.strip())
        return line[end:].lstrip(", ")[:1] not in "{["
    return False


def _text_records(name: str, text: str) -> Records:
    return ((place, {"prompt": line}) for place, line in lines.filled_lines(name, text))


def _json_records(name: str, text: str) -> Records:
    """Values one after another, on a line each or indented, or one array of them."""
    decoder, number, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _FILLED.search(text, end):
        is_first = not end
        number, start = number + text.count("\n", start, found.start()), found.start()
        place = f"{name}, line {number}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{place}: not JSON ({error}); for a prompt on each line, pass --input-format text"
            ) from None
        is_alone = is_first and not _FILLED.search(text, end)
        value = _rows_of_a_frame(value) if is_alone else value
        if is_alone and isinstance(value, list) and not _is_one_prompt(value):
            yield from ((f"{name}, item {n}", _record(item)) for n, item in enumerate(value, 1))
        else:
            yield place, _record(value)


def _rows_of_a_frame(value: Any) -> Any:
    """By default pandas writes an object for each column, with the rows' numbers as its keys."""
    columns = value.values() if isinstance(value, dict) else ()
    if not columns or not all(
        isinstance(each, dict) and "".join(each).isdigit() for each in columns
    ):
        return value
    numbers = dict.fromkeys(chain.from_iterable(columns))
    return [{key: column.get(number) for key, column in value.items()} for number in numbers]


def _is_one_prompt(values: list[Any]) -> bool:
    """Whether they are messages or token ids, rather than rows."""
    if values and all(type(each) is int for each in values):
        return True
    are_dicts = bool(values) and all(isinstance(each, dict) for each in values)
    return are_dicts and all("role" in each for each in values) and "content" in values[0]


def _record(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"prompt": value}


def _separator(text: str) -> str:
    """The commonest in the header, which has no prose to mislead. One column needs none."""
    return max(_NO_SEPARATOR + "\t;,", key=_bare_header(text).count)


def _bare_header(text: str) -> str:
    """The first line, less what it has in quotes."""
    return re.sub('"[^"]*"', "", text[:10_000].lstrip("\n").partition("\n")[0])


def _table_records(name: str, text: str) -> Records:
    header: list[str] = []
    for place, cells in _table_cells(name, text):
        if not header:
            header = [cell.strip() for cell in cells]
            if twice := [key for key, count in Counter(header).items() if key and count > 1]:
                raise ValueError(f"{place}: the header has {twice[0]!r} twice")
        elif len(header) > 1 and [cell.lstrip("\ufeff").strip() for cell in cells] == header:
            continue  # where two files were joined. A lone word may be a prompt.
        elif "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"{place}: it has {len(cells)} cells, and the header {header!r:.80} has "
                f"{len(header)}; a cell that holds the separator needs quotes"
            )
        else:
            pairs = enumerate(zip_longest(header, cells, fillvalue=""), 1)
            yield place, {key or f"column {n}": cell for n, (key, cell) in pairs if key or cell}


def _table_cells(name: str, text: str) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not empty, after its place."""
    if stated := _EXCEL_SEPARATOR.match(text):
        text = text[stated.end() - 1 :]
    separator = stated[1] if stated else _separator(text)
    is_tabbed = separator == "\t" and _is_tabbed(line for _, line in lines.filled_lines(name, text))
    try:
        rows = list(islice(_read_csv(name, text, separator, csv.QUOTE_MINIMAL), MAX_ROWS + 2))
    except ValueError:
        if not is_tabbed:
            raise
        return _read_csv(name, text, separator, csv.QUOTE_NONE)  # as many programs write TSV
    for place, cells in rows if is_tabbed else ():
        if any(re.search(r"\n\S", cell) for cell in cells):
            raise ValueError(
                f"{place}: its quote may open a cell of several lines, or be part of the text; "
                f"save the table as CSV"
            )
    return iter(rows)


def _read_csv(
    name: str, text: str, separator: str, quoting: Any
) -> Iterator[tuple[str, list[str]]]:
    style = {"skipinitialspace": f"{separator} " in _bare_header(text), "quoting": quoting}
    reader = csv.reader(lines.split_lines(name, text), delimiter=separator, strict=True, **style)
    usual_limit, number = csv.field_size_limit(lines.MAX_LINE_CHARS), 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{name}, line {number}", cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{name}, line {number}: its quotes do not pair up ({error})") from None
    finally:
        csv.field_size_limit(usual_limit)


def _parquet_records(name: str, data: bytes) -> Records:
    require("pyarrow", "Parquet")
    import pyarrow.parquet

    batches, size = [], 0
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        if file.metadata.num_rows > MAX_ROWS:
            raise _too_many(name)
        for batch in file.iter_batches(batch_size=256):
            if (size := size + batch.nbytes) > lines.MAX_FILE_BYTES:
                raise ValueError(f"{name} unpacks past the limit of {lines.MAX_FILE_BYTES:,} bytes")
            # Python's own dates have no nanoseconds.
            fine = [each for each in batch.schema if getattr(each.type, "unit", None) == "ns"]
            texts = [
                each.with_type(pyarrow.string()) if each in fine else each for each in batch.schema
            ]
            batches.append(batch.cast(pyarrow.schema(texts)) if fine else batch)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{name} cannot be read as Parquet: {error}") from None
    records = (record for batch in batches for record in batch.to_pylist(maps_as_pydicts="lossy"))
    return ((f"{name}, row {number}", record) for number, record in enumerate(records, 1))


_READERS = {
    Format.text: _text_records,
    Format.json: _json_records,
    Format.jsonl: _json_records,
    Format.csv: _table_records,
    Format.tsv: _table_records,
}
