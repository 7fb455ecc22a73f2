"""Drives 100 test episodes of every task with the expert, and with a driver that ignores road users and signals.

A cell is the expert's success in per cent, and after a slash the other's. The expert must reach 95 in every town that
the task fits. It needs `carla-rl maps get`.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from common import command, isolate, lite_servers, scores, table_header, table_row

from carla_rl.roads import catalog

TOWNS = ("Grid", "Ring", "Roundabout", "Town01", "Town03", "Town05", "Town10HD")
SERVER_TOWNS = {"Lane": "Ring", "Follow": "Ring", "Roundabout": "Roundabout"}  # on the lite server; else Grid
WITHOUT_TRAFFIC = ("Straight", "Curve", "Long", "Lane")
ROWS = (*WITHOUT_TRAFFIC, "Follow", "Junction", "Roundabout", "Navigate", "Town regular", "Town dense")


def success(driver: str, label: str, *where: str) -> int:
    task, _, density = label.partition(" ")
    flags = ["--task", task, "--set", "task.obs=vector", "--leaderboard", "off"]
    if density:
        flags += ["--set", f"task.traffic.density={density}"]
    return round(100 * scores(driver, *flags, *where)["success_rate"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=ROWS, choices=ROWS)
    parser.add_argument("--port", type=int, default=2000)
    flags = parser.parse_args()
    worst = 100
    print(table_header("Task", *TOWNS, "Lite server"))
    with contextlib.ExitStack() as stack:
        paths = [str(catalog.find(town)) for town in TOWNS]  # the isolated home has none of them
        isolate(Path(stack.enter_context(tempfile.TemporaryDirectory()), "expert"))
        routes = {town: json.loads(command("maps", "show", town, "--json"))["routes"] for town in paths}
        stack.enter_context(lite_servers(1, flags.port))
        for label in flags.tasks:
            cells = []
            drivers = ["expert"] if label in WITHOUT_TRAFFIC else ["expert", "heedless"]
            for town in paths:
                fits = routes[town][label.split()[0]]
                cells.append([success(each, label, "--town", town, "--sim", "builtin") for each in drivers if fits])
            on_server = ("--sim", "carla", "--town", SERVER_TOWNS.get(label, "Grid"))
            cells.append([] if label == "Town dense" else [success("expert", label, *on_server)])  # too slow
            worst = min(worst, *(cell[0] for cell in cells if cell))
            texts = [" / ".join(map(str, cell)) if cell else "-" for cell in cells]
            print(table_row([label, *texts]), flush=True)
    sys.exit(worst < 95)
