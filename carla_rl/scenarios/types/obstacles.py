"""Something blocks the route: the ego must leave its lane, or wait."""

from __future__ import annotations

import math

from carla_rl.roads.town import LaneType
from carla_rl.scenarios.builder import CAR_ACCELERATION, Actor, Cue, Scenario
from carla_rl.scenarios.registry import Range, register_scenario
from carla_rl.scenarios.types import KMH
from carla_rl.scenarios.waypoints import SIGNS, CannotPlace, Path, Side, Waypoint
from carla_rl.sim.models import DOOR_ANGLE, DOOR_HINGE, MODEL_NUMBERS, MODELS
from carla_rl.sim.scene import CAR_EXTENTS

END_DISTANCE = 50.0  # past the obstacle
MIN_DISTANCE = 15.0  # from the trigger to an obstacle that a junction has brought closer
WAIT = 5.0  # seconds from the ego's approach until it may pass
WAITING_DISTANCE = 20.0  # before the obstacle, at about which the ego is by then
GAPS = (20.0, 100.0)
ACCIDENT = (0, 10, 16)  # from its first car to each
CYCLISTS = (0, 9)
LINCOLN = "vehicle.lincoln.mkz_2020"
CONE = "static.prop.constructioncone"


def along_lane(scenario: Scenario, metres: float) -> Waypoint:
    """That far from the trigger. Road works and the like cannot stand beyond the end of their lane."""
    if scenario.trigger.path(metres + 2).length < metres:
        raise CannotPlace(f"its lane ends within {metres:g} m")
    return scenario.trigger.ahead(metres)


def parking_offset(waypoint: Waypoint, side: Side, towards_kerb: bool = True) -> float:
    """Of a car that is parked in the next lane, off its centre."""
    lane = waypoint.beside(side)
    shift = SIGNS[side] * (lane.waypoint.width - CAR_EXTENTS[1]) / 4
    return lane.offset + (shift if towards_kerb else -shift)


def _room(waypoint: Waypoint, metres: float) -> float:
    """How much of that distance its lane goes on before a junction."""
    return sum(span.end - span.start for span in waypoint.spans_ahead(metres, before_junction=True))


def _short_of_junction(scenario: Scenario, distance: float, length: float = 0.0) -> float:
    """The distance of an obstacle of that length, which stays before the next junction."""
    room = _room(scenario.trigger, distance + length + 1) - length
    if room >= distance:
        return distance
    if room < MIN_DISTANCE:
        scenario.adapt("a junction follows its trigger at once, so its obstacle is not kept before that")
        return distance
    if length:
        scenario.adapt("its actors would stand in one place before a junction, so they begin earlier")
    return room


def _left_behind(scenario: Scenario, obstacle: Waypoint) -> Cue:
    """The ego is well past it, or in the junction that follows."""
    return scenario.passed(obstacle.ahead(min(_room(obstacle, END_DISTANCE) + 1, END_DISTANCE)))


def _warning_sign(scenario: Scenario, model: str, side: Side) -> None:
    """In the first lane that no car uses, or off the road."""
    trigger = scenario.trigger
    offset = trigger.roadside(side)
    width = trigger.width
    for lane in trigger.across(side):
        if lane.waypoint.lane_type not in (LaneType.DRIVING, LaneType.PARKING):
            offset = lane.offset + SIGNS[side] * 0.3 * width
            break
        width = lane.waypoint.width
    scenario.place(model, trigger, offset, math.pi / 2, start=scenario.built)


def _accident(scenario: Scenario, distance: float, side: Side) -> tuple[Cue, Cue]:
    """This and the next three return the cues of the ego's approach and of the end."""
    _warning_sign(scenario, "static.prop.warningaccident", side)
    cars = [along_lane(scenario, distance + extra) for extra in ACCIDENT]
    for model, car in zip(("vehicle.dodge.charger_police_2020", "car", "car"), cars, strict=True):
        scenario.place(model, car, SIGNS[side] * 0.3 * car.width, start=scenario.built)
    scenario.background(clear_ahead=distance + 36)
    return scenario.near(cars[1], 50), _left_behind(scenario, cars[2])


def _parked_car(scenario: Scenario, distance: float, side: Side) -> tuple[Cue, Cue]:
    _warning_sign(scenario, "static.prop.warningaccident", side)
    car = along_lane(scenario, distance)
    scenario.place("car", car, SIGNS[side] * 0.35 * car.width, start=scenario.built)
    scenario.background(clear_ahead=distance + 20)
    return scenario.near(car, 50), _left_behind(scenario, car)


def _road_works(scenario: Scenario, distance: float, side: Side) -> tuple[Cue, Cue]:
    _warning_sign(scenario, "static.prop.warningconstruction", side)
    site = along_lane(scenario, distance)
    scenario.place("static.prop.trafficwarning", site.pose.moved(-5), turn=-math.pi / 2)
    scenario.place("static.prop.dirtdebris02", site.pose.moved(2), turn=math.pi / 2)
    passing_side = -SIGNS[side] * 0.425 * site.width
    for ahead, across in ((2, 0), (4, 0), (6, 0), (8, 0), (8, 1), (8, 2), (8, 3)):
        scenario.place(CONE, site.pose.moved(ahead, passing_side + SIGNS[side] * across))
    scenario.background(empty=[scenario.trigger.path(distance + END_DISTANCE)])
    return scenario.near(site, 30), _left_behind(scenario, site)


def _cyclists(scenario: Scenario, distance: float, speed: float, ride: float) -> tuple[Cue, Cue]:
    distance = _short_of_junction(scenario, distance, CYCLISTS[-1])
    cyclists: list[Actor] = []
    for extra in CYCLISTS:
        start = along_lane(scenario, distance + extra)
        path = start.path(ride).shifted(0.275 * start.width)
        cyclists.append(
            scenario.mover("bicycle", path, speed * KMH, start=scenario.built, acceleration=2, brakes=True, stays=True)
        )
    scenario.background(clear_ahead=distance + ride + 29, extra_space=30)
    return scenario.near(cyclists[0], 50), scenario.driven(END_DISTANCE, after=scenario.passed(cyclists[1]))


def _merge(scenario: Scenario, cues: tuple[Cue, Cue], speed: float) -> None:
    approach, end = cues
    scenario.background(scenario.wait(WAIT, approach), speed_cap=speed * KMH)
    scenario.end(end, times_out=True)


def _oncoming_path(scenario: Scenario, distance: float, reach: float) -> Path:
    """A lane in a junction has none beside it. Then the flow passes through from where the road has two again."""
    site = scenario.trigger.ahead(distance)
    if not site.in_junction:
        return site.oncoming().waypoint.path(reach, reach, between_junctions=True)
    through = site.metres_through_junction() + 1
    scenario.adapt("its obstacle stands in a junction, so the oncoming flow passes through that")
    return site.ahead(through).oncoming().waypoint.path(reach + through, reach - through)


def _find_a_gap(scenario: Scenario, cues: tuple[Cue, Cue], distance: float, gaps: Range) -> None:
    approach, end = cues
    start = scenario.wait(WAIT, approach)
    speed = scenario.traffic_speed(max(distance - WAITING_DISTANCE, 0))
    path = _oncoming_path(scenario, distance, reach=1.5 * speed / KMH + 30)
    in_its_lane = scenario.trigger.ahead(distance).width / 2
    scenario.flow(path, speed, gaps, start=start, from_rest=True, brakes=True, brakes_within=in_its_lane)
    scenario.background(start, oncoming_spacing=math.inf, allow_oncoming=True)
    scenario.end(end, times_out=True)


@register_scenario("Accident", site="two_lanes")
def accident(scenario: Scenario, distance: float = 120, direction: Side = "right", speed: float = 60) -> None:
    distance = _short_of_junction(scenario, distance, ACCIDENT[-1])
    _merge(scenario, _accident(scenario, distance, direction), speed)


@register_scenario("AccidentTwoWays", site="two_way")
def accident_two_ways(
    scenario: Scenario, distance: float = 120, direction: Side = "right", frequency: Range = GAPS
) -> None:
    distance = _short_of_junction(scenario, distance, ACCIDENT[-1])
    _find_a_gap(scenario, _accident(scenario, distance, direction), distance + ACCIDENT[-1], frequency)


@register_scenario("ParkedObstacle", site="two_lanes")
def parked_obstacle(scenario: Scenario, distance: float = 120, direction: Side = "right", speed: float = 60) -> None:
    distance = _short_of_junction(scenario, distance)
    _merge(scenario, _parked_car(scenario, distance, direction), speed)


@register_scenario("ParkedObstacleTwoWays", site="two_way")
def parked_obstacle_two_ways(
    scenario: Scenario, distance: float = 120, direction: Side = "right", frequency: Range = GAPS
) -> None:
    distance = _short_of_junction(scenario, distance)
    _find_a_gap(scenario, _parked_car(scenario, distance, direction), distance, frequency)


@register_scenario("ConstructionObstacle", site="two_lanes")
def construction(scenario: Scenario, distance: float = 100, direction: Side = "right", speed: float = 60) -> None:
    _merge(scenario, _road_works(scenario, distance, direction), speed)


@register_scenario("ConstructionObstacleTwoWays", site="two_way")
def construction_two_ways(
    scenario: Scenario, distance: float = 100, direction: Side = "right", frequency: Range = GAPS
) -> None:
    _find_a_gap(scenario, _road_works(scenario, distance, direction), distance, frequency)


@register_scenario("HazardAtSideLane", site="two_lanes")
def hazard_at_side_lane(
    scenario: Scenario,
    distance: float = 100,
    bicycle_speed: float = 10,
    bicycle_drive_distance: float = 50,
    speed: float = 60,
) -> None:
    _merge(scenario, _cyclists(scenario, distance, bicycle_speed, bicycle_drive_distance), speed)


@register_scenario("HazardAtSideLaneTwoWays", site="two_way")
def hazard_at_side_lane_two_ways(
    scenario: Scenario,
    distance: float = 100,
    bicycle_speed: float = 10,
    bicycle_drive_distance: float = 50,
    frequency: float = 100,
) -> None:
    """On the Leaderboard, oncoming lanes stay legal for the rest of the route. Here they do only until it ends."""
    approach, end = _cyclists(scenario, distance, bicycle_speed, bicycle_drive_distance)
    scenario.background(scenario.wait(WAIT, approach), oncoming_spacing=frequency, allow_oncoming=True)
    scenario.end(end, times_out=True)


@register_scenario("VehicleOpensDoorTwoWays", site="two_way_parking")
def vehicle_opens_door(
    scenario: Scenario, distance: float = 50, direction: Side = "right", frequency: Range = GAPS
) -> None:
    site = along_lane(scenario, distance)
    car = site.pose.moved(right=parking_offset(site, direction, towards_kerb=False))
    opens = scenario.near(site, 10, seconds=3)
    sign = SIGNS[direction]
    hinge = car.moved(DOOR_HINGE * CAR_EXTENTS[0], -sign * CAR_EXTENTS[1], turn=sign * DOOR_ANGLE)
    scenario.place(LINCOLN, car, start=scenario.built)
    scenario.place("door", hinge.moved(-MODELS[MODEL_NUMBERS["door"]].half_length), start=opens)
    scenario.background(clear_ahead=distance + 20)
    scenario.background(opens, stop_back=True)
    _find_a_gap(scenario, (opens, _left_behind(scenario, site)), distance, frequency)


@register_scenario("BlockedIntersection", site="turn")
def blocked_intersection(scenario: Scenario) -> None:
    junction = scenario.next_junction()
    blocker = scenario.place("car", junction.exit.ahead(5))
    scenario.background(approach=junction, junction=junction, stop_entries=True)
    scenario.end(scenario.wait(10, scenario.near(blocker, 13)), times_out=True)


@register_scenario("ParkingExit", site="parking_exit")
def parking_exit(
    scenario: Scenario,
    front_vehicle_distance: float = 20,
    behind_vehicle_distance: float = 10,
    direction: Side = "right",
    flow_distance: float = 25,
) -> None:
    trigger = scenario.trigger
    built = scenario.built
    offset = parking_offset(trigger, direction)
    scenario.start_ego(trigger.pose.moved(right=offset))
    scenario.place("car", trigger.ahead(front_vehicle_distance), offset, start=built)
    scenario.place("car", trigger.pose.moved(-behind_vehicle_distance), offset, start=built)
    path = trigger.path(50)
    speed = scenario.traffic_speed()
    scenario.mover("car", path, speed, built, start=built, acceleration=CAR_ACCELERATION, brakes=True)
    scenario.background(built, spacing=flow_distance)
    scenario.end(scenario.driven(front_vehicle_distance + 15), times_out=True)
