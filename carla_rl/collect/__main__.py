"""Record a driver's episodes as a data set, on training seeds and routes. `train --dataset` learns from it.

To go on after Ctrl-C or a crash, or to add steps, run the command again with the same --out.

examples:
  carla-rl collect expert --task Curve --steps 50000 --out data/curve
  carla-rl collect expert --task Town --obs vector --noise 0.2 --steps 200000 --out data/noisy
  carla-rl collect runs/NAME --obs camera --steps 100000 --out data/camera
  carla-rl collect random --env Pendulum-v1 --steps 10000 --out data/pendulum
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import sys
import time
import warnings
from collections.abc import Callable, Sequence

from carla_rl import cli
from carla_rl.experiments.driver_flags import path_or_none, setting_changes


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl collect", __doc__)
    add = parser.add_argument
    one_of = parser.add_mutually_exclusive_group().add_argument
    add(
        "driver",
        metavar="POLICY|expert",
        help="anything that `evaluate` takes: a run, a policy file, a shipped policy, FILE.py:NAME, an ONNX file, an "
        "SB3 zip, or a scripted driver such as expert, proportional or random",
    )
    one_of("--task", metavar="NAME|FILE", help="such as Town or Town-v0 (default: the policy's own, or Straight)")
    one_of("--env", metavar="GYM_ID", help="another Gymnasium environment, instead of a task")
    add("--steps", metavar="N", type=cli.bounded_int(1, 10**10), required=True, help="how many to record")
    add("--out", metavar="DIR", type=cli.path, required=True, help="the data set's folder")
    add("--noise", metavar="STD", type=_number_up_to(10), default=0.0, help="Gaussian, on actions from -1 to 1")
    add("--epsilon", metavar="P", type=_number_up_to(1), default=0.0, help="the probability of a random action")
    add("--obs", metavar="NAME,...", help="what is recorded (default: what the policy observes, or the task's)")
    add("--actions", metavar="continuous|discrete", help="what is recorded (default: the policy's, or the task's)")
    add("--policy-obs", metavar="NAME,...", help="what a function observes, if not what is recorded")
    add("--town", metavar="NAME|FILE,...", help="towns to share the steps among, instead of the task's")
    add("--routes", metavar="PATH", help="the training routes of a Leaderboard file or folder (default task: Drive)")
    add("--route-ids", metavar="0,3-5", help="only the routes with these ids")
    add("--seed", metavar="S", type=cli.bounded_int(0, 2**53), default=0, help="picks episodes and noise (default: 0)")
    add("--jobs", metavar="N", type=cli.bounded_int(1, 1024), help="workers (default: one for each core or server)")
    cli.add_simulator_flags(parser)
    add(
        "--vec-normalize",
        metavar="FILE|none",
        type=path_or_none,
        help="an SB3 policy's VecNormalize statistics (default: beside its zip)",
    )
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a task.*, env.* or timeouts.* setting")
    add("--json", action="store_true", help="print the summary as one JSON object")
    cli.add_trust_flag(parser)
    return parser


def _number_up_to(maximum: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value <= maximum:
            raise argparse.ArgumentTypeError(f"must be a number from 0 to {maximum}, not '{text}'")
        return value

    return convert


def _routes(flags: argparse.Namespace) -> dict[str, str] | None:
    if flags.routes is None and flags.route_ids is None:
        return None
    cli.check_route_flags(flags.routes, flags.route_ids)
    return {"routes_file": flags.routes, "route_ids": flags.route_ids}


def _collect(flags: argparse.Namespace) -> list[str]:
    """Returns the warnings that it has printed."""
    routes = _routes(flags)
    changes = setting_changes(flags)

    from carla_rl.collect.choice import choose
    from carla_rl.collect.collection import Collection
    from carla_rl.collect.noise import Noise
    from carla_rl.collect.progress import CollectionProgress
    from carla_rl.evaluation.drivers import EnvRequest
    from carla_rl.fleet.config import SimulatorChoice
    from carla_rl.runs.env_spec import named_env

    simulator = {"sim": flags.sim or "auto", "servers": flags.servers or (), "timeouts": changes.pop("timeouts", {})}
    with warnings.catch_warnings(record=True) as of_files:
        request = EnvRequest(named_env(vars(flags)), changes, routes, flags.trust_code)
        choice = choose(flags.driver, request, flags.policy_obs, flags.vec_normalize)
    display = CollectionProgress(flags.steps)
    of_policy = choice.foreign.warnings if choice.foreign else []
    for message in [*choice.driver.warnings, *of_policy, *(str(each.message) for each in of_files)]:
        display.warn(message)
    collection = Collection(
        choice=choice,
        source=flags.driver,
        out=flags.out,
        steps=flags.steps,
        seed=flags.seed,
        noise=Noise(flags.noise, flags.epsilon),
        jobs=flags.jobs,
        simulator=SimulatorChoice.parse(simulator),
    )
    collection.run(display)
    return display.warnings


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    started_at = time.monotonic()
    with contextlib.redirect_stdout(sys.stderr):  # what a policy's code prints must not get into the summary
        messages = _collect(flags)

    from carla_rl.runs.datasets.description import describe
    from carla_rl.runs.datasets.reader import Dataset

    summary = Dataset(flags.out).summary()
    seconds = time.monotonic() - started_at
    if flags.json:
        print(json.dumps({**summary, "seconds": round(seconds, 2), "warnings": messages}))
    else:
        print(f"{describe(summary)}\nTook {seconds:,.1f} s.")
    return 0


if __name__ == "__main__":
    cli.run(main)
