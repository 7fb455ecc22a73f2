"""What `evaluate` leaves behind: scores, a table, episodes and videos."""

from __future__ import annotations

import argparse
import csv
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


class Outputs:
    def __init__(self, home: Path | None, videos: Path, flags: argparse.Namespace) -> None:
        """`home` is where the episodes go. Paths that cannot be written fail now, rather than after the drive."""
        self._home = home
        self._videos = videos
        self._flags = flags
        if flags.out or flags.videos:
            videos.mkdir(parents=True, exist_ok=True)
        if flags.csv:
            flags.csv.open("a").close()

    def write(self, evaluation: EvalResult, who: str, about: dict[str, Any], say: Callable[[str], None]) -> None:
        """`who` begins the files' names."""
        flags = self._flags
        result = evaluation.scores
        if flags.out:
            write_json(flags.out / "scores.json", {"format": FORMAT, **result})
        for path in filter(None, [flags.out and flags.out / "episodes.csv", flags.csv]):
            _write_rows(path, [{"format": FORMAT, **row} for row in evaluation.rows()])

        # Other results get another name, so that none is overwritten and no video is taken for another's.
        words = filter(None, [who, result["task"], result["town"], result["simulator"], f"seed{flags.seed}"])
        mark = hashlib.sha256(json.dumps([about, result]).encode()).hexdigest()[:6]
        name = re.sub(r"[^\w.]+", "-", "-".join(words))[:100] + f"-{mark}"
        if self._home is not None:
            try:
                evaluation.store(RunPaths(self._home).episodes / f"{name}.zip", about)
                say(f"See the episodes with: python -m carla_rl.review {shlex.quote(str(self._home))}")
            except OSError as error:
                say(f"The episodes were not stored in {self._home}: {error.strerror}. Give --out another folder.")
        for path in evaluation.film(flags.videos, self._videos / name, about["caption"]) if flags.videos else ():
            say(f"Wrote {path}")


def _write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: row["episode"]))
