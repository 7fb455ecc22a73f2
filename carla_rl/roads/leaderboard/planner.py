"""Joins keypoints with lanes and lane changes, making the choices that CARLA's GlobalRoutePlanner makes.

Its search runs from the start of one lane to the start of another, and a lane change costs nothing. So a change comes
at a keypoint or at a lane's start.
"""

from __future__ import annotations

import enum
import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.roads.leaderboard.nearest import Place, nearest_lane, nearest_lanes, s_beside
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.town import LaneType, Town

__all__ = ["DENSE_POINT", "RoadOption", "Span", "dense_route", "nearest_lane", "plan"]

TIE = 0.1  # lanes whose distances from a keypoint differ by less are equally near, m
MAX_KEYPOINT_DISTANCE = 25.0  # from a driving lane, m
MAX_COORDINATE = 1e8
MAX_STEP_BACK = 10.0  # a keypoint that is further behind the one before is reached by driving round, m
GOAL_REACH = 2.0  # how near to its last keypoint a route must come to stop there, m
DENSE_SPACING = 1.0
CHANGE_JUMP = 5.0  # how far a dense route advances as it changes lanes, m
MAX_STRAIGHT_TURN = math.radians(35)

DENSE_POINT = np.dtype(
    [("x", "f8"), ("y", "f8"), ("z", "f8"), ("yaw", "f8"), ("lane", "i4"), ("s", "f8"), ("option", "i4")]
)
"""A point of a dense route. `yaw` is in radians, and `option` is a RoadOption."""


class RoadOption(enum.IntEnum):
    """What a route does at a point, with CARLA's names and numbers."""

    VOID = -1
    LEFT = 1
    RIGHT = 2
    STRAIGHT = 3
    LANEFOLLOW = 4
    CHANGELANELEFT = 5
    CHANGELANERIGHT = 6


class Span(NamedTuple):
    """A lane, and a range of its s. It is empty where a route leaves a lane as soon as it has come to it."""

    lane: int
    start: float
    end: float


class _Graph(NamedTuple):
    """Each list has an item for each lane."""

    cost: list[int]
    length: list[float]
    start: list[list[float]]  # x, y and z, in whole metres
    changes: dict[int, list[int]]  # the neighbours that a lane may be left for


class _Step(NamedTuple):
    lane: int
    is_change: bool  # whether it is entered from the side


def plan(town: Town, keypoints: np.ndarray | Sequence[Sequence[float]]) -> list[Span]:
    """The route through rows of x, y and z.

    A span is followed by one on a successor of its lane, or on a neighbour, which then starts beside its end.
    """
    positions = _checked(keypoints)
    places = _snap(town, positions)
    graph = _graph(town)
    spans: list[Span] = []
    for number in range(1, len(places)):
        goals = {place.lane: place.s for place in places[number]}
        if spans and goals.get(spans[-1].lane, -math.inf) >= spans[-1].end - MAX_STEP_BACK:
            lane, start, end = spans[-1]
            spans[-1] = Span(lane, start, max(end, goals[lane]))
            continue
        starts = _starts(town, spans, places[0])
        steps = _search(town, graph, starts, goals)
        if steps is None:
            raise CarlaRLError(
                f"in {town.name}, no lanes lead from {_name(positions, number - 1)} to {_name(positions, number)}. "
                "Check that each lies on a lane of the route's direction."
            )
        _follow(town, graph, spans, steps, starts[steps[0].lane])
        lane, start, end = spans[-1]
        spans[-1] = Span(lane, start, max(end, goals[lane]))
    if sum(span.end - span.start for span in spans) < DENSE_SPACING:
        raise CarlaRLError(
            f"in {town.name}, {_name(positions, len(positions) - 1)} is not ahead of {_name(positions, 0)}. "
            "Move it further along the lane."
        )
    if _misses_goal(town, places[-1][0], positions[-1]):
        spans[-1] = spans[-1]._replace(end=graph.length[spans[-1].lane])
    return spans


def dense_route(town: Town, keypoints: np.ndarray | Sequence[Sequence[float]]) -> np.ndarray:
    """DENSE_POINTs about a metre apart. As in CARLA's, a lane change is a jump between two points."""
    spans = plan(town, keypoints)
    changes = [_change(town, a.lane, b.lane) for a, b in itertools.pairwise(spans)]
    parts: list[np.ndarray] = []
    jumped = 0.0
    for span, option, entry, leave in zip(
        spans, _options(town, spans), [None, *changes], [*changes, None], strict=True
    ):
        is_last = len(parts) == len(spans) - 1
        jumped = jumped + CHANGE_JUMP if entry else 0.0
        start = min(span.start + jumped, span.end if not leave else town.lanes["length"][span.lane])
        end = max(start, span.end)
        jumped = end - span.end
        s = np.linspace(start, end, round((end - start) / DENSE_SPACING) + 1)
        if not (leave or is_last or (entry and len(s) == 1)):
            s = s[:-1]  # the next lane begins there
        part = _sample(town, span.lane, s)
        part["option"] = option
        if entry:
            part["option"][0] = entry
        if leave:
            part["option"][-1] = leave
        parts.append(part)
    route = np.concatenate(parts)
    route["yaw"] = np.unwrap(route["yaw"])
    return route


def _checked(keypoints: np.ndarray | Sequence[Sequence[float]]) -> np.ndarray:
    try:
        positions = np.array(keypoints, float, order="C")
    except (TypeError, ValueError):
        positions = np.zeros(0)
    if positions.ndim != 2 or positions.shape[1] != 3 or len(positions) < 2:
        raise CarlaRLError(f"cannot plan a route through {keypoints}. Give two or more keypoints, each as x, y and z.")
    is_in_range = (np.abs(positions) < MAX_COORDINATE).all(1)  # which NaN is not
    if not is_in_range.all():
        name = _name(positions, int(is_in_range.argmin()))
        raise CarlaRLError(f"{name} is no place in a town. Give x, y and z in metres.")
    return positions


def _name(positions: np.ndarray, number: int) -> str:
    x, y, z = positions[number]
    return f"keypoint {number + 1} ({x:g}, {y:g}, {z:g})"


def _snap(town: Town, positions: np.ndarray) -> list[list[Place]]:
    places = nearest_lanes(town, positions, tie=TIE)
    for number, (nearest, *_) in enumerate(places):
        if nearest.distance > MAX_KEYPOINT_DISTANCE:
            raise CarlaRLError(
                f"in {town.name}, {_name(positions, number)} is {nearest.distance:.0f} m from the nearest driving "
                "lane. Check the route's town, and that x, y and z are in CARLA's frame."
            )
    return places


def _misses_goal(town: Town, place: Place, goal: np.ndarray) -> bool:
    """CARLA's route then goes on to the end of the lane. Published files have such goals, at z = 0 on a hill."""
    line = town.centre_line(place.lane)
    height = goal[2] - np.interp(place.s, line["s"], line["z"])
    return math.hypot(place.distance, height) >= GOAL_REACH


@per_town
def _graph(town: Town) -> _Graph:
    first = town.points[town.lanes["first"]]
    start = np.stack([first["x"], first["y"], first["z"]], 1).round()
    return _Graph(_costs(town).tolist(), town.lanes["length"].tolist(), start.tolist(), _allowed_changes(town))


def _costs(town: Town) -> np.ndarray:
    """CARLA counts a lane's samples: one for each metre of the reference line, until the lane has a metre left."""
    lengths = town.lanes["length"]
    sampled = town.section_lengths * (1 - DENSE_SPACING / np.maximum(lengths, DENSE_SPACING))
    counts = np.maximum(np.ceil(sampled / DENSE_SPACING), 1).astype(int)
    return np.where(lengths > DENSE_SPACING, counts, 2)  # the shortest lanes get a sample beyond their end


def _allowed_changes(town: Town) -> dict[int, list[int]]:
    """Outside junctions, the driving lanes of the same direction that the markings allow anywhere along a lane."""
    changes: dict[int, list[int]] = {}
    is_open = (town.layout["type"] == LaneType.DRIVING) & (town.lanes["junction"] < 0)
    for side in ("right", "left"):
        lanes = np.unique(town.lane_changes["lane"][town.lane_changes[side]])
        neighbours = town.layout[side][lanes]
        is_allowed = is_open[lanes] & is_open[neighbours] & ~town.layout[f"{side}_is_oncoming"][lanes]
        for lane, neighbour in zip(lanes[is_allowed].tolist(), neighbours[is_allowed].tolist(), strict=True):
            changes.setdefault(lane, []).append(neighbour)
    return changes


def _starts(town: Town, spans: list[Span], first_places: list[Place]) -> dict[int, float]:
    """The lanes that a leg may begin on, with their s. Where lanes fork, a keypoint does not decide between them."""
    if spans:
        lane, _, s = spans[-1]
        starts = {lane: s}
    else:
        lane, s, _ = first_places[0]
        starts = {place.lane: place.s for place in first_places}
    before = [spans[-2].lane] if len(spans) > 1 else town.predecessors[lane]
    for predecessor in before:
        if lane in town.successors[predecessor]:
            for branch in town.successors[predecessor]:
                if branch not in starts and _change(town, lane, branch) is None:
                    starts[branch] = s_beside(town, lane, s, branch)
    return starts


def _search(town: Town, graph: _Graph, starts: Mapping[int, float], goals: Mapping[int, float]) -> list[_Step] | None:
    """A* from any of the starts to any of the goals.

    A node is a lane. Those that are reached without driving are written `~lane`, since they may be entered again.
    """
    targets = [graph.start[lane] for lane in goals]
    order = itertools.count()
    queue = [(0.0, next(order), ~lane, 0) for lane in starts]
    costs = {~lane: 0 for lane in starts}
    s_of = dict(starts)
    parents: dict[int, tuple[int, bool]] = {}
    while queue:
        _, _, node, cost = heapq.heappop(queue)
        if cost > costs[node]:
            continue
        lane = max(node, ~node)
        if lane in goals and (node >= 0 or goals[lane] >= s_of[lane] - MAX_STEP_BACK):
            return _steps_to(node, parents)
        edges = [(successor, cost + graph.cost[lane], False) for successor in town.successors[lane]]
        for neighbour in graph.changes.get(lane, ()):
            edges.append((neighbour if node >= 0 else ~neighbour, cost, True))
            if node < 0 and neighbour not in s_of:
                s_of[neighbour] = s_beside(town, lane, s_of[lane], neighbour)
        for other, other_cost, is_change in edges:
            if other_cost < costs.get(other, math.inf):
                costs[other] = other_cost
                parents[other] = (node, is_change)
                start = graph.start[max(other, ~other)]
                remaining = min(math.dist(start, target) for target in targets)
                heapq.heappush(queue, (other_cost + remaining, next(order), other, other_cost))
    return None


def _steps_to(node: int, parents: Mapping[int, tuple[int, bool]]) -> list[_Step]:
    steps = []
    while node in parents:
        parent, is_change = parents[node]
        steps.append(_Step(max(node, ~node), is_change))
        node = parent
    return [_Step(~node, False), *reversed(steps)]


def _follow(town: Town, graph: _Graph, spans: list[Span], steps: list[_Step], s: float) -> None:
    """Adds a leg that begins at `s` to the spans. The last one ends where its lane is entered."""
    lane = steps[0].lane
    start = s
    if spans:
        previous = spans.pop()
        if previous.lane == lane or spans:
            start = previous.start
        else:
            start = min(s_beside(town, previous.lane, previous.start, lane), s)
    for step in steps[1:]:
        spans.append(Span(lane, start, s if step.is_change else graph.length[lane]))
        s = s_beside(town, lane, s, step.lane) if step.is_change else 0.0
        start = s
        lane = step.lane
    spans.append(Span(lane, start, s))


def _change(town: Town, lane: int, other: int) -> RoadOption | None:
    layout = town.layout[lane]
    if other == layout["left"]:
        return RoadOption.CHANGELANELEFT
    return RoadOption.CHANGELANERIGHT if other == layout["right"] else None


def _options(town: Town, spans: list[Span]) -> list[RoadOption]:
    """For each span, the way that it takes through a junction, or LANEFOLLOW."""
    options: list[RoadOption] = []
    lanes = [span.lane for span in spans]
    for in_junction, group in itertools.groupby(lanes, lambda lane: town.lanes["junction"][lane] >= 0):
        way = list(group)
        option = _turn(town, lanes[len(options) - 1], way) if in_junction and options else RoadOption.LANEFOLLOW
        options += [option] * len(way)
    return options


def _turn(town: Town, approach: int, way: list[int]) -> RoadOption:
    heading = town.centre_line(approach)["yaw"][-1]
    turn = math.remainder(town.centre_line(way[-1])["yaw"][-1] - heading, math.tau)
    if abs(turn) < MAX_STRAIGHT_TURN:
        return RoadOption.STRAIGHT
    branches = [town.centre_line(lane) for lane in town.successors[approach] if lane != way[0]]
    chords = [math.atan2(line["y"][-1] - line["y"][0], line["x"][-1] - line["x"][0]) for line in branches]
    rightwards = [math.sin(chord - heading) for chord in chords] or [0.0]
    if math.sin(turn) < min(rightwards):
        return RoadOption.LEFT
    return RoadOption.RIGHT if math.sin(turn) > max(rightwards) or turn > 0 else RoadOption.LEFT


def _sample(town: Town, lane: int, s: np.ndarray) -> np.ndarray:
    line = town.centre_line(lane)
    points = np.zeros(len(s), DENSE_POINT)
    for field in ("x", "y", "z", "yaw"):
        points[field] = np.interp(s, line["s"], line[field])
    points["lane"] = lane
    points["s"] = s
    return points
