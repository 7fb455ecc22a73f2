"""Trains PPO on CartPole-v1 with its default settings and a budget of 100,000 steps.

A run stops once all its validation episodes last the full 500 steps, as no later policy could replace that one as the
best. To pass, the best policy needs a return of 475 over 100 test episodes. The exit status is 1 if any seed fails.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from common import scores, set_flags, table_header, table_row, train

import carla_rl

TARGET = 475
SETTINGS = {"eval.stop_at_return": 500, "eval.videos": 0, "eval.final_videos": 0}  # none of them changes the learning

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("cartpole-%Y%m%d-%H%M%S")))
    flags = parser.parse_args()
    print(table_header("Seed", "Step of the best policy", "Test return", "Verdict"))
    verdicts = []
    for seed in flags.seeds:
        run = flags.out / f"seed-{seed}"
        arguments = ["--env", "CartPole-v1", "--algo", "ppo", "--steps", "100000", "--serial"]
        train(run, *arguments, "--seed", seed, *set_flags(SETTINGS))
        test_return = scores(run)["return_mean"]
        verdicts.append(test_return >= TARGET)
        steps = carla_rl.load_policy(run).steps
        print(table_row([seed, f"{steps:,}", f"{test_return:.1f}", "pass" if verdicts[-1] else "FAIL"]), flush=True)
    sys.exit(not all(verdicts))
