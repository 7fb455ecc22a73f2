"""Routes: paths along the lane graph, picked by rule or between given poses."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.roads.graph import SPACING, LaneGraph
from carla_rl.roads.rule import RouteRule
from carla_rl.roads.town import Town

RUN_OUT = 60.0  # a route is drawn this far past its goal, so that the goal looks like any other place
STRAIGHT = math.radians(3)  # how much the heading of a straight route may vary
BEND = 1 / 250  # the least curvature, per metre, that counts as turning
MARGIN = 10.0  # left free at the ends of a straight and before a dead end
LEAVING = 25.0  # how far a route goes on after its bend, turn or roundabout
MOST_ROUTES = 200


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    points: np.ndarray  # ROUTE_POINT, SPACING apart, going on past the goal
    length: float  # from the first point to the goal


@dataclasses.dataclass(frozen=True, eq=False)
class Passage:
    """A route through one junction."""

    route: Route
    junction: int
    inside: slice  # the route's points that are in it


def by_rule(town: Town, rule: RouteRule) -> list[Route]:
    """Up to MOST_ROUTES different routes that fit the rule; always the same ones. Empty if the town has none."""
    graph = LaneGraph(town)
    rng = np.random.default_rng(0)
    if rule.shape in ("left", "roundabout"):
        ways = _left_turns(graph, rule) if rule.shape == "left" else _through_roundabouts(graph)
        found = (_with_approach(graph, way, rule) for way in ways)
        return list(itertools.islice(filter(None, found), MOST_ROUTES))
    routes: dict[tuple[int, ...], Route] = {}
    wander = rng if rule.junctions == "any" else None
    for lane in graph.starts(rng, tries=10 * MOST_ROUTES, repeat=wander is not None):
        wanted = max(rule.max_length, graph.length[lane]) + RUN_OUT
        path = graph.trace(graph.walk([lane], wanted, wander))
        for first, last in _stretches(path, rule, graph.length[lane]):
            turn = np.abs(np.diff(path["yaw"][first : max(last, 0) + 1])).sum()
            if (last - first) * SPACING >= rule.min_length and math.degrees(turn) >= rule.min_turn:
                key = _identity(path, first, last, rule)
                if key not in routes or routes[key].length < (last - first) * SPACING:
                    routes[key] = _cut(path, first, last)
        if len(routes) >= MOST_ROUTES:
            break
    return list(routes.values())[:MOST_ROUTES]


def passages(town: Town, approach: float) -> list[Passage]:
    """Every way through a junction that is no roundabout, with that many metres before it."""
    graph = LaneGraph(town)
    junction = town.lanes["junction"]
    found = []
    rule = RouteRule(min_length=approach, max_length=approach + 200)
    for way in _through_junctions(graph):
        route = _with_approach(graph, way, rule) if graph.circulating.isdisjoint(way) else None
        if route and len(inside := np.flatnonzero(np.isin(route.points["lane"], way))):
            found.append(Passage(route, int(junction[way[0]]), slice(int(inside[0]), int(inside[-1]) + 1)))
    return [passage for passage in found if passage.inside.start * SPACING >= approach - 1]


def between(town: Town, start: Sequence[float], goal: Sequence[float]) -> Route:
    """The shortest route from one pose to another, without lane changes. A pose is x, y and yaw in degrees."""
    graph = LaneGraph(town)
    starts = graph.snap(start, "start")
    goals = graph.snap(goal, "goal")
    # A pose that is off a lane's centre costs extra, so a neighbouring lane is used only if the nearest leads nowhere.
    queue: list[tuple[float, tuple[int, ...], float]] = [(1000 * o - s, (lane,), s) for lane, (s, o) in starts.items()]
    heapq.heapify(queue)
    seen: set[int] = set()
    best: tuple[float, tuple[int, ...], float] | None = None
    while queue:
        cost, lanes, start_s = heapq.heappop(queue)
        lane = lanes[-1]
        if len(lanes) > 1:
            if lane in seen:
                continue
            seen.add(lane)
        if lane in goals and (len(lanes) > 1 or goals[lane][0] > start_s):
            total = cost + goals[lane][0] + 1000 * goals[lane][1]
            if best is None or total < best[0]:
                best = (total, lanes, start_s)
        for following in graph.following[lane]:
            heapq.heappush(queue, (cost + graph.length[lane], (*lanes, following), start_s))
    if best is None:
        raise CarlaRLError(
            f"in {town.name}, no lanes lead from {tuple(start)} to {tuple(goal)} without a lane change. "
            "Move the goal onto a lane that the start leads to."
        )
    _, lanes, start_s = best
    to_goal = sum(graph.length[lane] for lane in lanes[:-1]) + goals[lanes[-1]][0]
    path = graph.trace(graph.walk(list(lanes), to_goal + RUN_OUT, None))
    first = round(start_s / SPACING)
    last = min(round(to_goal / SPACING), len(path) - 1)
    if (last - first) * SPACING < MARGIN:
        raise CarlaRLError(f"the goal {tuple(goal)} is less than {MARGIN:g} m from its start. Move it further on.")
    return _cut(path, first, last)


def _through_junctions(graph: LaneGraph) -> list[list[int]]:
    """The lanes of each way through a junction."""
    junction = graph.town.lanes["junction"]
    return [
        way[:-1]
        for lane in graph.lanes
        if junction[lane] >= 0 and any(junction[before] != junction[lane] for before in graph.preceding[lane])
        for way in graph.ways([lane], lambda other, lane=lane: junction[other] == junction[lane])  # type: ignore[misc]
    ]


def _left_turns(graph: LaneGraph, rule: RouteRule) -> Iterator[list[int]]:
    """Those that turn left, where another way goes straight on."""
    junction = graph.town.lanes["junction"]
    yaw = graph.town.points["yaw"]
    lanes = graph.town.lanes
    turn = np.degrees(yaw[lanes["end"] - 1] - yaw[lanes["first"]])
    ways = _through_junctions(graph)
    crossings = {junction[way[0]] for way in ways if abs(turn[way].sum()) < 30}
    for way in ways:
        left = -turn[way].sum() >= max(rule.min_turn, 45)
        if left and junction[way[0]] in crossings and graph.circulating.isdisjoint(way):
            yield way


def _through_roundabouts(graph: LaneGraph) -> Iterator[list[int]]:
    """The lanes from each entry of a roundabout to each exit."""
    junction = graph.town.lanes["junction"]
    theirs = set(junction[sorted(graph.circulating)].tolist()) - {-1}

    def inside(lane: int) -> bool:
        return lane in graph.circulating or junction[lane] in theirs

    for lane in filter(inside, graph.lanes):
        if not all(map(inside, graph.preceding[lane])):
            yield from (way[:-1] for way in graph.ways([lane], inside) if not graph.circulating.isdisjoint(way))


def _with_approach(graph: LaneGraph, way: list[int], rule: RouteRule) -> Route | None:
    """A route that begins up to `min_length` before these lanes, and ends soon after them."""
    lanes = list(way)
    approach = 0.0
    while approach < rule.min_length and (options := graph.preceding[lanes[0]]):
        lanes.insert(0, min(options, key=lambda lane: graph.turn[lane]))
        approach += max(graph.length[lanes[0]], 0.01)
    to_goal = sum(graph.length[lane] for lane in lanes) + LEAVING
    path = graph.trace(graph.walk(lanes, to_goal + RUN_OUT, None))
    first = round(max(approach - rule.min_length, 0) / SPACING)
    last = round(to_goal / SPACING)
    fits = approach >= rule.min_length / 2 and last < len(path) and (last - first) * SPACING <= rule.max_length
    return _cut(path, first, last) if fits else None


def _stretches(path: np.ndarray, rule: RouteRule, first_lane_length: float) -> Iterator[tuple[int, int]]:
    """Candidate first and last points. Each begins on the path's first lane; later lanes get paths of their own."""
    most = int(rule.max_length / SPACING)
    margin = round(MARGIN / SPACING)
    end = len(path) - 1 - margin
    starts_before = first_lane_length / SPACING
    if rule.shape == "any":
        for first in range(0, max(int(starts_before), 1), most // 2):
            yield first, min(first + most, end)
    elif rule.shape == "straight":
        first = 0
        while first < min(starts_before, end):
            yaw = path["yaw"][first : first + most + 1 + margin]
            spread = np.maximum.accumulate(yaw) - np.minimum.accumulate(yaw)
            count = int(np.searchsorted(spread, STRAIGHT))
            # The stretch may begin in the tail of a bend, where a car could not start at speed.
            curved = np.flatnonzero(np.abs(path["curvature"][first : first + min(margin, count)]) > BEND)
            yield first + (int(curved[-1]) + 1 if len(curved) else 0), first + count - 1 - margin
            first += max(count, 1)
    else:
        turning = np.convolve(np.abs(path["curvature"]) > BEND, np.ones(9), "same") > 0
        edges = np.flatnonzero(np.diff(np.concatenate([[0], turning[: len(path)], [0]])))
        approach = math.ceil(rule.min_length / SPACING)
        leaving = round(LEAVING / SPACING)
        for entry, exit_ in edges.reshape(-1, 2).tolist():
            first = max(entry - approach, 0)
            last = min(exit_ + leaving, first + most, end)
            if entry - first >= approach // 2 and first < starts_before and entry < last:
                turn = abs(path["yaw"][min(exit_, last)] - path["yaw"][entry])
                if math.degrees(turn) >= rule.min_turn:
                    yield first, last


def _identity(path: np.ndarray, first: int, last: int, rule: RouteRule) -> tuple[int, ...]:
    """Equal for routes that count as one. Straights and bends do if they end at the same place."""
    if rule.shape == "any":
        return (first, *np.unique(path["lane"][first:last]).tolist())
    end = path[last]
    middle = path[max(first, last - round(rule.min_length / SPACING))]
    return int(end["lane"]), round(end["x"] / 20), round(end["y"] / 20), int(middle["lane"])


def _cut(path: np.ndarray, first: int, last: int) -> Route:
    return Route(path[first : last + round(RUN_OUT / SPACING) + 1].copy(), (last - first) * SPACING)
