import math
import warnings

import gymnasium as gym
import numpy as np
import pytest
import support
from gymnasium.utils.env_checker import check_env, data_equivalence

from carla_rl import CarlaRLError, Expert
from carla_rl.env.config.files import load_task
from carla_rl.env.simulation.simulated_core import SimulatedEnvCore
from carla_rl.roads import catalog
from carla_rl.runs.seeds import SeedSet
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.scene import BodyKind

TASKS = ["Straight", "Curve", "Long", "Lane"]
TOWN_TASKS = ["Follow", "Junction", "Roundabout", "Navigate", "Town"]
EVERY_STEP = {
    "x",
    "y",
    "yaw",
    "speed",
    "target_speed",
    "lateral_error",
    "heading_error",
    "progress",
    "cost",
    "reward_terms",
}


def straight(**options):
    return gym.make("CarlaRL/Straight-v0", mode="eval", **options)


@pytest.mark.parametrize("obs", ["bev", "vector"])
@pytest.mark.parametrize("task", TASKS + TOWN_TASKS)
def test_gymnasiums_checker_has_no_warning(task, obs):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env = gym.make(f"CarlaRL/{task}-v1", obs=obs, render_mode="rgb_array")
        check_env(env.unwrapped)
    env.reset(seed=0)
    assert env.render().std() > 10


@pytest.mark.parametrize(("obs", "policy"), [("bev", "MultiInputPolicy"), ("vector", "MlpPolicy")])
def test_stable_baselines_trains_on_it_unchanged(obs, policy):
    from stable_baselines3 import SAC

    model = SAC(policy, gym.make("CarlaRL/Straight-v0", obs=obs), buffer_size=200, batch_size=4, learning_starts=100)
    before = [parameter.detach().clone() for parameter in model.actor.mu.parameters()]
    model.learn(110)
    assert model.ep_success_buffer
    assert all(not after.equal(each) for after, each in zip(model.actor.mu.parameters(), before, strict=True))


@pytest.mark.parametrize("obs", ["bev", "vector"])
def test_the_native_vector_form_equals_separate_environments(obs):
    native = gym.make_vec("CarlaRL/Curve-v0", 5, obs=obs, max_steps=20)
    separate = gym.make_vec("CarlaRL/Curve-v0", 5, "sync", obs=obs, max_steps=20)
    assert type(native).__name__ == "DrivingVectorEnv"
    assert data_equivalence(native.reset(seed=3)[0], separate.reset(seed=3)[0], exact=True)
    rng = np.random.default_rng(0)
    endings = set()
    for _ in range(120):
        actions = rng.uniform(-1, 1, (5, 2)) * (1, 0.3)
        (*ours, info), (*theirs, their_info) = native.step(actions), separate.step(actions)
        assert data_equivalence(ours, theirs, exact=True)
        assert data_equivalence(info, their_info, exact=True)
        assert ours[0] in native.observation_space
        endings.update(info.get("ending", ()))
    assert endings >= {"off_route", "time_limit"}


def test_a_seed_repeats_exactly_whatever_came_before():
    env = gym.make("CarlaRL/Curve-v0")
    first, other, again = (support.drive(env, Expert(env), seed) for seed in (1, 2, 1))
    assert data_equivalence(first, again, exact=True)
    assert first[2][0] != other[2][0]


def test_info_holds_the_named_measurements():
    env = straight()
    _, rewards, infos = support.drive(env, Expert(env), 0)
    assert infos[0].keys() == EVERY_STEP
    assert infos[-1].keys() - {"terminated", "truncated"} == EVERY_STEP | {"is_success", "ending", "failure_reason"}
    assert infos[-1]["reward_terms"].keys() == {"speed", "lane", "heading", "smoothness", "infraction", "failure"}
    assert rewards == pytest.approx([sum(info["reward_terms"].values()) for info in infos[1:]])
    progress = [info["progress"] for info in infos]
    assert progress == sorted(progress)
    assert progress[0] == 0 < progress[-1] <= 1


def test_starts_cover_their_ranges_and_no_more():
    left = {}
    for mode in ("train", "eval"):
        envs = gym.make_vec("CarlaRL/Straight-v0", 2000, obs="vector", mode=mode)
        _, info = envs.reset(seed=0)
        for key, low, high in (
            ("lateral_error", -0.5, 0.5),
            ("heading_error", -math.radians(5), math.radians(5)),
            ("speed", 0, 15),
        ):
            assert low - 1e-3 < info[key].min() < low + 0.02 * high
            assert 0.98 * high < info[key].max() < high + 1e-3
        left[mode] = envs.core.state.frenet["goal"] - envs.core.state.frenet["s"]
    assert left["train"].min() < 10
    assert 149.99 < left["eval"].min() < 152


def test_positive_steer_goes_right_and_errors_are_positive_there():
    _, _, infos = support.drive(straight(spawn={"max_offset": 0, "max_heading": 0}), lambda _: (0.6, 0.2), 0)
    first = infos[0]
    last = infos[-1]
    assert last["heading_error"] > 0
    right = (last["y"] - first["y"]) * math.cos(first["yaw"]) - (last["x"] - first["x"]) * math.sin(first["yaw"])
    assert right == pytest.approx(last["lateral_error"], abs=0.01)
    assert (last["ending"], last["terminated"], last["truncated"], last["is_success"]) == (
        "off_route",
        True,
        False,
        False,
    )
    assert infos[-2]["lateral_error"] <= 1 < last["lateral_error"]


def paced(env, speed, wobble=0.0):
    """Steers like the expert at a speed of its own."""
    expert = Expert(env)
    rng = np.random.default_rng(0)
    return lambda observation: (0.45 + 0.5 * (speed - 10 * observation[0]), expert()[1] + wobble * rng.normal())


def test_the_goal_and_the_time_limit_truncate_and_need_70_percent_coverage():
    env = straight(obs="vector")
    for speed, success in ((12, True), (9, False)):
        last = support.drive(env, paced(env, speed), 0)[2][-1]
        assert (last["ending"], last["terminated"], last["truncated"], last["is_success"]) == (
            "time_limit",
            False,
            True,
            success,
        )
    env = gym.make("CarlaRL/Curve-v0", mode="eval")
    last = support.drive(env, Expert(env), 0)[2][-1]
    assert (last["ending"], last["terminated"], last["truncated"], last["progress"]) == ("goal", False, True, 1)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("discount", [1.0, 0.95])
def test_crashing_early_and_standing_still_return_less_than_mediocre_driving(task, discount):
    env = gym.make(f"CarlaRL/{task}-v0", mode="eval", obs="vector")
    for seed in range(5):
        returns = {}
        endings = {}
        drivers = {
            "mediocre": paced(env, 6, wobble=0.15),
            "crash": lambda _: (1, 1),
            "stand": lambda o: (-1, Expert(env)()[1]),
        }
        for name, driver in drivers.items():
            _, rewards, infos = support.drive(env, driver, seed)
            returns[name] = np.dot(rewards, discount ** np.arange(len(rewards)))
            endings[name] = infos[-1]["ending"]
        assert (endings["crash"], endings["stand"]) == ("off_route", "blocked")
        assert max(returns["crash"], returns["stand"]) < returns["mediocre"]


def with_obstacle(half_size, **changes):
    simulator = BuiltinSimulator(catalog.load("Ring"), worlds=1, extra_slots=1)
    obstacle = simulator.scene.bodies[0, 1]
    obstacle["kind"] = BodyKind.VEHICLE
    obstacle["half_length"] = half_size
    obstacle["half_width"] = half_size
    obstacle["x"] = 200
    obstacle["y"] = 1.75
    route = {"town": "Ring", "start": (100, 1.75, 0), "goal": (300, 1.75, 0)}
    return SimulatedEnvCore(load_task("Straight-v0", {"listed_routes": [route], **changes}).kind, simulator, "test")


def test_a_collision_fails_the_episode():
    core = with_obstacle(1.0, spawn={"max_heading": 0})
    core.reset(np.array([0]), [np.random.default_rng(0)])
    while not core.state.ending[0]:
        core.step(np.array([[0.7, 0.0]]))
    assert core.state.scene.collided[0]
    assert core.terms["failure"][0] == -10
    assert 200 - 1 - 2.45 < core.info()["x"][0] < 200


def test_taken_starts_are_retried_a_bounded_number_of_times():
    core = with_obstacle(75.0)
    for seed in range(10):
        core.reset(np.array([0]), [np.random.default_rng(seed)])
        assert core.info()["x"][0] < 125 - 2.4
    with pytest.raises(CarlaRLError, match="all 7 starts tried were taken"):
        with_obstacle(500.0, spawn={"max_tries": 7}).reset(np.array([0]), [np.random.default_rng(0)])


@pytest.mark.parametrize(
    ("task", "town"),
    [
        (task, town)
        for task in TASKS
        for town in ("Grid", "Ring", "Roundabout")
        if (task, town) != ("Straight", "Roundabout")
    ],
)
def test_the_expert_solves_every_task(task, town):
    result = support.expert_scores(task, town, 100)
    assert result["success_rate"] == 1
    assert result["speed_error"] < 0.1
    assert result["lateral_error"] < 0.05


def test_straight_cannot_be_passed_without_steering():
    env = straight(obs="vector")
    rng = np.random.default_rng(0)
    for driver in (lambda _: rng.uniform(-1, 1, 2), *(lambda _, pedal=pedal: (pedal, 0) for pedal in (0.45, 0.6, 1))):
        assert np.mean([support.drive(env, driver, seed)[2][-1]["is_success"] for seed in range(60)]) < 0.3


def test_the_three_sets_of_seeds_never_meet():
    firsts = sorted(each.first(seed, stream) for each in SeedSet for seed in (0, 1, 2**63 - 1) for stream in (0, 1))
    assert min(np.diff(np.array(firsts, object))) >= 2**32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs": "bve"}, "Did you mean 'bev'"),
        ({"target_sped": 3}, "Did you mean 'target_speed'"),
        ({"town": "Gird"}, "Did you mean 'Grid'"),
        ({"mode": "score"}, "Choose from: eval, test, train, validation"),
        ({"spawn": {"blueprint": "vehicle.tesla*"}}, "matches no car"),
        ({"server": "localhost"}, "Write HOST:PORT"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(CarlaRLError, match=message):
        gym.make("CarlaRL/Straight-v0", **options)


def test_bad_actions_are_refused_and_large_ones_clipped():
    env = straight().unwrapped
    env.reset(seed=0)
    for action, message in (([np.nan, 0], "NaN"), ([0, 0, 0], r"shape \(2,\)")):
        with pytest.raises(CarlaRLError, match=message):
            env.step(action)
    large = env.step([7, -7])
    env.reset(seed=0)
    assert data_equivalence(large, env.step([1, -1]), exact=True)
