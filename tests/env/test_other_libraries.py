"""The environments behave as Gymnasium, Stable-Baselines3 and PettingZoo expect."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import support
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

import carla_rl
from carla_rl.env.registration import shipped_tasks

ROUTE_TASKS = [name for name in shipped_tasks() if name not in ("Park", "Crossing")]
LEGACY_PARAMS = [{"task_mode": "Straight"}, {"task_mode": "random", "town": "Grid", "lidar_bin": 0.5}]

pytestmark = pytest.mark.filterwarnings("ignore:carla-v0")


@pytest.mark.parametrize(
    ("task", "obs"), [*((task, obs) for task in ROUTE_TASKS for obs in ("bev", "vector", "camera")), ("Park", "goal")]
)
def test_both_checkers_pass_without_a_warning(task, obs):
    env = gym.make(f"CarlaRL/{task}-v{int(task == 'Drive')}", obs=obs)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        sb3_check(env)
        gymnasium_check(env.unwrapped, skip_render_check=True)


@pytest.mark.parametrize("params", LEGACY_PARAMS, ids=lambda params: params["task_mode"])
def test_sb3s_checker_passes_on_the_legacy_id(params):
    sb3_check(gym.make("carla-v0", params=params), warn=False)


def test_only_a_goal_conditioned_task_has_the_goal_methods():
    for method in ("compute_reward", "compute_terminated", "compute_truncated"):
        assert not hasattr(gym.make("CarlaRL/Straight-v0").unwrapped, method)
        assert hasattr(gym.make("CarlaRL/Straight-v0", task="Park").unwrapped, method)


@pytest.mark.parametrize("action", [(0.5, 0.0), (1.0, 1.0)], ids=["truncated", "terminated"])
def test_a_step_after_the_end_warns_until_the_next_reset(action):
    env = gym.make("CarlaRL/Straight-v0", max_steps=12, mode="eval", spawn={"max_heading": 0})
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            infos = support.drive(env, lambda _: action, seed=0)[2]
        assert infos[-1]["terminated"] == (action[1] > 0)
        with pytest.warns(UserWarning, match="after the episode had ended"):
            env.step(np.zeros(2, np.float32))


def test_step_and_render_need_a_reset_first():
    env = gym.make("CarlaRL/Straight-v0", render_mode="rgb_array")
    for call in (env.render, lambda: env.step(np.zeros(2))):
        with pytest.raises(gym.error.ResetNeeded):
            call()


def test_a_legacy_step_after_the_end_warns_too():
    env = carla_rl.legacy.make({"task_mode": "Straight", "max_time_episode": 1})
    env.reset()
    assert env.step([0, 0])[2]
    with pytest.warns(UserWarning, match="after the episode had ended"):
        env.step([0, 0])


def test_an_unknown_reset_option_is_named():
    envs = [gym.make("CarlaRL/Straight-v0"), gym.make_vec("CarlaRL/Straight-v0", 2)]
    envs += [gym.make("carla-v0", params=params) for params in LEGACY_PARAMS]
    for env in envs:
        with pytest.raises(carla_rl.CarlaRLError, match="unknown reset option 'town'"):
            env.reset(options={"town": "Ring"})
        env.reset(options={})
    with pytest.warns(UserWarning, match=r"'town'.* no effect"):
        carla_rl.parallel_env().reset(options={"town": "Ring"})
