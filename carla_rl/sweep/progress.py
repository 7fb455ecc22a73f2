"""A sweep's progress: a live line for each run on a terminal, plain lines when piped."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from carla_rl.errors import CarlaRLError
from carla_rl.sweep.job import TRAIN, Job
from carla_rl.training.display import format_duration

LIVE_SECONDS = 1.0  # between updates
PLAIN_SECONDS = 30.0


class Progress:
    """It starts no thread, which would make it unsafe to start a Job. A closed terminal or pipe ends nothing."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()
        self._shown_at = self._started_at
        self._live: Live | None = None

    def say(self, message: str) -> None:
        self.close()
        with contextlib.suppress(OSError):
            print(message, flush=True)

    def show(self, jobs: Sequence[Job], done: int, failed: int, total: int) -> None:
        is_live = _owns_terminal()
        now = time.monotonic()
        if now < self._shown_at + (LIVE_SECONDS if is_live else PLAIN_SECONDS):
            return
        self._shown_at = now
        failures = f", {failed} failed" if failed else ""
        lines = [f"{done} of {total} runs done{failures}, after {format_duration(now - self._started_at)}"]
        lines += [f"  {job.run.label}: {_describe(job)}" for job in jobs]
        if not is_live:
            self.say("\n".join(lines))
            return
        with contextlib.suppress(OSError):
            if self._live is None:
                self._live = Live(console=Console(), auto_refresh=False, transient=True, redirect_stdout=False)
                self._live.start()
                self._live.console.show_cursor()  # a sweep that is suspended or killed could not give it back
            self._live.update(Text("\n".join(lines)), refresh=True)

    def close(self) -> None:
        live = self._live
        self._live = None
        if live is not None:
            live.console.quiet = not _owns_terminal()  # the lines that it would erase are now the shell's
            with contextlib.suppress(OSError):
                live.stop()


def _owns_terminal() -> bool:
    try:
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp() and os.environ.get("TERM") != "dumb"
    except (OSError, ValueError):
        return False


def _describe(job: Job) -> str:
    if job.command != TRAIN:
        return "testing"
    try:
        record = job.run.stored.read_record()
        config = job.run.stored.read_config()
    except CarlaRLError:
        return "starting"
    if record.get("status") != "running":
        return "finishing" if record.get("status") == "finished" else "starting"
    by_steps = record["steps"] / config["steps"] if "steps" in config else 0
    by_time = record["seconds"] / 60 / config["minutes"] if "minutes" in config else 0
    text = f"{min(max(by_steps, by_time), 1):.0%}, step {record['steps']:,}"
    return f"{text}, best validation return {record['best']['return_mean']:.1f}" if record.get("best") else text
