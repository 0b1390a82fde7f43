"""Showing how far a call is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(wanted: bool | Callable[[int, int], object], total: int) -> Iterator[Callable[[int], object]]:
    """Gives a function that takes the number of samples that are done."""
    if callable(wanted):
        yield lambda done: wanted(done, total)
    elif wanted:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        # The trainer's other threads keep their own streams.
        with Progress(
            *columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False
        ) as bar:
            task = bar.add_task("Generating", total=total)
            yield lambda done: bar.update(task, completed=done)
    else:
        yield lambda _: None
