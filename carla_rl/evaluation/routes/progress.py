"""An evaluation's progress on standard error: a bar on a terminal, and plain lines when piped."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

PLAIN_LINE_SECONDS = 10.0


class ProgressDisplay:
    """The fraction is of the metres to drive, so that it also moves while long routes are under way."""

    def __init__(self, drives: int, metres: float, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._drives = drives
        self._metres = metres
        self._finished_drives = 0
        self._finished_metres = 0.0
        self._fraction = 0.0
        self._printed_at = time.monotonic()
        self._bar: Progress | None = None

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        console = Console(stderr=True)
        if self._is_quiet or not sys.stderr.isatty() or console.is_dumb_terminal:
            yield
            return
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as self._bar:
            console.show_cursor()  # a process that is killed could not give it back
            self._bar.add_task("", total=1.0)
            self.show(0.0)
            yield

    def say(self, message: str) -> None:
        if not self._is_quiet:
            print(message, file=sys.stderr, flush=True)

    def add(self, metres: float) -> None:
        """Counts a finished drive on a route of that length."""
        self._finished_drives += 1
        self._finished_metres += metres

    def show(self, metres_underway: float) -> None:
        self._fraction = max(self._fraction, min((self._finished_metres + metres_underway) / self._metres, 1.0))
        count = f"{self._finished_drives:,} of {self._drives:,} drives finished"
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._fraction, description=count)
        elif time.monotonic() > self._printed_at + PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(f"{self._fraction:4.0%}  {count}")
