"""What each scenario type does, and how a careful and a careless driver fare. The figures are ScenarioRunner's."""

import collections
import dataclasses
import inspect
import itertools

import drive_support
import drives
import numpy as np
import pytest
from drives import TYPES, distance, seen_from, turn
from pytest import approx  # noqa: PT013

from carla_rl.roads import catalog
from carla_rl.scenarios.generator import generate
from carla_rl.scenarios.program import compile_route
from carla_rl.scenarios.registry import scenario_types
from carla_rl.scenarios.runtime.criteria import Offence
from carla_rl.scenarios.runtime.cues import Phase
from carla_rl.scenarios.runtime.engine import FIRST_SCENARIO_SLOT
from carla_rl.sim.scene import BodyKind, Light

KMH = 1 / 3.6
SIGNS = {"left": -1, "right": 1}
CAREFUL_ROUND = 3
CARELESS_ROUNDS = range(5)

LEFT_TURNS = [f"{kind}SignalizedJunctionLeftTurn{flow}" for kind in ("", "Non") for flow in ("", "EnterFlow")]
RIGHT_TURNS = ["SignalizedJunctionRightTurn", "NonSignalizedJunctionRightTurn"]
MERGES = ["EnterActorFlow", "EnterActorFlowV2", "MergerIntoSlowTraffic", "MergerIntoSlowTrafficV2"]
BETWEEN_POINTS = [*MERGES, "HighwayExit", "InterurbanActorFlow", "InterurbanAdvancedActorFlow"]
FLOWS = [*LEFT_TURNS, *RIGHT_TURNS, *BETWEEN_POINTS, "CrossingBicycleFlow"]
EMPTY = ["VanillaNonSignalizedTurn", "VanillaNonSignalizedTurnEncounterStopsign", "T_Junction", "SequentialLaneChange"]
TIMED = [name for name in TYPES if scenario_types()[name].family in ("obstacles", "flows")]

CHECKS = collections.defaultdict(list)


def checks(*names):
    """Marks a function that is given the careful driver's Drive of each of these types."""

    def add(function):
        for name in names:
            CHECKS[name].append(function)
        return function

    return add


def both(name):
    return name, f"{name}TwoWays"


def same_step(step):
    return approx(step, abs=2)


def assert_stands(drive, actor, metres, right):
    assert drive.locate(actor.first) == (approx(metres, abs=0.7), approx(right, abs=0.05))
    assert not actor.speeds.any()


def assert_cued(drive, actor, place, seconds, metres):
    assert actor.sets_off == same_step(drive.cue(place, seconds, metres) + 1)


def assert_lights(drive, first, last, green=()):
    """From `first` to `last` seconds after the start, or to the end: the arms that are green. The others are red."""
    steps = slice(drive.start + 10 * first + 2, drive.end if last is None else drive.start + 10 * last)
    arms = drive.junction.stop_lines()
    assert len(set(arms.values())) > 1
    for line, arm in arms.items():
        assert set(drive.lights[steps, line]) == {Light.GREEN if arm in green else Light.RED}, arm


def junction_passed(drive):
    return drive.reaches(drive.junction.leave - drive.trigger)


def parking_lane(drive, metres):
    """The offset of the next lane on the scenario's side, and how far a parked car is from its centre."""
    corridor = drive.program.route.corridor[round(2 * (drive.trigger + metres))]
    offset = float(corridor[f"{drive.given['direction']}_lane"])
    width = 2 * abs(offset) - drive.point(metres)["width"]
    return offset, np.sign(offset) * (width - drive.ego.first["half_width"]) / 4


def flows_of(drive):
    movers = [each for each in drive.actors if each.speeds.any()]
    return [list(flow) for _, flow in itertools.groupby(movers, lambda each: each.source)]


def assert_starts_from_rest(drive, car):
    assert car.sets_off - car.steps[0] == same_step(20)
    assert car.at(car.sets_off + 9)["vx"] ** 2 + car.at(car.sets_off + 9)["vy"] ** 2 == approx(3**2)
    assert car.speeds.max() == approx(drive.limit())


def gaps_at_source(flow):
    """How far the last actor has gone as each next one appears."""
    sent = [each for each in flow if each.steps[0] > flow[0].steps[0] or each is flow[0]]
    sent = [each for each in sent if distance(each.first, flow[-1].first) < 0.1]
    return [0.1 * a.speeds[1 : b.steps[0] - a.steps[0] + 1].sum() for a, b in itertools.pairwise(sent)]


# Obstacles


@checks(*both("Accident"))
def accident(drive):
    sign, *cars = drive.actors[:4]
    d = drive.given["distance"]
    assert [sign.model, cars[0].model] == ["static.prop.warningaccident", "vehicle.dodge.charger_police_2020"]
    for car, extra in zip(cars, (0, 10, 16), strict=True):
        assert_stands(drive, car, d + extra, SIGNS[drive.given["direction"]] * 0.3 * drive.point(d)["width"])
    assert_ends_past(drive, d + 16)


@checks(*both("ParkedObstacle"))
def parked_obstacle(drive):
    sign, car = drive.actors[:2]
    d = drive.given["distance"]
    assert sign.model == "static.prop.warningaccident"
    assert_stands(drive, car, d, SIGNS[drive.given["direction"]] * 0.35 * drive.point(d)["width"])
    assert_ends_past(drive, d)


@checks(*both("ConstructionObstacle"))
def road_works(drive):
    sign, barrier, debris, *cones = drive.actors[:10]
    d = drive.given["distance"]
    site = drive.point(d)
    side = SIGNS[drive.given["direction"]]
    assert sign.model == "static.prop.warningconstruction"
    assert (barrier.model, debris.kind) == ("static.prop.trafficwarning", BodyKind.DEBRIS)
    assert {each.model for each in cones} == {"static.prop.constructioncone"}
    edge = -0.425 * site["width"]
    places = [(-5, 0), (2, 0), *((ahead, edge) for ahead in (2, 4, 6, 8)), *((8, edge + k) for k in (1, 2, 3))]
    for prop, (ahead, right) in zip([barrier, debris, *cones], places, strict=True):
        assert seen_from(site, prop.first) == approx((ahead, side * right), abs=0.3)
    assert_ends_past(drive, d)


@checks(*both("Accident"), *both("ParkedObstacle"), *both("ConstructionObstacle"))
def warning_sign(drive):
    metres, right = drive.locate(drive.actors[0].first)
    assert metres == approx(0, abs=0.5)
    assert SIGNS[drive.given["direction"]] * right > drive.point(0)["width"] / 2


@checks(*both("HazardAtSideLane"))
def cyclists(drive):
    given = drive.given
    for cyclist, extra in zip(drive.actors, (0, 9), strict=True):
        d = given["distance"] + extra
        assert cyclist.kind == BodyKind.BICYCLE
        assert drive.locate(cyclist.first) == (approx(d, abs=0.5), approx(0.275 * drive.point(d)["width"], abs=0.05))
        assert cyclist.sets_off == same_step(drive.start)
        assert cyclist.speeds.max() == approx(given["bicycle_speed"] * KMH)
        assert cyclist.metres < given["bicycle_drive_distance"] + 2
    leader = drive.actors[1]
    passed = next(
        t for t in range(drive.start, drive.end) if drive.s[t] > drive.trigger + drive.locate(leader.at(t))[0]
    )
    assert drive.end == same_step(drive.driven(50, passed))


@checks("VehicleOpensDoorTwoWays")
def opening_door(drive):
    car, door = drive.actors[:2]
    d = drive.given["distance"]
    offset, shift = parking_lane(drive, d)
    opens = drive.cue(drive.point(d), 3, 10)
    assert_stands(drive, car, d, offset - shift)
    assert (door.kind, door.steps[0]) == (BodyKind.DOOR, same_step(opens + 1))
    assert abs(drive.locate(door.first)[1]) < abs(offset - shift) - car.first["half_width"]
    assert np.flatnonzero(drive.statuses["stop_back"])[0] == same_step(opens)
    assert_ends_past(drive, d)


def assert_ends_past(drive, metres):
    """50 m past, or at a junction before that."""
    junctions = [each.enter - drive.trigger for each in drive.program.junctions if each.enter > drive.trigger]
    assert drive.end == same_step(drive.reaches(min([metres + 50, *junctions])))


@checks("BlockedIntersection")
def blocked_intersection(drive):
    (car,) = drive.actors
    assert_stands(drive, car, drive.junction.leave - drive.trigger + 5, 0)
    assert drive.end == same_step(drive.cue(car.first, 0, 13) + 100)


@checks("ParkingExit")
def parking_exit(drive):
    front, behind, beside = drive.actors
    given = drive.given
    offset = sum(parking_lane(drive, 0))
    assert drive.locate(drive.ego.first) == approx((0, offset), abs=0.1)
    assert_stands(drive, front, given["front_vehicle_distance"], offset)
    assert distance(behind.first, drive.ego.first) == approx(given["behind_vehicle_distance"], abs=0.2)
    assert drive.locate(beside.first) == approx((0, 0), abs=0.2)
    assert beside.metres > 10
    assert drive.statuses["road_spacing"][drive.start] == given["flow_distance"]
    assert drive.end == same_step(drive.driven(given["front_vehicle_distance"] + 15, drive.start))


# Flows


@checks(*FLOWS)
def steady_flow(drive):
    speed = drive.given["flow_speed"]
    low, high = drive.given["source_dist_interval"]
    is_filled = drive.type in (*RIGHT_TURNS, *MERGES, "HighwayExit", "CrossingBicycleFlow")
    assert flows_of(drive)
    for flow in flows_of(drive):
        first_ones = [each for each in flow if each.steps[0] == flow[0].steps[0]]
        assert flow[0].steps[0] == same_step(drive.start)
        assert (len(first_ones) > 1) == is_filled
        assert np.concatenate([each.speeds for each in flow]) == approx(speed)
        assert all(low <= gap <= high + 0.1 * speed for gap in gaps_at_source(flow))
        assert {each.kind for each in flow} == {BodyKind.BICYCLE if "Bicycle" in drive.type else BodyKind.VEHICLE}


def path_of(drive, source=0):
    row = drive.program.tables.sources[source]
    return drive.program.tables.paths[row["path_first"] :][: row["path_count"]]


@checks(*LEFT_TURNS, *RIGHT_TURNS)
def junction_turn(drive):
    is_left = drive.type in LEFT_TURNS
    arm = "opposite" if is_left else "left"
    before, after = np.array((4, 2.5) if is_left else (5, 3)) * drive.given["flow_speed"]
    path = path_of(drive)
    entry, to_entry = min(
        ((each, distance(path, each.pose._asdict())) for each in drive.junction.entries(arm)),
        key=lambda pair: pair[1].min(),
    )
    assert to_entry.min() < 1
    assert to_entry.argmin() == approx(entry.path(0, before, between_junctions=True).length, abs=1.5)
    through = drive.junction.way(entry, 0, 0, np.pi / 2 if "EnterFlow" in drive.type else 0)
    assert len(path) - to_entry.argmin() == approx(through.length + after, abs=2)
    assert turn(path[to_entry.argmin()], path[-int(after)]) == approx(90 if "EnterFlow" in drive.type else 0, abs=40)
    assert np.sign(drive.junction.turn) == (-1 if is_left else 1)
    assert drive.end == same_step(drive.driven(10, junction_passed(drive)))
    if drive.type.startswith("Non"):
        assert drive.statuses["stop_entries"][drive.start : drive.end].all()
    else:
        assert_lights(drive, 0, 5, green=[arm])
        assert_lights(drive, 5, None, green=[arm, "ego"])


@checks(*BETWEEN_POINTS)
def flow_between_points(drive):
    source, sink = (dict(zip("xyz", drive.given[f"{end}_actor_flow"], strict=True)) for end in ("start", "end"))
    paths = [path_of(drive, number) for number in range(len(flows_of(drive)))]
    assert any(distance(path[0], source) < 1 and distance(path[-1], sink) < 1.5 for path in paths)
    assert len(paths) == {"EnterActorFlow": 3, "InterurbanAdvancedActorFlow": 2}.get(drive.type, 1)  # City has 3 lanes
    if drive.type in MERGES:
        assert drive.s[drive.end] - drive.trigger == approx(drive.locate(sink)[0], abs=2.5)
    elif drive.type == "InterurbanAdvancedActorFlow":
        assert abs(turn(paths[0][0], paths[1][-1])) == approx(180, abs=2)
        assert drive.end == same_step(drive.reaches(drive.locate(source)[0]))
    else:
        assert drive.end == same_step(junction_passed(drive))


@checks("CrossingBicycleFlow")
def bicycle_flow(drive):
    assert distance(path_of(drive)[0], dict(zip("xyz", drive.given["start_actor_flow"], strict=True))) < 1
    assert drive.end == same_step(junction_passed(drive))
    if drive.junction.light >= 0:
        assert_lights(drive, 0, 5)
        assert_lights(drive, 5, None, green=["ego"])


@checks("InvadingTurn")
def invading_turn(drive):
    d = drive.given["distance"]
    width = drive.point(d)["width"]
    cones = [each.first for each in drive.of_kind(BodyKind.STATIC)]
    (flow,) = flows_of(drive)
    assert len(cones) == np.ceil(d / 10)
    assert distance(np.array(cones[1:]), np.array(cones[:-1])) == approx(5, abs=0.3)
    assert drive.locate(cones[0]) == (approx(d + 15, abs=1.5), approx(-1.4 * width, abs=0.1))
    metres, right = drive.locate(flow[0].first)
    assert (metres, right) == (approx(d + 30, abs=1), approx(drive.given["offset"] - width / 2 - 0.7, abs=0.1))
    assert_starts_from_rest(drive, flow[0])
    assert gaps_at_source(flow)[0] == approx(41.5, abs=1.5)
    assert drive.end == same_step(drive.reaches(d + 30))


# Crossers


def assert_crosses(drive, actor, speed, metres, angle=0):
    """It goes straight across the route, turned towards the ego by that angle, and vanishes."""
    along, right = drive.locate(actor.first)
    assert actor.speeds[actor.steps >= actor.sets_off] == approx(speed)
    assert -np.sign(right) * turn(drive.point(along), actor.first) == approx(90 + angle, abs=8)
    assert distance(actor.first, actor.last) == approx(metres, abs=0.5)
    assert drive.end == same_step(drive.driven(40, actor.steps[-1] + 1))


@checks("DynamicObjectCrossing")
def dynamic_object_crossing(drive):
    walker, blocker = drive.actors
    given = drive.given
    site = drive.point(given["distance"])
    metres, right = drive.locate(blocker.first)
    assert (blocker.model, metres) == (given["blocker_model"], approx(given["distance"], abs=0.7))
    assert SIGNS[given["direction"]] * right > site["width"] / 2
    assert distance(walker.first, blocker.first) == approx(blocker.first["half_length"] + 0.5)
    assert_cued(drive, walker, site, 2.1 + 0.1 * (given["crossing_angle"] // 5), 6)
    assert_crosses(drive, walker, 2, 2 * distance(walker.first, site), given["crossing_angle"])
    assert blocker.steps[-1] == same_step(walker.steps[-1])


@checks("ParkingCrossingPedestrian")
def parking_crossing_pedestrian(drive):
    walker, car = drive.actors
    given = drive.given
    d = given["distance"]
    nose = car.first["half_length"] + 0.5
    assert_stands(drive, car, d, SIGNS[given["direction"]] * drive.point(d)["width"])
    assert distance(walker.first, car.first) == approx(nose, abs=0.2)
    assert_cued(drive, walker, drive.point(d + nose), 2.15 + 0.1 * (given["crossing_angle"] // 5), 6)
    assert_crosses(drive, walker, 2, 8, given["crossing_angle"])
    assert car.steps[-1] == same_step(walker.steps[-1])


@checks("PedestrianCrossing")
def pedestrian_crossing(drive):
    site = drive.junction.enter - drive.trigger - 1
    cue = drive.cue(drive.point(site), 3.5, 12)
    pavement = drive.junction.entry.roadside("right")
    for walker, (ahead, out) in zip(drive.actors, [(0.4, 1.5), (1, 2.5), (1.6, 0.5)], strict=True):
        assert walker.kind == BodyKind.WALKER
        assert seen_from(drive.point(site), walker.first) == approx((ahead, pavement + out), abs=0.3)
        assert -1 <= walker.sets_off - cue <= 17
        assert 1.3 <= walker.speeds.max() <= 2
        assert walker.metres == approx(2.3 * (pavement + out), abs=0.5) or walker.steps[-1] == drive.end
    assert drive.end == same_step(drive.driven(40, cue))


@checks("VehicleTurningRoute")
def cyclist_after_a_turn(drive):
    (cyclist,) = drive.actors
    site = drive.junction.leave - drive.trigger + 11
    metres, right = drive.locate(cyclist.first)
    assert (cyclist.kind, metres) == (BodyKind.BICYCLE, approx(site, abs=0.7))
    assert right > drive.point(site)["width"] / 2
    assert cyclist.steps[0] < drive.start
    assert_cued(drive, cyclist, drive.point(site), 1.8, 6)
    assert_crosses(drive, cyclist, 1.8, 2 * right)


@checks("VehicleTurningRoutePedestrian")
def walker_after_a_turn(drive):
    (walker,) = drive.actors
    junction = drive.junction
    site = junction.exit.ahead(0.5)
    start, goal = ("right", "left") if junction.turn < 0 else ("left", "right")
    assert walker.kind == BodyKind.WALKER
    assert distance(walker.first, site.pose.moved(right=site.roadside(start))._asdict()) < 0.1
    assert_cued(drive, walker, drive.point(junction.leave - drive.trigger + 0.5), 2.2, 6)
    assert_crosses(drive, walker, 1.8, abs(site.roadside(goal) - site.roadside(start)))


@checks("OppositeVehicleRunningRedLight", "OppositeVehicleTakingPriority")
def emergency_vehicle_across(drive):
    (vehicle,) = drive.actors
    entry = drive.junction.entries(drive.given["direction"])[0].pose
    ego = drive.junction.entry.pose
    assert vehicle.kind == BodyKind.EMERGENCY
    assert distance(vehicle.first, entry._asdict()) == approx(30, abs=1)
    assert vehicle.speeds[vehicle.steps >= vehicle.sets_off] == approx(60 * KMH)
    if drive.given["direction"] != "opposite":
        headings = [[np.cos(ego.yaw), -np.cos(entry.yaw)], [np.sin(ego.yaw), -np.sin(entry.yaw)]]
        metres, _ = np.linalg.solve(headings, [entry.x - ego.x, entry.y - ego.y])
        assert_cued(drive, vehicle, ego.moved(metres)._asdict(), 2.2, 12)
    assert drive.end == same_step(max(junction_passed(drive), vehicle.steps[-1] + 1))
    if drive.type == "OppositeVehicleRunningRedLight":
        assert_lights(drive, 0, None, green=["ego"])
    else:
        assert drive.statuses["stop_entries"][drive.start : drive.end].all()


# A car in the ego's lane


@checks("ParkingCutIn")
def parking_cut_in(drive):
    blocker, car = drive.actors
    offset = sum(parking_lane(drive, 28))
    assert_stands(drive, blocker, 28, offset)
    assert drive.locate(car.first) == (approx(35, abs=0.5), approx(offset, abs=0.05))
    assert_cued(drive, car, drive.point(35), 2.35, 10)
    assert car.speeds.max() == approx(20 * KMH)
    assert drive.locate(car.last) == (approx(65, abs=1), approx(0, abs=0.1))
    assert car.steps[-1] == drive.end


@checks("StaticCutIn")
def static_cut_in(drive):
    *standing, car = drive.actors
    d = drive.given["distance"]
    offset, _ = parking_lane(drive, d)
    for each, place in zip(standing, (0, 11, 33, 44, 55), strict=True):
        assert_stands(drive, each, d + place, offset)
    assert drive.locate(car.first) == (approx(d + 22, abs=0.5), approx(offset, abs=0.05))
    assert_cued(drive, car, drive.point(d + 22), 2.7, 15)
    assert drives.speed_of(car.at(car.sets_off + 15)) == approx(3)
    assert drive.locate(car.at(car.sets_off + 25))[1] == approx(0, abs=0.1)
    assert drive.program.tables.sources["speed"][-1] == approx(60 * KMH)
    assert 50 * KMH < car.speeds.max() < 61 * KMH  # it brakes for the background
    assert car.metres == approx(70, abs=3)
    assert car.steps[-1] == same_step(drive.end)


@checks("HighwayCutIn")
def highway_cut_in(drive):
    (car,) = drive.actors
    merge = junction_passed(drive)
    assert distance(car.first, dict(zip("xyz", drive.given["other_actor_location"], strict=True))) < 1
    assert drive.locate(car.at(merge))[0] == approx(drive.junction.leave - drive.trigger + 10, abs=4)
    assert drive.locate(car.at(merge))[1] > 2.5
    assert car.speeds[-1] == approx(0.8 * drive.ego.speeds[merge], rel=0.1)
    assert drive.locate(car.last)[1] == approx(0, abs=0.1)
    assert drive.end - merge == approx(53, abs=12)


@checks("YieldToEmergencyVehicle")
def emergency_vehicle_behind(drive):
    (vehicle,) = drive.actors
    ego = drive.ego.bodies[vehicle.steps]
    assert vehicle.kind == BodyKind.EMERGENCY
    assert distance(vehicle.first, drive.point(0)) == approx(drive.given["distance"], rel=0.1)
    lead = seen_from(ego, vehicle.bodies)[0]
    passes = np.flatnonzero(lead > 0)[0]
    assert vehicle.speeds[passes] == approx(drive.ego.speeds[vehicle.steps[passes - 1]] + 25, abs=0.1)
    has_gone = vehicle.steps[passes] + (0.1 * vehicle.speeds[passes + 1 :].cumsum() < 50).sum() + 1
    assert drive.end == same_step(min(has_gone, vehicle.steps[distance(ego, vehicle.bodies) < 50][0] + 100))


@checks("HardBreakRoute")
def hard_break(drive):
    step = drive.start + 90
    ahead = [
        each for each in drive.background if step in each.steps and abs(turn(drive.ego.at(step), each.at(step))) < 45
    ]
    ahead = [each for each in ahead if drive.locate(each.at(step))[0] > drive.s[step] - drive.trigger]
    assert ahead
    assert not any(drives.speed_of(each.at(step)) for each in ahead)
    assert drive.statuses["stop_front"].sum() == 100
    assert drive.end == same_step(drive.driven(15, drive.start + 100))


# Lights or nothing, and control noise


@checks("PriorityAtJunction")
def priority(drive):
    assert_lights(drive, 0, None, green=["ego"])
    assert drive.end == same_step(junction_passed(drive))


@checks("VanillaSignalizedTurnEncounterRedLight")
def red_then_green(drive):
    assert_lights(drive, 0, 5)
    assert_lights(drive, 5, None, green=["ego"])
    assert drive.end == same_step(drive.driven(10, junction_passed(drive)))


@checks("VanillaSignalizedTurnEncounterGreenLight")
def green_then_red(drive):
    assert_lights(drive, 0, 5, green=["ego"])
    assert_lights(drive, 5, 10)
    assert drive.end == drive.start + 100


@checks(*EMPTY)
def nothing(drive):
    assert not drive.actors
    assert not len(drive.program.tables.effects)
    assert drive.end == same_step(drive.reaches(-2))


@checks("ControlLoss")
def control_loss(drive):
    is_on_patch = np.zeros(len(drive.s), bool)
    for patch, metres in zip(drive.actors, (14, 48, 74), strict=True):
        assert patch.kind == BodyKind.DEBRIS
        assert_stands(drive, patch, metres, 0)
        assert patch.steps[0] < drive.start
        is_on_patch |= distance(drive.ego.bodies, patch.first) < 2
    noisy = drive.statuses[is_on_patch]
    assert np.median(np.abs(noisy["throttle_noise"])) == 0.03
    assert np.median(np.abs(noisy["steer_noise"])) == 0.055
    assert np.count_nonzero(drive.statuses["steer_noise"][~is_on_patch]) <= 3
    assert drive.end == same_step(drive.driven(110, drive.start))


@checks(*TYPES)
def start_and_end(drive):
    assert drive.start == same_step(drive.reaches(-2))
    assert all(each.steps[-1] <= drive.end for each in drive.actors)
    assert drive.program.tables.scenarios["times_out"][0] == (drive.type in TIMED)
    assert not drive.program.placed[0].adapted
    assert not drive.statuses[drive.end]["oncoming_allowed"]


# The careful driver


@pytest.fixture(scope="module")
def careful():
    return {each.type: each for each in drives.record(drives.careful, [CAREFUL_ROUND])}


def test_every_type_has_a_check_of_its_own():
    assert len(TYPES) == 46
    assert len(TIMED) == 26
    assert all(len(CHECKS[name]) > 1 for name in TYPES)


@pytest.mark.parametrize("name", TYPES)
def test_what_its_actors_do(careful, name):
    for check in CHECKS[name]:
        check(careful[name])


@pytest.mark.parametrize("name", TYPES)
def test_a_careful_driver_succeeds(careful, name):
    assert careful[name].failure is None
    assert not careful[name].offences.any()


@pytest.mark.slow
def test_a_careful_driver_mostly_succeeds_on_other_routes():
    others = drives.record(drives.careful, [each for each in range(6) if each != CAREFUL_ROUND])
    successes = collections.Counter(each.type for each in others if each.failure is None)
    assert set(successes) == set(TYPES)
    assert successes.total() >= 0.9 * len(others)


# The careless driver: it follows the route at the limit, on a road with nothing but the scenario.

HAZARDS = {
    **dict.fromkeys(both("Accident"), BodyKind.EMERGENCY),
    **dict.fromkeys(both("ConstructionObstacle"), BodyKind.STATIC),
    **dict.fromkeys([*both("HazardAtSideLane"), "CrossingBicycleFlow", "VehicleTurningRoute"], BodyKind.BICYCLE),
    **dict.fromkeys([*both("ParkedObstacle"), "BlockedIntersection", "ParkingExit"], BodyKind.VEHICLE),
    **dict.fromkeys([*LEFT_TURNS, *RIGHT_TURNS, *BETWEEN_POINTS], BodyKind.VEHICLE),
    **dict.fromkeys(["ParkingCutIn", "StaticCutIn", "HighwayCutIn", "InvadingTurn"], BodyKind.VEHICLE),
    **dict.fromkeys(["DynamicObjectCrossing", "ParkingCrossingPedestrian"], BodyKind.WALKER),
    **dict.fromkeys(["PedestrianCrossing", "VehicleTurningRoutePedestrian"], BodyKind.WALKER),
    **dict.fromkeys(["OppositeVehicleRunningRedLight", "OppositeVehicleTakingPriority"], BodyKind.EMERGENCY),
    "VehicleOpensDoorTwoWays": BodyKind.DOOR,
}
"""What it hits."""

COLLISIONS = {BodyKind.WALKER: Offence.WALKER, BodyKind.STATIC: Offence.STATIC}


def has_collided(core):
    return core.state.scene.collided > 0


@pytest.fixture(scope="module")
def careless():
    """By the Leaderboard's rules, so that a red light on the way does not end the drive."""
    settings = {"background": False, "parked": 0, "leaderboard": "2.0"}
    recorded = drives.record(drives.careless, CARELESS_ROUNDS, is_done=has_collided, **settings)
    return {name: [each for each in recorded if each.type == name] for name in TYPES}


def offences_in(drive, offence):
    """While the scenario runs."""
    return drive.offences[drive.end, offence] - drive.offences[drive.start - 1, offence]


@pytest.mark.parametrize(("name", "kind"), HAZARDS.items())
def test_a_careless_driver_hits_the_scenarios_actor(careless, name, kind):
    """An obstacle on every route. Whether it meets something that moves is a matter of timing."""
    crashes = [each for each in careless[name] if each.first_hit()]
    is_certain = scenario_types()[name].family == "obstacles" and name != "ParkingExit"
    assert len(crashes) >= (len(CARELESS_ROUNDS) if is_certain else 1)
    assert kind in {each.first_hit().kind for each in crashes}
    for drive in crashes:
        assert drive.first_hit().slot >= FIRST_SCENARIO_SLOT
        count = 2 if name == "VehicleTurningRoutePedestrian" else 1  # the Leaderboard has two tests running there
        assert drive.offences[-1, COLLISIONS.get(drive.first_hit().kind, Offence.VEHICLE)] == count


@pytest.mark.parametrize("name", sorted(set(TYPES) - set(HAZARDS)))
def test_the_other_types_have_nothing_that_it_hits(careless, name):
    for drive in careless[name]:
        assert drive.first_hit() is None
        assert drive.s[-1] > 0.95 * drive.program.route.length


def test_it_does_not_let_the_emergency_vehicle_past(careless):
    assert [each.offences[-1, Offence.NOT_YIELDING] for each in careless["YieldToEmergencyVehicle"]] == [1] * 5


def test_it_runs_the_red_light_unless_it_comes_after_five_seconds(careless):
    outcomes = []
    for drive in careless["VanillaSignalizedTurnEncounterRedLight"]:
        crosses = drive.reaches(drive.junction.enter - drive.trigger + 2)
        outcomes.append((crosses < drive.start + 50, offences_in(drive, Offence.RED_LIGHT) == 1))
    assert all(is_early == is_run for is_early, is_run in outcomes)
    assert (True, True) in outcomes


def test_it_runs_the_green_light_if_that_has_turned_red(careless):
    for drive in careless["VanillaSignalizedTurnEncounterGreenLight"]:
        crosses = drive.reaches(drive.junction.enter - drive.trigger + 2)
        at_junction = np.diff(drive.offences[[drive.start, junction_passed(drive)], Offence.RED_LIGHT])[0]
        assert at_junction == (50 <= crosses - drive.start < 100)


def test_it_never_meets_red_where_it_has_priority(careless):
    assert not any(offences_in(each, Offence.RED_LIGHT) for each in careless["PriorityAtJunction"])


@pytest.mark.parametrize(
    ("name", "count"), [("VanillaNonSignalizedTurnEncounterStopsign", 1), ("VanillaNonSignalizedTurn", 0)]
)
def test_it_runs_a_stop_sign_where_the_turn_has_one(careless, name, count):
    for drive in careless[name]:
        assert np.diff(drive.offences[[drive.start, junction_passed(drive)], Offence.STOP_SIGN]) == [count]


def test_invading_cars_are_over_the_centre_line(careless):
    """In a wide lane, they miss a driver who keeps to its centre by little."""
    for drive in careless["InvadingTurn"]:
        car = flows_of(drive)[0][0]
        apart = abs(drive.locate(car.first)[1])
        assert apart - car.first["half_width"] < drive.point(0)["width"] / 2
        assert apart - car.first["half_width"] - drive.ego.first["half_width"] < 0.75


def test_debris_turns_its_car(careless):
    for drive in careless["ControlLoss"]:
        jerk = np.abs(np.diff(drive.ego.bodies["yaw_rate"]))
        first = drive.reaches(12)
        assert jerk[first - 1 : first + 5].max() > 3 * jerk[first - 7 : first - 1].max()


def test_a_driver_who_follows_well_but_does_not_brake_hits_the_car_that_has_stopped():
    def driver(core):
        return drives.careless(core) if core.state.in_scenario[0] else drives.careful(core)

    (drive,) = drives.record(driver, [0], ["HardBreakRoute"])
    assert drive.failure == "collision"
    assert drive.first_hit().slot in {each.slot for each in drive.background}
    assert drive.first_hit().speeds[-2] < 0.5 * drive.ego.speeds[-2]


# A driver who waits before an obstacle

PASSED = [*both("Accident"), *both("ParkedObstacle"), *both("ConstructionObstacle"), *both("HazardAtSideLane")]
PASSED.append("VehicleOpensDoorTwoWays")


def stops_before_the_obstacle(core):
    state = core.state
    scenarios = [each.spec.scenarios[0] for each in state.route_set.programs.values()]
    distances = np.array([float(each.parameters["distance"]["value"]) for each in scenarios])
    room = core.scenarios.engine.tables["scenarios"]["trigger"][:, 0] + distances - 12 - state.frenet["s"]
    is_close = (state.frenet["speed"] ** 2 > 10 * room) | (room < 10)
    return np.where(is_close[:, None], drives.BRAKE, drives.careless(core))


@pytest.fixture(scope="module")
def waiting():
    settings = {"background": False, "leaderboard": "2.0"}
    recorded = drives.record(stops_before_the_obstacle, [0], PASSED, lambda core: core.state.steps >= 700, **settings)
    return {each.type: each for each in recorded}


def approach_of(drive):
    d = drive.given["distance"]
    if drive.type.startswith("Hazard"):
        cyclist = drive.actors[0]
        return max(cyclist.steps[distance(drive.ego.bodies[cyclist.steps], cyclist.bodies) < 50][0], drive.start)
    cues = {"Accident": (d + 10, 0, 50), "Parked": (d, 0, 50), "Construction": (d, 0, 30), "Vehicle": (d, 3, 10)}
    metres, *cue = next(cue for prefix, cue in cues.items() if drive.type.startswith(prefix))
    return drive.cue(drive.point(metres), *cue)


@pytest.mark.parametrize("name", PASSED)
def test_it_may_pass_five_seconds_after_its_approach(waiting, name):
    drive = waiting[name]
    before = drive.statuses[: approach_of(drive) + 48]
    after = drive.statuses[approach_of(drive) + 52 :]
    assert len(after) > 300
    assert np.isinf(before["speed_cap"]).all()
    assert not before["oncoming_allowed"].any()
    assert set(after["oncoming_allowed"]) == {name.endswith("TwoWays")}
    if not name.endswith("TwoWays"):
        assert after["speed_cap"] == approx(drive.given["speed"] * KMH)
    elif name == "HazardAtSideLaneTwoWays":
        assert after["oncoming_spacing"] == approx(drive.given["frequency"])
    else:
        (flow,) = flows_of(drive)
        low, high = drive.given["frequency"]
        site = drive.point(drive.given["distance"] + 16 * name.startswith("Accident"))
        assert flow[0].steps[0] == same_step(approach_of(drive) + 51)
        assert_starts_from_rest(drive, flow[0])
        assert distance(flow[0].first, site) < 1.5 * drive.limit() / KMH + 32
        assert distance(flow[0].bodies, site).min() == approx(site["width"], abs=0.5)
        assert low <= min(gaps_at_source(flow)) < max(gaps_at_source(flow)) <= high + 3
        assert np.isinf(after["oncoming_spacing"]).all()


@pytest.mark.parametrize(("share", "brakes"), [(0.48, False), (0.6, True)])
def test_an_oncoming_flow_brakes_only_for_an_ego_whose_centre_is_in_its_lane(tmp_path, share, brakes):
    program = drive_support.program("ParkedObstacleTwoWays")
    env = drive_support.started(tmp_path, program.spec, leaderboard="2.1")
    state = env.core.state
    site = program.tables.scenarios["trigger"][0] + float(program.spec.scenarios[0].parameters["distance"]["value"])
    offset = -share * program.route.points["width"][round(2 * site)]

    def driver():
        return drive_support.action(env, 6 * (state.frenet["s"][0] < site - 20), offset)

    drive_support.run(env, driver, until=lambda state: state.steps[0] == 600 or state.criteria["contacts"][0])
    assert (state.criteria["contacts"][0] == 0) == brakes


def test_cyclists_stop_at_the_end_of_their_ride(waiting):
    drive = waiting["HazardAtSideLane"]
    leader = drive.actors[1]
    assert leader.metres == approx(drive.given["bicycle_drive_distance"], abs=2)
    assert (leader.steps[-1], leader.speeds[-1]) == (len(drive.s) - 1, 0)


# Time-outs and seeds


def stops_at_the_trigger(core):
    return np.where(core.state.in_scenario[:, None], drives.BRAKE, drives.careless(core))


def has_timed_out(core):
    return core.scenarios.engine.phases[:, 0] == Phase.ENDED


def assert_times_out(drive):
    assert drive.end - drive.start == (2399 if drive.type == "ParkingExit" else 2400)  # that starts with the reset
    assert drive.offences[-2:, Offence.SCENARIO_TIME_OUT].tolist() == [0, 1]


def test_a_scenario_times_out_after_240_seconds():
    settings = {"background": False, "leaderboard": "2.0"}
    assert_times_out(*drives.record(stops_at_the_trigger, [0], ["ParkedObstacleTwoWays"], has_timed_out, **settings))


@pytest.mark.slow
def test_every_obstacle_and_flow_times_out():
    """But for BlockedIntersection, which ends by itself if the ego stops near enough."""
    names = [name for name in TIMED if name != "BlockedIntersection"]
    for drive in drives.record(stops_at_the_trigger, [0], names, has_timed_out, background=False, leaderboard="2.0"):
        assert_times_out(drive)


def test_the_same_seed_gives_the_same_drive_in_any_batch():
    def bodies(rounds):
        recorded = drives.record(drives.careless, rounds, is_done=lambda core: core.state.steps >= 60)
        return [[track.bodies.tobytes() for track in each.tracks] for each in recorded]

    assert bodies([0, 1])[len(TYPES) :] == bodies([1])


# Parameters

GAPS = {"frequency": (20, 100)}
SPEED = {"speed": 60}
RIGHT = {"direction": "right"}
RIDE = {"distance": 100, "bicycle_speed": 10, "bicycle_drive_distance": 50}
WALK = {"distance": 12, "crossing_angle": 0, **RIGHT}
DEFAULTS = {
    **{name: {"distance": 120, **RIGHT, **SPEED} for name in ("Accident", "ParkedObstacle")},
    **{name: {"distance": 120, **RIGHT, **GAPS} for name in ("AccidentTwoWays", "ParkedObstacleTwoWays")},
    "ConstructionObstacle": {"distance": 100, **RIGHT, **SPEED},
    "ConstructionObstacleTwoWays": {"distance": 100, **RIGHT, **GAPS},
    "HazardAtSideLane": RIDE | SPEED,
    "HazardAtSideLaneTwoWays": {**RIDE, "frequency": 100},
    "VehicleOpensDoorTwoWays": {"distance": 50, **RIGHT, **GAPS},
    "ParkingExit": {"front_vehicle_distance": 20, "behind_vehicle_distance": 10, "flow_distance": 25, **RIGHT},
    **{name: {"flow_speed": 10, "source_dist_interval": (20, 50)} for name in FLOWS},
    **{name: {"flow_speed": 20, "source_dist_interval": (25, 50)} for name in LEFT_TURNS + RIGHT_TURNS},
    "InvadingTurn": {"distance": 100, "offset": 0.25},
    "DynamicObjectCrossing": {**WALK, "blocker_model": "static.prop.vendingmachine"},
    "ParkingCrossingPedestrian": WALK,
    **dict.fromkeys(["OppositeVehicleRunningRedLight", "OppositeVehicleTakingPriority", "ParkingCutIn"], RIGHT),
    "StaticCutIn": {"distance": 100, **RIGHT},
    "YieldToEmergencyVehicle": {"distance": 140},
}


def test_the_defaults_are_the_leaderboards():
    for name in TYPES:
        parameters = scenario_types()[name].parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not inspect.Parameter.empty}
        assert defaults == DEFAULTS.get(name, {}), name


def changed(name, **values):
    """A generated route of that type, compiled again with these parameters."""
    town = catalog.load("City")
    spec = generate(town, 0, [name]).spec
    (scenario,) = spec.scenarios
    parameters = {**scenario.parameters, **{key: {"value": str(value)} for key, value in values.items()}}
    return compile_route(
        town, dataclasses.replace(spec, scenarios=(dataclasses.replace(scenario, parameters=parameters),))
    )


@pytest.mark.parametrize(("name", "is_adapted"), [("ParkedObstacle", False), ("Accident", True)])
def test_an_obstacle_stays_before_the_next_junction(name, is_adapted):
    far, further = (changed(name, distance=metres) for metres in (2000, 3000))
    assert far.tables.paths.tobytes() == further.tables.paths.tobytes()
    assert bool(far.placed[0].adapted) == is_adapted


def test_debris_stays_before_the_next_junction():
    town = catalog.load("City")
    original = generate(town, 0, ["VehicleTurningRoute"])
    scenario = dataclasses.replace(original.spec.scenarios[0], type="ControlLoss")
    tables = compile_route(town, dataclasses.replace(original.spec, scenarios=(scenario,))).tables
    junction = next(each for each in original.junctions if each.enter > tables.scenarios["trigger"][0])
    assert 14 < junction.enter - tables.scenarios["trigger"][0] < 48
    assert len(tables.paths) == len(tables.effects) == 2
    assert distance(tables.paths[-1], junction.entry.pose._asdict()) < 1


@pytest.mark.parametrize(("by_signs", "kmh"), [(False, 50), (True, 30)])
def test_an_oncoming_flow_by_signs_has_30_kmh_until_the_ego_has_passed_one(by_signs, kmh):
    town = catalog.load("City")
    programs = (generate(town, number, ["ParkedObstacleTwoWays"]) for number in range(50))
    spec = next(
        each.spec
        for each in programs
        if len(each.tables.speed_signs) == 1 and each.route.corridor["limit"][0] == approx(50 * KMH)
    )
    assert compile_route(town, spec, by_signs=by_signs).tables.sources["speed"][-1] == approx(kmh * KMH)


def test_a_blocker_of_unknown_size_is_replaced_and_recorded():
    (placed,) = changed("DynamicObjectCrossing", blocker_model="static.prop.kiosk_01").placed
    assert "static.prop.kiosk_01" in placed.adapted


def test_a_walker_that_would_turn_away_from_the_road_is_skipped():
    (skipped,) = changed("ParkingCrossingPedestrian", crossing_angle=120).skipped
    assert "crossing_angle is 120" in skipped.reason
