"""The Leaderboard's routes on the built-in simulator: skipped scenarios, the expert, heedless drivers, and speed.

    python benchmarks/leaderboard.py ROUTES [--only skips town13 longest6 speed]

ROUTES is a folder with `test/longest6.xml`, `test/town13/` and any other route files or .tar.gz archives of them.
It needs CARLA's towns (`carla-rl maps get`). The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import collections
import json
import statistics
import sys
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from common import command, table_header, table_row

import carla_rl
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.route_file import read_routes, town_name
from carla_rl.scenarios.program import compile_route
from carla_rl.scenarios.registry import scenario_types

WORLDS = 64
WARM_UP_STEPS = 300  # so that episodes are in every phase, and resets come at their usual rate
TIMED_STEPS = 100
ROUNDS = 3

Row = tuple[str, str, str, bool | None]
"""A measure, its target, the result, and whether that passes."""


def skips(routes: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as unpacked, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of routes with one keypoint
        for archive in routes.rglob("*.tar.gz"):
            with tarfile.open(archive) as file:
                file.extractall(Path(unpacked, archive.name), filter="data")
        specs = read_routes(routes) + (read_routes(unpacked) if any(Path(unpacked).iterdir()) else [])
    by_town = collections.defaultdict(list)
    for spec in specs:
        by_town[town_name(spec)].append(spec)
    counts: collections.Counter[str] = collections.Counter()
    for name, own in by_town.items():
        town = catalog.load(name)
        for program in (compile_route(town, spec) for spec in own):
            counts.update("adapted" if each.adapted else "placed" for each in program.placed)
            counts.update("skipped" if each.type in scenario_types() else "unknown" for each in program.skipped)
    total = counts.total() - counts["unknown"]
    share = counts["skipped"] / total
    yield "Scenarios of known types that are skipped", "under 1%", f"{share:.2%} of {total:,}", share < 0.01
    yield "Those placed in an adapted form", "-", f"{counts['adapted'] / total:.2%}", None
    yield "Scenarios of other types", "-", str(counts["unknown"]), None


def evaluate(driver: str, routes: Path, *arguments: str) -> dict[str, Any]:
    """Scripted drivers observe nothing, so no view is drawn."""
    flags = ("--sim", "builtin", "--json", "--set", "task.obs=vector")
    return json.loads(command("evaluate", driver, "--routes", routes, *flags, *arguments))


def town13(routes: Path) -> Iterator[Row]:
    folder = routes / "test" / "town13"
    expert = evaluate("expert", folder)
    success = expert["success_rate"]
    worst, own = min(expert["by_scenario"].items(), key=lambda item: item[1]["success_rate"])
    yield "Expert on `town13`: success", "90%", f"{success:.1%} of {expert['episodes']}", success >= 0.9
    result = f"{own['success_rate']:.0%} of {own['episodes']}, `{worst}`"
    yield "Its worst type", "above 0", result, own["success_rate"] > 0
    yield "Its success by Bench2Drive's rule", "-", f"{expert['bench2drive_success_rate']:.1%}", None
    for label, settings in (("", ()), (", with no background to run into", ("--set", "task.drive.background=false"))):
        success = evaluate("heedless", folder, *settings)["success_rate"]
        yield f"`heedless` on `town13`{label}", "under 40%", f"{success:.1%}", success < 0.4


def longest6(routes: Path) -> Iterator[Row]:
    started_at = time.monotonic()
    expert = evaluate("expert", routes / "test" / "longest6.xml", "--leaderboard", "2.0")
    minutes = (time.monotonic() - started_at) / 60
    score = expert["driving_score"]
    low, high = expert["intervals"]["driving_score"]
    yield "Expert on `longest6`, 2.0 rules: driving score", "70", f"{score:.1f} ({low:.0f} to {high:.0f})", score >= 70
    yield "Its time, from the command to its exit", "under 5 min", f"{minutes:.1f} min", minutes < 5


def stepper(task: str, obs: str) -> Callable[[int], float]:
    """Makes a function that takes that many steps, and returns their CPU seconds without the expert's."""
    env = gymnasium.make_vec(f"CarlaRL/{task}-v1", WORLDS, obs=obs)
    env.reset(seed=0)
    expert = carla_rl.Expert(env)

    def step(count: int) -> float:
        seconds = 0.0
        for _ in range(count):
            actions: np.ndarray = expert()
            started_at = time.process_time()
            env.step(actions)
            seconds += time.process_time() - started_at
        return seconds

    step(WARM_UP_STEPS)
    return step


def speed(routes: Path) -> Iterator[Row]:
    for obs in ("vector", "bev"):
        town = stepper("Town", obs)
        drive = stepper("Drive", obs)
        ratios = [town(TIMED_STEPS) / drive(TIMED_STEPS) for _ in range(ROUNDS)]
        ratio = statistics.median(ratios)
        result = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        yield f"`Drive`'s steps a CPU second over `Town`'s, from `{obs}`", "0.5", result, ratio >= 0.5


MEASURES = {measure.__name__: measure for measure in (skips, town13, longest6, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("routes", type=Path)
    parser.add_argument("--only", nargs="+", default=list(MEASURES), choices=MEASURES)
    arguments = parser.parse_args()
    print(table_header("Measure", "Target", "Result", "Verdict"))
    verdicts = []
    for name in arguments.only:
        for *cells, passed in MEASURES[name](arguments.routes):
            print(table_row([*cells, {None: "-", True: "pass", False: "FAIL"}[passed]]), flush=True)
            verdicts.append(passed)
    sys.exit(False in verdicts)


if __name__ == "__main__":
    main()
