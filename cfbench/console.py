"""Notes, warnings and progress bars. All go to standard error."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_INTERVAL_SECONDS = 60
# Control characters and direction overrides: with them a text could move the cursor or reorder a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: str) -> str:
    """The text at the same length, safe to show in a terminal."""
    return _CONTROL.sub("\ufffd", text)


def note(message: str, style: str = "") -> None:
    stderr.print(printable(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    note(f"Warning: {message}", style="yellow")


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields `advance(count)`. A terminal gets a bar; a log file gets a line a minute."""
    description = printable(description)
    started = logged = time.monotonic()
    done = 0
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()]
    # One advance can take minutes on a CPU, far beyond the 30 seconds over which Rich estimates speed.
    bar = Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal, speed_estimate_period=3600)
    task = bar.add_task(description, total=total)

    def advance(count: int) -> None:
        nonlocal done, logged
        done += count
        bar.advance(task, count)
        now = time.monotonic()
        if bar.disable and 0 < done < total and now - logged > LOG_INTERVAL_SECONDS:
            logged = now
            note(f"{description}: {done}/{total}, {duration((now - started) * (total - done) / done)} left", "dim")

    with bar:
        advance(0)
        yield advance
    note(f"{description}: done in {duration(time.monotonic() - started)}", "dim")


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
