"""Progress for people: a live line on a terminal, plain lines when piped."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

PLAIN_SECONDS = 10.0


def clock(seconds: float) -> str:
    hours, rest = divmod(round(seconds), 3600)
    return f"{hours}:{rest // 60:02d}:{rest % 60:02d}" if hours else f"{rest // 60}:{rest % 60:02d}"


class Display:
    def __init__(self) -> None:
        self.scores: Mapping[str, Any] = {}  # of the last evaluation
        self._recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=15)
        self._printed = 0.0
        self._live: Progress | None = None

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            columns = BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
            self._live = Progress(*columns, console=Console(highlight=False), transient=True, auto_refresh=False)
            self._live.add_task("starting", total=1.0)
            self._live.start()
        try:
            yield
        finally:
            live = self._live
            self._live = None
            if live is not None:
                with _outliving_the_terminal():
                    live.stop()

    def say(self, message: str) -> None:
        with _outliving_the_terminal():
            if self._live is not None:
                self._live.console.print(message, markup=False, soft_wrap=True)
            else:
                print(message, flush=True)

    def show(self, row: Mapping[str, Any], progress: float) -> None:
        if progress > 0:
            self._recent.append((row["seconds"], progress))
        parts = [
            f"step {row['step']:,}",
            f"{row['steps_per_second']:,.0f} steps/s",
            f"{row['updates_per_second']:,.0f} updates/s",
        ]
        if self.scores.get("success_rate") is not None:
            parts.append(f"success {self.scores['success_rate']:.0%}")
        elif self.scores:
            parts.append(f"return {self.scores['return_mean']:.1f}")
        if self._recent and self._recent[0][1] < progress < 1:
            then, progress_then = self._recent[0]
            parts.append(f"{clock((1 - progress) * (row['seconds'] - then) / (progress - progress_then))} left")
        if self._live is not None:
            with _outliving_the_terminal():
                self._live.update(
                    self._live.task_ids[0], completed=progress, description=", ".join(parts), refresh=True
                )
        elif row["step"] and progress < 1 and time.monotonic() > self._printed + PLAIN_SECONDS:
            self._printed = time.monotonic()
            self.say(f"[{progress:4.0%}] {', '.join(parts)}")


@contextlib.contextmanager
def _outliving_the_terminal() -> Iterator[None]:
    """A closed pipe or terminal must not cost the run."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
