"""Who drives which route, and where each drive's files are in the output folder."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from carla_rl.roads.leaderboard.route_file import RouteSpec, read_routes

SCRIPTED = ("expert", "heedless")
COMPARED = (*SCRIPTED, "Drive")
"""These drive on the built-in simulator too. The last is the pretrained policy."""

ERRATIC = {
    "weaving": (
        "AccidentTwoWays",
        "ConstructionObstacle",
        "ControlLoss",
        "NonSignalizedJunctionLeftTurn",
        "ParkingCrossingPedestrian",
        "SignalizedJunctionRightTurn",
    ),
    "straying": ("DynamicObjectCrossing", "YieldToEmergencyVehicle"),
    "turning-back": ("HardBreakRoute",),
    "dawdling": ("OppositeVehicleRunningRedLight", "VehicleTurningRoute"),
    "standing": ("BlockedIntersection", "PriorityAtJunction"),
}
"""The types on whose routes each of `inside/erratic.py` drives. One that stands has a time-out, and one has none."""

DRIVERS = (*COMPARED, *ERRATIC)
LEFT_OUT = re.compile(r"(?:Skipping|Ignoring) scenario '.*?' (?:due to setup error: |as )(.*)")
STAND_IN_STEP = 10  # from the number of a route whose scenario the evaluator leaves out, to that of the next one tried
MAX_STAND_INS = 3


@dataclasses.dataclass(frozen=True)
class Drive:
    out: Path
    driver: str
    type: str
    number: int  # among the type's routes

    @property
    def route(self) -> str:
        return f"{self.type}_{self.number}"

    def __str__(self) -> str:
        return f"{self.driver} on {self.route}"

    @property
    def route_file(self) -> Path:
        return self.out / "routes" / f"{self.route}.xml"

    @property
    def spec(self) -> RouteSpec:
        return read_routes(self.route_file)[0]

    def official_file(self, suffix: str) -> Path:
        """The evaluator's record is `.json`, what it printed is `.log`, and the recording is `.npz`."""
        return self.out / "official" / self.driver / f"{self.route}{suffix}"

    @property
    def builtin_file(self) -> Path:
        return self.out / "builtin" / self.driver / f"{self.route}.json"

    def official(self) -> dict[str, Any] | None:
        """The evaluator's record, with our `wall_seconds` and the Leaderboard's `version`. None if it is not driven."""
        file = self.official_file(".json")
        return json.loads(file.read_text()) if file.exists() else None

    def builtin(self) -> list[dict[str, Any]]:
        """carla_rl's record for each seed."""
        return json.loads(self.builtin_file.read_text()) if self.builtin_file.exists() else []

    def printed(self) -> str:
        file = self.official_file(".log")
        return file.read_text() if file.exists() else ""

    def why_left_out(self) -> str | None:
        """What the evaluator said, if it drove the route without its scenario."""
        found = LEFT_OUT.search(self.printed())
        return found[1] if found else None

    @property
    def is_judged(self) -> bool:
        """Whether the evaluator has driven it to one of the Leaderboard's endings."""
        record = self.official()
        endings = ("Perfect", "Completed", "timed out", "deviated from the route", "got blocked")
        return record is not None and record["status"].endswith(endings) and self.official_file(".npz").exists()


def list_drives(out: Path, drivers: Sequence[str], types: Sequence[str], numbers: Sequence[int]) -> list[Drive]:
    return [
        Drive(out, driver, name, number)
        for driver in drivers
        for number in numbers
        for name in types
        if name in ERRATIC.get(driver, types)
    ]


def with_stand_ins(drives: Sequence[Drive]) -> list[Drive]:
    """Adds another route of the type for each on which the evaluator has left out the scenario."""
    listed = list(drives)
    for drive in drives:
        stand_in = dataclasses.replace(drive, number=drive.number + STAND_IN_STEP)
        is_wanted = drive.driver in COMPARED and drive.number < MAX_STAND_INS * STAND_IN_STEP
        if is_wanted and drive.why_left_out() and stand_in not in listed:
            listed.append(stand_in)
    return listed
