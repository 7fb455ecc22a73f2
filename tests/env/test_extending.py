"""A kind of task and an observation each take one new file and one line of registration."""

import json

import gymnasium as gym
import numpy as np
import pytest
import support
from gymnasium.utils.env_checker import check_env

import carla_rl
from carla_rl import evaluate, train
from carla_rl.env.obs import OBSERVATIONS
from carla_rl.env.tasks import TASK_KINDS

SHORT_RUN = [*support.TINY, "--serial", "--steps", "500", "--sim", "builtin"]


@pytest.fixture
def stopping(monkeypatch, tmp_path):
    monkeypatch.setitem(TASK_KINDS, "stop_line", "toy_task:StoppingTask")
    path = tmp_path / "Stopping.toml"
    path.write_text('obs = "vector"\ntarget_speed = 10\nmax_steps = 150\n[stop_line]\ndistance = 30\n')
    return path


@pytest.fixture
def waypoints(monkeypatch):
    monkeypatch.setitem(OBSERVATIONS, "waypoints", "toy_observation:WaypointObservation")


def scores(capsys, *arguments):
    capsys.readouterr()
    evaluate.main([*map(str, arguments), "--sim", "builtin", "--episodes", "5", "--json"])
    return json.loads(capsys.readouterr().out)


def test_a_new_kind_decides_the_settings_observation_reward_and_ending(stopping):
    env = gym.make("CarlaRL/Straight-v0", task=stopping, mode="eval", stop_line={"distance": 35})
    check_env(env.unwrapped, skip_render_check=True)
    observations, rewards, infos = support.drive(env, carla_rl.Expert(env), seed=0)
    assert observations[0][-1] == pytest.approx(35 / 25)
    assert np.hypot(infos[-1]["x"] - infos[0]["x"], infos[-1]["y"] - infos[0]["y"]) == pytest.approx(35, abs=2)
    assert (sum(rewards), infos[-1]["is_success"], infos[-1]["terminated"]) == (1, True, True)

    with pytest.raises(carla_rl.CarlaRLError, match=r"Did you mean 'stop_line\.distance'"):
        gym.make("CarlaRL/Straight-v0", task=stopping, stop_line={"distanse": 35})
    with pytest.raises(carla_rl.CarlaRLError, match="cannot have its own 'traffic'"):
        gym.make("CarlaRL/Straight-v0", task=stopping, traffic={"vehicles": 3})


def test_a_new_kind_is_scored_recorded_trained_and_resumed(stopping, tmp_path, capsys):
    assert scores(capsys, "expert", "--task", stopping, "--videos", 1, "--out", tmp_path)["success_rate"] == 1
    assert len(list(tmp_path.glob("*success.mp4"))) == 1
    assert scores(capsys, "heedless", "--task", stopping)["endings"] == {"off_route": 5}

    run = tmp_path / "run"
    assert train.main([*SHORT_RUN, "--task", str(stopping), "--out", str(run)]) == 0
    assert train.main(["--resume", str(run), "--steps", "600"]) == 0
    assert carla_rl.load_policy(run).task["stop_line"] == {"distance": 30, "tolerance": 2}
    assert list(scores(capsys, run)["reward_terms"]) == ["stopped"]


def test_a_new_observation_is_observed_trained_on_and_recorded(waypoints, tmp_path, capsys):
    env = gym.make("CarlaRL/Straight-v0", obs="waypoints", mode="eval", spawn={"max_offset": 0, "max_heading": 0})
    check_env(env.unwrapped, skip_render_check=True)
    observation, _ = env.reset(seed=0)
    np.testing.assert_allclose(observation["waypoints"], [[5, 0], [10, 0], [20, 0]], atol=0.3)

    run = tmp_path / "run"
    assert train.main([*SHORT_RUN, "--obs", "waypoints", "--out", str(run)]) == 0
    assert carla_rl.load_policy(run)(observation).shape == (2,)
    assert scores(capsys, run, "--videos", 1)["episodes"] == 5
    assert len(list(run.glob("videos/test-*.mp4"))) == 1


def test_neither_is_known_without_its_line():
    with pytest.raises(carla_rl.CarlaRLError, match="unknown obs 'waypoints'"):
        gym.make("CarlaRL/Straight-v0", obs="waypoints")
    with pytest.raises(carla_rl.CarlaRLError, match="unknown setting 'stop_line'"):
        gym.make("CarlaRL/Straight-v0", stop_line={})
