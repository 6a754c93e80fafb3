"""Tables, progress and errors on a terminal. Text from users is shown as text, never obeyed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

T = TypeVar("T")

_UNWRAPPED_WIDTH = 400


def printable(text: str) -> str:
    """`text` with its control characters spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, and that leaves lines whole when they go to a file."""
    screen = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = _UNWRAPPED_WIDTH
    return screen


def say(text: str, *, stderr: bool = False) -> None:
    screen = console(stderr=stderr)
    encodable = printable(text).encode(screen.encoding, "backslashreplace")
    screen.print(encodable.decode(screen.encoding), soft_wrap=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose first column is a label and whose others are figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate behind a progress bar, which appears only on a terminal."""
    screen = console(stderr=True)
    yield from track(
        items, description, total, console=screen, transient=True, disable=not screen.is_terminal
    )
