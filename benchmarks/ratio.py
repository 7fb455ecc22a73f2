"""How many steps Straight takes to solve from `bev`, by updates per step. On Unreal, steps are the cost.

It uses the built-in simulator with four worlds and the defaults for servers, evaluated every 1,000 steps.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import tempfile
import time
from pathlib import Path

from common import isolate, meets_straight, set_flags, table_header, table_row
from rows import median_and_range, training

from carla_rl.algorithms import DSAC
from carla_rl.runs.metrics import read_rows
from carla_rl.training.config.resolve import SERVER_DEFAULTS

RECIPE_KEYS = ("batch_size", "n_step", "policy_delay")  # which Straight changes on the built-in simulator alone


def steps_needed(out: Path, ratio: float, seed: int) -> float:
    changes = {f"agent.{key}": getattr(DSAC.CONFIG(), key) for key in RECIPE_KEYS} | {
        "collect.steps_per_update": ratio,
        "collect.warmup": SERVER_DEFAULTS.warmup,
        "collect.num_envs": 4,
        "eval.every": 1000,
        "eval.episodes": 10,
        "eval.videos": 0,
        "eval.bias_episodes": 0,
    }
    with training(out, "--serial", "--seed", seed, "--steps", SERVER_DEFAULTS.steps, *set_flags(changes)) as run:
        while run.poll() is None and not any(map(meets_straight, read_rows(out / "evals.jsonl"))):
            time.sleep(0.5)
    return next((row["step"] for row in read_rows(out / "evals.jsonl") if meets_straight(row)), float("inf"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratios", type=float, nargs="+", default=[8, 2, 1])
    flags = parser.parse_args()
    print(table_header("Steps for each update", "Steps to solve, 3 seeds"))
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(2) as pool:
        folder = Path(scratch, "ratio")
        isolate(folder)
        pending = {}
        for ratio in flags.ratios:
            pending[ratio] = [pool.submit(steps_needed, folder / f"{ratio}-{seed}", ratio, seed) for seed in range(3)]
        for ratio, futures in pending.items():
            steps = [future.result() for future in futures]
            print(table_row([f"{ratio:g}", median_and_range(steps)]), flush=True)
