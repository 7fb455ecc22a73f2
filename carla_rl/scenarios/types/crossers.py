"""Somebody crosses the route without looking: the ego must brake."""

from __future__ import annotations

import math
from typing import Literal

from carla_rl.scenarios.builder import Cue, Scenario
from carla_rl.scenarios.junctions import Junction
from carla_rl.scenarios.registry import register_scenario
from carla_rl.scenarios.types import KMH
from carla_rl.scenarios.types.obstacles import LINCOLN, along_lane
from carla_rl.scenarios.waypoints import SIGNS, Path, Pose, Side, Waypoint
from carla_rl.sim.models import MODEL_NUMBERS, MODELS
from carla_rl.sim.scene import CAR_EXTENTS

END_DISTANCE = 40.0  # that the ego drives after the crossing
CUE_DISTANCE = 6.0

Approach = Literal["right", "left", "opposite"]


def _from_the_side(site: Waypoint, offset: float, ahead: float = 0.0, angle: float = 0.0) -> Pose:
    """Facing across the lane, and turned towards the ego by `angle` degrees."""
    return site.pose.moved(ahead, offset, turn=-math.copysign(math.radians(90 + angle), offset))


def _cross(scenario: Scenario, model: str, start: Pose, metres: float, speed: float, go: Cue) -> Cue:
    """Returns the cue at which it has crossed. A walker appears at the trigger, and a cyclist is there before."""
    appears = scenario.started if model == "walker" else scenario.built
    crosser = scenario.mover(model, Path.straight(start, metres), speed, go, start=appears)
    has_crossed = scenario.driven(metres, crosser, after=go)
    scenario.end(scenario.driven(END_DISTANCE, after=has_crossed))
    return has_crossed


def _cue_for(scenario: Scenario, site: Waypoint, seconds: float, angle: float) -> Cue:
    if abs(angle) > 90:
        scenario.skip(f"its crossing_angle is {angle:g}, and not from -90 to 90")
    return scenario.near(site, CUE_DISTANCE, seconds + 0.1 * math.floor(angle / 5))


@register_scenario("DynamicObjectCrossing")
def dynamic_object_crossing(
    scenario: Scenario,
    distance: float = 12,
    direction: Side = "right",
    crossing_angle: float = 0,
    blocker_model: str = "static.prop.vendingmachine",
) -> None:
    site = along_lane(scenario, distance)
    offset = site.roadside(direction)
    is_car = blocker_model.startswith("vehicle.")
    if blocker_model not in MODEL_NUMBERS:
        stand_in = LINCOLN if is_car else "static.prop.vendingmachine"
        scenario.adapt(f"the size of {blocker_model} is not known, so {stand_in} stands in")
        blocker_model = stand_in
    turn = 0.0 if is_car else SIGNS[direction] * math.pi / 2
    walker = _from_the_side(site, offset, MODELS[MODEL_NUMBERS[blocker_model]].half_length + 0.5, crossing_angle)
    scenario.background(clear_ahead=distance + 10)
    metres = 2 * math.dist(walker[:2], site.pose[:2])
    has_crossed = _cross(scenario, "walker", walker, metres, 2.0, _cue_for(scenario, site, 2.1, crossing_angle))
    scenario.place(blocker_model, site, offset, turn, start=scenario.built, stop=has_crossed)


@register_scenario("ParkingCrossingPedestrian", site="parking")
def parking_crossing_pedestrian(
    scenario: Scenario, distance: float = 12, direction: Side = "right", crossing_angle: float = 0
) -> None:
    car = along_lane(scenario, distance)
    offset = SIGNS[direction] * car.width
    site = car.ahead(CAR_EXTENTS[0] + 0.5)
    scenario.background(clear_ahead=distance + 15)
    walker = _from_the_side(site, offset, angle=crossing_angle)
    has_crossed = _cross(scenario, "walker", walker, 8.0, 2.0, _cue_for(scenario, site, 2.15, crossing_angle))
    scenario.place(LINCOLN, car, offset, start=scenario.built, stop=has_crossed)


@register_scenario("PedestrianCrossing", site="junction")
def pedestrian_crossing(scenario: Scenario) -> None:
    junction = scenario.next_junction()
    site = junction.entry.behind(0.5)
    if not site.has_sidewalk("right"):
        scenario.adapt("the road has no pavement there, so the walkers start beside it")
    go = scenario.near(site, 12, seconds=3.5)
    for ahead, further_out in ((0.4, 1.5), (1.0, 2.5), (1.6, 0.5)):
        offset = site.roadside("right") + further_out
        path = Path.straight(_from_the_side(site, offset, ahead), 2.3 * offset)
        scenario.mover("walker", path, scenario.rng.uniform(1.3, 2.0), scenario.wait(scenario.rng.uniform(0, 1.5), go))
    scenario.background(approach=junction)
    scenario.end(scenario.driven(END_DISTANCE, after=go))


@register_scenario("VehicleTurningRoute", site="turn")
def vehicle_turning_route(scenario: Scenario) -> None:
    site = scenario.next_junction().exit.ahead(11)
    offset = site.roadside("right")
    go = scenario.near(site, CUE_DISTANCE, seconds=1.8)
    _cross(scenario, "vehicle.diamondback.century", _from_the_side(site, offset), 2 * offset, 1.8, go)


@register_scenario("VehicleTurningRoutePedestrian", site="turn")
def vehicle_turning_route_pedestrian(scenario: Scenario) -> None:
    junction = scenario.next_junction()
    site = junction.exit.ahead(0.5)
    right = site.roadside("right")
    left = site.roadside("left")
    walker = _from_the_side(site, right if junction.turn < 0 else left)
    _cross(scenario, "walker", walker, right - left, 1.8, scenario.near(site, CUE_DISTANCE, seconds=2.2))


def _emergency_vehicle(scenario: Scenario, junction: Junction, arm: Approach) -> Cue:
    """Returns the cue at which it and the ego are both through the junction."""
    (entry, *_), turn = scenario.conflicting_way(junction, arm)
    path = junction.way(entry, 30, 10, turn)
    go = scenario.near(_meeting_point(junction, entry), 12, seconds=2.2)
    vehicle = scenario.mover("emergency", path, 60 * KMH, go)
    scenario.background(approach=junction, junction=junction, empty=[path])
    return scenario.passed(junction, after=scenario.driven(path.length, vehicle, after=go))


def _meeting_point(junction: Junction, entry: Waypoint) -> Pose:
    """Where the two entries' headings meet; half-way between them if those are parallel."""
    ego = junction.entry.pose
    other = entry.pose
    sine = math.sin(other.yaw - ego.yaw)
    if abs(sine) < 0.3:
        return ego.moved(math.dist(ego[:2], other[:2]) / 2)
    return other.moved(-ego.offset_of(other) / sine)


@register_scenario("OppositeVehicleRunningRedLight", site="signalized_crossing")
def opposite_vehicle_running_red_light(scenario: Scenario, direction: Approach = "right") -> None:
    junction = scenario.next_junction(signalized=True)
    scenario.hold_lights(junction, {"ego": "green"})
    scenario.end(_emergency_vehicle(scenario, junction, direction))


@register_scenario("OppositeVehicleTakingPriority", site="unsignalized_crossing")
def opposite_vehicle_taking_priority(scenario: Scenario, direction: Approach = "right") -> None:
    scenario.background(stop_entries=True)
    scenario.end(_emergency_vehicle(scenario, scenario.next_junction(), direction))
