"""Other cars, walkers and signals, on the built-in simulator."""

import gymnasium as gym
import numpy as np
import pytest
import support
import xodr
from gymnasium.utils.env_checker import data_equivalence

from benchmarks.traffic import TrafficOnlyWorld, measure_traffic
from carla_rl import CarlaRLError, Expert
from carla_rl.env.config.task import CHANNELS
from carla_rl.env.expert import TrafficBlindExpert
from carla_rl.roads import catalog
from carla_rl.sim import vehicle
from carla_rl.sim.scene import BodyKind, Light
from carla_rl.sim.traffic import car_following, rules
from carla_rl.sim.traffic.config import TrafficConfig
from carla_rl.sim.traffic.lights import LightCycle

FAULTS = ("car_collisions", "walker_collisions", "signals_run", "jams")


def shows(observation, channel):
    return observation["bev"][CHANNELS.index(channel)].any()


@pytest.mark.parametrize("town", ["Grid", "Ring", "Roundabout", "Village", "Town10HD"])
def test_traffic_flows_without_collisions_or_jams(town, real_map):
    name_or_path = real_map(town) if "Town" in town else town
    result = measure_traffic(name_or_path, TrafficConfig(vehicles=50, walkers=100, signals=True), 300)
    assert [result[fault] for fault in FAULTS] == [0] * 4
    assert result["cars"] == 50
    assert result["km"] > 50 * 300 * 1.5 / 1000


def test_the_benchmark_counts_collisions_and_jams(monkeypatch):
    settings = TrafficConfig(density="dense", signals=True, crossing_every=20)
    with monkeypatch.context() as patch:
        patch.setattr(car_following, "limit_speeds", lambda worlds, bodies, cars, *_: cars["limit"].fill(np.inf))
        patch.setattr(rules, "obey", lambda *_: None)
        unguarded = measure_traffic("Grid", settings, 90)
    assert min(unguarded["car_collisions"], unguarded["walker_collisions"]) > 0
    monkeypatch.setattr(LightCycle, "states", lambda self, clock: np.zeros_like(self._states))
    assert measure_traffic("Grid", TrafficConfig(vehicles=10, signals=True), 300)["jammed_at_end"] == 10


def test_drivers_differ_in_speed_and_gap_and_queue_behind_the_ego():
    env = gym.make(
        "CarlaRL/Lane-v0", obs="vector", traffic={"vehicles": 60}, max_steps=900, endings={"blocked_seconds": 99}
    )
    infos = support.drive(env, lambda _: (-1, 0), 1)[2]
    core = env.unwrapped.core
    cars = core.traffic.cars[0, 1:]
    bodies = core.state.scene.bodies[0, 1:]
    waiting = cars["speed"] < 0.1
    assert infos[-1]["ending"] == "time_limit"
    assert waiting.sum() >= 3
    assert np.hypot(bodies["x"] - infos[-1]["x"], bodies["y"] - infos[-1]["y"])[waiting].min() < 9
    assert np.ptp(cars["clearance"][waiting]) > 0.3
    assert np.ptp(cars["speed"][cars["clearance"] > 40]) > 1


def test_walkers_keep_to_the_sidewalks_unless_they_cross():
    for every, crossing in ((1e9, False), (20, True)):
        world = TrafficOnlyWorld("Grid", TrafficConfig(walkers=40, crossing_every=every), 0)
        town = world.simulator.town
        walkers = world.scene.bodies[0, 1:]
        nearest = []
        lanes = np.concatenate([town.centre_line(lane) for lane in town.driving_lanes])
        start = walkers.copy()
        for step in range(300):
            world.step()
            if step % 10 == 0:
                away = np.hypot(walkers["x"][:, None] - lanes["x"], walkers["y"][:, None] - lanes["y"])
                nearest.append((away - lanes["width"] / 2).min())
        assert (min(nearest) < 0) == crossing
        assert max(nearest) < 4
        assert np.median(np.hypot(walkers["x"] - start["x"], walkers["y"] - start["y"])) > 10


@pytest.mark.parametrize("controllers", [True, False])
def test_lights_take_turns_with_or_without_controllers(controllers, tmp_path):
    pytest.importorskip("carla")
    town = catalog.load("Grid")
    if not controllers:
        text = (support.ROOT / "envs" / "towns" / "Grid.xodr").read_text()
        (tmp_path / "bare.xodr").write_text(text.replace("<controller", "<unused").replace("</controller", "</unused"))
        town = catalog.load(tmp_path / "bare.xodr")
    lines = town.stop_lines
    states = LightCycle(town, 1200, 10).states(np.arange(1200) / 10)
    assert len(set(lines["group"])) == 8
    assert all(set(column) == {Light.RED, Light.YELLOW, Light.GREEN} for column in states.T)
    together = (states != Light.RED).T.astype(int) @ (states != Light.RED) > 0
    same_junction = lines["group"][:, None] == lines["group"]
    facing = np.cos(lines["yaw"][:, None] - lines["yaw"])
    assert not together[same_junction & (np.abs(facing) < 0.5)].any()
    assert (together[same_junction & (facing < -0.9)] != controllers).all()  # Grid's give each arm its own turn


def test_waiting_at_a_red_light_is_not_blocked_and_running_it_ends_the_episode():
    env = gym.make("CarlaRL/Navigate-v0", town="Grid", mode="eval")
    observations, _, infos = support.drive(env, Expert(env), 0)
    standing = [step for step, info in enumerate(infos) if step > 50 and info["speed"] < 0.1]
    assert len(standing) > 50
    assert infos[-1]["is_success"]
    assert shows(observations[standing[0]], "red") or shows(observations[standing[0]], "yellow")
    assert infos[standing[0]]["target_speed"] < 0.5
    assert {float(each["state"][7]) for each in observations} == {float(np.float32(0.8))}
    last = support.drive(env, TrafficBlindExpert(env), 0)[2][-1]
    assert (last["ending"], last["terminated"], last["reward_terms"]["failure"]) == ("red_light", True, -10)
    assert support.drive(env, lambda _: (-1, 0), 0)[2][-1]["ending"] == "blocked"


def test_a_stop_sign_is_drawn_obeyed_and_scored(tmp_path):
    pytest.importorskip("carla")
    path = xodr.write(tmp_path, xodr.road(length=400, signals=xodr.stop_sign(200)))
    route = [{"town": "map", "start": (100, 1.75, 0), "goal": (300, 1.75, 0)}]
    env = gym.make("CarlaRL/Navigate-v0", town=path, listed_routes=route, mode="eval")
    observations, _, infos = support.drive(env, Expert(env), 0)
    halt = next(step for step, info in enumerate(infos) if info["x"] > 150 and info["speed"] < 0.1)
    assert 192 < infos[halt]["x"] < 197.6
    assert [shows(observations[halt + shift], colour) for shift in (-5, 5) for colour in ("red", "green")] == [
        1,
        0,
        0,
        1,
    ]
    assert infos[-1]["is_success"]
    assert support.drive(env, TrafficBlindExpert(env), 0)[2][-1]["ending"] == "red_light"

    others = measure_traffic(path, TrafficConfig(vehicles=6, signals=True), 200)
    assert [others[fault] for fault in FAULTS] == [0] * 4
    assert others["km"] > 5  # so they came back from the dead ends
    listed = 'task.listed_routes=[{town="map", start=[100,1.75,0], goal=[300,1.75,0]}]'
    result = support.scores("heedless", "--task", "Navigate", "--town", path, "--set", listed, "--episodes", 2)
    assert (result["infractions"]["stop_sign"], result["driving_score"]) == (2, pytest.approx(100 / 1.25))


def test_the_leader_brakes_to_a_stop_and_is_seen():
    env = gym.make("CarlaRL/Follow-v0", mode="eval")
    for seed in range(3):
        observations, _, infos = support.drive(env, Expert(env), seed)
        slowest = min(range(30, len(infos)), key=lambda step: infos[step]["speed"])
        assert infos[slowest]["speed"] < 1
        assert shows(observations[slowest], "vehicles")
        assert infos[-1]["is_success"]


@pytest.mark.parametrize(
    ("task", "max_success_rate"),
    [("Follow", 0.2), ("Junction", 0.7), ("Roundabout", 0.95), ("Navigate", 0.4), ("Town", 0.4)],
)
@pytest.mark.slow
def test_the_expert_gets_through_where_a_driver_that_ignores_hazards_does_not(task, max_success_rate):
    town = {"Follow": "Ring", "Roundabout": "Roundabout"}.get(task, "Grid")
    assert support.expert_scores(task, town, 20)["success_rate"] == 1
    assert support.expert_scores(task, town, 40, driver=TrafficBlindExpert)["success_rate"] <= max_success_rate


def driver_at_speed(target_speed):
    """Steers like the expert, at the speed that `target_speed` gives for the environment's state."""

    def make_driver(env):
        expert = Expert(env)
        state = env.unwrapped.core.state

        def drive(_):
            speed = state.frenet["speed"]
            actions = expert()
            target = target_speed(state)
            pedal = vehicle.pedal_to_follow((target - speed) / 0.3, speed, target, np.zeros_like(speed))
            actions[:, 0] = pedal.clip(-1, 1)
            return actions

        return drive

    return make_driver


@pytest.mark.parametrize(("task", "town"), [("Junction", "Grid"), ("Roundabout", "Roundabout")])
def test_creeping_through_blindly_is_no_success(task, town):
    creeping = driver_at_speed(lambda state: np.full(len(state.frenet), 2.0))
    assert support.expert_scores(task, town, 30, driver=creeping)["success_rate"] < 0.2


def test_keeping_a_long_gap_is_no_failure():
    careful = driver_at_speed(lambda state: ((state.clearance - 4) / 2).clip(0, 10))
    assert support.expert_scores("Follow", "Ring", 30, driver=careful)["success_rate"] == 1


def test_an_ego_that_waits_before_a_junction_holds_nobody_up():
    envs = gym.make_vec("CarlaRL/Junction-v0", 30, mode="eval", obs="vector", endings={"blocked_seconds": 99})
    envs.reset(seed=0)
    driver = driver_at_speed(lambda state: 4.0 * (state.frenet["s"] < 28))(envs)
    waits = []
    for _ in range(350):
        envs.step(driver(None))
        waits.append(envs.unwrapped.core.traffic.cars["wait_time"][:, 1:].max())
    assert max(waits) < 25
    assert (np.array(waits[-50:]) < 10).all()


def test_a_stuck_car_respawns():
    world = TrafficOnlyWorld("Ring", TrafficConfig(vehicles=3), 0)
    stuck_body = world.scene.bodies[0, 1].copy()
    for _ in range(152):
        world.simulator.motions["speed"][0, 1] = 0
        world.simulator.scene.bodies[0, 1] = stuck_body
        world.scene.bodies["vx"][0, 1] = world.scene.bodies["vy"][0, 1] = 0
        world.model.update(world.scene)
        changes = world.model.respawn(world.scene)
        if changes:
            break
    assert [slot for _, slot, start in changes if start["kind"]] == [1]


def test_a_world_with_traffic_is_seeded_and_the_same_alone_or_in_a_batch():
    options = {"max_steps": 40, "traffic": {"vehicles": 80, "walkers": 60}}
    native = gym.make_vec("CarlaRL/Town-v0", 3, **options)
    separate = gym.make_vec("CarlaRL/Town-v0", 3, "sync", **options)
    native.reset(seed=9)
    native.step(np.ones((3, 2)))
    assert data_equivalence(native.reset(seed=3)[0], separate.reset(seed=3)[0], exact=True)
    expert = Expert(native)
    channels = np.zeros(len(CHANNELS), bool)
    for _ in range(130):
        actions = expert()
        batched = native.step(actions)
        separately = separate.step(actions)
        assert data_equivalence(batched, separately, exact=True)
        channels |= batched[0]["bev"].any((0, 2, 3))
    assert channels[:7].all()


def test_densities_are_nocrashs_and_the_manager_needs_a_server():
    for density, counts in (("empty", (1, 0)), ("regular", (21, 50)), ("dense", (101, 250))):
        env = gym.make("CarlaRL/Town-v0", traffic={"density": density})
        env.reset(seed=0)
        kinds = env.unwrapped.core.state.scene.bodies["kind"]
        assert ((kinds == BodyKind.VEHICLE).sum(), (kinds == BodyKind.WALKER).sum()) == counts
    with pytest.raises(CarlaRLError, match="Traffic Manager needs a server"):
        gym.make("CarlaRL/Town-v0", traffic={"driver": "manager"})
