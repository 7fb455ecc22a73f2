"""The Leaderboard's criteria, as it detects them, on drives that go on to its endings."""

import dataclasses

import drive_support as drives
import numpy as np
import pytest

from carla_rl import Expert
from carla_rl.env.route_set import FRENET_STATE
from carla_rl.roads import catalog
from carla_rl.roads.graph import ROUTE_POINT, SPACING
from carla_rl.roads.town import LANE, LANE_LAYOUT, POINT, SIGN_LINE, LaneType, Signal
from carla_rl.scenarios import surroundings
from carla_rl.scenarios.runtime import criteria
from carla_rl.scenarios.runtime.criteria import Offence
from carla_rl.sim.scene import BODY, Light


def counts(env):
    own = env.core.state.criteria["counts"][0]
    return {offence.name: int(own[offence]) for offence in Offence if own[offence]}


def fresh():
    own = np.zeros(1, criteria.CRITERIA)
    criteria.begin(own, np.arange(1))
    return own


def collisions(*contacts):
    """Each contact is its time, the ego's x and speed, and the actor's serial. The ego is seen at each x before it."""
    own = fresh()
    for time, x, speed, serial in contacts:
        ego = np.zeros(1, BODY)
        ego["x"] = x
        own["speed"] = speed
        criteria._check_collision(own[0], 1, serial, ego[0], float(time), 0)
    return own["counts"][0, Offence.VEHICLE], own["contacts"][0]


@pytest.mark.parametrize(
    ("contacts", "counted"),
    [
        ([(0, 0, 5.0, 1)], 1),
        ([(0, 0, 0.09, 1)], 0),  # the ego was standing
        ([(0, 0, 5.0, 1), (4.9, 20, 5.0, 1)], 1),  # the same actor within 5 s
        ([(0, 0, 5.0, 1), (5 + 1e-12, 20, 5.0, 1)], 1),  # the clock is a sum of steps
        ([(0, 0, 5.0, 1), (5.1, 20, 5.0, 1)], 2),
        ([(0, 0, 5.0, 1), (9, 4.9, 5.0, 2)], 1),  # another within 5 m
        ([(0, 0, 5.0, 1), (1, 5.1, 5.0, 2)], 2),
        ([(0, 0, 5.0, -1), (1, 5.1, 5.0, -1)], 2),  # scenery is never the same actor
    ],
)
def test_which_contacts_are_collisions(contacts, counted):
    assert collisions(*contacts) == (counted, len(contacts))


def test_a_hit_that_is_reported_a_step_after_it_stopped_the_ego_counts():
    own = fresh()
    own["earlier_speed"] = 5.0
    criteria._check_collision(own[0], 1, 1, np.zeros(1, BODY)[0], 0.0, 0)
    assert own["counts"][0, Offence.VEHICLE] == 1


@pytest.mark.parametrize(("scenario_type", "count"), [("VehicleTurningRoutePedestrian", 2), ("VehicleTurningRoute", 1)])
def test_one_type_counts_a_collision_twice_while_it_runs(tmp_path, scenario_type, count):
    env = drives.started(tmp_path, drives.program(scenario_type).spec, leaderboard="2.1")
    core = env.core
    drives.run(env, lambda: drives.action(env), until=lambda state: state.in_scenario[0])
    command = core.compute_controls(drives.action(env)[None])
    core.state.scene.collided[0] = Offence.WALKER
    core.process_scene(command)
    assert counts(env) == {"WALKER": count}


def passing(signals, samples, lane=None):
    """Each sample is the ego's s and speed, and the light. Its half length is 2.5 m. `lane` holds at the first."""
    own = fresh()
    if lane:
        own[lane] = True
    table = np.array([*signals, (np.inf, np.inf, -1, -1)], criteria.SIGNAL)
    for s, speed, light in samples:
        criteria._check_signals(own[0], table, np.array([light, Light.RED], np.int8), float(s), float(speed), 2.5)
        own[["is_oncoming", "is_off_line"]] = (False, False)
    return own["counts"][0, [Offence.RED_LIGHT, Offence.STOP_SIGN]].tolist()


LIGHT = (100, 103, 0, -1)  # its junction begins 3 m after its line


@pytest.mark.parametrize(
    ("samples", "is_run"),
    [
        ([(104.9, 0, Light.RED), (106, 5, Light.GREEN), (107, 5, Light.GREEN)], False),  # only its nose was over
        ([(105.1, 5, Light.RED), (106, 5, Light.RED)], True),
        ([(105.1, 5, Light.YELLOW), (106.4, 5, Light.RED)], True),  # its tail is still on the line
        ([(106.6, 5, Light.YELLOW), (107, 5, Light.RED)], False),
    ],
)
def test_a_red_light_is_run_by_the_tail(samples, is_run):
    assert passing([LIGHT], samples) == [is_run, 0]


@pytest.mark.parametrize(("lane", "runs"), [(None, [1, 1]), ("is_oncoming", [0, 0]), ("is_off_line", [0, 1])])
def test_a_signal_governs_only_its_own_lanes(lane, runs):
    samples = [(99, 5, Light.RED), (105.5, 5, Light.RED)]
    assert [passing([LIGHT], samples, lane)[0], passing([(100, 100, 1, 0)], samples, lane)[1]] == runs


@pytest.mark.parametrize(
    ("s", "speed", "is_run"), [(94.6, 0.09, False), (100.2, 0.0, False), (99, 0.11, True), (94.4, 0.0, True)]
)
def test_a_stop_sign_needs_a_standstill_near_it(s, speed, is_run):
    assert passing([(100, 100, 1, 0)], [(s, speed, Light.GREEN), (100.5, 2, Light.GREEN)]) == [0, is_run]


def test_a_stop_counts_for_a_sign_just_behind_a_light():
    samples = [(s, speed, Light.GREEN) for s, speed in ((101, 0), (104, 2), (107, 3), (108, 3))]
    assert passing([LIGHT, (104.5, 104.5, 1, 0)], samples) == [0, 0]


def test_signals_that_are_run_on_a_drive_are_counted_and_end_nothing(tmp_path):
    env = drives.started(tmp_path, drives.bare("VanillaNonSignalizedTurnEncounterStopsign"), leaderboard="2.1")
    info = drives.run(env, lambda: drives.action(env))
    assert (info["ending"], info["failure_reason"], counts(env)) == ("goal", "stop_sign", {"STOP_SIGN": 1})
    assert info["progress"] > 0.99

    env.reset(options={"route": 0})
    assert drives.run(env, Expert(env))["is_success"]


def test_metres_gained_in_an_oncoming_lane_are_outside(tmp_path):
    program = drives.program("AccidentTwoWays")
    trigger = program.tables.scenarios["trigger"][0]
    env = drives.started(tmp_path, drives.bare("AccidentTwoWays"), leaderboard="2.1")
    frenet = env.core.state.frenet
    drives.run(env, lambda: drives.action(env, 6, offset=-3.3 * (trigger < frenet["s"][0] < trigger + 40)))
    assert counts(env)["OUTSIDE_LANES"] == 1
    assert env.core.state.criteria["outside"][0] == pytest.approx(40, abs=3)


@pytest.mark.parametrize(
    ("lanes", "ego_yaw", "is_oncoming"),
    [
        ([0, 180], 70, True),  # however steeply the ego crosses the centre line
        ([0, 180, 0], 0, False),
        ([0, 0], 180, False),  # it has only spun round
        ([0, 180, None], 0, False),
        ([0, None, 90], 90, False),  # it leaves a junction, by any road
        ([0, None, 270], 90, True),
    ],
)
def test_which_lane_is_oncoming(lanes, ego_yaw, is_oncoming):
    """`lanes` are the headings of those that the ego is in, after one another. None is a junction."""
    own = fresh()
    for number, yaw in enumerate(lanes):
        criteria._check_direction(own[0], np.radians(yaw or 0), yaw is None, np.radians(ego_yaw if number else 0))
    assert own["is_oncoming"][0] == is_oncoming


@pytest.mark.parametrize(
    ("lane_type", "is_off_road"), [(LaneType.DRIVING, False), (LaneType.PARKING, False), (LaneType.BIDIRECTIONAL, True)]
)
def test_only_driving_and_parking_lanes_are_road(lane_type, is_off_road):
    points = np.array([(x, 0, 0, 0, 3.5, x) for x in (-1, 1)], POINT)
    layout = np.array([(lane_type, -1, -1, False, False)], LANE_LAYOUT)
    pieces = np.zeros(1, np.int32)
    ground = criteria._Ground(pieces, points, np.zeros(2, np.int32), np.zeros(1, LANE), layout)
    own = fresh()
    criteria._find_lane(own[0], np.zeros(1, BODY)[0], pieces, ground)
    assert own["is_off_road"][0] == is_off_road


def progress(*places):
    """After the ego was at each s and offset, on a straight route of 100 m."""
    points = np.zeros(400, ROUTE_POINT)
    points["x"] = np.arange(400) * SPACING
    own = fresh()
    for s, lateral in places:
        frenet = np.array([(0, 400, s / SPACING, 0, 100, s, lateral, 0, 0, 0)], FRENET_STATE)
        ego = np.zeros(1, BODY)
        ego[["x", "y"]] = (s, lateral)
        criteria._check_progress(own[0], frenet[0], points, ego[0])
    return own[0]


def test_driving_thirty_metres_back_along_the_route_is_a_deviation():
    assert not progress((50, 0), (20.5, 0))["has_deviated"]
    assert progress((50, 0), (19.5, 0))["has_deviated"]


def test_the_ego_arrives_only_within_ten_metres_of_the_goal():
    assert progress((99.5, 9))["has_arrived"]
    assert not progress((99.5, 11))["has_arrived"]
    assert not progress((98.5, 0))["has_arrived"]


def test_a_lights_line_is_just_before_its_junction():
    program = drives.program("PriorityAtJunction")
    light = program.tables.signals[0]
    points = program.route.points
    junction_lane = points["lane"][round(light["crossing"] / SPACING) + 2]
    start = catalog.load("City").centre_line(junction_lane)[0]
    x, y = (np.interp(light["crossing"] / SPACING, range(len(points)), points[axis]) for axis in "xy")
    assert (x - start["x"]) * np.cos(start["yaw"]) + (y - start["y"]) * np.sin(start["yaw"]) == pytest.approx(
        -0.25, abs=0.05
    )


def test_an_emergency_vehicle_that_is_behind_when_the_ego_deviates_was_not_let_past(tmp_path):
    env = drives.started(tmp_path, drives.program("YieldToEmergencyVehicle").spec, leaderboard="2.1")
    statuses = env.core.scenarios.engine.statuses
    drives.run(env, lambda: drives.action(env), until=lambda state: statuses["blocking"][0])
    env.core.state.criteria["far"] = 1000
    assert drives.run(env, lambda: drives.action(env))["ending"] == "off_route"
    assert counts(env) == {"NOT_YIELDING": 1}


def test_thirty_metres_from_the_route_is_a_deviation(tmp_path):
    env = drives.started(tmp_path, drives.bare("YieldToEmergencyVehicle"), leaderboard="2.0")
    frenet = env.core.state.frenet
    info = drives.run(env, lambda: np.array([0.6, 0.5 * (frenet["heading"][0] < 1.3)]))
    assert (info["ending"], abs(info["lateral_error"])) == ("off_route", pytest.approx(30, abs=1.5))


@pytest.mark.parametrize(("version", "ending"), [("2.0", "blocked"), ("1.0", "time_limit")])
def test_a_standing_ego_is_blocked_after_three_minutes_unless_its_time_is_up(tmp_path, version, ending):
    env = drives.started(tmp_path, drives.bare("PriorityAtJunction"), leaderboard=version)
    length = env.core.state.frenet["goal"][0]
    assert length < 200
    assert drives.run(env, lambda: np.array([-1.0, 0.0]))["ending"] == ending
    assert env.core.state.steps[0] / 10 == pytest.approx(min(180, 5 + 0.8 * length + 999 * (version != "1.0")), abs=0.2)


def test_each_metre_adds_time_at_a_tenth_of_the_last_signs_limit_or_of_30_km_h(tmp_path):
    env = drives.started(tmp_path, drives.bare("YieldToEmergencyVehicle"), leaderboard="2.1")
    route = env.core.route_set.programs[0].route
    assert route.corridor["limit"][0] > 20
    sign = np.zeros(1, SIGN_LINE)
    sign[["kind", "lane", "s", "limit"]] = Signal.SPEED_SIGN, route.points["lane"][80], route.corridor["lane_s"][80], 20
    signs = surroundings.speed_signs(dataclasses.replace(env.core.town, sign_lines=sign), route)
    assert signs["s"].tolist() == pytest.approx([80 * SPACING, np.inf], abs=0.3)

    env.core.scenarios.engine.load(0, env.core.route_set.programs[0].tables._asdict() | {"speed_signs": signs})
    drives.run(env, lambda: drives.action(env, 8), until=lambda state: state.frenet["s"][0] > 100)
    own = env.core.state.criteria[0]
    before = 80 * SPACING - 2.45  # when its nose is at the sign
    assert own["allowed"] == pytest.approx(300 + before * 1.2 + (own["furthest"] - before) / 2, abs=1)
