"""`PolicyAgent` in a script that owns a lite server's world."""

import subprocess
import sys

import numpy as np
import pytest
import support

import carla_rl
from carla_rl.scenarios.runtime.engine import END_SLOT
from carla_rl.sim.scene import BodyKind

carla = pytest.importorskip("carla")
from owned_world import LINCOLN, ahead, drive, longest_lane, spawn, take_over, untrained_policy  # noqa: E402


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = support.LiteServer(tmp_path_factory.mktemp("server"), ["--town", "Grid"], None, {})
    yield server
    server.kill()


@pytest.fixture
def world(server):
    server.client().reload_world()
    return take_over(server)


@pytest.fixture
def start(world):
    return ahead(longest_lane(world), 3)


def gap(vehicle, place):
    return vehicle.get_location().distance_2d(place.transform.location)


@pytest.mark.parametrize(("policy", "tick"), [("expert", 0.05), ("expert", 0.1), ("Town", 0.03), ("expert", 0.07)])
def test_it_reaches_its_destination_through_junctions_at_any_tick(world, start, policy, tick):
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=tick))
    goal = start
    while goal.transform.location.distance(start.transform.location) < 130 or goal.is_junction:
        goal = goal.next(5)[-1]
    vehicle = spawn(world, LINCOLN, start)  # and no tick follows
    agent = carla_rl.PolicyAgent(vehicle, policy)
    agent.set_destination(goal.transform.location)
    carla_map = world.get_map()
    offsets = []

    def measure():
        offsets.append(gap(vehicle, carla_map.get_waypoint(vehicle.get_location())))

    drive(world, vehicle, agent, 120, measure)

    assert agent.done()
    assert gap(vehicle, goal) < 2
    assert max(offsets) < 1
    assert agent.run_step().brake == 1


@pytest.mark.parametrize("tick", [0.05, 0.03, 0.07, 0.1])
def test_it_decides_ten_times_a_second_and_measures_acceleration_over_the_true_interval(world, start, tick):
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=tick))
    vehicle = spawn(world, LINCOLN, start)
    world.tick()
    agent = carla_rl.PolicyAgent(vehicle)
    agent.set_destination(ahead(start, 60))
    state = agent._pilot.core.state
    decisions = {}

    def note():
        control = agent.run_step()
        assert agent.run_step() == control
        now = world.get_snapshot().timestamp.elapsed_seconds
        decisions.setdefault(int(state.steps[0]), (now, vehicle.get_velocity().length(), state.acceleration[0, 0]))

    drive(world, vehicle, agent, 4.2, note)

    assert max(decisions) in (41, 42)
    times, speeds, accelerations = np.array(list(decisions.values()))[-12:].T
    assert accelerations.max() > 1
    assert accelerations[1:] == pytest.approx(np.diff(speeds) / np.diff(times), abs=0.02)


@pytest.mark.parametrize(
    ("policy", "blueprint"),
    [("Town", "vehicle.audi.tt"), ("expert", "walker.pedestrian.0001"), ("heedless", "vehicle.audi.tt")],
)
def test_it_stops_for_what_another_client_put_in_its_lane_and_goes_on_when_that_is_gone(
    server, world, policy, blueprint
):
    start = ahead(longest_lane(world), 3)
    other_world = server.client().get_world()
    obstacle = spawn(other_world, blueprint, ahead(start, 30), height=1.2)
    vehicle = spawn(world, LINCOLN, start)
    world.tick()
    agent = carla_rl.PolicyAgent(vehicle, policy)
    agent.set_destination(ahead(start, 50))
    place = world.get_actor(obstacle.id).get_location()

    distances = []

    drive(world, vehicle, agent, 12, lambda: distances.append(vehicle.get_location().distance_2d(place)))

    room = min(distances) - vehicle.bounding_box.extent.x - obstacle.bounding_box.extent.x
    if policy == "heedless":
        assert room < 0.3
        return
    assert 0.5 < room < 15
    assert vehicle.get_velocity().length() < 0.3
    obstacle.destroy()
    drive(world, vehicle, agent, 15)
    assert agent.done()


def test_it_changes_nothing_in_the_world(world, start):
    vehicle = spawn(world, LINCOLN, start)
    world.tick()

    def everything():
        lights = world.get_actors().filter("traffic.traffic_light*")
        actors = sorted(actor.id for actor in world.get_actors())
        return str(world.get_settings()), str(world.get_weather()), actors, [light.is_frozen() for light in lights]

    before = everything()
    frame = world.get_snapshot().frame
    agent = carla_rl.PolicyAgent(vehicle, "Town")
    agent.set_destination(ahead(start, 50))
    assert agent.run_step().throttle > 0

    assert world.tick() == frame + 1
    assert everything() == before
    assert vehicle.get_control().throttle == 0


def test_it_sees_each_kind_of_actor_in_a_slot_of_its_own_but_none_that_is_parked_underground(world, start):
    kinds = {
        "vehicle.bh.crossbike": BodyKind.BICYCLE,
        "vehicle.ford.ambulance": BodyKind.EMERGENCY,
        "static.prop.constructioncone": BodyKind.STATIC,
        "static.prop.dirtdebris01": BodyKind.DEBRIS,
        "walker.pedestrian.0001": BodyKind.WALKER,
        "vehicle.audi.tt": BodyKind.VEHICLE,
    }
    vehicle = spawn(world, LINCOLN, start)
    *_, car = [spawn(world, name, ahead(start, 10 * place), 1.0) for place, name in enumerate(kinds, 1)]
    hidden = spawn(world, LINCOLN, ahead(start, 70))
    for actor in (car, hidden):
        actor.set_simulate_physics(False)
    hidden.set_location(start.transform.location + carla.Location(z=-50))
    world.tick()
    agent = carla_rl.PolicyAgent(vehicle)
    agent.set_destination(ahead(start, 50))
    agent.run_step()
    others = agent._pilot.core.state.scene.bodies[0, END_SLOT:]
    assert others["kind"][others["kind"] > 0].tolist() == list(kinds.values())

    # As the Traffic Manager moves a car without physics. It passes the walker, and keeps its slot.
    for step in range(1, 51):
        car.set_location(ahead(start, 60 - 0.25 * step).transform.location)
        world.tick()
        agent.run_step()
    assert others["kind"][others["kind"] > 0].tolist() == list(kinds.values())
    assert np.hypot(others["vx"][5], others["vy"][5]) == pytest.approx(5, abs=0.05)


def test_it_follows_a_dense_plan_from_its_middle_and_drives_to_one_that_begins_elsewhere(world, start):
    plan = [(ahead(start, metres), 4) for metres in range(1, 40, 2)]
    vehicle = spawn(world, LINCOLN, ahead(start, 15))
    world.tick()
    agent = carla_rl.PolicyAgent(vehicle)
    agent.set_global_plan(plan)
    drive(world, vehicle, agent, 10)
    assert agent.done()
    assert gap(vehicle, plan[-1][0]) < 2

    agent.set_global_plan([ahead(start, 55).transform, ahead(start, 65).transform.location])
    assert not agent.done()
    drive(world, vehicle, agent, 10)
    assert gap(vehicle, ahead(start, 65)) < 2


def test_it_is_done_where_it_stands_and_comes_round_to_what_is_just_behind_it(world, start):
    vehicle = spawn(world, LINCOLN, ahead(start, 20))
    world.tick()
    agent = carla_rl.PolicyAgent(vehicle)
    agent.set_destination(vehicle.get_location())
    assert agent.done()
    agent.set_destination(ahead(start, 14))
    agent.run_step()
    assert agent._pilot.core.state.frenet["goal"][0] > 150


def test_it_plans_again_for_a_vehicle_that_was_put_elsewhere(world, start):
    vehicle = spawn(world, LINCOLN, ahead(start, 60))
    world.tick()
    agent = carla_rl.PolicyAgent(vehicle)
    vehicle.set_transform(start.transform)  # which shows only after the next tick
    agent.set_destination(ahead(start, 30))
    world.tick()
    drive(world, vehicle, agent, 12)
    assert agent.done()
    assert gap(vehicle, ahead(start, 30)) < 2


def test_it_refuses_to_go_on_in_a_new_world(server, world, start):
    agent = carla_rl.PolicyAgent(spawn(world, LINCOLN, start))
    agent.set_destination(ahead(start, 50))
    world.tick()
    agent.run_step()
    server.client().reload_world()
    take_over(server)
    with pytest.raises(carla_rl.CarlaRLError, match="loaded a new world"):
        agent.run_step()


def test_a_camera_policy_gets_a_camera_of_its_own(world, start, tmp_path):
    vehicle = spawn(world, LINCOLN, start)
    agent = carla_rl.PolicyAgent(vehicle, untrained_policy(tmp_path, "Straight", obs="camera"))
    agent.set_destination(ahead(start, 50))
    drive(world, vehicle, agent, 0.5)
    (camera,) = world.get_actors().filter("sensor.*")
    assert camera.parent.id == vehicle.id
    assert agent._pilot.core.state.scene.images["front"].std() > 10
    agent.destroy()
    world.tick()
    assert not world.get_actors().filter("sensor.*")


def test_a_lidar_gives_a_whole_turn_at_the_scripts_tick_and_no_other(world, start, tmp_path):
    vehicle = spawn(world, LINCOLN, start)
    lidar = {"dropoff": 0, "points": 4000}
    path = untrained_policy(tmp_path, "Straight", obs=["depth", "lidar", "semantic"], lidar=lidar)
    world.apply_settings(carla.WorldSettings(synchronous_mode=True))
    with pytest.raises(carla_rl.CarlaRLError, match="Set fixed_delta_seconds before"):
        carla_rl.PolicyAgent(vehicle, path)

    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.04))
    agent = carla_rl.PolicyAgent(vehicle, path)
    agent.set_destination(ahead(start, 50))
    drive(world, vehicle, agent, 0.6)
    core = agent._pilot.core
    assert sorted(core.state.scene.readings) == ["depth", "lidar", "semantic"]
    from_server = core.observe()
    core.state.scene.readings = {}
    for name, simulated in core.observe().items():
        assert (from_server[name] != simulated).sum() <= 4, name

    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.02))
    with pytest.raises(carla_rl.CarlaRLError, match=r"lidar turns once in 0\.04 s"):
        drive(world, vehicle, agent, 0.2)
    agent.destroy()
    world.tick()
    assert not world.get_actors().filter("sensor.*")


def test_a_discrete_policy_applies_its_point_of_the_grid(world, start, tmp_path):
    policy = carla_rl.load_policy(untrained_policy(tmp_path, "Straight", obs="vector", actions="discrete"))
    policy._network.actor.logits[-1].bias[5 * 9 + 6] = 10
    vehicle = spawn(world, LINCOLN, start)
    agent = carla_rl.PolicyAgent(vehicle, policy)
    agent.set_destination(ahead(start, 50))
    world.tick()
    control = agent.run_step()
    assert (control.throttle, control.steer) == pytest.approx((0.5, 0.25), abs=0.01)


def test_mistakes_are_named(world, start, tmp_path):
    vehicle = spawn(world, LINCOLN, start)
    world.tick()
    agent = carla_rl.PolicyAgent(vehicle)
    plugin = tmp_path / "extra.py"
    plugin.write_text(
        "import carla_rl\n@carla_rl.register_observation(1)\ndef pilot_speed(at): return at.speed[:, None]"
    )
    with_code = untrained_policy(tmp_path, "Straight", plugins=[str(plugin)], extra_observations=["pilot_speed"])
    mistakes = {
        "Give a carla.Vehicle": lambda: carla_rl.PolicyAgent(world),
        "no such file": lambda: carla_rl.PolicyAgent(vehicle, "Twon"),
        "cannot drive with a int": lambda: carla_rl.PolicyAgent(vehicle, 3),
        "cannot follow a route": lambda: carla_rl.PolicyAgent(vehicle, "Park"),
        "trust_code=True": lambda: carla_rl.PolicyAgent(vehicle, with_code),
        "Call set_destination": agent.run_step,
        "is no place": lambda: agent.set_destination((1, 2, 3)),
        "from the nearest driving lane": lambda: agent.set_destination(carla.Location(9000, 0, 0)),
        "the plan is empty": lambda: agent.set_global_plan([]),
        "call set_destination": lambda: agent.set_global_plan(start),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(carla_rl.CarlaRLError, match=message):
            mistake()

    trusting = carla_rl.PolicyAgent(vehicle, with_code, trust_code=True)
    trusting.set_destination(ahead(start, 50))
    trusting.run_step()
    vehicle.destroy()
    world.tick()
    world.tick()
    with pytest.raises(carla_rl.CarlaRLError, match="no longer in the world"):
        trusting.run_step()
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.2, max_substeps=16))
    with pytest.raises(carla_rl.CarlaRLError, match=r"Set fixed_delta_seconds to 0\.1"):
        agent.set_destination(start)


@pytest.mark.slow
def test_the_example_arrives(lite):
    server = lite("--town", "Grid")
    command = [sys.executable, support.ROOT / "examples" / "policy_agent.py", "expert", str(server.port)]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=support.PATIENCE).stdout
    assert float(output.split()[1]) < 2
    support.assert_left_clean(server.port)
