"""Checks that CARLA's twelve towns are read right: their signals are counted, and the expert drives in each.

It needs `carla-rl maps get`. The exit status is 1 if a count differs from the file's, or if the expert succeeds in
under 95 of 100 test episodes of Navigate or Town.
"""

from __future__ import annotations

import argparse
import sys
from typing import NamedTuple

from common import scores, table_header, table_row

from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog
from carla_rl.roads.town import Signal, Town

MIN_SUCCESS = 95  # per cent
TASKS = ("Navigate", "Town")
ROUND_LIGHT = b"1000001"  # the OpenDRIVE type that the reference counts


class Counts(NamedTuple):
    lights: int
    stop_signs: int
    painted_stops: int


REFERENCE = {
    "Town01": Counts(36, 0, 0),
    "Town02": Counts(24, 0, 0),
    "Town03": Counts(38, 0, 22),
    "Town04": Counts(43, 0, 10),
    "Town05": Counts(54, 5, 23),
    "Town06": Counts(19, 0, 0),
    "Town07": Counts(17, 19, 0),
    "Town10HD": Counts(17, 3, 3),
    "Town11": Counts(594, 0, 0),
    "Town12": Counts(1118, 609, 336),
    "Town13": Counts(1152, 1065, 1025),
    "Town15": Counts(25, 7, 6),
}
"""Counted in CARLA 0.9.15's OpenDRIVE files, without our compiler."""


def count(town: Town) -> Counts:
    signals = town.signals
    is_stop = signals["kind"] == Signal.STOP_SIGN
    return Counts(
        lights=int(((signals["kind"] == Signal.LIGHT) & (signals["type"] == ROUND_LIGHT)).sum()),
        stop_signs=int((is_stop & ~signals["is_painted"]).sum()),
        painted_stops=int((is_stop & signals["is_painted"]).sum()),
    )


def success(task: str, town: str) -> int:
    flags = ("--task", task, "--town", town, "--sim", "builtin", "--set", "task.obs=vector", "--leaderboard", "off")
    return round(100 * scores("expert", *flags)["success_rate"])


def check(name: str) -> bool:
    """Prints the town's row, and returns whether it passes."""
    town = catalog.load(name)
    counts = count(town)
    rates = [success(task, name) for task in TASKS]
    passed = counts == REFERENCE[name] and min(rates) >= MIN_SUCCESS
    cells = [
        name,
        *(f"{ours:,} ({theirs:,})" for ours, theirs in zip(counts, REFERENCE[name], strict=True)),
        (town.signals["kind"] == Signal.LIGHT).sum() - counts.lights,
        f"{len(town.stop_lines):,}",
        *(f"{rate}%" for rate in rates),
        "pass" if passed else "FAIL",
    ]
    print(table_row(cells), flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--towns", nargs="+", default=list(REFERENCE), choices=list(REFERENCE))
    names = parser.parse_args().towns
    try:
        for name in names:
            catalog.find(name)
    except CarlaRLError as error:
        sys.exit(f"error: {error}")
    print(
        table_header("Town", "Lights", "Stop signs", "Painted stops", "Arrow lights", "Stop lines", *TASKS, "Verdict")
    )
    verdicts = [check(name) for name in names]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
