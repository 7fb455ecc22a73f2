"""A run folder, held by one trainer at a time."""

from __future__ import annotations

import contextlib
import datetime
import json
import re
import shutil
from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format, lock, write_json

FORMAT = 1
"""The version of the folder as a whole, kept in run.json. It covers metrics.jsonl and evals.jsonl."""

_LOCK = ".lock"


class RunPaths:
    """Where each file of a run is."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.config = path / "config.toml"
        self.log = path / "log.txt"
        self.metrics = path / "metrics.jsonl"
        self.evals = path / "evals.jsonl"
        self.tensorboard = path / "tensorboard"
        self.best = path / "policies" / "best.safetensors"
        self.last = path / "policies" / "last.safetensors"
        self.checkpoints = path / "checkpoints"
        self.videos = path / "videos"
        self.episodes = path / "episodes"
        self.report = path / "report.html"


class RunFolder(RunPaths):
    """Locks the folder for as long as it is open."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        lock_file = lock(path / _LOCK)
        if lock_file is None:
            raise CarlaRLError(f"another trainer is using {path}. Wait for it to end, or choose another folder.")
        self._lock = lock_file

    @staticmethod
    def create(out: Path | None, task: str) -> RunFolder:
        """A new run in `out`, or else in runs/ under a name of its own."""
        if out is None:
            out = _make_unique_folder(task)
        check_unused(out)
        folder = RunFolder(out)
        check_unused(out)  # another trainer may have come and gone before we took the lock
        return folder

    @staticmethod
    def reopen(path: Path) -> RunFolder:
        """An existing run, to resume. Removes the temporary files that a crash left."""
        if not RunPaths(path).config.is_file():
            raise CarlaRLError(f"{path} is not a run: it has no config.toml. Give --resume the folder that train made.")
        folder = RunFolder(path)
        folder.read_record()  # checks the format version
        for partial in path.rglob(".*.partial"):
            partial.unlink()
        return folder

    def read_record(self) -> dict[str, Any]:
        """run.json, or nothing if it is lost: checkpoints hold all that a resumed run needs."""
        try:
            record = json.loads(self.record.read_bytes())
            version = record["format"]
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        check_format(version, FORMAT, f"the run {self.path}")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.record, {"format": FORMAT, **record})

    def write_log(self, message: str) -> None:
        with contextlib.suppress(OSError), self.log.open("a", encoding="utf-8") as log:  # a full disk shows elsewhere
            log.write(f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S} {message}\n")

    def discard(self) -> None:
        """Empties the folder of a run that never started, so that the corrected command can use it."""
        for entry in self.path.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def close(self) -> None:
        self._lock.close()


def _make_unique_folder(task: str) -> Path:
    """Creates runs/TASK-DATE-TIME, with a number appended if that exists."""
    stem = re.sub(r"[^\w.-]+", "-", f"{task}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    path = Path("runs", stem)
    attempt = 1
    while True:
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        attempt += 1
        path = Path("runs", f"{stem}-{attempt}")


def check_unused(out: Path) -> None:
    """Raises unless a new run can be written to `out`."""
    if RunPaths(out).config.exists():
        raise CarlaRLError(f"{out} already holds a run. Continue it with --resume {out}, or choose another --out.")
    if out.exists() and (not out.is_dir() or any(entry.name != _LOCK for entry in out.iterdir())):
        raise CarlaRLError(f"{out} exists and is not an empty folder. Choose another --out.")
