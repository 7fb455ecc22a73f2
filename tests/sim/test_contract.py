"""What the environment needs of any simulator. `launch/test.sh --server HOST:PORT` runs this on your own.

It replaces that server's town. The bounds are loose enough for a car with real tyres and gears.
"""

import contextlib
import math

import gymnasium as gym
import numpy as np
import pytest
import support
from scripted_scenes import CAR, put

from carla_rl import Expert
from carla_rl.env.config.files import load_task
from carla_rl.env.simulation.simulated_core import make_simulator
from carla_rl.roads import catalog
from carla_rl.roads.town import Signal, Surface
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.sim.carla.simulator import CarlaSimulator
from carla_rl.sim.models import open_door_of
from carla_rl.sim.scene import START, STEP, ActorCounts, BodyKind, Light, ScriptedBodies

FIRST_WORLD = np.zeros(1, int)
CRUISE = (0.45, 0, 0)
BRAKE = (0, 0, 1)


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
    elif ServerAddress.parse(request.param).version(timeout=20):
        yield request.param
    else:
        pytest.exit(f"No server answers at {request.param}. Start one, or check the address.", 2)


@pytest.fixture
def new_simulator(server):
    with contextlib.ExitStack() as stack:

        def make(town="Ring", **changes):
            opened = make_simulator(1, load_task("Straight", changes), town, server, evaluating=True)
            return stack.enter_context(contextlib.closing(opened))

        yield make


@pytest.fixture
def scripted_simulator(server):
    """A simulator in the ring, and its two scripted slots."""
    counts = ActorCounts(scripted=2)
    if server is None:
        simulator = BuiltinSimulator(catalog.load("Ring"), 1, actor_counts=counts)
    else:
        simulator = CarlaSimulator(ServerAddress.parse(server), "Ring", "", CAR, counts)
    with contextlib.closing(simulator):
        scripted = ScriptedBodies.empty(1, counts.scripted)
        simulator.set_scripted(scripted)
        yield simulator, scripted


def start(x, speed, kind=BodyKind.VEHICLE):
    """A START in the ring's first lane."""
    return (x, 1.75, 0, 0, 0, speed, kind)


def starts(*rows):
    """One world's STARTs. Each row holds the arguments of `start`."""
    return np.array([[start(*row) for row in rows]], START)


def hold(simulator, seconds, *controls, lights=None):
    """Holds each slot's control for this long, and returns the ego's BODY."""
    for _ in range(round(seconds * 10)):
        simulator.step(np.array([controls], float), lights)
    return simulator.scene.ego[0].copy()


@pytest.mark.parametrize("speed", [0, 7, 15])
def test_the_ego_starts_where_and_as_fast_as_asked_and_keeps_that_speed(speed, new_simulator):
    simulator = new_simulator()
    for x in (60, 120):
        assert simulator.place(FIRST_WORLD, starts((x, speed)))[0]
        ego = simulator.scene.ego[0].copy()
        assert (ego["x"], ego["y"], ego["z"]) == pytest.approx((x, 1.75, 0), abs=0.3)
        assert ego["yaw"] == pytest.approx(0, abs=0.02)
        assert ego["vx"] == pytest.approx(speed, abs=0.7)
        assert (ego["half_length"], ego["half_width"]) == pytest.approx((2.446, 0.918), abs=0.02)
        assert hold(simulator, 1, CRUISE if speed else BRAKE)["vx"] == pytest.approx(speed, abs=1.5)
        assert not simulator.scene.collided[0]


@pytest.mark.parametrize("ticks", [1, 2, 4])
def test_a_step_takes_a_tenth_of_a_second(ticks, new_simulator):
    simulator = new_simulator(ticks=ticks)
    simulator.place(FIRST_WORLD, starts((60, 10)))
    before = hold(simulator, 0.5, CRUISE)
    after = hold(simulator, 1, CRUISE)
    assert after["x"] - before["x"] == pytest.approx((before["vx"] + after["vx"]) / 2, rel=0.04)


def test_the_throttle_works_at_once_and_the_brake_stops_the_car(new_simulator):
    simulator = new_simulator()
    simulator.place(FIRST_WORLD, starts((60, 0)))
    assert 4 < hold(simulator, 1.5, (1, 0, 0))["vx"] < 14
    assert abs(hold(simulator, 3, BRAKE)["vx"]) < 0.1


def test_a_positive_steer_turns_right_in_radians(new_simulator):
    simulator = new_simulator()
    simulator.place(FIRST_WORLD, starts((60, 6)))
    before = hold(simulator, 0.5, (0.45, 0.05, 0))
    after = hold(simulator, 0.3, (0.45, 0.05, 0))
    assert after["y"] > before["y"] > 1.75
    assert after["yaw_rate"] == pytest.approx(after["vx"] * math.tan(0.05 * 1.07) / 2.86, rel=0.35)
    assert (after["yaw"] - before["yaw"]) / 0.3 == pytest.approx(after["yaw_rate"], rel=0.25)


def test_a_collision_is_reported_with_its_kind_and_ends_with_its_episode(new_simulator):
    simulator = new_simulator(traffic={"vehicles": 1})
    assert simulator.place(FIRST_WORLD, starts((60, 8), (75, 0)))[0]
    hits = []
    for _ in range(25):
        hold(simulator, 0.1, CRUISE, BRAKE)
        hits.append(simulator.scene.collided[0])
    assert set(hits[:8]) == {BodyKind.NONE}
    assert set(hits) == {BodyKind.NONE, BodyKind.VEHICLE}
    assert simulator.place(FIRST_WORLD, starts((120, 8), (0, 0, BodyKind.NONE)))[0]
    hold(simulator, 0.1, CRUISE, BRAKE)
    assert (simulator.scene.collided[0], simulator.scene.bodies["kind"][0, 1]) == (BodyKind.NONE, BodyKind.NONE)


def hits_during(simulator, seconds, *controls):
    """Holds each slot's control for this long, and returns the kinds of body that the ego hit."""
    hits = set()
    for _ in range(round(seconds * 10)):
        hold(simulator, 0.1, *controls)
        hits.add(simulator.scene.collided[0])
    return hits - {BodyKind.NONE}


@pytest.mark.parametrize(("offset", "hits"), [(1.65, {BodyKind.VEHICLE}), (2.0, set())])
def test_a_graze_is_a_collision_and_a_near_miss_is_none(offset, hits, new_simulator):
    """The Lincoln is 1.84 m wide."""
    simulator = new_simulator(traffic={"vehicles": 1})
    side_by_side = starts((60, 8), (72, 0))
    side_by_side["y"][0, 1] -= offset
    assert simulator.place(FIRST_WORLD, side_by_side)[0]
    assert hits_during(simulator, 3, CRUISE, BRAKE) == hits
    assert hits or simulator.scene.ego["x"][0] > 77


def test_hitting_a_walker_is_a_collision_and_the_next_episodes_walker_is_unharmed(new_simulator):
    """On a server it dies, and is destroyed 10 s later."""
    simulator = new_simulator(traffic={"walkers": 1})
    for _ in range(2):
        assert simulator.place(FIRST_WORLD, starts((60, 8), (70, 0, BodyKind.WALKER)))[0]
        assert hits_during(simulator, 2, CRUISE, (0, 0, 0)) == {BodyKind.WALKER}
    simulator.place(FIRST_WORLD, starts((60, 0), (70, 0, BodyKind.WALKER)))
    assert hits_during(simulator, 11, BRAKE, (1.5, 0, 0)) == set()
    walker = simulator.scene.bodies[0, 1]
    assert walker["kind"] == BodyKind.WALKER
    assert walker["x"] > 80


def test_an_episode_can_go_on_after_a_walker_is_hit(new_simulator):
    simulator = new_simulator(traffic={"walkers": 1})
    for _ in range(2):
        assert simulator.place(FIRST_WORLD, starts((60, 8), (70, 0, BodyKind.WALKER)))[0]
        assert hits_during(simulator, 2, CRUISE, (0, 0, 0)) == {BodyKind.WALKER}
        hold(simulator, 11, BRAKE, (1.5, 0, 0))
        assert hits_during(simulator, 0.5, BRAKE, (1, 0, 0)) == set()


def test_each_kind_of_scripted_body_is_hit_as_its_kind_and_debris_is_driven_over(scripted_simulator):
    simulator, scripted = scripted_simulator
    expected = {
        "vehicle.audi.tt": {BodyKind.VEHICLE},
        "vehicle.ford.ambulance": {BodyKind.VEHICLE},
        "vehicle.bh.crossbike": {BodyKind.VEHICLE},
        "walker.pedestrian.0001": {BodyKind.WALKER},
        "static.prop.constructioncone": {BodyKind.STATIC},
        "static.prop.container": {BodyKind.STATIC},
        "static.prop.dirtdebris01": set(),
    }
    hits = {}
    for blueprint in expected:
        put(scripted, 1, blueprint, x=72.0, y=1.75)
        assert simulator.place(FIRST_WORLD, starts((60, 8)))[0]
        hits[blueprint] = hits_during(simulator, 2.2, CRUISE)
    assert hits == expected
    assert simulator.scene.ego["x"][0] > 75


def test_a_car_that_is_passed_closely_is_hit_only_while_its_door_is_open(scripted_simulator):
    simulator, scripted = scripted_simulator
    car = put(scripted, 0, CAR, x=72.0, y=4.0)
    for is_open in (False, True, False):
        put(scripted, 1, "door", x=0.0)
        scripted.bodies[0, 1] = open_door_of(car, -1) if is_open else 0
        assert simulator.place(FIRST_WORLD, starts((60, 8)))[0]
        assert hits_during(simulator, 2.2, CRUISE) == ({BodyKind.VEHICLE} if is_open else set())


@pytest.mark.parametrize(
    ("blueprint", "kind"), [("vehicle.audi.tt", BodyKind.VEHICLE), ("walker.pedestrian.0001", BodyKind.WALKER)]
)
def test_a_scripted_body_that_runs_into_a_standing_ego_is_a_collision(blueprint, kind, scripted_simulator):
    simulator, scripted = scripted_simulator
    body = put(scripted, 0, blueprint, x=53.0, y=1.75, vx=5.0)
    assert simulator.place(FIRST_WORLD, starts((60, 0)))[0]
    while not hits_during(simulator, STEP, BRAKE) and body["x"] < 60:
        body["x"] += body["vx"] * STEP
    assert simulator.scene.collided[0] == kind
    assert body["x"] + body["half_length"] == pytest.approx(60 - 2.446 + 0.25, abs=0.4)


def test_following_a_scripted_car_closely_is_no_collision(scripted_simulator):
    """The gap is less than the ego covers in a tick."""
    simulator, scripted = scripted_simulator
    distance = 2 * 2.446 + 0.3
    leader = put(scripted, 0, CAR, x=60 + distance, y=1.75)
    assert simulator.place(FIRST_WORLD, starts((60, 10)))[0]
    for _ in range(10):
        ego = simulator.scene.ego[0]
        leader["vx"] = ego["vx"]
        leader["x"] = ego["x"] + ego["vx"] * STEP + distance
        assert hits_during(simulator, STEP, CRUISE) == set()


def test_driving_onto_a_sidewalk_is_no_collision(new_simulator):
    simulator = new_simulator("Grid")
    town = simulator.town
    line = max((town.centre_line(lane) for lane in town.driving_lanes), key=lambda line: line["s"][-1])
    x, y, z, yaw, *_ = line[0].item()
    assert simulator.place(FIRST_WORLD, np.array([[(x, y, z, yaw, 0, 4, BodyKind.VEHICLE)]], START))[0]
    for _ in range(60):
        assert hits_during(simulator, 0.1, (0.45, 0.03, 0)) == set()
        ego = simulator.scene.ego[0]
        if town.project(town.pieces(Surface.SIDEWALK), ego["x"], ego["y"])[1].min() < 1:
            return
    pytest.fail("the car did not reach the sidewalk")


def test_other_cars_and_walkers_follow_their_controls_and_cars_can_be_replaced(new_simulator):
    simulator = new_simulator(traffic={"vehicles": 1, "walkers": 1})
    simulator.place(FIRST_WORLD, starts((60, 0), (80, 5), (70, 0, BodyKind.WALKER)))
    hold(simulator, 2.5, BRAKE, CRUISE, (1.5, 0, 0))  # Unreal's walkers take seconds to reach their speed
    _, car, walker = simulator.scene.bodies[0, :3].copy()
    assert car["x"] == pytest.approx(93, abs=4)
    assert walker["vx"] == pytest.approx(1.5, abs=0.3)
    assert 71 < walker["x"] < 74.5
    assert walker["kind"] == BodyKind.WALKER
    assert walker["z"] == pytest.approx(0, abs=0.3)
    simulator.replace(0, 1, starts((140, 0))[0, 0])
    hold(simulator, 0.5, BRAKE, BRAKE, (0, 0, 0))
    assert simulator.scene.bodies["x"][0, 1] == pytest.approx(140, abs=0.5)


def test_lights_show_what_they_are_told(new_simulator):
    simulator = new_simulator("Grid")
    has_light = simulator.town.stop_lines["kind"] == Signal.LIGHT
    point = simulator.town.centre_line(simulator.town.driving_lanes[0])[4]
    assert has_light.any()
    simulator.place(
        FIRST_WORLD, np.array([[(point["x"], point["y"], point["z"], point["yaw"], 0, 0, BodyKind.VEHICLE)]], START)
    )
    for state in (Light.RED, Light.GREEN, Light.YELLOW):
        hold(simulator, 0.2, BRAKE, lights=np.full_like(simulator.scene.lights, state))
        assert (simulator.scene.lights[0, has_light] == state).all()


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
