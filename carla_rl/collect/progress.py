"""A collection's progress and warnings."""

from __future__ import annotations

import contextlib

from rich.progress import TimeRemainingColumn

from carla_rl.rendering.progress_bar import ProgressBar


class CollectionProgress(ProgressBar):
    def __init__(self, total: int) -> None:
        super().__init__(TimeRemainingColumn())
        self.warnings: list[str] = []
        self._total = total

    def live(self, done: int) -> contextlib.AbstractContextManager[None]:
        """`done` is the number of steps that were there at the start."""
        return self._drawn(*self._state(done))

    def warn(self, message: str) -> None:
        """Each only once."""
        if message not in self.warnings:
            self.warnings.append(message)
            self.say(f"WARNING: {message}")

    def show(self, steps: int) -> None:
        self._draw(*self._state(steps))

    def _state(self, steps: int) -> tuple[float, str]:
        steps = min(steps, self._total)
        return steps / self._total, f"{steps:,} of {self._total:,} steps"
