"""Compares eight algorithms on Straight from `vector`, and DSAC with DDPG on Pendulum, each over three seeds.

Runs are serial, so they repeat exactly, and several run at once. Returns and success are those of each run's best
policy on 100 test episodes. Q and its bias are from the run's last evaluation. The exit status is 1 unless every run
succeeds in 95% of Straight's episodes or returns -200 on Pendulum.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from common import command, isolate, scores, set_flags, table_header, table_row

from carla_rl.runs.metrics import read_rows


class Problem(NamedTuple):
    flags: list[str]
    algorithms: list[str]
    score: str  # the score that every seed must reach
    target: float


OFF_POLICY = ["dsac", "dsac-v1", "sac", "double-q-sac", "single-q-sac", "td3", "td4", "ddpg"]
PROBLEMS = {
    "Straight": Problem(["--task", "Straight", "--obs", "vector"], OFF_POLICY, "success_rate", 0.95),
    "Pendulum": Problem(["--env", "Pendulum-v1", "--steps", "30000"], ["dsac", "ddpg"], "return_mean", -200),
}
COLUMNS = {
    "Return": "return_mean",
    "Predicted Q": "q_predicted",
    "Realised": "q_realised",
    "Bias": "q_bias",
    "Predicted σ": "q_sigma",
    "Scatter": "q_scatter",
}
SETTINGS = set_flags({"eval.videos": 0, "eval.final_videos": 0, "eval.bias_episodes": 10})
SEEDS = range(3)


def run(out: Path, name: str, algo: str, seed: int) -> dict[str, Any]:
    folder = out / f"{name}-{algo}-{seed}"
    command("train", *PROBLEMS[name].flags, "--algo", algo, "--seed", seed, "--serial", *SETTINGS, "--out", folder)
    last_evaluation = read_rows(folder / "evals.jsonl")[-1]
    return {**last_evaluation, **scores(folder)}


def mean_and_std(results: list[dict[str, Any]], key: str) -> str:
    values = [result[key] for result in results if key in result]
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}" if values else "-"


def report(name: str, algo: str, results: list[dict[str, Any]]) -> bool:
    """Prints one row, and returns whether every seed reached the target."""
    problem = PROBLEMS[name]
    worst = min(result[problem.score] for result in results)
    worst_cell = f"{worst:.0%} success" if problem.score == "success_rate" else f"return {worst:.0f}"
    cells = [name, f"`{algo}`", worst_cell]
    cells += [mean_and_std(results, key) for key in COLUMNS.values()]
    print(table_row(cells), flush=True)
    return worst >= problem.target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("algorithms-%Y%m%d-%H%M%S")))
    flags = parser.parse_args()
    isolate(flags.out)
    print(table_header("Problem", "Algorithm", "Worst seed", *COLUMNS))
    passed = True
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        pending = {}
        for name in flags.problems:
            for algo in PROBLEMS[name].algorithms:
                pending[name, algo] = [pool.submit(run, flags.out, name, algo, seed) for seed in SEEDS]
        for (name, algo), futures in pending.items():
            passed &= report(name, algo, [future.result() for future in futures])
    sys.exit(not passed)
