"""Results as files: JSON, CSV and plots, each written whole or not at all."""

import csv
import io
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvgrove.runtime.extras import require
from kvgrove.runtime.lines import DASH, input_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = Mapping[str, Any]

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def is_stdout(path: Path) -> bool:
    return path == DASH or str(path) in ("/dev/stdout", "/dev/fd/1")


def is_stream(path: Path) -> bool:
    """Standard output, a pipe or a device: it takes bytes, and cannot be replaced or read back."""
    return is_stdout(path) or (path.exists() and not path.is_file())


def check_output(*paths: Path | None, **reads: Iterable[Path]) -> None:
    """Refuse paths that cannot be written, before time is spent on what would go there.

    None may be another of them, or a file that the command reads, under any name. `reads` has
    those files, by what they are to the user: `trace=[...]`.
    """
    given = [path for path in paths if path is not None]
    for path in given:
        if not is_stdout(path):
            _check_writable(path)
    for path, other in combinations((path for path in given if not is_stream(path)), 2):
        if os.path.realpath(path) == os.path.realpath(other) or _file_id(path) & _file_id(other):
            raise ValueError(f"cannot write both {path} and {other}: they are one file")
    written = {each: path for path in given for each in _file_id(path, "/dev/stdout")}
    for what, sources in reads.items() if written else ():
        for source in sources:
            for each in _file_id(source, "/dev/stdin") & written.keys():
                raise ValueError(
                    f"cannot write {written[each]}: that would overwrite the {what} "
                    f"({input_name(source)}), which this command reads"
                )


def check_plot_output(path: Path | None) -> None:
    """What a plot needs, beyond `check_output`."""
    if path is None:
        return
    require("matplotlib", "a plot")
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"a plot's name must end in {', '.join(_PLOT_SUFFIXES)}, got {path}")


@contextmanager
def recording(path: Path | None, machine: Row, settings: Row) -> Iterator[dict[str, Any]]:
    """Figures to fill in. They are saved to `path` even if a later measurement fails."""
    figures: dict[str, Any] = {}
    try:
        yield figures
    finally:
        if path and figures:
            write_json(path, {"machine": machine, "settings": settings, "results": figures})


def write_json(path: Path, document: object) -> None:
    _write(path, (json.dumps(document, indent=2, allow_nan=False) + "\n").encode())


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    """Write rows that have the same keys. A spreadsheet shows their text and never runs it."""
    text = io.StringIO()
    writer = csv.DictWriter(text, fieldnames=list(rows[0]))
    writer.writeheader()
    writer.writerows({key: _defuse(value) for key, value in row.items()} for row in rows)
    _write(path, text.getvalue().encode(errors="backslashreplace"))


def write_plot(path: Path, figure: "Figure") -> None:
    """The same figure gives the same bytes. An SVG holds its text as text."""
    from matplotlib import rc_context

    image, kind = io.BytesIO(), path.suffix[1:].lower()
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    fonts = ["DejaVu Sans", "Helvetica", "Arial"]  # the first is measured, and is the widest
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvgrove", "font.sans-serif": fonts}):
        figure.savefig(image, format=kind, dpi=150, bbox_inches="tight", metadata=undated)
    _write(path, image.getvalue())


def _defuse(value: object) -> object:
    if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")):
        return "'" + value
    return value


def _check_writable(path: Path) -> None:
    folder = Path(os.path.realpath(path)).parent
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if path.exists():
        if not os.access(path, os.W_OK):
            raise ValueError(f"cannot write {path}: it is read-only")
    elif not folder.is_dir():
        missing = folder if path.is_symlink() else path.parent
        raise ValueError(f"cannot write {path}: the folder {missing} does not exist")
    elif not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}: the folder {folder} is read-only")


def _file_id(path: Path, dash: str = "") -> set[tuple[int, int]]:
    """What all the names of a plain file have in common. Anything else has nothing."""
    name = dash if path == DASH else path
    if not os.path.isfile(name):
        return set()
    status = os.stat(name)
    return {(status.st_dev, status.st_ino)}


def _write(path: Path, content: bytes) -> None:
    """A new file takes its place, unless that would cut off a pipe's reader or a hard link."""
    target = Path(os.path.realpath(path))
    if is_stdout(path):
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
    elif is_stream(path) or (
        path.exists() and (path.stat().st_nlink > 1 or not os.access(target.parent, os.W_OK))
    ):
        path.write_bytes(content)
    else:
        temporary = target.with_name(f".kvgrove.{os.getpid()}.tmp")
        try:
            temporary.write_bytes(content)
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
