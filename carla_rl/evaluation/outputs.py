"""The files that `evaluate` writes: scores, a table, episodes and videos."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import hashlib
import io
import json
import re
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carla_rl.evaluation.metrics import FORMAT
from carla_rl.evaluation.record import FORMAT as RECORD_FORMAT
from carla_rl.evaluation.record import RECORD, SCORES
from carla_rl.evaluation.suites import EvalResult
from carla_rl.files import can_create_in, check_output, make_output_folder, write_output
from carla_rl.runs.folder import RunPaths

if TYPE_CHECKING:
    from carla_rl.evaluation.routes.suite import RouteResult

RESULTS = "results.json"
TABLE = "episodes.csv"


@dataclasses.dataclass(frozen=True)
class Outputs:
    out: Path | None  # a folder for everything
    run: Path | None  # the evaluated run, which takes the episodes and videos if there is no `out`
    csv_file: Path | None
    videos: int

    @property
    def _video_folder(self) -> Path:
        return self.out or (self.run or Path()) / "videos"

    def check_writable(self) -> None:
        """Paths that cannot be written fail now, rather than after the drive."""
        if self.out or self.videos:
            make_output_folder(self._video_folder)
        if self.out:
            check_output(self.out / SCORES)
            check_output(self.out / RECORD)
            check_output(self.out / TABLE)
            check_output(self.out / RESULTS)
        if self.videos:
            check_output(self._video_folder / "*.mp4")
        if self.csv_file:
            check_output(self.csv_file)

    def write_record(self, record: dict[str, Any]) -> None:
        assert self.out is not None
        text = json.dumps({"format": RECORD_FORMAT, **record}, indent=2)
        write_output(self.out / RECORD, f"{text}\n".encode())

    def write(
        self, result: EvalResult, driver: str, seed: int, about: dict[str, Any], say: Callable[[str], None]
    ) -> None:
        """`driver` begins the files' names."""
        self._write_scores(result)
        name = _file_stem(driver, seed, about, result.scores)
        folder = self.out or self.run
        if folder is not None:
            try:
                result.store(RunPaths(folder).episodes / f"{name}.zip", about)
                say(f"See the episodes with: python -m carla_rl.review {shlex.quote(str(folder))}")
            except OSError as error:
                say(f"The episodes were not stored in {folder}: {error.strerror}. Give --out another folder.")
        if self.csv_file:  # after the episodes, since a pipe may wait for its reader or lose it
            write_output(self.csv_file, _as_csv(result.rows()))
        if self.videos:
            for path in self._record_videos(
                lambda stem: result.record_videos(self.videos, stem, about["caption"]), name
            ):
                say(f"Wrote {path}")

    def episodes_folder(self, stack: contextlib.ExitStack, say: Callable[[str], None]) -> Path | None:
        """For an evaluation that stores its episodes as it goes. One that only videos need lasts as long as `stack`."""
        folder = self.out or self.run
        if folder is not None and can_create_in(RunPaths(folder).episodes):
            return RunPaths(folder).episodes
        if folder is not None:
            say(f"The episodes will not be stored in {folder}, which cannot be written. Give --out another folder.")
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="carla_rl-"))) if self.videos else None

    def write_routes(
        self, result: RouteResult, driver: str, seed: int, about: dict[str, Any], say: Callable[[str], None]
    ) -> None:
        """As `write`, for a result that was given `episodes_folder`."""
        self._write_scores(result)
        results = result.results()
        if self.out and results:
            write_output(self.out / RESULTS, f"{json.dumps(results, indent=4)}\n".encode())

        # The name stays the same when a finished evaluation is run again, even if its route files have moved.
        name = _file_stem(driver, seed, {"caption": about["caption"]}, result.scores | {"warnings": []})
        archive = result.store(name, about) if result.episodes_folder else None
        folder = self.out or self.run
        if archive and folder and archive.path.parent == RunPaths(folder).episodes:
            say(f"See the episodes with: python -m carla_rl.review {shlex.quote(str(folder))}")
        elif result.episodes_folder and not archive:
            say(f"The episodes have been deleted. To drive them again, delete {result.journal.folder}.")
        if self.csv_file:
            write_output(self.csv_file, _as_csv(result.rows()))
        if self.videos and archive:
            from carla_rl.evaluation.video.driving import record_stored

            for path in self._record_videos(
                lambda stem: record_stored(archive, self.videos, stem, about["caption"]), name
            ):
                say(f"Wrote {path}")

    def _write_scores(self, result: EvalResult | RouteResult) -> None:
        if self.out:
            scores = json.dumps({"format": FORMAT, **result.scores}, indent=2)
            write_output(self.out / SCORES, f"{scores}\n".encode())
            write_output(self.out / TABLE, _as_csv(result.rows()))

    def _record_videos(self, record: Callable[[Path], list[Path]], name: str) -> list[Path]:
        """`record` takes the start of the files' paths."""
        if not (self.out and any(self.out.glob(f"{name}-*.mp4"))):
            return record(self._video_folder / name)
        # The encoder replaces a file, and one that is already in the user's folder is to be written in place.
        with tempfile.TemporaryDirectory() as scratch:
            videos = record(Path(scratch, name))
            for video in videos:
                write_output(self.out / video.name, video.read_bytes())
        return [self.out / video.name for video in videos]


def _file_stem(driver: str, seed: int, about: dict[str, Any], scores: dict[str, Any]) -> str:
    """Other results get another name, so that none is overwritten and no video is taken for another's."""
    words = [driver, scores["task"], scores["town"], scores["simulator"], f"seed{seed}"]
    label = re.sub(r"[^\w.]+", "-", "-".join(word for word in words if word))
    digest = hashlib.sha256(json.dumps([about, scores]).encode()).hexdigest()
    return f"{label[:100]}-{digest[:6]}"


def _as_csv(rows: list[dict[str, Any]]) -> bytes:
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, ["format", *rows[0]])
    writer.writeheader()
    for row in sorted(rows, key=lambda row: row["episode"]):
        writer.writerow({"format": FORMAT, **row})
    return text.getvalue().encode()
