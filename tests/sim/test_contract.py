"""What the environment needs of any simulator. `launch/test.sh --server HOST:PORT` runs this on your own.

It replaces that server's town. The bounds are loose enough for a car with real tyres and gears.
"""

import contextlib
import math

import gymnasium as gym
import numpy as np
import pytest
import support

from carla_rl import Expert
from carla_rl.env.config.files import load_task
from carla_rl.env.factory import make_simulator
from carla_rl.roads.town import Signal
from carla_rl.sim.carla.address import Server
from carla_rl.sim.scene import CAR_EXTENTS, START, Kind, Light

ONE = np.zeros(1, int)
CRUISE = (0.45, 0, 0)
HALT = (0, 0, 1)


def pytest_generate_tests(metafunc):
    given = metafunc.config.getoption("server")
    metafunc.parametrize("server", [given] if given else ["builtin", "lite"], indirect=True, scope="module")


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    if request.param == "builtin":
        yield None
    elif request.param == "lite":
        pytest.importorskip("carla")
        started = support.LiteServer(tmp_path_factory.mktemp("lite"), ["--town", "Ring"], None, {})
        yield started.address
        started.kill()
    elif Server.parse(request.param).version(timeout=20):
        yield request.param
    else:
        pytest.exit(f"No server answers at {request.param}. Start one, or check the address.", 2)


@pytest.fixture
def simulator(server):
    with contextlib.ExitStack() as stack:

        def make(town="Ring", **changes):
            opened = make_simulator(1, load_task("Straight", changes), town, server, evaluating=True)
            return stack.enter_context(contextlib.closing(opened))

        yield make


def starts(*rows):
    """Each is x, speed and perhaps a kind, in the ring's first lane."""
    return np.array([[(x, 1.75, 0, 0, 0, speed, *(kind or [Kind.VEHICLE])) for x, speed, *kind in rows]], START)


def hold(simulator, seconds, *controls, lights=None):
    for _ in range(round(seconds * 10)):
        simulator.step(np.array([controls], float), lights)
    return simulator.scene.ego[0].copy()


@pytest.mark.parametrize("speed", [0, 7, 15])
def test_the_ego_starts_where_and_as_fast_as_asked_and_keeps_that_speed(speed, simulator):
    world = simulator()
    for x in (60, 120):
        assert world.place(ONE, starts((x, speed)))[0]
        ego = world.scene.ego[0].copy()
        assert (ego["x"], ego["y"], ego["z"]) == pytest.approx((x, 1.75, 0), abs=0.3)
        assert (ego["yaw"], ego["vx"]) == (pytest.approx(0, abs=0.02), pytest.approx(speed, abs=0.7))
        assert (ego["half_length"], ego["half_width"]) == pytest.approx(CAR_EXTENTS[:2], abs=0.25)
        assert hold(world, 1, CRUISE if speed else HALT)["vx"] == pytest.approx(speed, abs=1.5)
        assert not world.scene.collided[0]


@pytest.mark.parametrize("ticks", [1, 2, 4])
def test_a_step_takes_a_tenth_of_a_second(ticks, simulator):
    (world := simulator(ticks=ticks)).place(ONE, starts((60, 10)))
    before = hold(world, 0.5, CRUISE)
    after = hold(world, 1, CRUISE)
    assert after["x"] - before["x"] == pytest.approx((before["vx"] + after["vx"]) / 2, rel=0.04)


def test_the_throttle_works_at_once_and_the_brake_stops_the_car(simulator):
    (world := simulator()).place(ONE, starts((60, 0)))
    assert 4 < hold(world, 1.5, (1, 0, 0))["vx"] < 14
    assert abs(hold(world, 3, HALT)["vx"]) < 0.1


def test_a_positive_steer_turns_right_in_radians(simulator):
    (world := simulator()).place(ONE, starts((60, 6)))
    before = hold(world, 0.5, (0.45, 0.05, 0))
    after = hold(world, 0.3, (0.45, 0.05, 0))
    assert after["y"] > before["y"] > 1.75
    assert after["yaw_rate"] == pytest.approx(after["vx"] * math.tan(0.05 * 1.07) / 2.86, rel=0.35)
    assert (after["yaw"] - before["yaw"]) / 0.3 == pytest.approx(after["yaw_rate"], rel=0.25)


def test_a_collision_is_reported_with_its_kind_and_ends_with_its_episode(simulator):
    world = simulator(traffic={"vehicles": 1})
    assert world.place(ONE, starts((60, 8), (75, 0)))[0]
    hits = [(hold(world, 0.1, CRUISE, HALT), world.scene.collided[0])[1] for _ in range(25)]
    assert (set(hits[:8]), set(hits)) == ({Kind.NONE}, {Kind.NONE, Kind.VEHICLE})
    assert world.place(ONE, starts((120, 8), (0, 0, Kind.NONE)))[0]
    hold(world, 0.1, CRUISE, HALT)
    assert (world.scene.collided[0], world.scene.bodies["kind"][0, 1]) == (Kind.NONE, Kind.NONE)


def test_other_cars_and_walkers_follow_their_controls_and_cars_can_be_replaced(simulator):
    world = simulator(traffic={"vehicles": 1, "walkers": 1})
    world.place(ONE, starts((60, 0), (80, 5), (70, 0, Kind.WALKER)))
    hold(world, 2.5, HALT, CRUISE, (1.5, 0, 0))  # Unreal's walkers take seconds to reach their speed
    _, car, walker = world.scene.bodies[0, :3].copy()
    assert (car["x"], walker["vx"]) == (pytest.approx(93, abs=4), pytest.approx(1.5, abs=0.3))
    assert 71 < walker["x"] < 74.5
    assert (walker["kind"], walker["z"]) == (Kind.WALKER, pytest.approx(0, abs=0.3))
    world.replace(0, 1, starts((140, 0))[0, 0])
    hold(world, 0.5, HALT, HALT, (0, 0, 0))
    assert world.scene.bodies["x"][0, 1] == pytest.approx(140, abs=0.5)


def test_lights_show_what_they_are_told(simulator):
    world = simulator("Grid")
    lit = world.town.stop_lines["kind"] == Signal.LIGHT
    point = world.town.centre_line(world.town.driving_lanes[0])[4]
    assert lit.any()
    world.place(ONE, np.array([[(point["x"], point["y"], point["z"], point["yaw"], 0, 0, Kind.VEHICLE)]], START))
    for state in (Light.RED, Light.GREEN, Light.YELLOW):
        hold(world, 0.2, HALT, lights=np.full_like(world.scene.lights, state))
        assert (world.scene.lights[0, lit] == state).all()


@pytest.mark.parametrize("task", ["Straight", "Curve", "Follow"])
def test_the_expert_succeeds(task, server):
    with gym.make(f"CarlaRL/{task}-v0", server=server, mode="eval", obs="vector", carla_town="") as env:
        assert all(support.drive(env, Expert(env), seed)[2][-1]["is_success"] for seed in range(3))


def test_the_camera_shows_this_episodes_scene_the_right_way_up(server, request):
    if request.config.getoption("no_camera"):
        pytest.skip("--no-camera")
    with gym.make("CarlaRL/Straight-v0", server=server, mode="eval", obs="camera") as env:
        _, first, other, again = (env.reset(seed=seed)[0]["camera"].astype(float) for seed in (2, 0, 1, 0))
    assert np.abs(first - again).mean() < np.abs(first - other).mean()
    red, _, blue = first[:, :4].mean((1, 2))
    assert blue > red
