"""Reads a run folder for the review page. The run may be in progress, empty or half-written."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from carla_rl.env.tasks import TASK_KINDS
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import metrics
from carla_rl.evaluation.record import RECORD, read_record
from carla_rl.files import check_format
from carla_rl.former_names import with_current_names, with_former_names
from carla_rl.runs import folder
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.metrics import read_rows
from carla_rl.settings import read_toml

SCORES_FILE = "scores.json"  # of `evaluate --out`
MAX_CURVE_POINTS = 400  # of a training curve
HEARTBEAT_TIMEOUT = 60.0  # s; a trainer rewrites run.json every few seconds

# Training curves that take longer than this to read (s) are not read again for that many times the excess.
# So watching a long run takes at most about a twentieth of a core.
FAST_READ_SECONDS = 0.05
READ_BACKOFF_FACTOR = 20

IGNORED_SETTINGS = ("name", "seed", "servers", "device", "gpus", "ray", "logger", "timeouts", "faults", "checkpoint")
"""Runs of one name that differ only in these are repeats of one experiment."""

_KIND_TABLES = with_former_names(dict.fromkeys(TASK_KINDS), "task")
STARTS = ("routes", "listed", "spawn", "traffic", "target_speed", "max_steps", *_KIND_TABLES)
"""The task settings that, with a seed, determine an episode. They are named as an episode archive stores them."""

MAIN_SCORES = ("task", "town", "simulator", "episodes", "success_rate", "return_mean")
SCENARIO_SCORES = ("routes", "abilities", "skipped")

Curves = dict[str, list[float | None]]
"""A column of values for each metric, with None where a row lacks it."""

Parsed = TypeVar("Parsed")


class _CachedFile(NamedTuple):
    mtime_ns: int
    size: int
    parsed: Any


def run_id(path: Path) -> str:
    """A run's name in addresses: its folder's name, and a hash of where that is. No other run has a bearing on it."""
    name = re.sub(r"[^\w.]+", "-", path.name)
    return f"{name}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"


def short_paths(paths: Sequence[Path]) -> list[str]:
    """As many of the last parts of each path as tell it from the others."""

    def shorten(path: Path) -> str:
        others = [other for other in paths if other.name == path.name and other != path]
        length = 1
        while any(other.parts[-length:] == path.parts[-length:] for other in others):
            length += 1
        return Path(*path.parts[-length:]).as_posix()

    return [shorten(path) for path in paths]


class RunReader:
    """Reads one run, and parses a file again only when it has changed.

    A file that cannot be read is left out, with a message for the user appended to `problems`.
    """

    def __init__(self, path: Path) -> None:
        self.paths = folder.RunPaths(path.resolve())
        self.id = run_id(self.paths.path)
        self._cache: dict[Path, _CachedFile] = {}
        self._video_index: dict[str, dict[int, str]] = {}
        self._video_folder_mtimes: list[int] = []
        self._training_curves: Curves = {}
        self._next_training_read = 0.0

    def contains(self, path: Path) -> bool:
        """Whether it is a file inside this run, rather than a link that leads out of it."""
        return path.resolve().is_relative_to(self.paths.path) and path.is_file()

    def overview(self) -> dict[str, Any]:
        """This run's entry in the response of /api/runs."""
        problems: list[str] = []
        record = self._record(problems)
        if not self.paths.path.is_dir():
            problems.append("The folder has been moved or deleted. Start the review again with its new path.")
        config = self._read(self.paths.config, _read_config, problems) or {}
        settings = {key: value for key, value in config.items() if key not in IGNORED_SETTINGS}
        archives = self.archives(problems)
        result = None
        if not record and not config:
            result = self._result(list(archives.values()), problems)
        if result:
            about = self._read(self.paths.path / RECORD, read_record, problems) or {}
            record = {"status": "evaluated", "task": result["task"], "name": about.get("name", "")}
            settings = result.get("settings", {})
        return {
            "id": self.id,
            "name": self.paths.path.name,
            "short_path": self.paths.path.name,
            "record": record,
            "result": result,
            "seed": config.get("seed"),
            "settings": _flatten(settings),
            "training": self._training(problems),
            "evals": self._read(self.paths.evals, _read_curves, problems) or {},
            "evaluations": [self._evaluation(archive) for archive in archives.values()],
            "problems": problems,
        }

    def archive(self, name: str, problems: list[str] | None = None) -> EpisodeArchive | None:
        """The stored episodes of one evaluation, or None if they cannot be shown."""
        if problems is None:
            problems = []
        archive = self._read(self.paths.episodes / f"{name}.zip", _open_archive, problems)
        if archive is None:
            return None
        if not all(self.contains(archive.town_file(key)) for key in archive.about["towns"]):
            problems.append(f"episodes/{name}.zip lacks its town in episodes/towns/. Copy the whole folder.")
            return None
        return archive

    def archives(self, problems: list[str] | None = None) -> dict[str, EpisodeArchive]:
        """Every archive that can be shown, by name."""
        archives = {}
        for name in sorted(path.stem for path in self.paths.episodes.glob("*.zip")):
            archive = self.archive(name, problems)
            if archive is not None:
                archives[name] = archive
        return archives

    def videos(self, archive_name: str) -> dict[int, str]:
        """The stored videos of an evaluation, by episode number, as paths relative to the run."""
        folders = [path for path in (self.paths.videos, self.paths.path) if path.is_dir()]
        mtimes = [path.stat().st_mtime_ns for path in folders]
        if mtimes != self._video_folder_mtimes:
            self._video_index = self._index_videos(folders)
            self._video_folder_mtimes = mtimes
        return self._video_index.get(archive_name, {})

    def _index_videos(self, folders: list[Path]) -> dict[str, dict[int, str]]:
        """Videos are named like step-000010000-episode-003-success.mp4. The best policy's begin with `best-`."""
        index: dict[str, dict[int, str]] = {}
        for video_folder in folders:
            for path in video_folder.glob("*.mp4"):
                prefix, _, suffix = path.stem.rpartition("-episode-")
                number = suffix.partition("-")[0]
                if number.isdecimal() and self.contains(path):
                    archive_name = re.sub("^best-", "step-", prefix)
                    videos = index.setdefault(archive_name, {})
                    videos[int(number)] = path.relative_to(self.paths.path).as_posix()
        return index

    def _read(self, path: Path, parse: Callable[[Path], Parsed], problems: list[str]) -> Parsed | None:
        try:
            if not self.contains(path):
                return None
            stat = path.stat()
            cached = self._cache.get(path)
            if cached is None or cached.mtime_ns != stat.st_mtime_ns or cached.size != stat.st_size:
                cached = _CachedFile(stat.st_mtime_ns, stat.st_size, parse(path))
                self._cache[path] = cached
            return cached.parsed
        except CarlaRLError as error:
            problems.append(str(error).replace(f"{self.paths.path}/", ""))
        except (OSError, ValueError, TypeError, KeyError):
            problems.append(f"{path.name} cannot be read, and is left out.")
        return None

    def _record(self, problems: list[str]) -> dict[str, Any]:
        """run.json. The status is "silent" if the trainer claims to be running but has stopped writing it."""
        record = dict(self._read(self.paths.record, _read_record, problems) or {})
        mtime = record.pop("mtime", 0)
        if record.get("status") == "running" and time.time() > mtime + HEARTBEAT_TIMEOUT:
            record["status"] = "silent"
        return record

    def _result(self, archives: Sequence[EpisodeArchive], problems: list[str]) -> dict[str, Any] | None:
        """The latest result in a folder that `evaluate --out` made. Its episodes may have been deleted."""
        scores = self._read(self.paths.path / SCORES_FILE, _read_scores, problems)
        tests = [archive for archive in archives if "step" not in archive.about]
        if scores:
            tests = [archive for archive in tests if _main_scores(archive.about["scores"]) == scores]
        if not tests:
            return scores
        return _summarize(max(tests, key=lambda archive: self._cache[archive.path].mtime_ns))

    def _training(self, problems: list[str]) -> Curves:
        start = time.monotonic()
        if start >= self._next_training_read:
            curves = self._read(self.paths.metrics, lambda path: _read_curves(path, MAX_CURVE_POINTS), problems)
            excess_seconds = max(time.monotonic() - start - FAST_READ_SECONDS, 0)
            self._training_curves = curves or {}
            self._next_training_read = start + READ_BACKOFF_FACTOR * excess_seconds
        return self._training_curves

    def _evaluation(self, archive: EpisodeArchive) -> dict[str, Any]:
        """`stamp` changes when the evaluation's episodes or videos do, so that the page fetches them again."""
        mtime_ns = self._cache[archive.path].mtime_ns
        num_videos = len(self.videos(archive.name))
        return {**_summarize(archive), "stamp": f"{mtime_ns}-{num_videos}"}


def _read_record(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_bytes())
    check_format(record["format"], folder.FORMAT, path.name)
    return {**record, "mtime": path.stat().st_mtime}


def _read_scores(path: Path) -> dict[str, Any]:
    scores = json.loads(path.read_bytes())
    check_format(scores["format"], metrics.FORMAT, path.name)
    return _main_scores(scores)


def _main_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    optional = {key: scores.get(key) for key in ("driving_score", "task_version")}
    return {key: scores[key] for key in MAIN_SCORES} | optional


def _read_config(path: Path) -> dict[str, Any]:
    """With the current setting keys, so that runs of different releases can be compared."""
    return with_current_names(read_toml(path, "config file"), source=str(path))


def _open_archive(path: Path) -> EpisodeArchive:
    archive = EpisodeArchive(path)
    _summarize(archive)  # fails if a field is missing
    return archive


def _summarize(archive: EpisodeArchive) -> dict[str, Any]:
    about = archive.about
    summary = {"name": archive.name, "starts": _starts_hash(about.get("task", {})), "step": about.get("step")}
    for key in ("caption", "first_seed", "towns"):
        summary[key] = about[key]
    if summary["step"] is None:
        summary["settings"] = _test_settings(archive)
    if "by_scenario" in about["scores"]:
        summary["scenarios"] = {key: about["scores"][key] for key in SCENARIO_SCORES}
    return summary | _main_scores(about["scores"])


def _test_settings(archive: EpisodeArchive) -> dict[str, Any]:
    """All in which two results of `evaluate` for one driver may differ. Only the file's name holds the --seed."""
    about = archive.about
    scores = about["scores"]
    environment: dict[str, Any] = {key: about[key] for key in ("task", "env") if key in about}
    settings = _flatten(with_current_names(environment, source=str(archive.path)))
    for key in ("task.name", "task.towns", "task.carla_town", "env.id"):  # the scores name the task and its towns
        settings.pop(key, None)
    seed = re.search(r"-seed(\d+)-\w+$", archive.name)
    return {
        **settings,
        "seed": seed[1] if seed else about["first_seed"],
        "simulator": scores["simulator"],
        "episodes": scores["episodes"],
        "leaderboard": scores.get("leaderboard"),
    }


def _starts_hash(stored_task: Mapping[str, Any]) -> str:
    """Equal for two evaluations in which the same seed gives the same episode."""
    values = [stored_task.get("version") or 0, *(stored_task.get(key) for key in STARTS)]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def _read_curves(path: Path, max_points: int | None = None) -> Curves:
    """The metrics of a JSON Lines file. Consecutive rows are averaged so that there are at most `max_points`."""
    rows = [_finite_metrics(row) for row in read_rows(path)]
    bin_size = math.ceil(len(rows) / max_points) if max_points and rows else 1
    bins = [rows[start : start + bin_size] for start in range(0, len(rows), bin_size)]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [_mean(rows_in_bin, name) for rows_in_bin in bins] for name in names}


def _finite_metrics(row: Mapping[str, Any]) -> dict[str, float]:
    flat = _flatten({key: value for key, value in row.items() if key not in ("by_town", "by_scenario")})
    return {name: value for name, value in flat.items() if isinstance(value, (int, float)) and math.isfinite(value)}


def _mean(rows: list[dict[str, float]], name: str) -> float | None:
    values = [row[name] for row in rows if name in row]
    return round(sum(values) / len(values), 6) if values else None
