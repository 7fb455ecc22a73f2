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

PLAIN_LINE_SECONDS = 10.0  # between progress lines when piped
ESTIMATE_WINDOW = 15  # reports that the remaining time is estimated from


def format_duration(seconds: float) -> str:
    """As 2:05 or 1:02:05."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}:{minutes:02d}:{whole_seconds:02d}"
    return f"{minutes}:{whole_seconds:02d}"


class Display:
    def __init__(self) -> None:
        self.scores: Mapping[str, Any] = {}  # of the last evaluation
        self._recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=ESTIMATE_WINDOW)
        self._printed_at = 0.0
        self._live: Progress | None = None

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """Shows a progress bar within the block, if stdout is a terminal."""
        if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            columns = [BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}", markup=False)]
            self._live = Progress(*columns, console=Console(highlight=False), transient=True, auto_refresh=False)
            self._live.add_task("starting", total=1.0)
            self._live.start()
        try:
            yield
        finally:
            live = self._live
            self._live = None
            if live is not None:
                with _ignore_closed_stdout():
                    live.stop()

    def say(self, message: str) -> None:
        with _ignore_closed_stdout():
            if self._live is not None:
                self._live.console.print(message, markup=False, soft_wrap=True)
            else:
                print(message, flush=True)

    def show(self, row: Mapping[str, Any], progress: float) -> None:
        """Shows a row of metrics.jsonl, at a `progress` from 0 to 1."""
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
        if self._recent:
            earlier_seconds, earlier_progress = self._recent[0]
            if earlier_progress < progress < 1:
                seconds_left = (1 - progress) * (row["seconds"] - earlier_seconds) / (progress - earlier_progress)
                parts.append(f"{format_duration(seconds_left)} left")
        line = ", ".join(parts)
        if self._live is not None:
            with _ignore_closed_stdout():
                self._live.update(self._live.task_ids[0], completed=progress, description=line, refresh=True)
        elif row["step"] and progress < 1 and time.monotonic() > self._printed_at + PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(f"[{progress:4.0%}] {line}")


@contextlib.contextmanager
def _ignore_closed_stdout() -> Iterator[None]:
    """A closed pipe or terminal must not cost the run."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
