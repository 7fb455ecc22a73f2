"""The route planner: paths along the lane graph, picked by a rule or planned between two poses."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.roads.graph import SPACING, LaneGraph, LanePosition
from carla_rl.roads.route_rule import RouteRule
from carla_rl.roads.town import Town

RUN_OUT = 60.0  # a route's points go on this far past its goal, so that the goal looks like any other place, m
END_MARGIN = 10.0  # left free at the ends of a straight and before a dead end, m
EXIT_LENGTH = 25.0  # how far a route goes on after its bend, turn or roundabout, m
MAX_JUNCTION_ROUTE = 200.0  # the greatest length of a route through a junction, after its approach, m

MAX_STRAIGHT_SPREAD = math.radians(3)  # how much the heading of a straight route may vary
MIN_BEND_CURVATURE = 1 / 250  # the least curvature, per metre, that counts as turning
BEND_DILATION = 9  # the width, in points, of the window that merges neighbouring bends
MAX_STRAIGHT_ON_DEGREES = 30  # a way through a junction that turns less goes straight on
MIN_LEFT_TURN_DEGREES = 45

MAX_ROUTES = 200
MAX_START_LANES = 10 * MAX_ROUTES
RANDOM_PASSES = 4  # over the lanes when turns are random, so that a small town still gives many routes
SAME_GOAL_CELL = 20.0  # goals on one lane and in one cell of this size are the same place, m

# What a metre between a pose and a lane's centre costs, in metres of route. It is so high that a neighbouring lane is
# used only if the nearest leads nowhere.
OFFSET_COST = 1000


CORRIDOR = np.dtype(
    [
        ("lane_s", "f4"),  # how far along its `lane` the route's point is
        ("centre", "f4"),  # of that lane; 0 unless the route is changing lanes
        ("left", "f4"),  # the edges of the legal lanes: those of the same direction, and parking lanes
        ("right", "f4"),
        ("road_left", "f4"),  # the same with the oncoming lanes
        ("road_right", "f4"),
        ("left_lane", "f4"),  # the centre of the next driving or parking lane, in either direction, or NaN
        ("right_lane", "f4"),
        ("limit", "f4"),  # the speed limit, m/s
        ("junction", "i4"),  # its id, or -1
    ]
)
"""The road around a point of a route. Offsets are metres to the right of that point."""


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """A path to drive, from its first point to a goal."""

    points: np.ndarray  # ROUTE_POINT, SPACING apart, going on past the goal
    length: float  # from the first point to the goal, m
    corridor: np.ndarray | None = None  # a CORRIDOR for each point, if the route may change lanes


@dataclasses.dataclass(frozen=True, eq=False)
class JunctionRoute:
    """A route through one junction."""

    route: Route
    junction: int
    inside: slice  # the route's points that are in the junction


class _Candidate(NamedTuple):
    """A partial route in the shortest-path search."""

    cost: float  # up to the start of its last lane
    lanes: tuple[int, ...]
    start_s: float  # where on its first lane it begins


def by_rule(town: Town, rule: RouteRule) -> list[Route]:
    """Up to MAX_ROUTES different routes that fit the rule; always the same ones. Empty if the town has none."""
    graph = LaneGraph(town)
    if rule.shape == "left":
        ways = _left_turns(graph, rule)
    elif rule.shape == "roundabout":
        ways = _ways_through_roundabouts(graph)
    else:
        return _search_from_random_lanes(graph, rule)
    routes = (_with_approach(graph, way, rule) for way in ways)
    return list(itertools.islice(filter(None, routes), MAX_ROUTES))


def junction_routes(town: Town, approach: float) -> list[JunctionRoute]:
    """A route for every way through a junction that is no roundabout, beginning `approach` metres before it."""
    graph = LaneGraph(town)
    rule = RouteRule(min_length=approach, max_length=approach + MAX_JUNCTION_ROUTE)
    found = []
    for way in _ways_through_junctions(graph):
        if graph.touches_roundabout(way):
            continue
        route = _with_approach(graph, way, rule)
        if route is None:
            continue
        inside = np.flatnonzero(np.isin(route.points["lane"], way)).tolist()
        if inside and inside[0] * SPACING >= approach - 1:
            junction = int(town.lanes["junction"][way[0]])
            found.append(JunctionRoute(route, junction, slice(inside[0], inside[-1] + 1)))
    return found


def between(town: Town, start: Sequence[float], goal: Sequence[float]) -> Route:
    """The shortest route from one pose to another, without lane changes. A pose is x, y and yaw in degrees."""
    graph = LaneGraph(town)
    starts = graph.snap(start, "start")
    goals = graph.snap(goal, "goal")
    best = _shortest_path(graph, starts, goals)
    if best is None:
        raise CarlaRLError(
            f"in {town.name}, no lanes lead from {tuple(start)} to {tuple(goal)} without a lane change. "
            "Move the goal onto a lane that the start leads to."
        )
    goal_s = graph.total_length(best.lanes[:-1]) + goals[best.lanes[-1]].s
    path = graph.path_along(graph.extend(best.lanes, goal_s + RUN_OUT))
    first = round(best.start_s / SPACING)
    last = min(round(goal_s / SPACING), len(path) - 1)
    if (last - first) * SPACING < END_MARGIN:
        raise CarlaRLError(f"the goal {tuple(goal)} is less than {END_MARGIN:g} m from its start. Move it further on.")
    return _cut_route(path, first, last)


def _shortest_path(
    graph: LaneGraph, starts: dict[int, LanePosition], goals: dict[int, LanePosition]
) -> _Candidate | None:
    """Dijkstra's search from any of the starts to any of the goals."""
    queue = [_Candidate(OFFSET_COST * start.offset - start.s, (lane,), start.s) for lane, start in starts.items()]
    heapq.heapify(queue)
    visited: set[int] = set()
    best = None
    best_cost = math.inf
    while queue:
        candidate = heapq.heappop(queue)
        lane = candidate.lanes[-1]
        on_start_lane = len(candidate.lanes) == 1  # which may be entered again, to reach a goal behind the start
        if not on_start_lane:
            if lane in visited:
                continue
            visited.add(lane)
        goal = goals.get(lane)
        if goal is not None and (not on_start_lane or goal.s > candidate.start_s):
            cost = candidate.cost + goal.s + OFFSET_COST * goal.offset
            if cost < best_cost:
                best = candidate
                best_cost = cost
        for successor in graph.successors[lane]:
            lanes = (*candidate.lanes, successor)
            heapq.heappush(queue, _Candidate(candidate.cost + graph.length[lane], lanes, candidate.start_s))
    return best


def _search_from_random_lanes(graph: LaneGraph, rule: RouteRule) -> list[Route]:
    """Follows the road from one lane after another, and keeps the longest of each set of equivalent routes."""
    rng = np.random.default_rng(0)
    start_lanes = graph.shuffled_lanes(rng)
    turn_rng = None
    if rule.junctions == "any":
        turn_rng = rng
        start_lanes *= RANDOM_PASSES

    routes: dict[tuple[int, ...], Route] = {}
    for lane in start_lanes[:MAX_START_LANES]:
        path_length = max(rule.max_length, graph.length[lane]) + RUN_OUT
        path = graph.path_along(graph.extend([lane], path_length, turn_rng))
        for first, last in _candidate_spans(path, rule, graph.length[lane]):
            length = (last - first) * SPACING
            turn = np.abs(np.diff(path["yaw"][first : max(last, 0) + 1])).sum()
            if length >= rule.min_length and math.degrees(turn) >= rule.min_turn:
                key = _route_key(path, first, last, rule)
                if key not in routes or routes[key].length < length:
                    routes[key] = _cut_route(path, first, last)
        if len(routes) >= MAX_ROUTES:
            break
    return list(routes.values())[:MAX_ROUTES]


def _ways_through_junctions(graph: LaneGraph) -> list[list[int]]:
    """The lanes of each way through a junction."""
    junction_of = graph.town.lanes["junction"]

    def ways_from(entry: int) -> Iterator[list[int]]:
        return graph.ways_through([entry], lambda lane: junction_of[lane] == junction_of[entry])

    ways: list[list[int]] = []
    for lane in graph.lanes:
        junction = junction_of[lane]
        if junction >= 0 and any(junction_of[other] != junction for other in graph.predecessors[lane]):
            ways.extend(ways_from(lane))
    return ways


def _left_turns(graph: LaneGraph, rule: RouteRule) -> Iterator[list[int]]:
    """The ways that turn left, at junctions where another way goes straight on."""
    junction_of = graph.town.lanes["junction"]
    degrees = np.degrees(graph.yaw_change)
    ways = _ways_through_junctions(graph)
    with_straight_way = {junction_of[way[0]] for way in ways if abs(degrees[way].sum()) < MAX_STRAIGHT_ON_DEGREES}
    for way in ways:
        turns_left = -degrees[way].sum() >= max(rule.min_turn, MIN_LEFT_TURN_DEGREES)
        if turns_left and junction_of[way[0]] in with_straight_way and not graph.touches_roundabout(way):
            yield way


def _ways_through_roundabouts(graph: LaneGraph) -> Iterator[list[int]]:
    """The lanes from each entry of a roundabout to each exit."""
    junction_of = graph.town.lanes["junction"]
    roundabout_junctions = {junction_of[lane] for lane in graph.roundabout_lanes} - {-1}

    def is_inside(lane: int) -> bool:
        return lane in graph.roundabout_lanes or junction_of[lane] in roundabout_junctions

    for lane in graph.lanes:
        is_entry = is_inside(lane) and not all(map(is_inside, graph.predecessors[lane]))
        if is_entry:
            yield from filter(graph.touches_roundabout, graph.ways_through([lane], is_inside))


def _with_approach(graph: LaneGraph, way: list[int], rule: RouteRule) -> Route | None:
    """A route that begins up to `min_length` before these lanes and ends soon after them, if the road allows one."""
    lanes, approach = graph.extend_backwards(way, rule.min_length)
    goal_s = graph.total_length(lanes) + EXIT_LENGTH
    path = graph.path_along(graph.extend(lanes, goal_s + RUN_OUT))
    first = round(max(approach - rule.min_length, 0) / SPACING)
    last = round(goal_s / SPACING)
    if approach < rule.min_length / 2 or last >= len(path) or (last - first) * SPACING > rule.max_length:
        return None
    return _cut_route(path, first, last)


def _candidate_spans(path: np.ndarray, rule: RouteRule, first_lane_length: float) -> Iterator[tuple[int, int]]:
    """The first and last points of possible routes.

    Each begins on the path's first lane, before the point `start_limit`; later lanes get paths of their own. None has
    over `max_points` or goes past the point `end`.
    """
    start_limit = first_lane_length / SPACING
    max_points = int(rule.max_length / SPACING)
    end = len(path) - 1 - round(END_MARGIN / SPACING)
    if rule.shape == "straight":
        yield from _straight_spans(path, start_limit, max_points, end)
    elif rule.shape == "bend":
        yield from _bend_spans(path, rule, start_limit, max_points, end)
    else:
        for first in range(0, max(int(start_limit), 1), max_points // 2):
            yield first, min(first + max_points, end)


def _straight_spans(path: np.ndarray, start_limit: float, max_points: int, end: int) -> Iterator[tuple[int, int]]:
    margin = round(END_MARGIN / SPACING)
    first = 0
    while first < min(start_limit, end):
        yaw = path["yaw"][first : first + max_points + 1 + margin]
        spread = np.maximum.accumulate(yaw) - np.minimum.accumulate(yaw)
        count = int(np.searchsorted(spread, MAX_STRAIGHT_SPREAD))
        # The span may begin in the tail of a bend, where a car could not start at speed.
        curved = np.flatnonzero(np.abs(path["curvature"][first : first + min(margin, count)]) > MIN_BEND_CURVATURE)
        skipped = int(curved[-1]) + 1 if len(curved) else 0
        yield first + skipped, first + count - 1 - margin
        first += max(count, 1)


def _bend_spans(
    path: np.ndarray, rule: RouteRule, start_limit: float, max_points: int, end: int
) -> Iterator[tuple[int, int]]:
    is_curved = np.abs(path["curvature"]) > MIN_BEND_CURVATURE
    in_bend = np.convolve(is_curved, np.ones(BEND_DILATION), "same")[: len(path)] > 0
    edges = np.flatnonzero(np.diff(in_bend, prepend=False, append=False))
    approach_points = math.ceil(rule.min_length / SPACING)
    exit_points = round(EXIT_LENGTH / SPACING)
    for bend_start, bend_end in edges.reshape(-1, 2).tolist():
        first = max(bend_start - approach_points, 0)
        last = min(bend_end + exit_points, first + max_points, end)
        has_approach = bend_start - first >= approach_points // 2
        if has_approach and first < start_limit and bend_start < last:
            turn = abs(path["yaw"][min(bend_end, last)] - path["yaw"][bend_start])
            if math.degrees(turn) >= rule.min_turn:
                yield first, last


def _route_key(path: np.ndarray, first: int, last: int, rule: RouteRule) -> tuple[int, ...]:
    """Equal for routes that count as one. Straights and bends do if they end at the same place."""
    if rule.shape == "any":
        lanes = np.unique(path["lane"][first:last]).tolist()
        return (first, *lanes)
    goal = path[last]
    before_goal = path[max(first, last - round(rule.min_length / SPACING))]
    column = round(goal["x"] / SAME_GOAL_CELL)
    row = round(goal["y"] / SAME_GOAL_CELL)
    return int(goal["lane"]), column, row, int(before_goal["lane"])


def _cut_route(path: np.ndarray, first: int, last: int) -> Route:
    points = path[first : last + round(RUN_OUT / SPACING) + 1].copy()
    return Route(points, (last - first) * SPACING)
