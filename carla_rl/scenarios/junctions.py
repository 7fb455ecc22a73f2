"""The junctions on a route, with their arms and lights as the ego sees them."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from carla_rl.roads.graph import SPACING
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.leaderboard.planner import Span
from carla_rl.roads.routes import Route
from carla_rl.roads.town import LaneType, Signal, Town
from carla_rl.scenarios.waypoints import CannotPlace, Path, Waypoint, path_along

Arm = Literal["ego", "left", "right", "opposite"]
"""Where traffic comes from."""

LIGHT_REACH = (30.0, 5.0)  # a junction's stop line is within this many metres before and after its edge
MAX_WAY_LANES = 20


def arm_of(heading: float, ego_heading: float) -> Arm:
    """That of traffic with this heading, by the Leaderboard's bounds."""
    degrees = math.degrees(heading - ego_heading) % 360
    if degrees > 330 or degrees <= 30:
        return "ego"
    if degrees > 225:
        return "right"
    return "opposite" if degrees > 135 else "left"


@dataclasses.dataclass(frozen=True)
class Junction:
    id: int
    enter: float  # where the route does, in metres along it
    leave: float
    entry: Waypoint  # of the route
    exit: Waypoint
    light: int  # the stop line of the ego's traffic light, or -1

    @property
    def turn(self) -> float:
        """Of the route, in radians to the right."""
        return math.remainder(self.exit.pose.yaw - self.entry.pose.yaw, math.tau)

    def arm_of(self, entry: Waypoint) -> Arm:
        return arm_of(entry.pose.yaw, self.entry.pose.yaw)

    def has_arm(self, arm: Arm) -> bool:
        return any(self.arm_of(entry) == arm for entry in self.entries())

    def entries(self, arm: Arm | None = None) -> list[Waypoint]:
        """The ends of the lanes that lead in from one arm, from left to right; or from all but the ego's."""
        town = self.entry.town
        ends = [Waypoint(town, lane, float(town.lanes["length"][lane])) for lane in _entry_lanes(town)[self.id]]
        heading = self.entry.pose.yaw
        if arm is None:
            return [end for end in ends if arm_of(end.pose.yaw, heading) != "ego"]
        ends = [end for end in ends if arm_of(end.pose.yaw, heading) == arm]
        if not ends:
            raise CannotPlace(f"no lane enters the junction from the {arm} side")
        return sorted(ends, key=lambda end: ends[0].pose.offset_of(end.pose))

    def way(self, entry: Waypoint, before: float, after: float, turn: float = 0.0) -> Path:
        """From `before` metres ahead of an entry, short of any other junction, to `after` metres beyond this one.

        Of the ways through, it takes the one that turns most nearly `turn` radians to the right.
        """
        town = entry.town

        def error(way: list[int]) -> float:
            heading = Waypoint(town, way[-1], 0.0).pose.yaw
            return abs(math.remainder(heading - entry.pose.yaw - turn, math.tau))

        ways = list(self._ways_from(entry.lane, []))
        if not ways:
            raise CannotPlace("a lane into the junction does not lead out of it")
        *inside, exit_lane = min(ways, key=error)
        spans = [
            *entry.spans_behind(before, before_junction=True),
            *(Span(lane, 0.0, float(town.lanes["length"][lane])) for lane in inside),
            *Waypoint(town, exit_lane, 0.0).spans_ahead(after, before_junction=False),
        ]
        return path_along(town, spans)

    def _ways_from(self, lane: int, so_far: list[int]) -> Iterator[list[int]]:
        """The lanes inside the junction, and then the one that leaves it."""
        town = self.entry.town
        for successor in town.successors[lane]:
            if town.lanes["junction"][successor] != self.id:
                if so_far:
                    yield [*so_far, successor]
            elif successor not in so_far and len(so_far) < MAX_WAY_LANES:
                yield from self._ways_from(successor, [*so_far, successor])

    def stop_lines(self) -> dict[int, Arm]:
        """Those of its lights, each with the arm that it governs."""
        if self.light < 0:
            raise CannotPlace("the junction has no traffic light for the ego")
        lines = self.entry.town.stop_lines
        own = lines[self.light]
        numbers = np.flatnonzero(lines["group"] == own["group"]).tolist()
        return {number: arm_of(lines["yaw"][number], own["yaw"]) for number in numbers}


def junctions_on(town: Town, route: Route, lanes: frozenset[int]) -> list[Junction]:
    """In order, as far as its points go. `lanes` are the route's."""
    corridor = route.corridor
    assert corridor is not None
    ids = corridor["junction"]
    bounds = [0, *(np.flatnonzero(ids[1:] != ids[:-1]) + 1).tolist(), len(ids)]

    def waypoint(index: int) -> Waypoint:
        return Waypoint(town, int(route.points["lane"][index]), float(corridor["lane_s"][index]), lanes)

    junctions = []
    for first, end in itertools.pairwise(bounds):
        if ids[first] >= 0:
            entry = waypoint(max(first - 1, 0))
            exit_ = waypoint(min(end, len(ids) - 1))
            light = _light_before(town, route.points, first)
            junctions.append(Junction(int(ids[first]), first * SPACING, end * SPACING, entry, exit_, light))
    return junctions


def _light_before(town: Town, points: np.ndarray, edge: int) -> int:
    before, after = (round(metres / SPACING) for metres in LIGHT_REACH)
    window = points[max(edge - before, 0) : edge + after]
    lines = window["light"][window["to_light"] <= 2 * SPACING]
    lights = lines[town.stop_lines["kind"][lines] == Signal.LIGHT]
    return int(lights[-1]) if len(lights) else -1


@per_town
def _entry_lanes(town: Town) -> dict[int, list[int]]:
    """By a junction's id, the driving lanes that lead into it."""
    junction = town.lanes["junction"][town.links]
    is_driving = town.layout["type"][town.links[:, 0]] == LaneType.DRIVING
    is_entry = (junction[:, 1] >= 0) & (junction[:, 0] != junction[:, 1]) & is_driving
    entries = collections.defaultdict(list)
    for junction_id, lane in sorted(
        set(zip(junction[is_entry, 1].tolist(), town.links[is_entry, 0].tolist(), strict=True))
    ):
        entries[junction_id].append(lane)
    return entries
