"""A car comes into the ego's lane, or is in it: the ego must brake, or make way."""

from __future__ import annotations

from carla_rl.scenarios.builder import CAR_ACCELERATION, Pacing, Scenario
from carla_rl.scenarios.registry import Point, register_scenario
from carla_rl.scenarios.types import KMH
from carla_rl.scenarios.types.flows import waypoint_at
from carla_rl.scenarios.types.obstacles import along_lane, parking_offset
from carla_rl.scenarios.waypoints import CannotPlace, Side

MIN_EMERGENCY_DISTANCE = 20.0
TOP_TRAFFIC_SPEED = 90 * KMH


@register_scenario("ParkingCutIn", site="parking")
def parking_cut_in(scenario: Scenario, direction: Side = "right") -> None:
    blocker = along_lane(scenario, 28)
    site = along_lane(scenario, 35)
    scenario.place("car", blocker, parking_offset(blocker, direction), start=scenario.built)
    go = scenario.near(site, 10, seconds=2.35)
    path = site.path(40).merging(parking_offset(site, direction), metres=8)
    car = scenario.mover("car", path, 20 * KMH, go, start=scenario.built, acceleration=CAR_ACCELERATION, brakes=True)
    scenario.background(clear_ahead=75)
    scenario.background(go, extra_space=20)
    scenario.end(scenario.driven(30, car, after=go))


@register_scenario("StaticCutIn", site="two_lanes")
def static_cut_in(scenario: Scenario, distance: float = 100, direction: Side = "right") -> None:
    places = [along_lane(scenario, distance + 11 * number) for number in range(6)]
    site = places.pop(2)
    for place in places:
        scenario.place("car", place, place.beside(direction).offset)
    go = scenario.near(site, 15, seconds=2.7)
    path = site.path(70).merging(site.beside(direction).offset, metres=6)
    creeping = Pacing(metres=4, factor=0, extra=3)  # until it is clear of the car ahead
    car = scenario.mover("car", path, 60 * KMH, go, acceleration=CAR_ACCELERATION, brakes=True, pacing=creeping)
    scenario.background(clear_ahead=distance + 66)
    scenario.background(go, extra_space=30, empty=[places[0].beside(direction).waypoint.path(66)])
    scenario.end(scenario.either(scenario.driven(70, car, after=go), scenario.wait(30, go)))


@register_scenario("HighwayCutIn", site="beside_ramp")
def highway_cut_in(scenario: Scenario, other_actor_location: Point) -> None:
    """Its lane change is laid out for 80% of the traffic's speed, so it takes longer beside a slower ego."""
    start = waypoint_at(scenario, other_actor_location)
    to_merge = start.metres_through_junction()
    speed = 0.8 * min(scenario.speed_limit, TOP_TRAFFIC_SPEED)
    ramp = start.path(to_merge + 10 + 0.3 * speed)
    lane, offset, is_oncoming = start.ahead(ramp.length).beside("left")
    if is_oncoming:
        raise CannotPlace("the lane to the left of its ramp is oncoming")
    path = ramp.followed_by(lane.path(5 * speed).merging(-offset, metres=2 * speed))
    junction = scenario.next_junction()
    pacing = Pacing(factor=0.8, meet=(to_merge + 10, junction.leave))
    car = scenario.mover("car", path, speed, pacing=pacing)
    scenario.background(junction=junction, empty=[ramp], extra_space=40)
    scenario.end(scenario.driven(path.length, car))


@register_scenario("YieldToEmergencyVehicle", site="highway")
def yield_to_emergency_vehicle(scenario: Scenario, distance: float = 140) -> None:
    path = scenario.trigger.path(600, behind=distance)
    if path.length - scenario.trigger.path(600).length < MIN_EMERGENCY_DISTANCE:
        raise CannotPlace(f"its lane begins within {MIN_EMERGENCY_DISTANCE:g} m before the trigger")
    vehicle = scenario.mover("emergency", path, 25.0, brakes=True, pacing=Pacing(extra=25.0, adapts=True))
    scenario.background(empty=[path])
    has_waited = scenario.wait(10, scenario.near(vehicle, 50))
    has_passed = scenario.driven(50, vehicle, after=scenario.overtaken(vehicle, after=scenario.near(vehicle, 50)))
    scenario.end(scenario.either(has_waited, has_passed), yield_to=vehicle)


@register_scenario("HardBreakRoute")
def hard_break_route(scenario: Scenario) -> None:
    drives_on = scenario.wait(10)
    scenario.background(stop=drives_on, stop_front=True)
    scenario.end(scenario.driven(15, after=drives_on))
