"""The progress bar of a call."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def progress_bar(prompts: int, wanted: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the prompts finished and the tokens generated so far."""
    screen = Console(stderr=True)
    if not (wanted and (screen.is_terminal or screen.is_jupyter)):
        yield lambda finished, tokens: None
        return
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=screen,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=Console().is_terminal,  # or it would take what is meant for a file
    ) as bar:
        task, start = bar.add_task("prompts", total=prompts), time.perf_counter()

        def show(finished: int, tokens: int) -> None:
            rate = tokens / (time.perf_counter() - start)
            description = f"prompts, {tokens:,} tokens, {rate:,.0f} a second"
            bar.update(task, completed=finished, description=description)

        yield show
