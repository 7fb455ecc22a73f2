"""The lane graph: searching it, and sampling evenly spaced points along consecutive lanes."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.roads.town import Surface, Town

SPACING = 0.5  # metres between the points of a path
MIN_LANE_WIDTH = 2.4  # the least lane width that a car uses, m
MIN_TURN_RADIUS = 2.5  # of the tightest bend that a route takes, m; the car's centre cannot follow one of 2
MIN_LANE_LENGTH = 0.01  # a shorter lane counts as this long, so that a search always advances
MAX_ROUNDABOUT_LENGTH = 250.0
MAX_RADIUS_SPREAD = 0.25  # of a roundabout, as a fraction of its mean radius; a square's is 0.36
MAX_LANES_PER_TURN = 20  # that one way through a junction may be split into
DERIVATIVE_WINDOW = 3.0  # metres over which curvature and slope are measured, which hides the steps between lanes
SNAP_DISTANCE = 3.0  # how far a pose may be from its lane's centre, m
SNAP_ANGLE = math.radians(45)  # and from its lane's direction

ROUTE_POINT = np.dtype(
    [
        ("x", "f8"),
        ("y", "f8"),
        ("z", "f8"),
        ("yaw", "f8"),  # unwrapped
        ("width", "f8"),
        ("curvature", "f8"),
        ("slope", "f8"),
        ("to_light", "f8"),  # metres to the next stop line
        ("lane", "i4"),
        ("light", "i4"),  # the index of that stop line, or -1 if there is none
    ]
)


class LanePosition(NamedTuple):
    s: float  # metres along the lane
    offset: float  # metres from its centre line


class LaneGraph:
    """The driving lanes that a car fits on, without the ways through junctions that it cannot steer along.

    Lanes are indices of `town.lanes`.
    """

    def __init__(self, town: Town) -> None:
        self.town = town
        self.length: list[float] = town.lanes["length"].tolist()
        is_wide = np.maximum.reduceat(town.points["width"], town.lanes["first"]) >= MIN_LANE_WIDTH
        is_usable = is_wide & ~((town.lanes["junction"] >= 0) & has_tight_bend(town))
        self.lanes: list[int] = town.driving_lanes[is_usable[town.driving_lanes]].tolist()
        usable = set(self.lanes)
        self.successors = [[lane for lane in lanes if lane in usable] for lanes in town.successors]
        self.predecessors: list[list[int]] = [[] for _ in self.length]
        for lane in self.lanes:
            for successor in self.successors[lane]:
                self.predecessors[successor].append(lane)
        yaw = town.points["yaw"]
        self.yaw_change = yaw[town.lanes["end"] - 1] - yaw[town.lanes["first"]]  # positive to the right
        self._stop_lines_of: dict[int, list[int]] = {}
        for index, lane in enumerate(town.stop_lines["lane"].tolist()):
            self._stop_lines_of.setdefault(lane, []).append(index)

    def total_length(self, lanes: Sequence[int]) -> float:
        return sum(self.length[lane] for lane in lanes)

    @functools.cached_property
    def roundabout_lanes(self) -> frozenset[int]:
        """The lanes that go round a roundabout: a short, round loop that can be joined and left."""
        found: set[int] = set()
        for lane in self.lanes:
            if lane in found or len(self.predecessors[lane]) < 2:
                continue
            loop = self._shortest_loop(lane)
            if loop and self._is_round(loop):
                found.update(loop)
        return frozenset(found)

    def touches_roundabout(self, lanes: Sequence[int]) -> bool:
        return not self.roundabout_lanes.isdisjoint(lanes)

    def _shortest_loop(self, start: int) -> list[int]:
        """The shortest way from a lane back into itself. Empty if it would be too long for a roundabout."""
        queue = [(self.length[start], [start])]
        visited = set()
        while queue and queue[0][0] < MAX_ROUNDABOUT_LENGTH:
            length, lanes = heapq.heappop(queue)
            last = lanes[-1]
            if start in self.successors[last]:
                return lanes
            if last not in visited:
                visited.add(last)
                for lane in self.successors[last]:
                    heapq.heappush(queue, (length + self.length[lane], [*lanes, lane]))
        return []

    def _is_round(self, loop: list[int]) -> bool:
        path = self.path_along(loop)
        radius = np.hypot(path["x"] - path["x"].mean(), path["y"] - path["y"].mean())
        return bool(np.ptp(radius) < MAX_RADIUS_SPREAD * radius.mean())

    def ways_through(self, lanes: list[int], is_inside: Callable[[int], bool]) -> Iterator[list[int]]:
        """Every continuation of `lanes` through a region, with no lane twice: once for each lane that it leaves by."""
        for lane in self.successors[lanes[-1]]:
            if not is_inside(lane):
                yield list(lanes)
            elif lane not in lanes:
                yield from self.ways_through([*lanes, lane], is_inside)

    def shuffled_lanes(self, rng: np.random.Generator) -> list[int]:
        """The lanes in a random order, in which long ones tend to come first."""
        lanes = np.array(self.lanes, int)
        keys = rng.exponential(size=len(lanes)) / (self.town.lanes["length"][lanes] + 1e-6)
        return lanes[np.argsort(keys)].tolist()

    def extend(self, lanes: Sequence[int], length: float, rng: np.random.Generator | None = None) -> list[int]:
        """`lanes`, continued to `length` metres in all or a dead end: at random with an `rng`, else straight on."""
        lanes = list(lanes)
        total = self.total_length(lanes)
        while total < length and self.successors[lanes[-1]]:
            options = self.successors[lanes[-1]]
            lane = min(options, key=self._turn_ahead) if rng is None else options[rng.integers(len(options))]
            lanes.append(lane)
            total += max(self.length[lane], MIN_LANE_LENGTH)
        return lanes

    def extend_backwards(self, lanes: Sequence[int], length: float) -> tuple[list[int], float]:
        """`lanes` after the straightest `length` metres that lead into them, if the road is that long. Also returns
        the length that was added, in whole lanes."""
        lanes = list(lanes)
        added = 0.0
        while added < length and self.predecessors[lanes[0]]:
            straightest = min(self.predecessors[lanes[0]], key=lambda lane: abs(self.yaw_change[lane]))
            lanes.insert(0, straightest)
            added += max(self.length[straightest], MIN_LANE_LENGTH)
        return lanes, added

    def _turn_ahead(self, lane: int) -> float:
        """How far a way through a junction turns. Some files split such a way into several lanes."""
        turn = abs(self.yaw_change[lane])
        road = self.town.lanes["road"][lane]
        for _ in range(MAX_LANES_PER_TURN):
            options = self.successors[lane]
            if len(options) != 1 or self.town.lanes["road"][options[0]] != road:
                break
            lane = options[0]
            turn += abs(self.yaw_change[lane])
        return float(turn)

    def path_along(self, lanes: list[int]) -> np.ndarray:
        """ROUTE_POINTs SPACING apart along consecutive lanes: the first stretch that a car can drive."""
        length = max(self.total_length(lanes), 2.5 * SPACING)  # at least three points
        path = self.sample(lanes, np.arange(0.0, length, SPACING))
        is_drivable = (path["width"] >= MIN_LANE_WIDTH) & (np.abs(path["curvature"]) <= 1 / MIN_TURN_RADIUS)
        first = int(np.argmax(is_drivable))
        blocked = np.flatnonzero(~is_drivable[first:])
        return path[first : first + max(int(blocked[0]), 1)] if len(blocked) else path[first:]

    def sample(self, lanes: list[int], s: np.ndarray) -> np.ndarray:
        """A ROUTE_POINT at each of these increasing distances along consecutive lanes."""
        lane_starts = np.cumsum([0.0] + [self.length[lane] for lane in lanes])
        bounds = self.town.lanes.take(lanes)
        counts = bounds["end"] - bounds["first"]
        line = self.town.points.take(np.arange(counts.sum()) + np.repeat(bounds["end"] - counts.cumsum(), counts))
        line["s"] += np.repeat(lane_starts[:-1], counts)
        line["yaw"] = np.unwrap(line["yaw"])

        path = np.zeros(len(s), ROUTE_POINT)
        for field in ("x", "y", "z", "yaw", "width"):
            path[field] = np.interp(s, line["s"], line[field])
        lane_index = np.searchsorted(lane_starts, s, "right").clip(1, len(lanes)) - 1
        path["lane"] = np.array(lanes)[lane_index]
        path["curvature"] = _derivative(s, path["yaw"])
        path["slope"] = _derivative(s, path["z"])

        pairs = [(index, stop) for index, lane in enumerate(lanes) for stop in self._stop_lines_of.get(lane, ())]
        lane_index, stop_line = np.array(pairs, int).reshape(-1, 2).T
        stop_s = lane_starts[lane_index] + self.town.stop_lines["s"][stop_line]
        order = np.argsort(stop_s)
        next_stop = np.searchsorted(stop_s[order], s)
        path["light"] = np.append(stop_line[order], -1)[next_stop]
        path["to_light"] = np.append(stop_s[order], np.inf)[next_stop] - s
        return path

    def snap(self, pose: Sequence[float], role: str) -> dict[int, LanePosition]:
        """Where a pose (x, y, yaw in degrees) is on each nearby lane that points its way. `role` names it in errors."""
        x, y, yaw = pose
        pieces = self.town.pieces(Surface.DRIVING)
        start = self.town.points[pieces]
        end = self.town.points[pieces + 1]
        fraction, offset = self.town.project(pieces, x, y)
        lane_yaw = start["yaw"] + fraction * (end["yaw"] - start["yaw"])
        is_aligned = np.cos(lane_yaw - math.radians(yaw)) > math.cos(SNAP_ANGLE)
        candidates = np.flatnonzero(is_aligned & (offset < SNAP_DISTANCE))

        positions: dict[int, LanePosition] = {}
        for i in sorted(candidates, key=lambda i: offset[i]):
            lane = int(self.town.lane_of_point[pieces[i]])
            s = start["s"][i] + fraction[i] * (end["s"][i] - start["s"][i])
            positions.setdefault(lane, LanePosition(float(s), float(offset[i])))
        if not positions:
            raise CarlaRLError(
                f"in {self.town.name}, no lane within {SNAP_DISTANCE:g} m of the {role} {tuple(pose)} points that way. "
                "Give CARLA's x, y and yaw in degrees (y and yaw are the negatives of OpenDRIVE's); "
                "`carla-rl maps show` draws them."
            )
        return positions


def has_tight_bend(town: Town) -> np.ndarray:
    """For each lane, whether it turns more within DERIVATIVE_WINDOW than a circle of MIN_TURN_RADIUS does."""
    lane_ends = (town.lanes["length"] + 1).cumsum() - 1  # as if the lanes lay one after another, a metre apart
    lane = town.lane_of_point
    ends = lane_ends[lane]
    starts = ends - town.lanes["length"][lane]
    s = starts + town.points["s"]
    yaw = town.points["yaw"]
    ahead = np.interp(np.minimum(s + DERIVATIVE_WINDOW, ends), s, yaw)
    behind = np.interp(np.maximum(s - DERIVATIVE_WINDOW, starts), s, yaw)
    turn = np.maximum(np.abs(ahead - yaw), np.abs(yaw - behind))
    return np.maximum.reduceat(turn, town.lanes["first"]) > DERIVATIVE_WINDOW / MIN_TURN_RADIUS


def _derivative(s: np.ndarray, values: np.ndarray) -> np.ndarray:
    ahead = np.minimum(s + DERIVATIVE_WINDOW / 2, s[-1])
    behind = np.maximum(s - DERIVATIVE_WINDOW / 2, s[0])
    return (np.interp(ahead, s, values) - np.interp(behind, s, values)) / (ahead - behind)
