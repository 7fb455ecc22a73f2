"""The files that `evaluate` writes: scores, a table, episodes and videos."""

from __future__ import annotations

import csv
import dataclasses
import hashlib
import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from carla_rl.evaluation.metrics import FORMAT
from carla_rl.evaluation.suites import EvalResult
from carla_rl.files import atomic, write_json
from carla_rl.runs.folder import RunPaths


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
            self._video_folder.mkdir(parents=True, exist_ok=True)
        if self.csv_file:
            self.csv_file.open("a").close()

    def write(
        self, result: EvalResult, driver: str, seed: int, about: dict[str, Any], say: Callable[[str], None]
    ) -> None:
        """`driver` begins the files' names."""
        if self.out:
            write_json(self.out / "scores.json", {"format": FORMAT, **result.scores})
            _write_csv(self.out / "episodes.csv", result.rows())
        if self.csv_file:
            _write_csv(self.csv_file, result.rows())

        name = _file_stem(driver, seed, about, result.scores)
        folder = self.out or self.run
        if folder is not None:
            try:
                result.store(RunPaths(folder).episodes / f"{name}.zip", about)
                say(f"See the episodes with: python -m carla_rl.review {shlex.quote(str(folder))}")
            except OSError as error:
                say(f"The episodes were not stored in {folder}: {error.strerror}. Give --out another folder.")
        if self.videos:
            for path in result.record_videos(self.videos, self._video_folder / name, about["caption"]):
                say(f"Wrote {path}")


def _file_stem(driver: str, seed: int, about: dict[str, Any], scores: dict[str, Any]) -> str:
    """Other results get another name, so that none is overwritten and no video is taken for another's."""
    words = [driver, scores["task"], scores["town"], scores["simulator"], f"seed{seed}"]
    label = re.sub(r"[^\w.]+", "-", "-".join(word for word in words if word))
    digest = hashlib.sha256(json.dumps([about, scores]).encode()).hexdigest()
    return f"{label[:100]}-{digest[:6]}"


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["format", *rows[0]])
        writer.writeheader()
        for row in sorted(rows, key=lambda row: row["episode"]):
            writer.writerow({"format": FORMAT, **row})
