"""What the benchmarks share: running the commands as a user would, and printing tables of results."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table_header(*columns: str) -> str:
    """The first two lines of a Markdown table."""
    return table_row(columns) + "\n" + "|---" * len(columns) + "|"


HEADER = table_header(
    "Driver", "Tested on", "Training", "Success", "Speed error", "Lateral error", "Return / expert's", "Verdict"
)


def set_flags(settings: Mapping[str, object]) -> list[str]:
    """`--set KEY=VALUE` for each entry."""
    flags = []
    for key, value in settings.items():
        flags += ["--set", f"{key}={value}"]
    return flags


def module(name: str, *arguments: object) -> list[str]:
    """The command line of one of our commands."""
    return [sys.executable, "-m", f"carla_rl.{name}", *map(str, arguments)]


def command(name: str, *arguments: object) -> str:
    """Runs one of our commands, and returns what it printed."""
    return subprocess.run(module(name, *arguments), stdout=subprocess.PIPE, text=True, check=True).stdout


def isolate(folder: Path) -> None:
    """Keeps the benchmark away from the user's own servers."""
    folder.mkdir(parents=True)
    os.environ["CARLA_RL_HOME"] = str(folder.resolve() / "home")


@contextlib.contextmanager
def lite_servers(count: int, port: int, *arguments: object) -> Iterator[None]:
    command("fleet", "start", count, "--lite", "--port", port, "--", *arguments)
    try:
        yield
    finally:
        command("fleet", "stop")


def scores(driver: object, *arguments: object) -> dict[str, Any]:
    """Of a policy or a scripted driver, on 100 test episodes."""
    printed = subprocess.run(
        module("evaluate", driver, "--episodes", 100, "--json", *arguments), capture_output=True, text=True
    )
    if printed.returncode:
        sys.exit(printed.stderr)
    return json.loads(printed.stdout)


def meets_straight(result: dict[str, Any]) -> bool:
    """Whether these scores count as solving the task Straight."""
    return result["success_rate"] >= 0.95 and result["speed_error"] <= 0.5 and result["lateral_error"] <= 0.2


def error_cells(result: dict[str, Any]) -> list[str]:
    return ["-" if result[key] is None else f"{result[key]:.2f}" for key in ("speed_error", "lateral_error")]


def row(label: str, result: dict[str, Any], expert: dict[str, Any], seconds: float | None, passed: bool) -> bool:
    """Prints one row of the table, and returns `passed`."""
    cells = [
        label,
        f"{result['town']}, {result['simulator']}",
        "-" if seconds is None else f"{seconds:.0f} s",
        f"{result['success_rate']:.0%}",
        *error_cells(result),
        f"{result['return_mean'] / expert['return_mean']:.2f}",
        "pass" if passed else "FAIL",
    ]
    print(table_row(cells), flush=True)
    return passed


def train(out: Path, *arguments: object) -> float:
    """Trains to the end, and returns the seconds that it took."""
    started_at = time.monotonic()
    command("train", *arguments, "--out", out)
    return time.monotonic() - started_at
