"""The bubble of background traffic, and how it reacts to the ego."""

import drive_support as drives
import numpy as np
import pytest

from carla_rl import Expert
from carla_rl.scenarios.runtime.background import Role
from carla_rl.scenarios.runtime.engine import FIRST_PARKED_SLOT
from carla_rl.sim.models import MODELS
from carla_rl.sim.scene import BodyKind

HIGHWAY = "YieldToEmergencyVehicle"  # a route of this type is on City's three lanes


def others(state):
    """Each other body's metres ahead of the ego and to its right, its speed, and whether it goes the same way."""
    ego, *_ = bodies = state.scene.bodies[0]
    bodies = bodies[1:][bodies["kind"][1:] != 0]
    place = (bodies["x"] - ego["x"] + 1j * (bodies["y"] - ego["y"])) * np.exp(-1j * ego["yaw"])
    return place.real, place.imag, np.hypot(bodies["vx"], bodies["vy"]), np.cos(bodies["yaw"] - ego["yaw"]) > 0


def test_cars_ahead_of_a_standing_ego_come_to_rest_within_45_metres(tmp_path):
    env = drives.started(tmp_path, drives.bare(HIGHWAY), background=True, leaderboard="2.1")
    ahead, _, _, same_way = others(env.core.state)
    assert set(np.round(ahead[same_way & (ahead > 0)] / 5) * 5) == {15, 30}
    assert (same_way & (ahead > 0)).sum() == 2 * 3

    drives.run(env, lambda: drives.action(env, 0), until=lambda state: state.steps[0] == 200)
    ahead, right, speed, _ = others(env.core.state)
    cars = env.core.state.scene.bodies[0, 1:]
    cars = cars[cars["kind"] != 0][:, None]
    route = env.core.route_set.points[:200]
    in_lane = (np.hypot(cars["x"] - route["x"], cars["y"] - route["y"]).min(1) < 1) & (ahead > 0)
    assert np.sort(np.hypot(ahead, right)[in_lane]) == pytest.approx([35, 45], abs=1.5)
    assert speed[in_lane].max() < 0.3


def test_the_bubble_moves_with_the_ego(tmp_path):
    env = drives.started(tmp_path, drives.bare(HIGHWAY), background=True)
    drives.run(env, Expert(env), until=lambda state: state.progress[0] > 0.6)
    ahead, _, speed, same_way = others(env.core.state)
    assert min((same_way & (ahead > 0)).sum(), (same_way & (ahead < 0)).sum()) >= 3
    assert abs(ahead[same_way]).max() < 170
    assert speed.max() <= 25.01


def test_a_car_brakes_for_an_ego_that_cuts_in_and_stops(tmp_path):
    env = drives.started(tmp_path, drives.bare(HIGHWAY), background=True, leaderboard="2.1")
    state = env.core.state
    across = state.route_set.corridor[0]
    lane = across["left_lane"] if across["left"] < across["left_lane"] else across["right_lane"]

    def has_gap(state):
        ahead, right, speed, same_way = others(state)
        return (
            state.steps[0] > 20
            and not (same_way & (abs(right - lane) < 1.7) & (-9 - 2 * speed < ahead) & (ahead < 8)).any()
        )

    drives.run(env, lambda: drives.action(env, 6), until=has_gap)
    drives.run(
        env, lambda: drives.action(env, 6, lane), until=lambda state: abs(state.frenet["lateral"][0] - lane) < 0.2
    )
    stopped = state.steps[0] + 200
    drives.run(env, lambda: drives.action(env, 0, lane), until=lambda state: state.steps[0] == stopped)
    ahead, right, speed, same_way = others(state)
    behind = same_way & (abs(right) < 1.7) & (ahead < 0)
    assert state.criteria["contacts"][0] == 0
    assert ahead[behind].max() == pytest.approx(-10.5, abs=1)
    assert speed[behind].max() < 0.1


def test_oncoming_cars_stop_for_an_ego_in_their_lane(tmp_path):
    env = drives.started(tmp_path, drives.bare("VehicleOpensDoorTwoWays"), background=True, leaderboard="2.1")
    state = env.core.state
    lane = state.route_set.corridor["left_lane"][0]
    drives.run(env, lambda: drives.action(env, 3, lane), until=lambda state: state.frenet["lateral"][0] < lane + 0.1)
    drives.run(env, lambda: drives.action(env, 0, lane), until=lambda state: state.steps[0] == 300)
    ahead, right, speed, same_way = others(state)
    facing = ~same_way & (abs(right) < 1.7) & (ahead > 0)
    assert state.criteria["contacts"][0] == 0
    assert 6 < ahead[facing].min() < 13
    assert speed[facing][ahead[facing].argmin()] < 0.1


def members(env, role):
    """The bodies and the MEMBERs of the bubble's cars that have this role."""
    engine = env.core.scenarios.engine
    bodies = env.core.state.scene.bodies[0, 1:FIRST_PARKED_SLOT]
    own = engine._members[0, 1:]
    chosen = (bodies["kind"] != 0) & (own["role"] == role)
    return bodies[chosen], own[chosen]


@pytest.mark.parametrize(("leaderboard", "kmh"), [(None, 90), ("2.1", 30)])
def test_by_the_leaderboards_rules_it_drives_30_kmh_until_the_ego_has_passed_a_sign(tmp_path, leaderboard, kmh):
    env = drives.started(tmp_path, drives.bare(HIGHWAY), background=True, leaderboard=leaderboard)
    env.step(drives.action(env, 0))
    _, cars = members(env, Role.ROAD)
    engine = env.core.scenarios.engine
    assert engine.tables["speed_signs"]["s"][0, 0] > 10
    assert 3.6 * engine.cars["desired_speed"][0, 1 : 1 + len(cars)][cars["ahead"] > 0].max() == pytest.approx(kmh)


def test_an_oncoming_car_stands_for_two_seconds_and_then_gains_speed(tmp_path):
    env = drives.started(tmp_path, drives.bare("ParkedObstacleTwoWays"), background=True)
    speeds = []
    while len(speeds) < 40:
        env.step(drives.action(env, 0))
        speeds += members(env, Role.ONCOMING)[1]["speed"][:1].tolist()
    assert np.flatnonzero(speeds)[0] == pytest.approx(20, abs=1)
    assert speeds[-1] == pytest.approx(6, abs=0.5)


def test_the_cars_ahead_wait_20_metres_beyond_an_obstacle(tmp_path):
    program = drives.program("ParkedObstacleTwoWays")
    env = drives.started(tmp_path, program.spec, background=True)
    state = env.core.state
    drives.run(env, Expert(env), until=lambda state: state.in_scenario[0])
    for _ in range(6):
        env.step(Expert(env)())
    obstacle = program.tables.scenarios["trigger"][0] + float(program.spec.scenarios[0].parameters["distance"]["value"])
    _, cars = members(env, Role.ROAD)
    ahead = cars[cars["ahead"] > 0]
    assert np.sort(ahead["ahead"] + state.frenet["s"][0] - obstacle) == pytest.approx([21, 36], abs=2)
    assert not ahead["speed"].any()


def test_a_junction_replaces_the_oncoming_source_and_its_cars_go_once_the_ego_has_left(tmp_path):
    program = drives.program("PriorityAtJunction")
    env = drives.started(tmp_path, program.spec, background=True)
    state = env.core.state
    junction = program.junctions[0]
    drives.run(env, Expert(env), until=lambda state: state.frenet["s"][0] > junction.enter - 25)
    counts = []
    while state.frenet["s"][0] < junction.leave - 2:
        counts.append(len(members(env, Role.ONCOMING)[0]))
        env.step(Expert(env)())
    assert (np.diff(counts) <= 0).all()

    def crossing():
        turn = members(env, Role.JUNCTION)[0]["yaw"] - junction.exit.pose.yaw
        return (np.abs(np.cos(turn)) < 0.5).sum()

    assert crossing() > 1
    drives.run(env, Expert(env), until=lambda state: state.frenet["s"][0] > junction.leave + 3)
    assert crossing() == 0


def test_oncoming_cars_do_not_stop_for_cones_in_their_lane(tmp_path):
    env = drives.started(
        tmp_path, drives.program("ConstructionObstacleTwoWays").spec, background=True, leaderboard="2.1"
    )
    tables = env.core.scenarios.engine.tables
    state = env.core.state
    cones = [each for each in tables["sources"][0] if MODELS[each["model"]].blueprint.endswith("cone")]
    for cone in cones:
        point = tables["paths"][0, cone["path_first"]]
        point["x"] += 1.5 * np.sin(point["yaw"])
        point["y"] -= 1.5 * np.cos(point["yaw"])
    drives.run(env, lambda: drives.action(env, 8), until=lambda state: state.in_scenario[0])
    site = tables["scenarios"]["trigger"][0, 0] + float(
        drives.program("ConstructionObstacleTwoWays").spec.scenarios[0].parameters["distance"]["value"]
    )
    drives.run(env, lambda: drives.action(env, 8), until=lambda state: state.frenet["s"][0] > site - 32)
    drives.run(env, lambda: drives.action(env, 0), until=lambda state: state.steps[0] == 500)
    bodies = state.scene.bodies[0]
    cars = bodies[(bodies["kind"] == BodyKind.VEHICLE) & (np.cos(bodies["yaw"] - bodies["yaw"][0]) < 0)]
    assert (len(cones), state.steps[0]) == (7, 500)
    assert len(cars)
    assert (np.hypot(cars["vx"], cars["vy"]) < 0.1).sum() <= 1  # the newest may not be in gear yet


def test_a_car_that_is_hit_from_behind_is_pushed_along_and_does_not_vanish(tmp_path):
    env = drives.started(tmp_path, drives.program("HardBreakRoute").spec, background=True, leaderboard="2.1")
    state = env.core.state
    engine = env.core.scenarios.engine
    drives.run(env, lambda: drives.action(env), until=lambda state: state.scene.collided[0])
    slot = engine.hit_slots[0]
    serial = engine.scripted.serials[0, slot - 1]
    before = state.scene.bodies[0, slot].copy()
    after = state.scene.bodies[0, slot]

    env.step(drives.action(env))
    assert np.hypot(after["vx"], after["vy"]) > np.hypot(before["vx"], before["vy"]) + 1
    for _ in range(50):
        env.step(drives.action(env))
    assert (after["kind"], engine.scripted.serials[0, slot - 1]) == (BodyKind.VEHICLE, serial)
