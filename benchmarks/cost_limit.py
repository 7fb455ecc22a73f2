"""Trains DSAC on Follow under tighter and tighter cost limits, and scores each policy on 100 test episodes.

Follow's own reward pays for keeping a safe speed. Here it is `completion` instead, which pays for distance and charges
only 1 for a collision, so a policy without a limit tailgates. The endings and the rule of success are Follow's own.

To pass, the mean cost must fall with each tighter limit, and no limit may lower the mean success.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from common import set_flags, table_header, table_row, train

import carla_rl
from carla_rl.env.config.files import load_task
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.metrics import summarise
from carla_rl.runs.metrics import read_rows
from carla_rl.runs.seeds import SeedSet

SETTINGS = {
    "task.reward.preset": "completion",
    "agent.reward_scale": 3,  # a step at the target speed then pays about 1
    "agent.n_step": 3,
    "eval.episodes": 30,
    "eval.bias_episodes": 0,
    "eval.videos": 0,
    "eval.final_videos": 0,
}
COLUMNS = {
    "Cost": ("cost", ".2f"),
    "Success": ("success_rate", ".0%"),
    "Return": ("return_mean", ".1f"),
    "Last policy's cost": ("last_cost", ".2f"),
    "Its success": ("last_success_rate", ".0%"),
    "Final multiplier": ("multiplier", ".1f"),
}


def test_scores(make_driver: Any) -> dict[str, Any]:
    task = load_task("Follow", {"obs": "vector", "reward": {"preset": "completion"}})
    with contextlib.closing(EvalEnvs(task, None, 100)) as envs:
        return summarise(envs.drive(make_driver, SeedSet.TEST.first(0)))


def measure(limit: float | None, seed: int, flags: argparse.Namespace) -> dict[str, Any]:
    """The best policy's scores, and some of the last one's, which no validation has selected."""
    run = flags.out / f"limit-{limit}-seed-{seed}"
    if not run.exists():
        settings = SETTINGS if limit is None else SETTINGS | {"agent.cost_limit": limit}
        task = ["--task", "Follow", "--obs", "vector", "--sim", "builtin", "--serial"]
        train(run, *task, "--steps", flags.steps, "--seed", seed, *set_flags(settings))
    best = test_scores(lambda env: carla_rl.load_policy(run))
    last = test_scores(lambda env: carla_rl.load_policy(run / "policies" / "last.safetensors"))
    multipliers = [row["lagrange_multiplier"] for row in read_rows(run / "metrics.jsonl") if "cost_q" in row]
    multiplier = multipliers[-1] if multipliers else None
    return best | {"last_cost": last["cost"], "last_success_rate": last["success_rate"], "multiplier": multiplier}


def print_row(label: str, results: list[dict[str, Any]]) -> None:
    cells = [label]
    for key, form in COLUMNS.values():
        cells.append(", ".join(format(each[key], form) for each in results if each.get(key) is not None) or "-")
    print(table_row(cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limits", type=float, nargs="+", default=[0.3, 0.05])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=100_000)
    default_out = Path("runs", time.strftime("cost-limit-%Y%m%d-%H%M%S"))
    parser.add_argument("--out", type=Path, default=default_out, help="runs that it has already are only scored")
    flags = parser.parse_args()
    torch.set_num_threads(1)  # more only spin, on batches this small
    print(table_header("Limit", *COLUMNS))
    costs = []
    successes = []
    for limit in [None, *sorted(flags.limits, reverse=True)]:
        results = [measure(limit, seed, flags) for seed in flags.seeds]
        print_row(str(limit), results)
        costs.append(statistics.fmean(each["cost"] for each in results))
        successes.append(statistics.fmean(each["success_rate"] for each in results))
    print_row("The expert", [test_scores(carla_rl.Expert)])
    passed = all(looser > tighter for looser, tighter in itertools.pairwise(costs)) and min(successes) == successes[0]
    print("pass" if passed else "FAIL")
    sys.exit(not passed)
