"""Trains with default settings and scores each policy on 100 test episodes, beside the expert and three controls.

Straight needs 95% success, a speed error of at most 0.5 m/s and a lateral error of at most 0.2 m. Controls must
succeed in under 30% of episodes. The other tasks need 95% success. The exit status is 1 if any row fails.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import HEADER, isolate, lite_servers, meets_straight, row, scores, train

import carla_rl
from carla_rl.env.config.files import load_task
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.metrics import summarise
from carla_rl.runs.seeds import SeedSet


def control_scores(driver: Callable[[Any], np.ndarray]) -> dict[str, Any]:
    """Of a driver that should fail, on the test episodes of Straight."""
    return summarise(EvalEnvs(load_task("Straight"), None, 100).drive(lambda env: driver, SeedSet.TEST.first(0)))


def straight(flags: argparse.Namespace) -> Iterator[bool]:
    def check(label: str, run: Path, seconds: float | None, *where: object) -> bool:
        result = scores(run, *where)
        return row(label, result, scores("expert", *where), seconds, meets_straight(result))

    for seed in flags.seeds:
        run = flags.out / f"seed-{seed}"
        yield check(f"Straight, seed {seed}", run, train(run, "--task", "Straight", "--seed", seed))
    first = flags.out / f"seed-{flags.seeds[0]}"
    run = flags.out / "town01"
    yield check(
        "Straight, in Town01", run, train(run, "--task", "Straight", "--town", flags.town01), "--town", flags.town01
    )

    os.environ["CARLA_RL_MAPS"] = str(flags.town01.parent)  # so that the servers list Town01, as Unreal does
    with lite_servers(3, flags.port):
        run = flags.out / "servers"
        yield check("Straight, on 3 lite servers", run, train(run, "--task", "Straight"))
        for town in ((), ("--town", "Grid")):
            yield check(f"Straight, seed {flags.seeds[0]}", first, None, *town)

    policy = carla_rl.load_policy(first)
    expert = scores("expert")
    controls = {
        "Random actions": scores("random"),
        "Throttle 0.5, no steering": control_scores(lambda obs: np.tile([0.5, 0.0], (len(obs["bev"]), 1))),
        f"Seed {flags.seeds[0]} with a blank view": control_scores(lambda obs: policy({**obs, "bev": 0 * obs["bev"]})),
    }
    for label, result in controls.items():
        yield row(label, result, expert, None, result["success_rate"] < 0.3)


def other_task(task: str, flags: argparse.Namespace) -> Iterator[bool]:
    seconds = train(flags.out / task, "--task", task, "--seed", flags.seeds[0])
    result = scores(flags.out / task)
    yield row(
        f"{task}, seed {flags.seeds[0]}",
        result,
        scores("expert", "--task", task),
        seconds,
        result["success_rate"] >= 0.95,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--town01", type=lambda text: Path(text).resolve(), required=True, help="CARLA's Town01.xodr")
    parser.add_argument("--tasks", nargs="+", default=["Straight", "Curve", "Long", "Lane", "Follow"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--port", type=int, default=2400)
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("learning-%Y%m%d-%H%M%S")))
    flags = parser.parse_args()
    isolate(flags.out)
    print(HEADER)
    verdicts = []
    for task in flags.tasks:
        verdicts += straight(flags) if task == "Straight" else other_task(task, flags)
    sys.exit(not all(verdicts))
