"""A stream of traffic that stops for nobody: the ego must find a gap."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.roads.leaderboard.nearest import nearest_lane
from carla_rl.roads.town import LaneType
from carla_rl.scenarios.builder import Cue, Scenario
from carla_rl.scenarios.junctions import Arm, Junction
from carla_rl.scenarios.registry import Point, Range, register_scenario
from carla_rl.scenarios.types.obstacles import CONE, along_lane
from carla_rl.scenarios.waypoints import CannotPlace, Path, Pose, Waypoint

RED_SECONDS = 5.0  # for which the ego's light is red at first
TURN_GAPS = (25.0, 50.0)
GAPS = (20.0, 50.0)
TURNING_SPEED = 9.0
SINK_RADIUS = 2.0
SINK_ROOM = 20.0  # beyond a flow's sink, for which the background keeps off the route
MAX_LANE_DISTANCE = 10.0  # from a given point to its lane


def waypoint_at(scenario: Scenario, point: Point, lane_type: LaneType = LaneType.DRIVING) -> Waypoint:
    town = scenario.trigger.town
    if not (town.layout["type"] == lane_type).any():
        raise CannotPlace(f"{town.name} has no {lane_type.name.lower()} lane")
    lane, s, distance = nearest_lane(town, *point, types=(lane_type,))
    if distance > MAX_LANE_DISTANCE:
        raise CannotPlace(f"no {lane_type.name.lower()} lane is within {MAX_LANE_DISTANCE:g} m of {point}")
    return Waypoint(town, lane, s)


def _turn_across(scenario: Scenario, junction: Junction, arm: Arm, speed: float, signalized: bool) -> None:
    """All but the flow itself."""
    lanes = [entry.path(0, 4 * speed, between_junctions=True) for entry in junction.entries(arm) if entry.s > 1]
    if signalized and junction.light < 0:
        scenario.adapt("the ego has no traffic light there, so the other entries stop instead")
        signalized = False
    scenario.background(approach=junction, junction=junction, empty=lanes, stop_entries=not signalized)
    if signalized:
        green = scenario.wait(RED_SECONDS)
        scenario.hold_lights(junction, {arm: "green"}, stop=green)
        scenario.hold_lights(junction, {arm: "green", "ego": "green"}, start=green)
    scenario.end(scenario.driven(10, after=scenario.passed(junction)), times_out=True)


def _drivable(speed: float, turn: float, asked: float) -> float:
    """A flow that must turn, since its own arm is missing, does so at a speed that a car can."""
    return speed if turn in (0.0, asked) else min(speed, TURNING_SPEED)


def _left_turn(scenario: Scenario, speed: float, gaps: Range, *, signalized: bool, enters: bool) -> None:
    """The flow goes straight on, or `enters` the ego's exit by turning right."""
    junction = scenario.next_junction(signalized=signalized)
    entries, turn = scenario.conflicting_way(junction, "opposite", math.pi / 2 if enters else 0.0)
    speed = _drivable(speed, turn, asked=math.pi / 2 if enters else 0.0)
    entry = entries[-1] if enters else entries[scenario.rng.integers(len(entries))]
    scenario.flow(junction.way(entry, 4 * speed, 2.5 * speed, turn), speed, gaps)
    scenario.background(oncoming_spacing=math.inf)
    scenario.background(clear_to=junction.leave + 2.5 * speed + SINK_ROOM)
    _turn_across(scenario, junction, junction.arm_of(entry), speed, signalized)


def _right_turn(scenario: Scenario, speed: float, gaps: Range, *, signalized: bool) -> None:
    junction = scenario.next_junction(signalized=signalized)
    entries, turn = scenario.conflicting_way(junction, "left")
    speed = _drivable(speed, turn, asked=0.0)
    scenario.flow(junction.way(entries[-1], 5 * speed, 3 * speed, turn), speed, gaps, filled=True)
    scenario.background(clear_to=junction.leave + 3 * speed + SINK_ROOM)
    _turn_across(scenario, junction, junction.arm_of(entries[-1]), speed, signalized)


@register_scenario("SignalizedJunctionLeftTurn", site="signalized_left")
def signalized_left_turn(scenario: Scenario, flow_speed: float = 20, source_dist_interval: Range = TURN_GAPS) -> None:
    _left_turn(scenario, flow_speed, source_dist_interval, signalized=True, enters=False)


@register_scenario("SignalizedJunctionLeftTurnEnterFlow", site="signalized_left")
def signalized_left_turn_into_flow(
    scenario: Scenario, flow_speed: float = 20, source_dist_interval: Range = TURN_GAPS
) -> None:
    _left_turn(scenario, flow_speed, source_dist_interval, signalized=True, enters=True)


@register_scenario("SignalizedJunctionRightTurn", site="signalized_right")
def signalized_right_turn(scenario: Scenario, flow_speed: float = 20, source_dist_interval: Range = TURN_GAPS) -> None:
    _right_turn(scenario, flow_speed, source_dist_interval, signalized=True)


@register_scenario("NonSignalizedJunctionLeftTurn", site="unsignalized_left")
def unsignalized_left_turn(scenario: Scenario, flow_speed: float = 20, source_dist_interval: Range = TURN_GAPS) -> None:
    _left_turn(scenario, flow_speed, source_dist_interval, signalized=False, enters=False)


@register_scenario("NonSignalizedJunctionLeftTurnEnterFlow", site="unsignalized_left")
def unsignalized_left_turn_into_flow(
    scenario: Scenario, flow_speed: float = 20, source_dist_interval: Range = TURN_GAPS
) -> None:
    _left_turn(scenario, flow_speed, source_dist_interval, signalized=False, enters=True)


@register_scenario("NonSignalizedJunctionRightTurn", site="unsignalized_right")
def unsignalized_right_turn(
    scenario: Scenario, flow_speed: float = 20, source_dist_interval: Range = TURN_GAPS
) -> None:
    _right_turn(scenario, flow_speed, source_dist_interval, signalized=False)


def _junction_if_any(scenario: Scenario) -> Junction | None:
    """A ramp may join its road as a lane of its own, with no junction after the trigger."""
    try:
        return scenario.next_junction()
    except CannotPlace:
        return None


def _at_a_sink(scenario: Scenario, sink: Waypoint) -> Cue:
    """The ego is at it, or at the same place in a lane beside it."""
    return scenario.either(*(scenario.near(each, SINK_RADIUS) for each in sink.same_direction()))


@register_scenario("EnterActorFlow", site="merge")
def enter_actor_flow(
    scenario: Scenario,
    start_actor_flow: Point,
    end_actor_flow: Point,
    flow_speed: float = 10,
    source_dist_interval: Range = GAPS,
) -> None:
    sink = waypoint_at(scenario, end_actor_flow)
    sources = waypoint_at(scenario, start_actor_flow).same_direction()
    for source, own_sink in zip(sources[::-1], sink.same_direction()[::-1], strict=False):
        scenario.flow(source.path_to(own_sink), flow_speed, source_dist_interval, filled=True)
    junction = _junction_if_any(scenario)
    scenario.background(approach=junction, junction=junction, clear_to=scenario.along_route(sink) + SINK_ROOM)
    scenario.end(_at_a_sink(scenario, sink), times_out=True)


@register_scenario("MergerIntoSlowTraffic", site="merge")
def merger_into_slow_traffic(
    scenario: Scenario,
    start_actor_flow: Point,
    end_actor_flow: Point,
    flow_speed: float = 10,
    source_dist_interval: Range = GAPS,
) -> None:
    merger_v2(scenario, start_actor_flow, end_actor_flow, flow_speed, source_dist_interval)
    scenario.background(junction=_junction_if_any(scenario))


@register_scenario("EnterActorFlowV2", "MergerIntoSlowTrafficV2", site="merge")
def merger_v2(
    scenario: Scenario,
    start_actor_flow: Point,
    end_actor_flow: Point,
    flow_speed: float = 10,
    source_dist_interval: Range = GAPS,
) -> None:
    sink = waypoint_at(scenario, end_actor_flow)
    scenario.flow(waypoint_at(scenario, start_actor_flow).path_to(sink), flow_speed, source_dist_interval, filled=True)
    junction = _junction_if_any(scenario)
    exits = [lane.path(20) for lane in junction.exit.same_direction()] if junction else []
    scenario.background(approach=junction, empty=exits)
    scenario.background(clear_to=scenario.along_route(sink) + SINK_ROOM)
    scenario.end(_at_a_sink(scenario, sink), times_out=True)


@register_scenario("HighwayExit", site="highway_exit")
def highway_exit(
    scenario: Scenario,
    start_actor_flow: Point,
    end_actor_flow: Point,
    flow_speed: float = 10,
    source_dist_interval: Range = GAPS,
) -> None:
    path = waypoint_at(scenario, start_actor_flow).path_to(waypoint_at(scenario, end_actor_flow))
    scenario.flow(path, flow_speed, source_dist_interval, filled=True)
    crossed = set(scenario.trigger.town.lanes["junction"][list(path.lanes)].tolist())
    scenario.end(scenario.passed(scenario.next_junction(among=crossed)), times_out=True)


@register_scenario("InterurbanActorFlow", site="turn_off")
def interurban_actor_flow(
    scenario: Scenario,
    start_actor_flow: Point,
    end_actor_flow: Point,
    flow_speed: float = 10,
    source_dist_interval: Range = GAPS,
) -> None:
    junction = scenario.next_junction()
    path = waypoint_at(scenario, start_actor_flow).path_to(waypoint_at(scenario, end_actor_flow))
    scenario.flow(path, flow_speed, source_dist_interval)
    entries = [entry.path(0, 40, between_junctions=True) for entry in junction.entries() if entry.s > 1]
    scenario.background(approach=junction, empty=entries, oncoming_spacing=math.inf)
    scenario.end(scenario.passed(junction), times_out=True)


@register_scenario("InterurbanAdvancedActorFlow", site="turn_onto")
def interurban_advanced_actor_flow(
    scenario: Scenario,
    start_actor_flow: Point,
    end_actor_flow: Point,
    flow_speed: float = 10,
    source_dist_interval: Range = GAPS,
) -> None:
    junction = scenario.next_junction()
    source = waypoint_at(scenario, start_actor_flow)
    sink = waypoint_at(scenario, end_actor_flow)
    far_sink = source.oncoming().waypoint
    scenario.flow(source.path_to(sink), flow_speed, source_dist_interval)
    scenario.flow(sink.oncoming().waypoint.path_to(far_sink), flow_speed, source_dist_interval)
    scenario.background(approach=junction, junction=junction, oncoming_spacing=math.inf)
    scenario.background(clear_to=scenario.along_route(far_sink) + SINK_ROOM)
    scenario.end(scenario.passed(far_sink, after=scenario.passed(junction)), times_out=True)


def _metres_through(bike_lane: Waypoint, junction: Junction) -> float:
    try:
        return bike_lane.metres_through_junction()
    except CannotPlace:
        return math.dist(bike_lane.pose[:2], junction.exit.pose[:2]) + 10


@register_scenario("CrossingBicycleFlow", site="bike_lane")
def crossing_bicycle_flow(
    scenario: Scenario, start_actor_flow: Point, flow_speed: float = 10, source_dist_interval: Range = GAPS
) -> None:
    junction = scenario.next_junction()
    source = waypoint_at(scenario, start_actor_flow, LaneType.BIKING)
    length = _metres_through(source, junction) + 40
    path = source.path(length)
    missing = math.floor(length - path.length)
    if missing > 0:  # the bike lane is not drawn across the junction
        end = Pose(*path.points[-1].tolist())
        path = path.followed_by(Path(np.array([end.moved(metres) for metres in range(missing + 1)], path.points.dtype)))
    scenario.flow(path, flow_speed, source_dist_interval, model="bicycle", filled=True)
    scenario.background(approach=junction, junction=junction, stop_entries=True)
    if junction.light >= 0:
        green = scenario.wait(RED_SECONDS)
        scenario.hold_lights(junction, {}, stop=green)
        scenario.hold_lights(junction, {"ego": "green"}, start=green)
    scenario.end(scenario.passed(junction), times_out=True)


@register_scenario("InvadingTurn", site="bend")
def invading_turn(scenario: Scenario, distance: float = 100, offset: float = 0.25) -> None:
    end = along_lane(scenario, distance + 30)
    source, to_source, _ = end.oncoming()
    inwards = math.copysign(1.0, to_source)  # to the right of the oncoming cars; they face the other way
    path = source.path(distance + 30)
    for metres in np.arange(15, 15 + distance / 2, 5):
        cone = source.ahead(metres)
        scenario.place(CONE, cone, -inwards * 0.4 * cone.width)
    invading = path.shifted(inwards * (offset + source.width / 2 - 0.7))
    scenario.flow(invading, scenario.traffic_speed(), (40, 40), from_rest=True, brakes=True)
    scenario.background(empty=[path, scenario.trigger.path(distance + 30)], oncoming_spacing=math.inf)
    scenario.end(scenario.passed(end), times_out=True)
