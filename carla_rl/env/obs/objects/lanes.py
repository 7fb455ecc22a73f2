"""Cross-sections of the road along the route: where its lanes end on each side, and what the next lanes are for."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.env.obs.features import BOUND
from carla_rl.env.route_set import RouteSet
from carla_rl.env.state import EnvState
from carla_rl.jit import inner
from carla_rl.roads.graph import SPACING
from carla_rl.roads.leaderboard.corridor import MAX_LANES_ASIDE, corridor_of
from carla_rl.roads.town import Town

LOOKAHEAD = np.array([0.0, 15.0, 35.0, 60.0])  # m
EDGES = ("road_left", "legal_left", "lane_left", "lane_right", "legal_right", "road_right")
NEXT_LANES = ("left_same_way", "left_oncoming", "left_parking", "right_same_way", "right_oncoming", "right_parking")
COLUMNS = (*EDGES, *NEXT_LANES, "junction")
SIZE = len(LOOKAHEAD) * len(COLUMNS)
WIDTH_SCALE = 5.0  # m

# The columns of one side's next lane
_SAME_WAY = 0
_ONCOMING = 1
_PARKING = 2
_USES = 3

_DRIVING_TYPE = 0  # as in LaneType; a kernel uses no constant from another file
_BIDIRECTIONAL_TYPE = 1
_PARKING_TYPE = 2


class Corridors:
    """Gives a CORRIDOR also to routes that keep their lane, which have none of their own."""

    def __init__(self, town: Town) -> None:
        self._town = town
        self._points: np.ndarray | None = None
        self._corridor = np.zeros(0)

    def of(self, route_set: RouteSet) -> np.ndarray:
        """One for each of its points."""
        if route_set.corridor is not None:
            return route_set.corridor
        if route_set.points is not self._points:
            points = route_set.points
            lane_s = np.empty(len(points))
            _find_along_lanes(lane_s, points, self._town.lanes, self._town.points, SPACING)
            self._corridor = corridor_of(self._town, points.copy(), lane_s, np.zeros(len(points)))
            self._points = points
        return self._corridor


def describe(state: EnvState, corridor: np.ndarray, town: Town) -> np.ndarray:
    """float32 (worlds, SIZE): the COLUMNS at each LOOKAHEAD."""
    sections = np.zeros((len(state.frenet), len(LOOKAHEAD), len(COLUMNS)), np.float32)
    _fill(sections, state.frenet, state.route_set.points, corridor, town.layout, SPACING, BOUND, MAX_LANES_ASIDE)
    return sections.reshape(len(sections), SIZE)


@inner
def _find_along_lanes(
    lane_s: np.ndarray, points: np.ndarray, lanes: np.ndarray, lane_points: np.ndarray, spacing: float
) -> None:
    """Roughly how far along its lane each of the routes' points is, which is where `corridor_of` begins to search."""
    for i, point in enumerate(points):
        before = points[max(i - 1, 0)]
        if i and before.lane == point.lane and math.hypot(point.x - before.x, point.y - before.y) < 2 * spacing:
            lane_s[i] = lane_s[i - 1] + spacing
            continue
        nearest = np.inf
        for candidate in lane_points[lanes[point.lane].first : lanes[point.lane].end]:
            distance = math.hypot(candidate.x - point.x, candidate.y - point.y)
            if distance < nearest:
                nearest = distance
                lane_s[i] = candidate.s


@inner
def _fill(
    sections: np.ndarray,
    frenets: np.ndarray,
    points: np.ndarray,
    corridor: np.ndarray,
    layout: np.ndarray,
    spacing: float,
    bound: float,
    max_lanes: int,
) -> None:
    for world, frenet in enumerate(frenets):
        for number, metres in enumerate(LOOKAHEAD):
            index = min(frenet.index + int(metres / spacing), frenet.end - 1)
            road = corridor[index]
            row = sections[world, number]
            half_width = points[index].width / 2
            row[0] = road.road_left
            row[1] = road.left
            row[2] = road.centre - half_width
            row[3] = road.centre + half_width
            row[4] = road.right
            row[5] = road.road_right
            for i in range(len(EDGES)):
                row[i] = min(max(row[i] / WIDTH_SCALE, -bound), bound)
            for side, centre in enumerate((road.left_lane, road.right_lane)):
                use = -1 if math.isnan(centre) else _next_lane_use(layout, points[index].lane, side == 1, max_lanes)
                if use >= 0:
                    row[len(EDGES) + side * _USES + use] = 1
            row[-1] = road.junction >= 0


@inner
def _next_lane_use(layout: np.ndarray, lane: int, to_right: bool, max_lanes: int) -> int:
    """That of the first lane for cars on that side, beyond any gutters and painted strips; or -1."""
    is_reversed = False
    for _ in range(max_lanes):
        beside = layout[lane]
        is_to_its_right = to_right != is_reversed
        lane = beside.right if is_to_its_right else beside.left
        is_reversed ^= beside.right_is_oncoming if is_to_its_right else beside.left_is_oncoming
        if lane < 0:
            break
        if layout[lane].type == _PARKING_TYPE:
            return _PARKING
        if layout[lane].type == _BIDIRECTIONAL_TYPE:
            return _ONCOMING
        if layout[lane].type == _DRIVING_TYPE:
            return _ONCOMING if is_reversed else _SAME_WAY
    return -1
