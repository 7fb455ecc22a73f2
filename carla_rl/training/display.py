"""Progress for people: a live line on a terminal or in a notebook, plain lines when piped."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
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
    def __init__(self, verbose: bool = True) -> None:
        """Unless `verbose`, only warnings are shown, on standard error."""
        self._verbose = verbose
        self.scores: Mapping[str, Any] = {}  # of the last evaluation
        self._recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=ESTIMATE_WINDOW)
        self._printed_at = 0.0
        self._lock = threading.Lock()  # a server's restart is reported from another thread
        self._wants_bar = False
        self._live: Progress | None = None
        self._notebook_line = ""  # the progress line that the next output overwrites

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """Shows a progress bar within the block, if stdout is a terminal."""
        in_main_thread = threading.current_thread() is threading.main_thread()  # the bar takes over sys.stdout
        self._wants_bar = self._verbose and in_main_thread and _is_terminal()
        try:
            self._start_or_stop_bar()
            yield
        finally:
            self._wants_bar = False
            self._start_or_stop_bar()
            self._rewrite_notebook_line("")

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

    def _rewrite_notebook_line(self, line: str) -> None:
        with self._lock, _ignore_closed_stdout():
            if line or self._notebook_line:
                print("\r" + line.ljust(len(self._notebook_line)), end="" if line else "\r", flush=True)
            self._notebook_line = line

    def say(self, message: str) -> None:
        if not self._verbose:
            if message.startswith("WARNING"):
                print(message, file=sys.stderr)
            return
        self._rewrite_notebook_line("")
        self._start_or_stop_bar()
        with self._lock, _ignore_closed_stdout():
            if self._live is not None:
                self._live.console.print(message, markup=False, soft_wrap=True)
            else:
                _print(message)

    def show(self, row: Mapping[str, Any], progress: float) -> None:
        """Shows a row of metrics.jsonl, at a `progress` from 0 to 1."""
        if not self._verbose:
            return
        if progress > 0:
            self._recent.append((row["seconds"], progress))
        if "steps_per_second" in row:
            parts = [f"step {row['step']:,}", f"{row['steps_per_second']:,.0f} steps/s"]
        else:  # an offline run
            parts = [f"update {row['step']:,}"]
        parts.append(f"{row['updates_per_second']:,.0f} updates/s")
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
        elif _in_notebook():
            self._rewrite_notebook_line(f"[{progress:4.0%}] {line}")
        elif row["step"] and progress < 1 and time.monotonic() > self._printed_at + PLAIN_LINE_SECONDS:
            self._printed_at = time.monotonic()
            self.say(f"[{progress:4.0%}] {line}")


def _print(message: str) -> None:
    try:
        print(message, flush=True)
    except UnicodeEncodeError:
        print(message.encode("ascii", "backslashreplace").decode(), flush=True)


def _is_terminal() -> bool:
    try:
        return sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not _in_notebook()
    except (AttributeError, ValueError):  # there is no such stream, or it is closed
        return False


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def _make_bar() -> Progress:
    columns = [BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}", markup=False)]
    bar = Progress(*columns, console=Console(highlight=False), transient=True, auto_refresh=False)
    bar.add_task("starting", total=1.0)
    return bar


def _is_background_job() -> bool:
    try:
        return os.tcgetpgrp(sys.stdout.fileno()) != os.getpgrp()
    except (OSError, AttributeError, ValueError):  # it is not this process's terminal
        return False


@contextlib.contextmanager
def _ignore_closed_stdout() -> Iterator[None]:
    """A closed pipe or terminal must not cost the run."""
    try:
        yield
    except ValueError:  # the caller has closed it
        pass
    except OSError:
        with contextlib.suppress(OSError, AttributeError), Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
