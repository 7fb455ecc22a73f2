"""An evaluation's progress over its routes."""

from __future__ import annotations

import contextlib

from rich.progress import TimeElapsedColumn

from carla_rl.rendering.progress_bar import ProgressBar


class RouteProgress(ProgressBar):
    """The fraction is of the metres to drive, so that it also moves while long routes are under way."""

    def __init__(self, drives: int, metres: float, is_quiet: bool = False) -> None:
        super().__init__(TimeElapsedColumn(), is_quiet)
        self._drives = drives
        self._metres = metres
        self._finished_drives = 0
        self._finished_metres = 0.0
        self._fraction = 0.0

    def live(self) -> contextlib.AbstractContextManager[None]:
        return self._drawn(*self._advance(0.0))

    def add(self, metres: float) -> None:
        """Counts a finished drive on a route of that length."""
        self._finished_drives += 1
        self._finished_metres += metres

    def show(self, metres_underway: float) -> None:
        self._draw(*self._advance(metres_underway))

    def _advance(self, metres_underway: float) -> tuple[float, str]:
        self._fraction = max(self._fraction, min((self._finished_metres + metres_underway) / self._metres, 1.0))
        return self._fraction, f"{self._finished_drives:,} of {self._drives:,} drives finished"
