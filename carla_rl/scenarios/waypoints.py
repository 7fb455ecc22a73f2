"""Places on a town's lanes, and paths between them: the geometry that scenario types are written in."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner
from carla_rl.roads.leaderboard.nearest import s_beside
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.leaderboard.planner import Span
from carla_rl.roads.leaderboard.smooth import line_along
from carla_rl.roads.town import LaneType, Town
from carla_rl.scenarios.runtime.actors import PATH_POINT

Side = Literal["left", "right"]
SIGNS = {"left": -1, "right": 1}
"""Of an offset to that side."""

MIN_LANE_LENGTH = 0.01  # a shorter lane counts as this long, so that a walk always advances
MAX_SEARCH = 1500.0  # for a way between two waypoints, m
JOINT_GAP = 1.0  # a bike lane leads into one that starts this near its end, m
MAX_LANES_ASIDE = 16
KERB_CLEARANCE = 1.0  # from the road's edge to whatever stands beside a road without a sidewalk, m


class CannotPlace(CarlaRLError):
    """The road does not have what a scenario needs. The scenario is skipped, and the message says why."""


class Pose(NamedTuple):
    """In CARLA's frame, in metres and radians."""

    x: float
    y: float
    z: float
    yaw: float

    def moved(self, ahead: float = 0.0, right: float = 0.0, turn: float = 0.0) -> Pose:
        """Moved along its own axes, and then turned to the right by `turn` radians."""
        cos = math.cos(self.yaw)
        sin = math.sin(self.yaw)
        return Pose(self.x + ahead * cos - right * sin, self.y + ahead * sin + right * cos, self.z, self.yaw + turn)

    def offset_of(self, other: Pose) -> float:
        """How many metres to the right the other one is."""
        return (other.y - self.y) * math.cos(self.yaw) - (other.x - self.x) * math.sin(self.yaw)


@dataclasses.dataclass(frozen=True)
class Path:
    """What an actor moves along."""

    points: np.ndarray  # PATH_POINT, `spacing` apart
    spacing: float = 1.0
    lanes: tuple[int, ...] = ()  # those that it follows

    @staticmethod
    def straight(start: Pose, metres: float) -> Path:
        return Path(np.array([start, start.moved(metres)], PATH_POINT), max(metres, MIN_LANE_LENGTH))

    @property
    def length(self) -> float:
        return self.spacing * (len(self.points) - 1)

    def shifted(self, right: float | np.ndarray) -> Path:
        """Moved sideways by that many metres: one number, or one for each point."""
        points = self.points.copy()
        points["x"] -= right * np.sin(points["yaw"])
        points["y"] += right * np.cos(points["yaw"])
        if isinstance(right, np.ndarray):
            points["yaw"] += np.arctan(np.gradient(right, self.spacing))
        return Path(points, self.spacing, self.lanes)

    def merging(self, right: float, metres: float) -> Path:
        """Starts `right` metres to the side, and is back on this path after `metres`."""
        fraction = np.minimum(np.arange(len(self.points)) * self.spacing / metres, 1.0)
        return self.shifted(right * (1 - fraction**2 * (3 - 2 * fraction)))

    def followed_by(self, other: Path) -> Path:
        """The other path starts where this one ends, and has its spacing."""
        points = np.concatenate([self.points[:-1], other.points])
        points["yaw"] = np.unwrap(points["yaw"])
        return Path(points, self.spacing, self.lanes + other.lanes)


class Across(NamedTuple):
    """A lane beside a waypoint's."""

    waypoint: Waypoint  # it points the way of its own lane
    offset: float  # of its centre, in metres to the right
    is_oncoming: bool


@dataclasses.dataclass(frozen=True)
class Waypoint:
    """A point of a lane's centre line, `s` metres from where its traffic enters.

    At a fork it goes on by one of the `preferred` lanes, which are those of the ego's route, and else straight on.
    """

    town: Town = dataclasses.field(repr=False)
    lane: int
    s: float
    preferred: frozenset[int] = dataclasses.field(default=frozenset(), repr=False)

    @functools.cached_property
    def _values(self) -> tuple[float, float, float, float, float]:
        return _interpolate(self.town.lanes, self.town.points, self.lane, float(self.s))

    @property
    def pose(self) -> Pose:
        return Pose(*self._values[:4])

    @property
    def width(self) -> float:
        """Of its lane, m."""
        return self._values[4]

    @property
    def lane_type(self) -> LaneType:
        return LaneType(self.town.layout["type"][self.lane])

    @property
    def in_junction(self) -> bool:
        return _lanes(self.town).junction[self.lane] >= 0

    def at(self, lane: int, s: float) -> Waypoint:
        return Waypoint(self.town, lane, s, self.preferred)

    def ahead(self, metres: float, before_junction: bool = False) -> Waypoint:
        """That far along the lane, or as far as it goes."""
        last = self.spans_ahead(metres, before_junction)[-1]
        return self.at(last.lane, last.end)

    def behind(self, metres: float, before_junction: bool = False) -> Waypoint:
        first = self.spans_behind(metres, before_junction)[0]
        return self.at(first.lane, first.start)

    def metres_through_junction(self) -> float:
        """Along the lane, to where it leaves the next junction."""
        junction = _lanes(self.town).junction
        metres = 0.0
        has_entered = False
        for span in self.spans_ahead(MAX_SEARCH, before_junction=False):
            if has_entered and junction[span.lane] < 0:
                return metres
            has_entered |= junction[span.lane] >= 0
            metres += span.end - span.start
        raise CannotPlace("a lane that should lead through a junction does not")

    def path(self, ahead: float, behind: float = 0.0, between_junctions: bool = False) -> Path:
        """Along the lane, from `behind` metres before this point to `ahead` metres after it."""
        *earlier, here = self.spans_behind(behind, between_junctions)
        first, *later = self.spans_ahead(ahead, between_junctions)
        return path_along(self.town, [*earlier, Span(self.lane, here.start, first.end), *later])

    def path_to(self, goal: Waypoint) -> Path:
        """The shortest way, without a lane change, to the goal or to a place beside it."""
        lanes = _lanes(self.town)
        goals = {each.lane: each.s for each in goal.same_direction()}
        queue: list[tuple[float, tuple[int, ...]]] = [(-self.s, (self.lane,))]
        visited = set()
        found = []
        while queue and queue[0][0] < MAX_SEARCH:
            distance, way = heapq.heappop(queue)
            lane = way[-1]
            if lane in goals and distance + goals[lane] > 0:
                found.append((lane != goal.lane, distance, way))
                if lane == goal.lane:
                    break
            if found and distance > found[0][1] + lanes.length[goal.lane] + 50:
                break
            for successor in lanes.successors[lane]:
                if successor not in visited:
                    visited.add(successor)
                    heapq.heappush(queue, (distance + lanes.length[lane], (*way, successor)))
        if not found:
            raise CannotPlace("no lane leads from the start of its flow to the end")
        way = min(found)[2]
        spans = [Span(lane, 0.0, lanes.length[lane]) for lane in way]
        spans[0] = spans[0]._replace(start=self.s)
        spans[-1] = spans[-1]._replace(end=goals[way[-1]])
        return path_along(self.town, spans)

    def spans_ahead(self, metres: float, before_junction: bool) -> list[Span]:
        lanes = _lanes(self.town)
        lane = self.lane
        start = self.s
        spans = []
        while start + metres > lanes.length[lane]:
            following = self._choose(lanes.successors[lane], before_junction)
            if following < 0:
                break
            spans.append(Span(lane, start, lanes.length[lane]))
            metres -= max(lanes.length[lane] - start, MIN_LANE_LENGTH)
            lane = following
            start = 0.0
        return [*spans, Span(lane, start, min(start + max(metres, 0.0), lanes.length[lane]))]

    def spans_behind(self, metres: float, before_junction: bool) -> list[Span]:
        lanes = _lanes(self.town)
        lane = self.lane
        end = self.s
        spans: list[Span] = []
        while metres > end:
            earlier = self._choose(lanes.predecessors[lane], before_junction)
            if earlier < 0:
                break
            spans.insert(0, Span(lane, 0.0, end))
            metres -= max(end, MIN_LANE_LENGTH)
            lane = earlier
            end = lanes.length[lane]
        return [Span(lane, max(end - max(metres, 0.0), 0.0), end), *spans]

    def _choose(self, options: Sequence[int], avoid_junctions: bool) -> int:
        lanes = _lanes(self.town)
        if avoid_junctions:
            options = [lane for lane in options if lanes.junction[lane] < 0]
        if len(options) < 2:
            return options[0] if options else -1
        return min(options, key=lambda lane: (lane not in self.preferred, abs(lanes.turn[lane])))

    def across(self, side: Side) -> Iterator[Across]:
        """The lanes to that side, from the nearest outwards."""
        neighbours = _lanes(self.town).neighbours
        waypoint = self
        is_oncoming = False
        for _ in range(MAX_LANES_ASIDE):
            own_side = "right" if (side == "right") != is_oncoming else "left"
            lane, faces_it = neighbours[own_side][waypoint.lane]
            if lane < 0:
                return
            is_oncoming ^= faces_it
            waypoint = self.at(lane, s_beside(self.town, waypoint.lane, float(waypoint.s), lane))
            yield Across(waypoint, self.pose.offset_of(waypoint.pose), is_oncoming)

    def beside(self, side: Side) -> Across:
        """The next lane to that side, of any type."""
        for lane in self.across(side):
            return lane
        raise CannotPlace(f"there is no lane to the {side}")

    def oncoming(self) -> Across:
        """The nearest driving lane of the other direction."""
        for side in ("left", "right"):
            for lane in self.across(side):
                if lane.is_oncoming and lane.waypoint.lane_type == LaneType.DRIVING:
                    return lane
        raise CannotPlace("the road has no oncoming lane")

    def same_direction(self) -> list[Waypoint]:
        """This one and those on the driving lanes of its direction beside it, from left to right."""
        left, right = (
            [each.waypoint for each in self.across(side) if not each.is_oncoming] for side in ("left", "right")
        )
        return [each for each in (*left[::-1], self, *right) if each is self or each.lane_type == LaneType.DRIVING]

    def has_sidewalk(self, side: Side) -> bool:
        return any(lane.waypoint.lane_type == LaneType.SIDEWALK for lane in self.across(side))

    def roadside(self, side: Side) -> float:
        """The offset to the right of the sidewalk's middle on that side, or else of the ground just off the road."""
        edge = SIGNS[side] * self.width / 2
        for lane in self.across(side):
            if lane.waypoint.lane_type == LaneType.SIDEWALK:
                return lane.offset
            edge = lane.offset + SIGNS[side] * lane.waypoint.width / 2
        return edge + SIGNS[side] * KERB_CLEARANCE


def path_along(town: Town, spans: Sequence[Span]) -> Path:
    if sum(span.end - span.start for span in spans) < 1:
        raise CannotPlace("a lane that it needs ends at once")
    line = line_along(town, spans)
    points = np.empty(len(line), PATH_POINT)
    for field in ("x", "y", "z", "yaw"):
        points[field] = line[field]
    return Path(points, 1.0, tuple(span.lane for span in spans))


class _Lanes(NamedTuple):
    """Each list has an item for each lane."""

    length: list[float]
    turn: list[float]  # positive to the right
    junction: list[int]
    successors: list[list[int]]
    predecessors: list[list[int]]
    neighbours: dict[str, list[tuple[int, bool]]]  # by side: the lane or -1, and whether it is oncoming


@per_town
def _lanes(town: Town) -> _Lanes:
    """A town links only its driving lanes, so bike lanes are joined here by where they end."""
    starts = town.points[town.lanes["first"]]
    ends = town.points[town.lanes["end"] - 1]
    successors = list(town.successors)
    predecessors = list(town.predecessors)
    biking = np.flatnonzero(town.layout["type"] == LaneType.BIKING)
    for lane in biking.tolist():
        gaps = np.hypot(starts["x"][biking] - ends["x"][lane], starts["y"][biking] - ends["y"][lane])
        is_aligned = np.cos(starts["yaw"][biking] - ends["yaw"][lane]) > 0
        successors[lane] = biking[(gaps < JOINT_GAP) & is_aligned & (biking != lane)].tolist()
        for successor in successors[lane]:
            predecessors[successor] = [*predecessors[successor], lane]
    turns = (ends["yaw"] - starts["yaw"]).tolist()
    neighbours = {side: town.layout[[side, f"{side}_is_oncoming"]].tolist() for side in SIGNS}
    junctions = town.lanes["junction"].tolist()
    return _Lanes(town.lanes["length"].tolist(), turns, junctions, successors, predecessors, neighbours)


@inner
def _interpolate(
    lanes: np.ndarray, points: np.ndarray, lane: int, s: float
) -> tuple[float, float, float, float, float]:
    """The x, y, z, yaw and width there."""
    index = lanes[lane].first
    while index < lanes[lane].end - 2 and points[index + 1].s < s:
        index += 1
    a = points[index]
    b = points[min(index + 1, lanes[lane].end - 1)]
    fraction = min(max((s - a.s) / max(b.s - a.s, 1e-9), 0.0), 1.0)
    return (
        a.x + fraction * (b.x - a.x),
        a.y + fraction * (b.y - a.y),
        a.z + fraction * (b.z - a.z),
        a.yaw + fraction * (b.yaw - a.yaw),
        a.width + fraction * (b.width - a.width),
    )
