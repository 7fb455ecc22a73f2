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

from common import command, errors, lite_servers, meets_straight, scores

NAVIGATE = "--task Navigate --minutes 10 --set eval.every=100000 --set eval.episodes=30"
CROSSING = "--task Crossing --set eval.every=200000 --set eval.episodes=200"


def mostly(result: dict[str, Any]) -> bool:
    return result["success_rate"] >= 0.85


class Row(NamedTuple):
    label: str
    flags: str  # of `train`; or, after a scripted driver's name, of `evaluate`
    target: Callable[[dict[str, Any]], bool] | None = None
    served: bool = False


ROWS = {
    **{
        f"ppo-{seed}": Row(f"Straight, `ppo`, seed {seed}", f"--task Straight --algo ppo --seed {seed}", meets_straight)
        for seed in range(3)
    },
    "ppo-served": Row("Straight, `ppo`, on 3 lite servers", "--task Straight --algo ppo", meets_straight, served=True),
    "navigate-ppo": Row("Navigate, `ppo`", f"{NAVIGATE} --algo ppo"),
    "navigate-dsac": Row("Navigate, `dsac`", NAVIGATE),
    "maddpg": Row("Crossing, `maddpg`, one actor", f"{CROSSING} --algo maddpg", mostly),
    "maddpg-separate": Row(
        "Crossing, `maddpg`, separate actors", f"{CROSSING} --algo maddpg --set agent.network.separate=true"
    ),
    "crossing-dsac": Row("Crossing, `dsac`", CROSSING),
    "heedless": Row(
        "Crossing, cars that ignore one another",
        "heedless --task Crossing",
        lambda result: result["success_rate"] < 0.5,
    ),
    "park": Row("Park, `dsac` with hindsight", "--task Park", mostly),
    "park-plain": Row("Park, `dsac` without", "--task Park --set agent.hindsight.enabled=false"),
}


def train(run: Path, row: Row) -> str:
    """Returns the cells for its steps and time."""
    place = [] if row.served else ["--serial", "--sim", "builtin", "--device", "cpu"]
    fresh = [*row.flags.split(), *place, "--set", "eval.videos=0", "--set", "eval.final_videos=1", "--out", run]
    command("train", *(["--resume", run] if run.exists() else fresh))
    record = json.loads((run / "run.json").read_text())
    return f"{record['steps']:,} | {record['seconds'] / 60:.1f}"


def measure(name: str, folder: Path, port: int) -> bool:
    row = ROWS[name]
    run = folder / name
    with lite_servers(3, port) if row.served else contextlib.nullcontext():
        cost, driver = (train(run, row), [run]) if row.flags.startswith("--") else ("- | -", row.flags.split())
        result = scores(*driver, "--leaderboard", "off")
    passed = row.target is None or row.target(result)
    leaderboard = "-" if row.target is None else "pass" if passed else "FAIL"
    cells = [
        row.label,
        cost,
        f"{result['success_rate']:.0%}",
        f"{result['return_mean']:.1f}",
        *errors(result),
        leaderboard,
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="runs at once")
    parser.add_argument("--port", type=int, default=2000)
    parser.add_argument("--out", type=Path, help="a folder to keep the runs in")
    given = parser.parse_args()
    print("| Run | Steps | Minutes | Success | Return | Speed error | Lateral error | Verdict |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(given.jobs) as pool:
        os.environ["CARLA_RL_HOME"] = scratch
        out = given.out or Path(scratch)
        alone = [name for name in given.only if ROWS[name].served]  # they need every core
        results = list(pool.map(lambda name: measure(name, out, given.port), [n for n in given.only if n not in alone]))
        results += [measure(name, out, given.port) for name in alone]
    sys.exit(not all(results))
