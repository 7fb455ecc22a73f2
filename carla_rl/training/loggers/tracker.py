"""What a tracker has to do, and what its process and the run tell one another."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from carla_rl.runs.folder import RunPaths

Identity = dict[str, Any]
"""What a tracker needs to find its run again."""


class Point(NamedTuple):
    step: int
    values: dict[str, float]  # such as `train/q` and `eval/success_rate`


class Tracker(Protocol):
    """Any call may raise or hang. One that raised is made again later."""

    def open(self, name: str, stored: Identity) -> Identity:
        """Continues the `stored` run, or starts one if that is empty or unknown here. Its `id` tells which."""

    def location(self) -> str:
        """Where the user finds the run."""

    def log_config(self, config: Mapping[str, Any]) -> None: ...

    def log_points(self, points: Sequence[Point], index: int) -> None:
        """`index` is the number of points and videos that the tracker's run has had before."""

    def log_video(self, path: Path, step: int, index: int) -> None: ...

    def finish(self, status: str, best: Mapping[str, float]) -> None:
        """`status` is that of run.json. `best` has the validation scores of the best policy."""


@dataclasses.dataclass(frozen=True)
class TrackerJob:
    library: str
    paths: RunPaths
    name: str
    config: dict[str, Any]
    sizes: dict[str, int]  # of the files of curves, in bytes, after a resume has dropped the rows of lost work


@dataclasses.dataclass(frozen=True)
class Alive:
    """Sent between two calls to the library."""


@dataclasses.dataclass(frozen=True)
class Opened:
    location: str


@dataclasses.dataclass(frozen=True)
class CallFailed:
    message: str


@dataclasses.dataclass(frozen=True)
class Finish:
    """Asks the process to send the rest, close the tracker's run and exit."""

    status: str
    best: Mapping[str, Any]


def flatten(values: Mapping[str, Any], separator: str, prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, separator, f"{prefix}{key}{separator}"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
