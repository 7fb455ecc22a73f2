"""Turns a route with its scenarios into the tables that the engine plays."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.roads.graph import SPACING
from carla_rl.roads.leaderboard import planner
from carla_rl.roads.leaderboard.route_file import RouteSpec, ScenarioSpec
from carla_rl.roads.leaderboard.smooth import route_along
from carla_rl.roads.routes import Route
from carla_rl.roads.town import Town
from carla_rl.scenarios import surroundings
from carla_rl.scenarios.builder import Scenario, Script, script_of
from carla_rl.scenarios.junctions import Junction, junctions_on
from carla_rl.scenarios.registry import scenario_types
from carla_rl.scenarios.runtime import actors, cues
from carla_rl.scenarios.waypoints import CannotPlace, Pose, Waypoint

MATCH_DISTANCE = 2.0  # from a trigger to its route, m
BESIDE_DISTANCE = 8.0  # two lanes away
MATCH_ANGLE = math.radians(10)
BUILD_DISTANCE = 120.0  # before its trigger, from where a scenario's scenery is there, m
SAME_PLACE = 4.0  # of two triggers of Leaderboard 1.0, m
RECOUNTING_TYPE = "VehicleTurningRoutePedestrian"  # ScenarioRunner gives it a collision test beside the route's


class Placed(NamedTuple):
    name: str
    type: str
    adapted: str = ""  # how, if the Leaderboard would have skipped it


class Skipped(NamedTuple):
    name: str
    type: str
    reason: str


class Tables(NamedTuple):
    scenarios: np.ndarray
    cues: np.ndarray
    sources: np.ndarray
    paths: np.ndarray
    effects: np.ndarray
    signals: np.ndarray
    speed_signs: np.ndarray
    entries: np.ndarray
    parked: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    spec: RouteSpec
    route: Route
    start: Pose  # of the ego
    junctions: tuple[Junction, ...]
    placed: tuple[Placed, ...]  # one for each row of `tables.scenarios`
    skipped: tuple[Skipped, ...]
    tables: Tables


def describe_route(spec: RouteSpec) -> str:
    return f"route {spec.id} of {spec.source}" if spec.source else f"route {spec.id}"


def check_parameters(spec: RouteSpec) -> None:
    """Raises an error for one that is missing or malformed. It needs no town."""
    for scenario in spec.scenarios:
        if scenario.type in scenario_types():
            try:
                scenario_types()[scenario.type].arguments(scenario.parameters)
            except CannotPlace:
                continue
            except CarlaRLError as error:
                raise CarlaRLError(f"{describe_route(spec)}, scenario {scenario.name}: {error}.") from None


def compile_route(
    town: Town,
    spec: RouteSpec,
    parked: float = 0.0,
    spans: Sequence[planner.Span] | None = None,
    by_signs: bool = False,
) -> Program:
    """Always the same for the same route. `parked` is the share of parking places that have a car.

    `spans` saves planning the route, for a caller that knows them. `by_signs`: the traffic goes by the last speed sign
    that the ego has passed, and not by the limit of its place.
    """
    try:
        spans = planner.plan(town, spec.keypoints) if spans is None else spans
        route = route_along(town, spans)
    except CarlaRLError as error:
        raise CarlaRLError(f"{describe_route(spec)}: {error}") from None
    rng = np.random.default_rng(zlib.crc32(spec.keypoints.round(1).tobytes()))
    lanes = frozenset(route.points["lane"].tolist()).union(span.lane for span in spans)
    junctions = junctions_on(town, route, lanes)
    signs = surroundings.speed_signs(town, route)

    scripts: list[Script] = []
    placed = []
    skipped = []
    for scenario in spec.scenarios:
        trigger = _find_trigger(town, spec, route, scenario)
        if spec.optional_scenarios and (trigger is None or _is_taken(scripts, trigger[2])):
            continue
        try:
            lane, lane_s, s = trigger or _beside_trigger(route, scenario)
            described = Scenario(
                route, junctions, Waypoint(town, lane, lane_s, lanes), s, rng, signs if by_signs else None
            )
            if trigger is None:
                described.adapt("its trigger is in a lane beside the route's")
            scripts.append(_build(spec, scenario, described))
            placed.append(Placed(scenario.name, scenario.type, "; ".join(scripts[-1].notes)))
        except CannotPlace as error:
            skipped.append(Skipped(scenario.name, scenario.type, str(error)))

    first_point = Pose(*route.points[["x", "y", "z", "yaw"]][0].tolist())
    start = next((script.ego_start for script in scripts if script.ego_start), first_point)
    tables = Tables(
        *_script_tables(scripts, placed),
        signals=surroundings.signals(town, route),
        speed_signs=signs,
        entries=surroundings.entries(town, junctions),
        parked=surroundings.parked_cars(town, route, scripts, parked, rng),
    )
    return Program(spec, route, start, tuple(junctions), tuple(placed), tuple(skipped), tables)


def _is_taken(scripts: Sequence[Script], s: float) -> bool:
    return any(abs(script.trigger - s) < SAME_PLACE for script in scripts)


def _build(route: RouteSpec, spec: ScenarioSpec, scenario: Scenario) -> Script:
    scenario_type = scenario_types().get(spec.type)
    if scenario_type is None:
        raise CannotPlace("its type is unknown")
    try:
        scenario_type.function(scenario, **scenario_type.arguments(spec.parameters))
        return script_of(scenario)
    except CannotPlace:
        raise
    except Exception as error:
        if scenario_type.family != "custom" and not isinstance(error, CarlaRLError):
            raise
        cause = scenario_type.describe_error(error)
        raise CarlaRLError(f"{describe_route(route)}, scenario {spec.name}: {cause}.") from error


def _find_trigger(town: Town, spec: RouteSpec, route: Route, scenario: ScenarioSpec) -> tuple[int, float, float] | None:
    """Its lane, its s on that lane and its distance along the route. None if the route does not pass it."""
    corridor = route.corridor
    assert corridor is not None
    points = route.points[: math.ceil(route.length / SPACING) + 1]
    x, y, _, _ = scenario.trigger
    squared = (points["x"] - x) ** 2 + (points["y"] - y) ** 2
    if squared.min() > (5 * MATCH_DISTANCE) ** 2:
        return None
    index = _first_match(points, scenario)
    if index >= 0:
        return int(points["lane"][index]), float(corridor["lane_s"][index]), index * SPACING
    dense = planner.dense_route(town, spec.keypoints)  # it changes lanes in a jump, where ours takes a while
    index = _first_match(dense, scenario)
    if index >= 0:
        return int(dense["lane"][index]), float(dense["s"][index]), int(squared.argmin()) * SPACING
    return None


def _beside_trigger(route: Route, scenario: ScenarioSpec) -> tuple[int, float, float]:
    """Between keypoints, either of two parallel lanes may be planned."""
    assert route.corridor is not None
    index = _first_match(route.points[: math.ceil(route.length / SPACING) + 1], scenario, BESIDE_DISTANCE)
    if index < 0:
        raise CannotPlace(f"its trigger is not within {BESIDE_DISTANCE:g} m and 10 degrees of the route")
    return int(route.points["lane"][index]), float(route.corridor["lane_s"][index]), index * SPACING


def _first_match(points: np.ndarray, scenario: ScenarioSpec, reach: float = MATCH_DISTANCE) -> int:
    """The nearest point where they first pass the trigger, or -1."""
    x, y, z, yaw = scenario.trigger
    distances = np.hypot(points["x"] - x, points["y"] - y)
    near = np.flatnonzero(distances < reach)
    is_aligned = np.cos(points["yaw"][near] - math.radians(yaw)) > math.cos(MATCH_ANGLE)
    matches = near[is_aligned & (z - points["z"][near] < MATCH_DISTANCE)]
    if not len(matches):
        return -1
    first_pass = matches[matches - matches[0] < 4 * reach / SPACING]
    return int(first_pass[distances[first_pass].argmin()])


def _script_tables(
    scripts: Sequence[Script], placed: Sequence[Placed]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    scenarios = []
    cue_rows: list[tuple[float, ...]] = []
    source_rows: list[tuple[float, ...]] = []
    effect_rows: list[tuple[float, ...]] = []
    paths = [np.zeros(0, actors.PATH_POINT)]
    num_points = 0
    for script, each in zip(scripts, placed, strict=True):
        ranges = [
            (len(cue_rows), len(script.cues)),
            (len(source_rows), len(script.sources)),
            (len(effect_rows), len(script.effects)),
        ]
        bounds = [bound for pair in ranges for bound in pair]
        ending = script.end, script.times_out, script.must_pass
        scenarios.append(
            (script.trigger, script.trigger - BUILD_DISTANCE, *bounds, *ending, each.type == RECOUNTING_TYPE)
        )
        cue_rows += script.cues
        effect_rows += script.effects
        for source, path in zip(script.sources, script.paths, strict=True):
            fields = {**source, "path_first": num_points, "path_count": len(path)}
            source_rows.append(tuple(fields.get(name, 0) for name in actors.SOURCE.names or ()))
            paths.append(path)
            num_points += len(path)
    return (
        np.array(scenarios, cues.SCENARIO),
        np.array(cue_rows, cues.CUE),
        np.array(source_rows, actors.SOURCE),
        np.concatenate([path.view(float) for path in paths]).view(actors.PATH_POINT),  # quicker than by field
        np.array(effect_rows, cues.EFFECT),
    )
