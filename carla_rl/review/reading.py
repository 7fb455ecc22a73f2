"""Reads a run folder for the review page. The run may be under way, empty or half-written."""

from __future__ import annotations

import hashlib
import json
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format
from carla_rl.runs import folder
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.metrics import read_rows
from carla_rl.settings import read_toml

MOST_POINTS = 400  # of a training curve
SILENT_SECONDS = 60.0  # a trainer rewrites run.json every few seconds
PLACEMENT = ("seed", "servers", "device", "gpus", "ray", "timeouts", "faults", "checkpoint")  # these group no runs
# With a seed, these make an episode.
STARTS = ("routes", "listed", "spawn", "traffic", "target_speed", "max_steps", "lot", "meeting")

Value = TypeVar("Value")


class RunReader:
    def __init__(self, path: Path) -> None:
        self.paths = folder.RunPaths(path.resolve())
        self._cache: dict[Path, tuple[tuple[int, int], Any]] = {}
        self._videos: tuple[list[int], dict[str, dict[int, str]]] = [], {}
        self._curves: tuple[float, dict[str, list[float | None]]] = 0.0, {}  # and until when they will do

    def holds(self, path: Path) -> bool:
        """Whether it is a file of this run's, rather than a link that leads out of it."""
        return path.resolve().is_relative_to(self.paths.path) and path.is_file()

    def _read(self, path: Path, parse: Callable[[Path], Value], problems: list[str]) -> Value | None:
        """Parses a file again only when it has changed."""
        try:
            if not self.holds(path):
                return None
            status = path.stat()
            stamp = (status.st_mtime_ns, status.st_size)
            known = self._cache.get(path)
            if known is None or known[0] != stamp:
                known = self._cache[path] = stamp, parse(path)
            return known[1]
        except CarlaRLError as error:
            problems.append(str(error).replace(f"{self.paths.path}/", ""))
        except (OSError, ValueError, TypeError, KeyError):
            problems.append(f"{path.name} cannot be read, and is left out.")
        return None

    def archive(self, name: str, problems: list[str] | None = None) -> EpisodeArchive | None:
        problems = [] if problems is None else problems
        archive = self._read(self.paths.episodes / f"{name}.zip", _open, problems)
        if archive and not all(self.holds(archive.town_file(key)) for key in archive.about["towns"]):
            problems.append(f"episodes/{name}.zip lacks its town in episodes/towns/. Copy the whole folder.")
            return None
        return archive

    def archives(self, problems: list[str] | None = None) -> dict[str, EpisodeArchive]:
        names = sorted(path.stem for path in self.paths.episodes.glob("*.zip"))
        return {name: archive for name in names if (archive := self.archive(name, problems))}

    def videos(self, archive: str) -> dict[int, str]:
        """The paths within the run of the videos that have been made of an evaluation, by episode."""
        folders = [each for each in (self.paths.videos, self.paths.path) if each.is_dir()]
        if (stamp := [each.stat().st_mtime_ns for each in folders]) != self._videos[0]:
            index: dict[str, dict[int, str]] = {}
            for path in (path for each in folders for path in each.glob("*.mp4")):
                stem, _, rest = path.stem.rpartition("-episode-")
                if (number := rest.partition("-")[0]).isdecimal() and self.holds(path):
                    own = index.setdefault(re.sub("^best-", "step-", stem), {})
                    own[int(number)] = path.relative_to(self.paths.path).as_posix()
            self._videos = stamp, index
        return self._videos[1].get(archive, {})

    def _training(self, problems: list[str]) -> dict[str, list[float | None]]:
        """A long run's curves are read less often, so that watching takes at most a twentieth of a core."""
        if (began := time.monotonic()) >= self._curves[0]:
            curves = self._read(self.paths.metrics, lambda path: _curves(read_rows(path), MOST_POINTS), problems)
            self._curves = began + 20 * max(time.monotonic() - began - 0.05, 0), curves or {}
        return self._curves[1]

    def _listed(self, archive: EpisodeArchive) -> dict[str, Any]:
        """`stamp` changes when the evaluation's episodes or videos do."""
        return {**_describe(archive), "stamp": f"{self._cache[archive.path][0][0]}-{len(self.videos(archive.name))}"}

    def overview(self) -> dict[str, Any]:
        paths = self.paths
        problems = list[str]()
        record = dict(self._read(paths.record, _read_record, problems) or {})
        written = record.pop("written", 0)
        if record.get("status") == "running" and time.time() > written + SILENT_SECONDS:
            record["status"] = "silent"
        if not paths.path.is_dir():
            problems.append("The folder has been moved or deleted. Start the review again with its new path.")
        config = self._read(paths.config, lambda path: read_toml(path, "config file"), problems) or {}
        return {
            "name": paths.path.name,
            "record": record,
            "seed": config.get("seed"),
            "settings": dict(_flatten({key: value for key, value in config.items() if key not in PLACEMENT})),
            "training": self._training(problems),
            "evals": self._read(paths.evals, lambda path: _curves(read_rows(path)), problems) or {},
            "evaluations": [self._listed(archive) for archive in self.archives(problems).values()],
            "problems": problems,
        }


def _read_record(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_bytes())
    check_format(record["format"], folder.FORMAT, path.name)
    return {**record, "written": path.stat().st_mtime}


def _open(path: Path) -> EpisodeArchive:
    _describe(archive := EpisodeArchive(path))  # fails if something is missing
    return archive


def _describe(archive: EpisodeArchive) -> dict[str, Any]:
    about = archive.about
    keys = ("task", "town", "simulator", "episodes", "success_rate", "return_mean")
    return {
        "name": archive.name,
        "starts": hashlib.sha256(json.dumps([about.get("task", {}).get(key) for key in STARTS]).encode()).hexdigest()[
            :8
        ],
        "step": about.get("step"),
        **{key: about[key] for key in ("caption", "first_seed", "towns")},
        **{key: about["scores"][key] for key in keys},
    }


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]


def _curves(rows: list[dict[str, Any]], most: int | None = None) -> dict[str, list[float | None]]:
    """The rows' numbers by name. With `most`, neighbours are averaged until there are no more."""
    flat = [
        {name: value for name, value in _flatten(row) if isinstance(value, (int, float)) and math.isfinite(value)}
        for row in ({key: value for key, value in row.items() if key != "by_town"} for row in rows)
    ]
    size = math.ceil(len(flat) / most) if most and flat else 1
    chunks = [flat[first : first + size] for first in range(0, len(flat), size)]

    def mean(chunk: list[dict[str, float]], name: str) -> float | None:
        values = [row[name] for row in chunk if name in row]
        return round(sum(values) / len(values), 6) if values else None

    names = dict.fromkeys(name for row in flat for name in row)
    return {name: [mean(chunk, name) for chunk in chunks] for name in names}
