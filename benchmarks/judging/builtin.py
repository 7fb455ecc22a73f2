"""Drives the routes with carla_rl's own scenarios, on the built-in simulator."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from common import command

from carla_rl.files import write_json
from judging import routes
from judging.drives import COMPARED, SCRIPTED, Drive


def drive(drives: Sequence[Drive], version: str, seeds: int) -> None:
    """Each record also gets its share of the command's `wall_seconds`."""
    for driver in COMPARED:
        own = [each for each in drives if each.driver == driver]
        if not own:
            continue
        started_at = time.monotonic()
        records = _evaluate(own, version, seeds)
        extras = {"wall_seconds": (time.monotonic() - started_at) / len(records), "version": version}
        for number, each in enumerate(own):
            prefix = f"RouteScenario_{number}_"
            each.builtin_file.parent.mkdir(parents=True, exist_ok=True)
            write_json(each.builtin_file, [row | extras for row in records if row["route_id"].startswith(prefix)])


def _evaluate(drives: list[Drive], version: str, seeds: int) -> list[dict]:
    """Scripted drivers observe nothing, so no view is drawn. The evaluator parks no cars in the small towns."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "routes.xml")
        routes.write_batch([each.route_file for each in drives], file)
        flags = ("--sim", "builtin", "--leaderboard", version, "--repetitions", seeds, "--out", Path(folder, "out"))
        settings = ["--set", "task.drive.parked=0"]
        if drives[0].driver in SCRIPTED:
            settings += ["--set", "task.obs=vector"]
        command("evaluate", drives[0].driver, "--routes", file, *flags, *settings, "--json")
        return json.loads(Path(folder, "out", "results.json").read_text())["_checkpoint"]["records"]
