"""The files that `evaluate` writes: scores, a table, episodes and videos."""

from __future__ import annotations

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
from typing import Any

from carla_rl.evaluation.metrics import FORMAT
from carla_rl.evaluation.suites import EvalResult
from carla_rl.files import check_output, make_output_folder, write_output
from carla_rl.runs.folder import RunPaths

SCORES = "scores.json"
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
            check_output(self.out / TABLE)
        if self.videos:
            check_output(self._video_folder / "*.mp4")
        if self.csv_file:
            check_output(self.csv_file)

    def write(
        self, result: EvalResult, driver: str, seed: int, about: dict[str, Any], say: Callable[[str], None]
    ) -> None:
        """`driver` begins the files' names."""
        if self.out:
            scores = json.dumps({"format": FORMAT, **result.scores}, indent=2)
            write_output(self.out / SCORES, f"{scores}\n".encode())
            write_output(self.out / TABLE, _as_csv(result.rows()))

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
            for path in self._record_videos(result, name, about["caption"]):
                say(f"Wrote {path}")

    def _record_videos(self, result: EvalResult, name: str, caption: str) -> list[Path]:
        if not (self.out and any(self.out.glob(f"{name}-*.mp4"))):
            return result.record_videos(self.videos, self._video_folder / name, caption)
        # The encoder replaces a file, and one that is already in the user's folder is to be written in place.
        with tempfile.TemporaryDirectory() as scratch:
            videos = result.record_videos(self.videos, Path(scratch, name), caption)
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
