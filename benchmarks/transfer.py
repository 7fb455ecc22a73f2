"""Learns Straight from a lite server's camera; and drives Curve on a lite server whose car is 25% off."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import common
from common import HEADER, isolate, lite_servers, row, scores, set_flags

RANDOMISATION = {"gains": 0.35, "drag": 0.35, "lag": 0.5, "shift_gap": 0.4}
CARS = {
    "weaker": "throttle = 0.75\nbrake = 0.75\ndrag = 1.25\nsteering = 0.75\nsteering_lag = 0.1875\nshift_gap = 0.25",
    "stronger": "throttle = 1.25\nbrake = 1.25\ndrag = 0.75\nsteering = 1.25\nsteering_lag = 0.1125\ngearing = 1.25",
}
OWN_TOWN = ("--set", "task.carla_town=''")


def train(out: Path, *arguments: object) -> float:
    return common.train(out, "--set", "eval.videos=0", "--set", "eval.final_videos=1", *OWN_TOWN, *arguments)


def camera(folder: Path, port: int) -> bool:
    with lite_servers(2, port):
        seconds = train(folder / "camera", "--task", "Straight", "--obs", "camera", "--set", "eval.stop_at_success=1")
        result = scores(folder / "camera")
        expert = scores("expert", *OWN_TOWN)
    return row("Straight from the camera", result, expert, seconds, result["success_rate"] >= 0.9)


def other_car(folder: Path, port: int) -> bool:
    """Only the randomised policy has to pass."""
    changes = set_flags({f"task.randomise.{key}": value for key, value in RANDOMISATION.items()})
    randomised = folder / "randomised"
    seconds = train(randomised, "--task", "Curve", "--serial", *changes)
    passed = True
    where = ("--task", "Curve", "--town", "Grid")
    for car, text in CARS.items():
        (folder / "car.toml").write_text(text)
        with lite_servers(1, port, "--vehicle", folder / "car.toml"):
            expert = scores("expert", *where, "--set", "task.obs=vector")
            shipped = scores("Curve", *where)
            for name, baseline in (("expert", expert), ("shipped", shipped)):
                row(f"Curve, {name}, on a {car} car", baseline, expert, None, baseline["success_rate"] >= 0.9)
            result = scores(randomised, *where)
            passed &= row(f"Curve, randomised, on a {car} car", result, expert, seconds, result["success_rate"] >= 0.9)
    return passed


if __name__ == "__main__":
    parts = {"camera": camera, "car": other_car}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--port", type=int, default=2000)
    parser.add_argument("--out", type=Path, help="a new folder to keep the runs in")
    flags = parser.parse_args()
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        home = flags.out or Path(scratch, "transfer")
        isolate(home)
        results = [parts[name](home, flags.port) for name in flags.only]
    sys.exit(not all(results))
