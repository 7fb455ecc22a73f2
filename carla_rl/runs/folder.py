"""A run folder, held by one trainer at a time."""

from __future__ import annotations

import contextlib
import datetime
import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from carla_rl.errors import CarlaRLError, RunError
from carla_rl.files import check_format, lock, make_output_folder, write_bytes, write_json

FORMAT = 1
"""The version of the folder as a whole, kept in run.json. It covers metrics.jsonl and evals.jsonl."""

MISSING_FILE_ERRORS = (errno.ENOENT, errno.ESTALE)

_LOCK = ".lock"


class MissingFileError(RunError):
    """The run's folder, or a file that the run uses, has disappeared."""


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
        self.loggers = path / "loggers"
        self.best = path / "policies" / "best.safetensors"
        self.last = path / "policies" / "last.safetensors"
        self.checkpoints = path / "checkpoints"
        self.videos = path / "videos"
        self.episodes = path / "episodes"
        self.report = path / "report.html"

    def read_record(self) -> dict[str, Any]:
        """run.json, or nothing if it is lost or damaged: checkpoints hold all that a resumed run needs."""
        try:
            record = json.loads(self.record.read_bytes())
            version = record["format"]
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        check_format(version, FORMAT, f"the run {self.path}")
        return record


class PinnedPaths(RunPaths):
    """Paths that lead into a folder wherever it is moved, in any process that inherits `descriptor`.

    They go through /proc/self/fd, so they are not fit to show. Without /proc they are ordinary absolute paths.
    """

    def __init__(self, folder: Path) -> None:
        self.descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        link = Path(f"/proc/self/fd/{self.descriptor}")
        super().__init__(link if link.is_dir() else folder.resolve())


class RunFolder(RunPaths):
    """Locks the folder for as long as it is open, and follows it if it is renamed.

    `path` is its name, for messages. The paths of its files are pinned, and `with_real_paths` makes them fit to show.
    """

    def __init__(self, path: Path) -> None:
        lock_file = lock(path / _LOCK)
        if lock_file is None:
            raise CarlaRLError(f"another trainer is using {path}. Wait for it to end, or choose another folder.")
        self._lock = lock_file
        self.pinned = PinnedPaths(path)
        super().__init__(self.pinned.path)
        self.path = path
        self._location = path.resolve()
        self._held: dict[Path, IO[bytes]] = {}

    @staticmethod
    def create(out: Path | None, task: str) -> RunFolder:
        """A new run in `out`, or else in runs/ under a name of its own."""
        if out is None:
            out = _make_unique_folder(task)
        check_unused(out)
        make_output_folder(out)
        folder = RunFolder(out)
        with folder._closed_on_error():
            check_unused(out)  # another trainer may have come and gone before we took the lock
        return folder

    @staticmethod
    def reopen(path: Path) -> RunFolder:
        """An existing run, to resume. Removes the temporary files that a crash left."""
        if not RunPaths(path).config.is_file():
            raise CarlaRLError(f"{path} is not a run: it has no config.toml. Give --resume the folder that train made.")
        folder = RunFolder(path)
        with folder._closed_on_error():
            folder.read_record()  # checks the format version
            for partial in path.rglob(".*.partial"):
                partial.unlink()
        return folder

    @property
    def is_gone(self) -> bool:
        """Whether it was deleted, which is also how a move to another file system ends.

        A folder that is written to meanwhile outlasts its deletion, so this goes by its files. One lost file alone may
        be the work of a clean-up script.
        """
        lost = [path for path in (self.pinned.path / _LOCK, self.config, self.log) if self._has_lost(path)]
        return len(lost) > 1

    def _has_lost(self, path: Path) -> bool:
        """A held file is also lost if another has taken its name."""
        try:
            status = path.stat()
            return path in self._held and not os.path.samestat(status, os.fstat(self._held[path].fileno()))
        except OSError as error:
            return error.errno in MISSING_FILE_ERRORS

    def follow(self) -> None:
        """Brings `path` up to date, and holds on to what `rescue` needs. Raises if the folder is gone."""
        if self.is_gone:
            raise MissingFileError(f"the run's folder {self.path} was deleted, or moved to another file system.")
        self._locate()
        for path in (self.metrics, self.evals, self.best):
            self._hold(path)

    def _hold(self, path: Path) -> None:
        """Keeps the file that has this name now. An open file can still be read once it is deleted."""
        with contextlib.suppress(OSError):
            file = path.open("rb")
            if path in self._held:
                self._held[path].close()
            self._held[path] = file

    def _locate(self) -> None:
        with contextlib.suppress(OSError):
            location = self.pinned.path.readlink()
            if location != self._location and location.samefile(self.pinned.path):
                self._location = location
                self.path = location

    def rescue(self) -> None:
        """Replaces a folder that is gone by a new one nearby, with the log, the curves and the best policy."""
        can_be_redirected = self.pinned.path.is_symlink()
        path = _make_rescue_folder(self._location) if can_be_redirected else self._location
        with contextlib.closing(RunFolder(path)) as new:
            os.dup2(new.pinned.descriptor, self.pinned.descriptor, inheritable=False)
            self._lock, new._lock = new._lock, self._lock
        self._location = path
        self.path = path
        for name, file in self._held.items():
            with contextlib.suppress(OSError):  # a network file system keeps no file that another machine deleted
                write_bytes(name, file.read())

    def with_real_paths(self, message: str) -> str:
        """The message, with the folder's present name in place of the pinned one."""
        self._locate()
        return re.sub(rf"{re.escape(str(self.pinned.path))}\b", lambda _: str(self.path), message)

    @contextlib.contextmanager
    def real_paths_in_errors(self) -> Iterator[None]:
        """Applies `with_real_paths` to the errors that a user is shown."""
        try:
            yield
        except CarlaRLError as error:
            error.args = (self.with_real_paths(str(error)),)
            raise
        except OSError as error:
            if error.filename:
                error.filename = self.with_real_paths(str(error.filename))
            raise

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.record, {"format": FORMAT, **record})

    def write_log(self, message: str) -> None:
        with contextlib.suppress(OSError), self.log.open("a", encoding="utf-8") as log:  # a full disk shows elsewhere
            log.write(f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S} {self.with_real_paths(message)}\n")
        if self.log not in self._held:
            self._hold(self.log)

    def discard(self) -> None:
        """Empties the folder of a run that never started, so that the corrected command can use it."""
        for entry in self.pinned.path.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        self._locate()
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def close(self) -> None:
        if self._lock.closed:
            return
        self._lock.close()
        os.close(self.pinned.descriptor)
        for file in self._held.values():
            file.close()

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _make_unique_folder(task: str) -> Path:
    """Creates runs/TASK-DATE-TIME, with a number appended if that exists."""
    stem = re.sub(r"[^\w.-]+", "-", f"{task}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    Path("runs").mkdir(exist_ok=True)
    return _make_numbered_folder(Path("runs"), stem)


def _make_rescue_folder(lost: Path) -> Path:
    """Creates NAME-rescued in the nearest folder above `lost` that is left and writable, or else a temporary one."""
    stem = f"{lost.name}-rescued"
    for parent in lost.parents:
        with contextlib.suppress(OSError):
            return _make_numbered_folder(parent, stem)
    return _make_numbered_folder(Path(tempfile.gettempdir()), stem)


def _make_numbered_folder(parent: Path, stem: str) -> Path:
    path = parent / stem
    attempt = 1
    while True:
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return path
        attempt += 1
        path = parent / f"{stem}-{attempt}"


def check_unused(out: Path) -> None:
    """Raises unless a new run can be written to `out`."""
    if RunPaths(out).config.exists():
        raise CarlaRLError(f"{out} already holds a run. Continue it with --resume {out}, or choose another --out.")
    if out.exists() and (not out.is_dir() or any(entry.name != _LOCK for entry in out.iterdir())):
        raise CarlaRLError(f"{out} exists and is not an empty folder. Choose another --out.")
