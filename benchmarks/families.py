"""Trains PPO on Straight and Navigate, several cars on Crossing, and Park with and without hindsight.

Runs on the built-in simulator are serial, on one core each. Each row is a run's best policy on 100 test episodes. The
exit status is 1 if a row misses its target. With --out, runs that the folder already holds are continued, not repeated.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from common import command, error_cells, lite_servers, meets_straight, scores, set_flags, table_header, table_row

NAVIGATE = "--task Navigate --minutes 10 --set eval.every=100000 --set eval.episodes=30"
CROSSING = "--task Crossing --set eval.every=200000 --set eval.episodes=200"


def mostly_succeeds(result: dict[str, Any]) -> bool:
    return result["success_rate"] >= 0.85


class Row(NamedTuple):
    label: str
    flags: str  # of `train`; or, after a scripted driver's name, of `evaluate`
    target: Callable[[dict[str, Any]], bool] | None = None
    on_servers: bool = False


ROWS = {
    **{
        f"ppo-{seed}": Row(f"Straight, `ppo`, seed {seed}", f"--task Straight --algo ppo --seed {seed}", meets_straight)
        for seed in range(3)
    },
    "ppo-served": Row(
        "Straight, `ppo`, on 3 lite servers", "--task Straight --algo ppo", meets_straight, on_servers=True
    ),
    "navigate-ppo": Row("Navigate, `ppo`", f"{NAVIGATE} --algo ppo"),
    "navigate-dsac": Row("Navigate, `dsac`", NAVIGATE),
    "maddpg": Row("Crossing, `maddpg`, one actor", f"{CROSSING} --algo maddpg", mostly_succeeds),
    "maddpg-separate": Row(
        "Crossing, `maddpg`, separate actors", f"{CROSSING} --algo maddpg --set agent.network.separate=true"
    ),
    "crossing-dsac": Row("Crossing, `dsac`", CROSSING),
    "heedless": Row(
        "Crossing, cars that ignore one another",
        "heedless --task Crossing",
        lambda result: result["success_rate"] < 0.5,
    ),
    "park": Row("Park, `dsac` with hindsight", "--task Park", mostly_succeeds),
    "park-plain": Row("Park, `dsac` without", "--task Park --set agent.hindsight.enabled=false"),
}


def train(run: Path, row: Row) -> str:
    """Returns the cells for its steps and time."""
    if run.exists():
        command("train", "--resume", run)
    else:
        placement = [] if row.on_servers else ["--serial", "--sim", "builtin", "--device", "cpu"]
        videos = set_flags({"eval.videos": 0, "eval.final_videos": 1})
        command("train", *row.flags.split(), *placement, *videos, "--out", run)
    record = json.loads((run / "run.json").read_text())
    return f"{record['steps']:,} | {record['seconds'] / 60:.1f}"


def measure(name: str, folder: Path, port: int) -> bool:
    row = ROWS[name]
    run = folder / name
    with lite_servers(3, port) if row.on_servers else contextlib.nullcontext():
        if row.flags.startswith("--"):
            cost = train(run, row)
            result = scores(run, "--leaderboard", "off")
        else:
            cost = "- | -"
            result = scores(*row.flags.split(), "--leaderboard", "off")
    passed = row.target is None or row.target(result)
    verdict = "pass" if passed else "FAIL"
    cells = [
        row.label,
        cost,
        f"{result['success_rate']:.0%}",
        f"{result['return_mean']:.1f}",
        *error_cells(result),
        verdict if row.target else "-",
    ]
    print(table_row(cells), flush=True)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="runs at once")
    parser.add_argument("--port", type=int, default=2000)
    parser.add_argument("--out", type=Path, help="a folder to keep the runs in")
    flags = parser.parse_args()
    print(table_header("Run", "Steps", "Minutes", "Success", "Return", "Speed error", "Lateral error", "Verdict"))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(flags.jobs) as pool:
        os.environ["CARLA_RL_HOME"] = scratch
        out = flags.out or Path(scratch)
        alone = [name for name in flags.only if ROWS[name].on_servers]  # they need every core
        parallel = [name for name in flags.only if name not in alone]
        results = list(pool.map(lambda name: measure(name, out, flags.port), parallel))
        results += [measure(name, out, flags.port) for name in alone]
    sys.exit(not all(results))
