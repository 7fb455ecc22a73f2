"""The expert among cars that are less tidy than ours, as CARLA's are. It is shown them, and nothing else changes."""

import drive_support as drives
import numpy as np
import pytest

from carla_rl import Expert
from carla_rl.env.tasks.drive.expert import occupancy, planner, prediction, projection
from carla_rl.roads.graph import SPACING
from carla_rl.sim.scene import BodyKind


def show(state, slot, s, right, speed=0.0, turn=0.0, kind=BodyKind.VEHICLE):
    """A car beside that point of the route. It has had that speed for a while."""
    point = state.route_set.points[round(s / SPACING)]
    car = state.scene.bodies[0, slot]
    state.scene.bodies[0, slot] = state.scene.bodies[0, 0]
    car["kind"] = kind
    car["x"] = point["x"] - right * np.sin(point["yaw"])
    car["y"] = point["y"] + right * np.cos(point["yaw"])
    car["yaw"] = point["yaw"] + turn
    car["vx"] = speed * np.cos(car["yaw"])
    car["vy"] = speed * np.sin(car["yaw"])
    state.past_bodies[0, slot] = car


def predicted(env):
    """The first track, and its places on the route."""
    own = planner._planner_for(env.core.town)
    return own._read(env.core.state, 0).tracks[0].copy(), own._places[0].copy()


def test_it_misses_a_door_that_it_cannot_see(tmp_path):
    env = drives.started(tmp_path, drives.program("VehicleOpensDoorTwoWays").spec)
    doors = []

    def driver():
        kinds = env.core.state.scene.bodies["kind"]
        doors.append((kinds == BodyKind.DOOR).any())
        kinds[kinds == BodyKind.DOOR] = BodyKind.NONE
        return Expert(env)()

    assert drives.run(env, driver)["is_success"]
    assert any(doors)


@pytest.mark.parametrize(("offsets", "passes"), [([0.6], False), ([0.9, 0.1], False), ([0.9], True)])
def test_it_waits_behind_an_untidy_queue_and_passes_a_car_that_has_pulled_over(tmp_path, offsets, passes):
    env = drives.started(tmp_path, drives.bare("ParkedObstacleTwoWays"), leaderboard="2.1")
    state = env.core.state

    def driver():
        for number, right in enumerate(offsets):
            show(state, 1 + number, 40 + 10 * number, right)
        return Expert(env)()

    drives.run(env, driver, until=lambda state: state.steps[0] == 200 or state.frenet["s"][0] > 45)
    assert (state.frenet["s"][0] > 36) == passes


@pytest.mark.parametrize(("earlier_speed", "is_steady"), [(9.7, True), (10.3, True), (11.0, False)])
def test_a_car_whose_speed_wavers_is_taken_to_hold_it(tmp_path, earlier_speed, is_steady):
    env = drives.started(tmp_path, drives.bare("ParkedObstacleTwoWays"))
    state = env.core.state
    drives.run(env, Expert(env), until=lambda state: state.steps[0] == 10)
    show(state, 1, 20, 0, speed=10)
    for axis in ("vx", "vy"):
        state.past_bodies[axis][0, 1] *= earlier_speed / 10
    track, places = predicted(env)
    assert track["is_steady"] == is_steady
    assert (places["s"][30] - places["s"][0] == pytest.approx(30, abs=0.3)) == is_steady


@pytest.mark.parametrize(("choose", "changes_lanes"), [(np.argmax, False), (np.argmin, True)])
def test_a_car_that_drifts_is_changing_lanes_only_where_it_has_no_corner_to_cut(tmp_path, choose, changes_lanes):
    env = drives.started(tmp_path, drives.bare("InvadingTurn"))
    state = env.core.state
    near = slice(round(20 / SPACING), round(150 / SPACING))
    s = 20 + SPACING * choose(np.abs(state.route_set.points["curvature"][near]))
    show(state, 1, s, -0.3, speed=12, turn=-0.035)
    _, places = predicted(env)
    assert (places["lateral"][10] < -1) == changes_lanes


def test_it_slows_down_for_an_emergency_vehicle_that_the_traffic_holds_up(tmp_path):
    env = drives.started(tmp_path, drives.bare("YieldToEmergencyVehicle"))
    state = env.core.state
    drives.run(env, Expert(env), until=lambda state: state.frenet["s"][0] > 60)
    until = state.steps[0] + 60

    def driver():
        show(state, 1, state.frenet["s"][0] - 40, 0, speed=15, kind=BodyKind.EMERGENCY)
        return Expert(env)()

    drives.run(env, driver, until=lambda state: state.steps[0] == until)
    assert abs(state.frenet["lateral"][0]) > 3
    assert state.frenet["speed"][0] == pytest.approx(7, abs=0.5)


@pytest.mark.parametrize(("off_centre", "margin"), [(0.0, 0.12), (0.2, 0.12 + 0.2 + 0.25), (0.8, 0.12 + 0.4 + 0.5)])
def test_a_car_that_turns_untidily_gets_room_for_its_nose(off_centre, margin):
    """On a radius of 10 m, across the ego's way."""
    track = np.zeros(1, prediction.TRACK)[0]
    track["is_moving"] = True
    track["half_length"] = 2.5
    track["off_centre"] = off_centre
    poses = np.array([(0, 0, 0, np.cos(yaw), np.sin(yaw), 8) for yaw in (0, 0.08)], prediction.POSE)
    place = np.zeros(1, projection.PLACE)[0]
    assert occupancy._side_margin(track, *poses, place, False) == pytest.approx(margin, abs=0.01)


def test_it_stays_where_it_waits_if_a_merging_car_will_only_just_miss_it(tmp_path):
    env = drives.started(tmp_path, drives.bare("ParkedObstacleTwoWays"))
    state = env.core.state
    ego = state.scene.bodies[0, 0]
    turn = np.radians(44)
    for seconds in (0.3, 0.5, 0.7, 1.0):
        show(state, 1, state.frenet["s"][0], 0, speed=20, turn=turn)
        car = state.scene.bodies[0, 1]
        clearance = ego["half_length"] * np.sin(turn) + ego["half_width"] * (1 + np.cos(turn)) + 0.02
        shift = (-20 * seconds - 1j * clearance) * np.exp(1j * car["yaw"])
        car["x"] += shift.real
        car["y"] += shift.imag
        state.past_bodies[0, 1] = car
        assert Expert(env)()[0] <= 0, seconds
