"""Results as files: JSON, CSV and plots, each written whole or not at all."""

import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvgrove.runtime.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = Mapping[str, Any]

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_output(path: Path | None) -> None:
    """Refuse a path that cannot be written, before time is spent on what would go there."""
    if path is None:
        return
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: the folder {path.parent} is read-only")


def check_spares_trace(path: Path | None, trace: Path | None) -> None:
    """Refuse to write over the trace that is being read, or over a file of its folder."""
    if path and trace and path.resolve() in map(Path.resolve, (trace, *trace.glob("*.jsonl"))):
        raise ValueError(f"cannot write {path}: that would overwrite the trace")


def check_plot_output(path: Path | None) -> None:
    """As `check_output`, for a plot."""
    if path is None:
        return
    require("matplotlib", "a plot")
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"a plot's name must end in {', '.join(_PLOT_SUFFIXES)}, got {path}")
    check_output(path)


def write_json(path: Path, document: object) -> None:
    _replace(path, (json.dumps(document, indent=2, allow_nan=False) + "\n").encode())


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    """Write rows that have the same keys. A spreadsheet shows their text and never runs it."""
    text = io.StringIO()
    writer = csv.DictWriter(text, fieldnames=list(rows[0]))
    writer.writeheader()
    writer.writerows({key: _defuse(value) for key, value in row.items()} for row in rows)
    _replace(path, text.getvalue().encode(errors="backslashreplace"))


def write_plot(path: Path, figure: "Figure") -> None:
    """The same figure gives the same bytes. An SVG holds its text as text."""
    from matplotlib import rc_context

    image, kind = io.BytesIO(), path.suffix[1:].lower()
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    fonts = ["DejaVu Sans", "Helvetica", "Arial"]  # the first is measured, and is the widest
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvgrove", "font.sans-serif": fonts}):
        figure.savefig(image, format=kind, dpi=150, bbox_inches="tight", metadata=undated)
    _replace(path, image.getvalue())


def _defuse(value: object) -> object:
    if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")):
        return "'" + value
    return value


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
