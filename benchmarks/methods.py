"""Compares the eight methods on Straight from `vector`, and DSAC with DDPG on Pendulum, each over three seeds.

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
from typing import Any

from common import command, isolate, scores

from carla_rl.agents.names import OFF_POLICY
from carla_rl.runs.metrics import read_rows

ONE_CAR = [algo for algo in OFF_POLICY if algo != "maddpg"]
PROBLEMS = {
    "Straight": (["--task", "Straight", "--obs", "vector"], ONE_CAR, "success_rate", 0.95),
    "Pendulum": (["--env", "Pendulum-v1", "--steps", "30000"], ["dsac", "ddpg"], "return_mean", -200),
}
COLUMNS = {"Return": "return_mean", "Predicted Q": "q_predicted", "Realised": "q_realised", "Bias": "q_bias"}
COLUMNS |= {"Predicted σ": "q_sigma", "Scatter": "q_scatter"}
SETTINGS = ["--set", "eval.videos=0", "--set", "eval.final_videos=0", "--set", "eval.bias_episodes=10"]


def run(out: Path, env_spec: str, algo: str, seed: int) -> dict[str, Any]:
    folder = out / f"{env_spec}-{algo}-{seed}"
    command("train", *PROBLEMS[env_spec][0], "--algo", algo, "--seed", seed, "--serial", *SETTINGS, "--out", folder)
    return {**read_rows(folder / "evals.jsonl")[-1], **scores(folder)}


def spread(results: list[dict[str, Any]], key: str) -> str:
    values = [result[key] for result in results if key in result]
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}" if values else "-"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("methods-%Y%m%d-%H%M%S")))
    flags = parser.parse_args()
    passed = True
    isolate(flags.out)
    print(f"| Problem | Method | Worst seed | {' | '.join(COLUMNS)} |\n{'|---' * (3 + len(COLUMNS))}|")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = [(env_spec, algo) for env_spec in flags.problems for algo in PROBLEMS[env_spec][1]]
        pending = {row: [pool.submit(run, flags.out, *row, seed) for seed in range(3)] for row in rows}
        for (env_spec, algo), futures in pending.items():
            results = [future.result() for future in futures]
            (*_, key, least) = PROBLEMS[env_spec]
            worst = min(result[key] for result in results)
            passed &= worst >= least
            cells = [env_spec, f"`{algo}`", f"{worst:.0%} success" if key == "success_rate" else f"return {worst:.0f}"]
            print(f"| {' | '.join(cells + [spread(results, each) for each in COLUMNS.values()])} |", flush=True)
    sys.exit(not passed)
