"""Progress and warnings on standard error: a bar on a terminal, and plain lines when piped."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

PLAIN_LINE_SECONDS = 10.0


class ProgressDisplay:
    def __init__(self, total: int) -> None:
        self.warnings: list[str] = []
        self._total = total
        self._printed_at = time.monotonic()
        self._bar: Progress | None = None

    @contextlib.contextmanager
    def live(self, done: int) -> Iterator[None]:
        """`done` is the number of steps that were there at the start."""
        console = Console(stderr=True)
        if not sys.stderr.isatty() or console.is_dumb_terminal:
            yield
            return
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as self._bar:
            console.show_cursor()  # a process that is killed could not give it back
            self._bar.add_task("", total=self._total, completed=done)
            yield

    def say(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        """Each only once."""
        if message not in self.warnings:
            self.warnings.append(message)
            self.say(f"WARNING: {message}")

    def show(self, steps: int) -> None:
        steps = min(steps, self._total)
        count = f"{steps:,} of {self._total:,} steps"
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=steps, description=count)
        elif time.monotonic() > self._printed_at + PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(f"{steps / self._total:4.0%}  {count}")
