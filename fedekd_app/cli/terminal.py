"""Showing progress."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedekd_app.deploy import Show
from fedekd_app.federation.notices import Event


@contextmanager
def progress() -> Iterator[Show]:
    """Prints every notice, and on a terminal keeps a bar under them."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2
    ) as bar:
        task = bar.add_task("starting", total=None)

        def show(notice: str) -> None:
            console.print(notice)
            if isinstance(notice, Event) and notice.progress:
                bar.update(task, description="done", completed=notice.progress[0], total=notice.progress[1])

        yield show
