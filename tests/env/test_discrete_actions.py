"""`actions="discrete"`: a grid over pedal and steering."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import carla_rl
from carla_rl import CarlaRLError
from carla_rl.env.config.files import load_task
from carla_rl.env.registration import shipped_tasks
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.metrics import summarise
from carla_rl.evaluation.scripted import SCRIPTED_DRIVERS
from carla_rl.runs.seeds import SeedSet

# As the manual gives them. Stored policies depend on these.
PEDALS = (-1, -0.5, -0.2, 0, 0.25, 0.5, 1)
STEERS = (-1, -0.55, -0.25, -0.08, 0, 0.08, 0.25, 0.55, 1)


def make(**options):
    return gym.make("CarlaRL/Straight-v1", obs="vector", actions="discrete", **options)


def test_each_action_is_its_point_of_the_grid():
    discrete = gym.make_vec("CarlaRL/Straight-v1", 63, obs="vector", actions="discrete")
    continuous = gym.make_vec("CarlaRL/Straight-v1", 63, obs="vector")
    assert discrete.single_action_space == gym.spaces.Discrete(63)
    discrete.reset(seed=0)
    continuous.reset(seed=0)
    found = discrete.step(np.arange(63))
    expected = continuous.step(np.array([(PEDALS[i // 9], STEERS[i % 9]) for i in range(63)]))
    assert (found[0] == expected[0]).all()
    assert (found[1] == expected[1]).all()


def test_it_passes_the_checker_and_takes_any_kind_of_whole_number():
    env = make()
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    for action in (49, np.int32(49), np.array(49), 49.0, carla_rl.Expert(env)()):
        env.step(action)
    assert carla_rl.Expert(env)() in env.action_space


@pytest.mark.parametrize("action", [-1, 63, 1.5, np.nan, None, "left", True, [0.5, 0.0]])
def test_another_action_is_refused(action):
    env = make()
    env.reset(seed=0)
    with pytest.raises(CarlaRLError, match="a whole number from 0 to 62"):
        env.step(action)


def test_several_cars_take_one_number_each():
    pytest.importorskip("pettingzoo")
    env = carla_rl.parallel_env("Crossing", actions="discrete")
    expert = carla_rl.Expert(env)
    env.reset(seed=0)
    with pytest.raises(CarlaRLError, match="a whole number from 0 to 62 for each of car_0"):
        env.step({"car_0": 3})
    while env.agents:
        actions = expert()
        assert all(action in env.action_space(agent) for agent, action in actions.items())
        *_, infos = env.step(actions)
    assert all(info["is_success"] for info in infos.values())


def test_scripted_drivers_choose_from_the_grid():
    env = gym.make_vec("CarlaRL/Straight-v1", 2, obs="vector", actions="discrete")
    observation, _ = env.reset(seed=0)
    actions = {name: driver.make(env)(observation) for name, driver in SCRIPTED_DRIVERS.items()}
    assert all(each in env.action_space for each in actions.values())
    assert (actions["standing"] // 9 == 0).all()
    assert (actions["full-throttle"] // 9 == 6).all()


def test_a_stored_task_names_only_discrete_actions():
    assert "actions" not in load_task("Straight").as_stored()
    stored = load_task("Straight", {"actions": "discrete"}).as_stored()
    assert gym.make("CarlaRL/Curve-v1", **stored).action_space == gym.spaces.Discrete(63)


@pytest.mark.parametrize(
    "task", [name if name == "Curve" else pytest.param(name, marks=pytest.mark.slow) for name in shipped_tasks()]
)
def test_the_expert_solves_the_task_on_the_grid(task):
    changes = {"actions": "discrete"} if task == "Park" else {"actions": "discrete", "obs": "vector"}
    with contextlib.closing(EvalEnvs(load_task(task, changes), None, 4, split="validation")) as envs:
        scores = summarise(envs.drive(carla_rl.Expert, SeedSet.VALIDATION.first(0)))
    assert (scores["success_rate"], scores["cost"]) == (1, 0)


@pytest.mark.slow
def test_dqn_of_stable_baselines3_trains_on_it():
    sb3 = pytest.importorskip("stable_baselines3")
    env = make()
    model = sb3.DQN("MlpPolicy", env, learning_starts=50, buffer_size=1000, seed=0, device="cpu").learn(200)
    observation, _ = env.reset(seed=0)
    action, _ = model.predict(observation)
    observation, *_ = env.step(action)
    assert observation[5:7] == pytest.approx([PEDALS[action // 9], STEERS[action % 9]])
