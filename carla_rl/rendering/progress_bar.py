"""A command's progress on standard error: a bar on a terminal, and plain lines when piped."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TextColumn

PLAIN_LINE_SECONDS = 10.0


class ProgressBar:
    def __init__(self, time_column: ProgressColumn, is_quiet: bool = False) -> None:
        self._time_column = time_column
        self._is_quiet = is_quiet
        self._printed_at = time.monotonic()
        self._bar: Progress | None = None

    @contextlib.contextmanager
    def _drawn(self, fraction: float, count: str) -> Iterator[None]:
        """The arguments are of what was done before the start."""
        console = Console(stderr=True)
        if self._is_quiet or not sys.stderr.isatty() or console.is_dumb_terminal:
            yield
            return
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), self._time_column
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as self._bar:
            console.show_cursor()  # a process that is killed could not give it back
            self._bar.add_task(count, total=1000, completed=round(1000 * fraction))
            yield

    def say(self, message: str) -> None:
        if not self._is_quiet:
            print(message, file=sys.stderr, flush=True)

    def _draw(self, fraction: float, count: str) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=1000 * fraction, description=count)
        elif time.monotonic() > self._printed_at + PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(f"{fraction:4.0%}  {count}")
