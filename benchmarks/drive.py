"""The policies for Drive on the Leaderboard's routes, on the built-in simulator. Their cards' tables come from here.

    python benchmarks/drive.py ROUTES [--policy Drive] [--student DriveBev] [--only town13 longest6 cars student]

ROUTES is a folder with `test/longest6.xml` and `test/town13/`. It needs CARLA's towns (`carla-rl maps get`). The exit
status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import command, set_flags, table_header, table_row

CARS = {
    "weaker": {"throttle": 0.85, "brake": 0.85, "steering": 0.85, "drag": 1.15},
    "stronger": {"throttle": 1.15, "brake": 1.15, "steering": 1.15, "drag": 0.85},
}
SEEDS = 3

Row = tuple[str, str, str, bool | None]
"""A measure, its target, the result, and whether that passes."""


@functools.cache
def evaluate(driver: str, routes: Path, *arguments: object) -> dict[str, Any]:
    return json.loads(command("evaluate", driver, "--routes", routes, "--sim", "builtin", "--json", *arguments))


def in_town13(flags: argparse.Namespace, driver: str, *arguments: str) -> dict[str, Any]:
    return evaluate(driver, flags.routes / "test" / "town13", "--repetitions", SEEDS, *arguments)


def success_rows(flags: argparse.Namespace, driver: str, target: float) -> Iterator[Row]:
    result = in_town13(flags, driver)
    success = result["success_rate"]
    low, high = result["intervals"]["success_rate"]
    text = f"{success:.1%} of {result['episodes']} ({low:.0%} to {high:.0%})"
    yield f"`{driver}` on `town13`: success", f"{target:.0%}", text, success >= target
    yield "By Bench2Drive's rule", "-", f"{result['bench2drive_success_rate']:.1%}", None
    bound = max(2 * in_town13(flags, "expert")["jerk"], 3)
    yield "Its jerk, m/s³", f"{bound:.1f}", f"{result['jerk']:.1f}", result["jerk"] <= bound


def town13(flags: argparse.Namespace) -> Iterator[Row]:
    yield from success_rows(flags, flags.policy, 0.85)
    by_type = in_town13(flags, flags.policy)["by_scenario"]
    worst, own = min(by_type.items(), key=lambda item: item[1]["success_rate"])
    text = f"{own['success_rate']:.0%} of {own['episodes']}, `{worst}`"
    yield "Its worst type", "above 0", text, own["success_rate"] > 0


def longest6(flags: argparse.Namespace) -> Iterator[Row]:
    routes = flags.routes / "test" / "longest6.xml"
    result = evaluate(flags.policy, routes, "--leaderboard", "2.0", "--repetitions", SEEDS)
    score = result["driving_score"]
    low, high = result["intervals"]["driving_score"]
    yield "On `longest6`, 2.0 rules: driving score", "70", f"{score:.1f} ({low:.0f} to {high:.0f})", score >= 70
    yield "Its route completion", "-", f"{result['route_completion']:.1%}", None


def cars(flags: argparse.Namespace) -> Iterator[Row]:
    usual = in_town13(flags, flags.policy)["success_rate"]
    for name, car in CARS.items():
        settings = set_flags({f"task.vehicle.{key}": value for key, value in car.items()})
        kept = in_town13(flags, flags.policy, *settings)["success_rate"] / usual
        yield f"Its success on `town13` that it keeps with a 15% {name} car", "90%", f"{kept:.1%}", kept >= 0.9


def student(flags: argparse.Namespace) -> Iterator[Row]:
    yield from success_rows(flags, flags.student, 0.75)


def print_by_type(flags: argparse.Namespace, policies: list[str]) -> None:
    drivers = [*policies, "expert", "heedless"]
    results = [in_town13(flags, driver) for driver in drivers]
    print("\n" + table_header("Scenario type", "Drives", *(f"`{driver}`" for driver in drivers)))
    for name, first in sorted(results[0]["by_scenario"].items()):
        rates = [f"{result['by_scenario'][name]['success_rate']:.0%}" for result in results]
        print(table_row([f"`{name}`", first["episodes"], *rates]))
    print(table_row(["All", results[0]["episodes"], *(f"{result['success_rate']:.1%}" for result in results)]) + "\n")
    for driver, result in zip(drivers, results, strict=True):
        print(f"`{driver}` failed by: {result['failure_reasons']}")


MEASURES = {measure.__name__: measure for measure in (town13, longest6, cars, student)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("routes", type=Path)
    parser.add_argument("--policy", default="Drive")
    parser.add_argument("--student", default="DriveBev")
    parser.add_argument("--only", nargs="+", default=list(MEASURES), choices=MEASURES)
    flags = parser.parse_args()
    print(table_header("Measure", "Target", "Result", "Verdict"))
    verdicts = []
    for name in flags.only:
        for *cells, passed in MEASURES[name](flags):
            print(table_row([*cells, {None: "-", True: "pass", False: "FAIL"}[passed]]), flush=True)
            verdicts.append(passed)
    drivers = {"town13": flags.policy, "student": flags.student}
    if policies := [driver for name, driver in drivers.items() if name in flags.only]:
        print_by_type(flags, policies)
    sys.exit(False in verdicts)


if __name__ == "__main__":
    main()
