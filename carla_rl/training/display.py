"""Progress for people: a live line on a terminal, plain lines when piped."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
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
        self._lock = threading.Lock()  # a server's restart is reported from another thread
        self._wants_bar = False
        self._live: Progress | None = None

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """Shows a progress bar within the block, if stdout is a terminal."""
        self._wants_bar = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        try:
            self._start_or_stop_bar()
            yield
        finally:
            self._wants_bar = False
            self._start_or_stop_bar()

    def _start_or_stop_bar(self) -> None:
        """There is no bar while the run is a background job, because it would be drawn over the shell's prompt."""
        with self._lock, _ignore_closed_stdout():
            in_background = _is_background_job()
            shows_bar = self._wants_bar and not in_background
            if shows_bar and self._live is None:
                self._live = _make_bar()
                self._live.start()
                self._live.console.show_cursor()  # a run that is suspended or killed could not give it back
            elif not shows_bar and self._live is not None:
                live = self._live
                self._live = None
                live.console.quiet = in_background  # the line that it would erase is now the shell's
                live.stop()

    def say(self, message: str) -> None:
        self._start_or_stop_bar()
        with self._lock, _ignore_closed_stdout():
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
        if self._wants_bar:
            self._start_or_stop_bar()
            with self._lock, _ignore_closed_stdout():
                if self._live is not None:
                    self._live.update(self._live.task_ids[0], completed=progress, description=line, refresh=True)
        elif row["step"] and progress < 1 and time.monotonic() > self._printed_at + PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(f"[{progress:4.0%}] {line}")


def _make_bar() -> Progress:
    columns = [BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}", markup=False)]
    bar = Progress(*columns, console=Console(highlight=False), transient=True, auto_refresh=False)
    bar.add_task("starting", total=1.0)
    return bar


def _is_background_job() -> bool:
    try:
        return os.tcgetpgrp(sys.stdout.fileno()) != os.getpgrp()
    except OSError:  # it is not this process's terminal
        return False


@contextlib.contextmanager
def _ignore_closed_stdout() -> Iterator[None]:
    """A closed pipe or terminal must not cost the run."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
