"""What lies along a route whatever its scenarios: signals, the background's sources at junctions, and parked cars."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from carla_rl.roads.graph import SPACING
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.routes import Route
from carla_rl.roads.town import LaneType, Signal, Town
from carla_rl.scenarios.builder import Script
from carla_rl.scenarios.junctions import Junction
from carla_rl.scenarios.runtime.background import ENTRY
from carla_rl.scenarios.runtime.criteria import FIRST_LIMIT, SIGNAL, SPEED_SIGN
from carla_rl.scenarios.runtime.engine import CAR_MODELS
from carla_rl.scenarios.runtime.parked import PARKED
from carla_rl.scenarios.waypoints import Waypoint
from carla_rl.sim.traffic.network import DUPLICATE_LINE_DISTANCE, LEAD_OUT, network_of

JUNCTION_REACH = (3.0, 25.0)  # a light's junction begins within this many metres before and after its stop line
LINE_LEAD = 0.25  # the Leaderboard's line for a light is up to twice this far before the junction, m
SOURCE_DISTANCE = 40.0  # before a junction, m
MIN_SOURCE_DISTANCE = 15.0
PARKING_PLACE = 7.0  # its length, m
MIN_PARKING_WIDTH = 2.2
FREE_OF_PARKED = 25.0  # around whatever a scenario places or sends, m
JUNCTION_CLEARANCE = 10.0  # m


def signals(town: Town, route: Route) -> np.ndarray:
    """SIGNALs in order, and one that ends them."""
    assert route.corridor is not None
    points = route.points
    in_junction = route.corridor["junction"] >= 0
    entered = np.flatnonzero(in_junction[1:] & ~in_junction[:-1]) + 1
    edges = entered * SPACING - np.minimum(route.corridor["lane_s"][entered], SPACING) - LINE_LEAD
    is_last = np.append(points["light"][1:] != points["light"][:-1], True)
    rows: list[tuple[float, float, int, int]] = []
    for index in np.flatnonzero(is_last & (points["to_light"] <= 2 * SPACING)).tolist():
        line = int(points["light"][index])
        s = index * SPACING + float(points["to_light"][index])
        is_same_signal = rows and town.stop_lines["signal"][rows[-1][2]] == town.stop_lines["signal"][line]
        if is_same_signal and s - rows[-1][0] < DUPLICATE_LINE_DISTANCE:
            continue
        own_edges = edges[(edges > s - JUNCTION_REACH[0]) & (edges < s + JUNCTION_REACH[1])]
        rows.append((s, own_edges[0] if len(own_edges) else s, line, network_of(town).signs[line]))
    return np.array([*rows, (np.inf, np.inf, -1, -1)], SIGNAL)


def speed_signs(town: Town, route: Route) -> np.ndarray:
    """SPEED_SIGNs in order, and one that ends them."""
    assert route.corridor is not None
    by_lane = _speed_signs_by_lane(town)
    lanes = route.points["lane"]
    lane_s = route.corridor["lane_s"]
    firsts = np.flatnonzero(np.diff(lanes, prepend=-1)).tolist()
    rows = []
    for first, end in zip(firsts, [*firsts[1:], len(lanes)], strict=True):
        for s, limit in by_lane.get(int(lanes[first]), ()):
            if lane_s[first] - SPACING <= s <= lane_s[end - 1] + SPACING:
                rows.append((first * SPACING + s - lane_s[first], limit))
    return np.array([*sorted(rows), (np.inf, FIRST_LIMIT)], SPEED_SIGN)


@per_town
def _speed_signs_by_lane(town: Town) -> dict[int, list[tuple[float, float]]]:
    """The s and the limit of each."""
    by_lane: dict[int, list[tuple[float, float]]] = {}
    lines = town.sign_lines[town.sign_lines["kind"] == Signal.SPEED_SIGN]
    for lane, s, limit in lines[["lane", "s", "limit"]].tolist():
        by_lane.setdefault(lane, []).append((s, limit))
    return by_lane


def entries(town: Town, junctions: Sequence[Junction]) -> np.ndarray:
    """ENTRYs in order, and one that ends them."""
    network = network_of(town)
    rows = []
    for junction in junctions:
        for end in junction.entries():
            link = network.link_of_lane[end.lane]
            if link >= 0:
                length = network.links["length"][link]
                s = max(length - SOURCE_DISTANCE, LEAD_OUT + 2)
                if length - s >= MIN_SOURCE_DISTANCE:
                    rows.append((junction.enter, junction.leave, s, link))
    return np.array([*rows, (np.inf, np.inf, 0, -1)], ENTRY)


def parked_cars(
    town: Town, route: Route, scripts: Sequence[Script], share: float, rng: np.random.Generator
) -> np.ndarray:
    """PARKED cars in the parking lanes beside the route, clear of scenarios and junctions; and a row that ends them."""
    corridor = route.corridor
    assert corridor is not None
    stride = round(PARKING_PLACE / SPACING)
    places = np.arange(stride, len(corridor), stride)
    places = places[rng.random(len(places)) < share]
    beside = town.layout["right"][route.points["lane"][places]]
    places = places[(beside >= 0) & (town.layout["type"][beside] == LaneType.PARKING)]
    taken = [
        path[end].item()[:2]
        for script in scripts
        for source, path in zip(script.sources, script.paths, strict=True)
        if "max_gap" not in source
        for end in (0, -1)
    ]
    clearance = round(JUNCTION_CLEARANCE / SPACING)
    in_junction = (corridor["junction"] >= 0).tolist()
    rows = []
    for index in places.tolist():
        if any(in_junction[max(index - clearance, 0) : index + clearance]):
            continue
        lane = Waypoint(town, int(route.points["lane"][index]), float(corridor["lane_s"][index]))
        parking, offset, _ = lane.beside("right")
        pose = lane.pose.moved(right=offset)
        is_free = all(math.dist(point, pose[:2]) > FREE_OF_PARKED for point in taken)
        if is_free and parking.width >= MIN_PARKING_WIDTH:
            rows.append((index * SPACING, *pose, CAR_MODELS[rng.integers(len(CAR_MODELS))]))
    return np.array([*rows, (np.inf, 0, 0, 0, 0, -1)], PARKED)
