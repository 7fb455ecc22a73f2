"""Measures learning from data. Every run is serial on the built-in simulator, and is scored on 100 test episodes.

cloning  Curve by bc from 50,000 steps of the expert, with default settings. It needs 90% success.
dagger   Town from bev by dagger and by dsac, each until 90% of its validation episodes succeed or its steps are used.
offline  Curve from vector by iql and by bc, on the same data of mixed quality. iql needs the higher mean return.
"""

from __future__ import annotations

import argparse
import json
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from common import command, scores, set_flags, table_header, table_row, train

BUILTIN = ["--sim", "builtin"]
NO_VIDEOS = {"eval.videos": 0, "eval.final_videos": 0}
TARGET = 0.9
MIXED_DRIVERS = {
    "expert": ["expert", "--noise", 0.3, "--steps", 10_000],
    "crawling": ["crawling", "--noise", 0.3, "--steps", 15_000],
    "speeding": ["speeding", "--noise", 0.3, "--steps", 15_000],
    "random": ["random", "--steps", 10_000],
}
MIXED_UPDATES = 3000
COLUMNS = ("Steps", "Updates", "CPU s", "Wall s", "Success", "Return")


def child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def collected(out: Path, *arguments: object) -> dict[str, Any]:
    """The data set's summary."""
    return json.loads(command("collect", *arguments, *BUILTIN, "--jobs", 1, "--out", out, "--json"))


def measure(out: Path, *arguments: object) -> dict[str, Any]:
    """Trains and tests, unless the folder has that result already. The times are of the whole `train` command."""
    stored = out / "benchmark.json"
    if not stored.exists():
        cpu_before = child_cpu_seconds()
        wall = train(out, *arguments, *BUILTIN, "--serial", "--device", "cpu")
        times = {"cpu": child_cpu_seconds() - cpu_before, "wall": wall}
        record = json.loads((out / "run.json").read_text())
        steps = 0 if record["algo"] in ("bc", "iql") else record["steps"]
        stored.write_text(json.dumps({**scores(out, *BUILTIN), **times, "steps": steps, "updates": record["updates"]}))
    return json.loads(stored.read_text())


def print_row(label: str, result: dict[str, Any]) -> None:
    cells = [f"{result[key]:,.0f}" if key in result else "-" for key in ("steps", "updates", "cpu", "wall")]
    print(table_row([label, *cells, f"{result['success_rate']:.0%}", f"{result['return_mean']:.1f}"]), flush=True)


def cloning(flags: argparse.Namespace) -> bool:
    data = flags.out / "curve-expert"
    collected(data, "expert", "--task", "Curve", "--steps", 50_000)
    arguments = ["--task", "Curve", "--algo", "bc", "--dataset", data]
    results = [measure(flags.out / f"curve-bc-{seed}", *arguments, "--seed", seed) for seed in flags.seeds]
    for seed, result in zip(flags.seeds, results, strict=True):
        print_row(f"Curve, `bc`, seed {seed}", result)
    return all(result["success_rate"] >= TARGET for result in results)


def dagger(flags: argparse.Namespace) -> bool:
    settings = NO_VIDEOS | {"eval.episodes": 20, "eval.bias_episodes": 0, "eval.stop_at_success": TARGET}
    arguments = ["--task", "Town", "--steps", flags.town_steps, *set_flags(settings)]
    for seed in flags.seeds:
        for algo, *teacher in (["dagger", "--teacher", "expert"], ["dsac"]):
            result = measure(flags.out / f"town-{algo}-{seed}", *arguments, "--algo", algo, *teacher, "--seed", seed)
            print_row(f"Town, `{algo}`, seed {seed}", result)
    return True  # it has no target


def offline(flags: argparse.Namespace) -> bool:
    task = ["--task", "Curve", "--obs", "vector"]
    arguments = [*task, "--steps", MIXED_UPDATES, *set_flags(NO_VIDEOS | {"eval.bias_episodes": 0})]
    for name, driver in MIXED_DRIVERS.items():
        data = flags.out / f"mixed-{name}"
        summary = collected(data, *driver, *task)
        print_row(f"The data of `{name}`", {key: summary[key] for key in ("steps", "success_rate", "return_mean")})
        arguments += ["--dataset", data]
    mean_returns = {}
    for algo in ("bc", "iql"):
        returns = []
        for seed in flags.seeds:
            result = measure(flags.out / f"mixed-{algo}-{seed}", *arguments, "--algo", algo, "--seed", seed)
            print_row(f"Mixed, `{algo}`, seed {seed}", result)
            returns.append(result["return_mean"])
        mean_returns[algo] = statistics.fmean(returns)
    return mean_returns["iql"] > mean_returns["bc"]


PARTS = {part.__name__: part for part in (cloning, dagger, offline)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--town-steps", type=int, default=480_000, help="the budget of each run on Town")
    default_out = Path("runs", time.strftime("imitation-%Y%m%d-%H%M%S"))
    parser.add_argument("--out", type=Path, default=default_out, help="results that it has already are kept")
    flags = parser.parse_args()
    print(table_header("Run", *COLUMNS))
    passed = all([PARTS[name](flags) for name in flags.only])  # noqa: C419 (each part runs, whatever the others gave)
    print("pass" if passed else "FAIL")
    sys.exit(not passed)
