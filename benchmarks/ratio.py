"""How many steps Straight takes to solve from `bev`, by updates per step. On Unreal, steps are the cost.

It uses the built-in simulator with four worlds and the defaults for servers, evaluated every 1,000 steps.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import tempfile
import time
from pathlib import Path

from common import isolate, meets_straight
from rows import spread, training

from carla_rl.runs.metrics import read_rows
from carla_rl.training.config.resolve import SERVERS


def steps_needed(out: Path, ratio: float, seed: int) -> float:
    changes = {"collect.steps_per_update": ratio, "collect.warmup": SERVERS["warmup"], "collect.num_envs": 4}
    changes |= {"eval.every": 1000, "eval.episodes": 10, "eval.videos": 0, "eval.bias_episodes": 0}
    flags = [part for key, value in changes.items() for part in ("--set", f"{key}={value}")]
    with training(out, "--serial", "--seed", seed, "--steps", SERVERS["steps"], *flags) as run:
        while run.poll() is None and not any(map(meets_straight, read_rows(out / "evals.jsonl"))):
            time.sleep(0.5)
    return next((row["step"] for row in read_rows(out / "evals.jsonl") if meets_straight(row)), float("inf"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratios", type=float, nargs="+", default=[8, 2, 1])
    print("| Steps for each update | Steps to solve, 3 seeds |\n|---|---|")
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(2) as pool:
        isolate(folder := Path(scratch, "ratio"))
        jobs = {
            r: [pool.submit(steps_needed, folder / f"{r}-{s}", r, s) for s in range(3)]
            for r in parser.parse_args().ratios
        }
        for ratio, own in jobs.items():
            print(f"| {ratio:g} | {spread([job.result() for job in own])} |", flush=True)
