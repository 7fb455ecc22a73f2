"""The originals' dictionaries, as they stand, and loops in their own forms."""

import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import support

import carla_rl
from carla_rl import CarlaRLError, Expert

MOON = {
    "obs_size": (160, 100), "dt": 0.025, "ego_vehicle_filter": "vehicle.lincoln*", "port": 2000,
    "task_mode": "Straight", "code_mode": "train", "max_time_episode": 100, "desired_speed": 15,
    "max_ego_spawn_times": 100,
}  # fmt: skip
CJY = {
    "number_of_vehicles": 100, "number_of_walkers": 0, "display_size": 256, "max_past_step": 1, "dt": 0.1,
    "discrete": False, "discrete_acc": [-3.0, 0.0, 3.0], "discrete_steer": [-0.2, 0.0, 0.2],
    "continuous_accel_range": [-3.0, 3.0], "continuous_steer_range": [-0.3, 0.3],
    "ego_vehicle_filter": "vehicle.lincoln*", "port": 2000, "town": "Town03", "task_mode": "random",
    "max_time_episode": 1000, "max_waypt": 12, "obs_range": 32, "lidar_bin": 0.125, "d_behind": 12,
    "out_lane_thres": 2.0, "desired_speed": 8, "max_ego_spawn_times": 200, "display_route": True, "pixor": False,
    "pixor_size": 64,
}  # fmt: skip
HERE = {"port": None, "town": "Grid"}

pytestmark = pytest.mark.filterwarnings("ignore:carla-v0")


def test_manutdmoons_dictionary_drives_town01_with_four_ticks_a_decision(lite, real_map):
    server = lite("--town", real_map("Town01"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env = gym.make("carla-v0", params=MOON | {"port": server.port})
    with env:
        seen, rewards, infos = support.drive(env, Expert(env), 0)
        assert all(map(env.observation_space.contains, seen))
        assert (seen[0]["camera"].shape, len(rewards), infos[-1]["truncated"]) == ((3, 100, 160), 100, True)
        assert 9 < np.mean(rewards) + 5 * 0.45**2 < 10.2
        world = server.client().get_world()
        assert world.get_settings().fixed_delta_seconds == 0.025
        starts = [env.reset()[1] for _ in range(12)]
        assert 15 < np.ptp([info["x"] for info in starts]) < 30
        assert [info["speed"] for info in starts] == pytest.approx([15] * 12, abs=0.2)
        frame = env.core.simulator._connection.world.get_snapshot().frame
        env.step(np.array([0.5, 0]))
        assert env.core.simulator._connection.world.get_snapshot().frame == frame + 4
    with gym.make("carla-v0", params=MOON | {"port": server.port, "code_mode": "test"}) as env:
        for _ in range(2):
            info = env.reset()[1]
            assert (info["x"], info["y"]) == pytest.approx((322.09, 129.5), abs=0.3)


def test_test_mode_cycles_longs_routes_and_every_task_mode_opens(real_map):
    def make(mode, town):
        return gym.make(
            "carla-v0",
            params=MOON | {"port": None, "town": str(real_map(town)), "task_mode": mode, "code_mode": "test"},
        )

    env = make("Long", "Town01")
    assert [env.reset()[1]["x"] for _ in range(5)] == pytest.approx([58.13, 48.13, 355, 350, 58.13], abs=0.5)
    assert make("One_curve", "Town01").reset()[1]["y"] == pytest.approx(285.39, abs=0.5)
    assert make("Lane", "Town05").reset()[1]["x"] == pytest.approx(58.07, abs=0.5)
    assert {round(make("Curve", "Town01").reset(seed=seed)[1]["x"]) for seed in range(6)} == {25, -2}


@pytest.mark.parametrize(("action", "ending"), [((-1, 0), "blocked"), ((1, 0), "too_fast"), ((0.5, 0.1), "off_route")])
def test_the_legacy_failures_pay_minus_500(action, ending):
    env = gym.make("carla-v0", params=MOON | HERE)
    _, rewards, infos = support.drive(env, lambda _: action, 0)
    assert (rewards[-1], infos[-1]["ending"], infos[-1]["terminated"]) == (-500, ending, True)


@pytest.mark.parametrize(
    ("branch", "shape"),
    [("image", (64, 160, 1)), ("vectorized_state", (12,)), ("master", (64, 160, 3)), ("turn-dev", (100, 160, 3))],
)
def test_a_four_value_loop_runs_on_each_branch(branch, shape):
    env = carla_rl.legacy.make(MOON | HERE | {"desired_speed": 8}, branch)
    env.seed(0)
    env.action_space.seed(0)
    (state, extra) = env.reset()
    done = False
    steps = 0
    while not done:
        state, reward, done, extra = env.step(env.action_space.sample())
        assert (state.shape, env.state_space.contains(state), type(reward)) == (shape, True, float)
        steps += 1
    assert steps <= 100
    if branch == "image":
        assert (extra.shape, env.action_space.high.tolist()) == ((7,), [2, 2])
    elif branch != "vectorized_state":
        assert (extra["direction"].shape, extra["direction"].sum(), extra["dist_to_dest"] > 0) == ((5, 1), 1, True)
    env.close()


def test_the_twelve_numbers_and_the_change_of_control():
    env = carla_rl.legacy.make(MOON | HERE, "vectorized_state")
    assert env.reset()[0] == pytest.approx([15] + [0] * 11, abs=1e-3)
    env.step([0.3, 0.01])
    state, reward, _, info = env.step([0.3, 0.01])
    assert state[7:9] == pytest.approx([6, 0.2])
    assert (info["lateral_error"] > 0, state[5] > 0) == (True, True)
    assert state[[4, 6]] == pytest.approx([np.degrees(info["heading_error"]) / 2, -10 * info["lateral_error"]])
    costs = (np.hypot(*state[:2]) - 15) ** 2 / 5, 100 * info["heading_error"] ** 2, 5 * 0.3604, state[6] ** 2 / 10
    assert reward == pytest.approx(10 - sum(costs), abs=1e-3)
    assert env.step([2, -2])[0][7:9].tolist() == [10, -10]


def test_master_pays_for_the_goal_and_announces_a_turn():
    env = carla_rl.legacy.make(
        MOON
        | HERE
        | {"task_mode": "Long", "code_mode": "test", "desired_speed": 5, "max_time_episode": 2000, "obs_size": 16},
        "turn-dev",
    )
    expert = Expert(env._env)
    done = False
    told = set()
    env.reset()
    while not done:
        _, reward, done, info = env.step(expert())
        told.add(int(info["direction"].argmax()))
    assert (reward > 290, info["dist_to_dest"] < 2.1, info["direction"][0, 0]) == (True, True, 1)
    assert told & {2, 3}


@pytest.mark.parametrize("mode", ["random", "roundabout"])
def test_gym_carlas_dictionary_drives_town03_on_a_server(mode, lite, real_map):
    server = lite("--town", real_map("Town03"))
    with pytest.warns(UserWarning, match="carla-v0") as caught:
        env = gym.make("carla-v0", params=CJY | {"port": server.port, "task_mode": mode, "number_of_walkers": 10})
    assert {str(each.message).split("'")[1] for each in caught} == {"display_size", "pixor_size"}
    with env:
        seen, info = env.reset(seed=0)
        if mode == "roundabout":
            assert (info["x"], info["y"]) == (pytest.approx(52.1, abs=5.5), pytest.approx(-4.2, abs=1))
        for _ in range(10):
            seen, reward, *_, info = env.step([3.0, 0.0])
        world = server.client().get_world()
        while not world.get_actors():  # a new client knows of no actor before its first tick
            world.tick()
        kinds = [actor.type_id.split(".")[0] for actor in world.get_actors()]
    assert (kinds.count("vehicle"), kinds.count("walker")) == (101, 10)
    assert env.observation_space.contains(seen)
    assert seen["birdeye"].shape == (256, 256, 3)
    assert (seen["birdeye"][160, 128].tolist(), seen["birdeye"][130, 128].tolist()) == ([255, 0, 0], [0, 0, 255])
    assert 500 < (seen["lidar"][:, :, 0] == 255).sum() < 5600 * 0.55
    assert (len(info["waypoints"]), reward) == (12, pytest.approx(info["speed"] - 0.1))
    assert seen["state"][2] > 4


def test_gym_carlas_lidar_picture_has_the_ground_in_red_a_car_in_green_and_the_route_in_blue():
    env = gym.make("carla-v0", params={"task_mode": "random", "town": "Ring", "number_of_vehicles": 1}).unwrapped
    env.reset(seed=0)
    ego, other = env.core.state.scene.bodies[0, :2]
    env.core.state.scene.bodies[0, 1] = ego
    other["x"] += 10 * np.cos(ego["yaw"])
    other["y"] += 10 * np.sin(ego["yaw"])
    ground, above, route = env._observation()["lidar"].transpose(2, 0, 1)
    rows, columns = np.nonzero(above)
    # A metre is 8 pixels, and the ego's centre is in row 160 and column 128. The car's rear is 7.55 m ahead.
    assert (rows.max(), np.abs(columns - 127.5).max() < 8) == (99, True)
    assert not ground[:90, 124:132].any()  # its shadow
    assert min(np.count_nonzero(ground[:128]), np.count_nonzero(ground[200:])) > 100
    assert route[130, 128] == 255


def test_gym_carlas_actions_and_four_values():
    def after(action, **changes):
        env = carla_rl.legacy.make(
            CJY | HERE | {"number_of_vehicles": 0, "lidar_bin": 1, "max_time_episode": 8} | changes
        )
        env.seed(0)
        assert set(env.reset()) == {"camera", "lidar", "birdeye", "state"}
        results = [env.step(action) for _ in range(8)]
        assert [done for _, _, done, _ in results] == [False] * 7 + [True]
        return results[-1][0]["state"]

    left = after([3.0, 0.2])
    assert np.array_equal(left, after(8, discrete=True))
    assert left[0] > 0 > left[1]
    assert after([1.5, 0.0])[2] < after([3.0, 0.0])[2] == after([9.0, 0.0])[2]
    with pytest.raises(CarlaRLError, match="not in the action space"):
        after(9, discrete=True)


@pytest.mark.parametrize(
    ("params", "named"),
    [
        (CJY | {"pixor": True}, "'pixor' cannot be honoured"),
        (CJY | {"dt": 0.05}, "'dt' cannot be honoured"),
        (MOON | {"dt": 0.03}, "dt: a decision takes"),
        (MOON | {"agent_id": 1}, "'agent_id' cannot be honoured"),
        (MOON | {"desierd_speed": 1}, "Did you mean 'desired_speed'"),
        (MOON | {"task_mode": "Strait"}, "Did you mean 'Straight'"),
        (MOON | {"obs_size": (0, 0)}, "obs_size"),
        (None, "needs a dictionary"),
    ],
)
def test_what_cannot_be_honoured_is_named(params, named):
    with pytest.raises(CarlaRLError, match=named):
        gym.make("carla-v0", params=params and params | HERE)


def test_gym_026_makes_the_same_environments():
    pytest.importorskip("gym")
    program = f"""
import gym, gymnasium, numpy as np
for name, options in (("carla-v0", {{"params": {MOON | HERE}}}), ("CarlaRL/Curve-v0", {{}})):
    old, new = gym.make(name, **options), gymnasium.make(name, **options)
    old.reset(seed=0), new.reset(seed=0)
    (seen, *rest), (same, *others) = old.step([0.5, 0]), new.step([0.5, 0])
    assert isinstance(old.observation_space, gym.spaces.Dict) and old.observation_space.contains(seen)
    assert old.state_space.shape == getattr(new.unwrapped, "state_space", new.observation_space).shape
    assert rest == others and all(np.array_equal(seen[key], same[key]) for key in same)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=support.PATIENCE)


@pytest.mark.parametrize(("extra", "shape", "high"), [({}, (64, 160, 1), 1), ({"obs": "vector"}, (12,), 50)])
def test_state_space_is_the_originals_box(extra, shape, high):
    space = gym.make("carla-v0", params=MOON | HERE | extra).state_space
    assert (type(space), space.shape, space.high.max()) == (gym.spaces.Box, shape, high)


def test_a_trainer_reads_the_spaces_and_then_forks_an_actor_onto_the_same_port(lite):
    program = f"""
import multiprocessing, gymnasium, carla_rl
params = {MOON | {"port": lite().port}}
def actor():
    carla_rl.legacy.make(params).reset()
probes = [gymnasium.make("carla-v0", params=params), carla_rl.legacy.make(params)]
assert [probe.state_space.shape for probe in probes] == [(64, 160, 1)] * 2
child = multiprocessing.get_context("fork").Process(target=actor)
child.start()
child.join()
assert child.exitcode == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=support.PATIENCE)
