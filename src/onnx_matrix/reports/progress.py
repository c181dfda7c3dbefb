"""Progress reporting: a bar on a terminal, and periodic lines elsewhere."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from onnx_matrix.records.result import Result
from onnx_matrix.system.text import format_count, print_notice

_LINE_INTERVAL_SECONDS = 15


@contextmanager
def track_progress(backend: str, total: int) -> Iterator[Callable[[Result], None]]:
    """Show the progress of `total` cases on `backend`. Yield a callback for each result."""
    completed = unexpected_count = 0
    with _open_progress(backend, total, "case") as show_progress:

        def advance(result: Result) -> None:
            """Count `result`, and update the display."""
            nonlocal completed, unexpected_count
            completed, unexpected_count = completed + 1, unexpected_count + result.surprise
            show_progress(completed, f"{unexpected_count:,} unexpected" if unexpected_count else "")

        yield advance


def _open_progress(
    title: str, total: int, unit: str
) -> AbstractContextManager[Callable[[int, str], None]]:
    """Return a progress bar on a terminal, and otherwise a log."""
    if sys.stderr.isatty():
        return _open_progress_bar(title, total)
    return _open_progress_log(title, total, unit)


@contextmanager
def _open_progress_log(title: str, total: int, unit: str) -> Iterator[Callable[[int, str], None]]:
    """Yield a function of the completed count and a note, which prints them at intervals."""
    last_line_time = time.monotonic()

    def log_progress(completed: int, note: str) -> None:
        """Print the progress, unless the last line was printed too recently."""
        nonlocal last_line_time
        if time.monotonic() - last_line_time > _LINE_INTERVAL_SECONDS:
            last_line_time = time.monotonic()
            print_notice(f"{title}: {completed:,} of {total:,}{note and ', '}{note}")

    print_notice(f"{title}: running {format_count(total, unit)}")
    yield log_progress


@contextmanager
def _open_progress_bar(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function of the completed count and a note, which updates a progress bar."""
    # rich is slow to import, and only a terminal needs it.
    from rich import progress as rich
    from rich.console import Console

    with rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeElapsedColumn(),
        rich.TextColumn("{task.fields[note]}", style="red"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=5,
    ) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda completed, note: bar.update(task, completed=completed, note=note)


@contextmanager
def track_timed_progress(title: str, seconds: float) -> Iterator[Callable[[str], None]]:
    """Show the progress of work that lasts `seconds`. Yield a callback that takes a note."""
    start_time, total = time.monotonic(), math.ceil(seconds)
    with _open_progress(title, total, "second") as show_progress:
        yield lambda note: show_progress(min(total, int(time.monotonic() - start_time)), note)
