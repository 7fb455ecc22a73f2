"""Training on a Discrete space."""

import numpy as np
import pytest
from in_process import output_of, scores
from support import settings

import carla_rl
from carla_rl import CarlaRLError, evaluate, export, train

SMALL = [
    *("--algo", "ppo", "--serial", "--device", "cpu"),
    *settings(agent__network__width=32, agent__batch_size=32, agent__ppo__rollout_steps=128, eval__episodes=2),
    *settings(eval__videos=0, eval__final_videos=0),
]


@pytest.mark.parametrize("arguments", ["--env CartPole-v1", "--task Crossing --algo maddpg --actions discrete"])
def test_an_algorithm_that_needs_a_box_says_which_can_take_the_space(arguments, tmp_path):
    with pytest.raises(CarlaRLError, match=r"needs continuous actions, .* discrete ones\. Use --algo ppo or "):
        output_of(train, *arguments.split(), "--out", tmp_path / "run")


@pytest.mark.slow
def test_ppo_learns_a_space_that_starts_below_zero_resumes_and_is_exported(tmp_path):
    run = tmp_path / "run"
    output_of(train, "--env", "cost_toys:Pick-v0", *SMALL, *settings(agent__gamma=0), "--steps", 700, "--out", run)
    output_of(train, "--resume", run, "--steps", 1400, "--trust-code")
    assert scores(run, "--episodes", 5, "--trust-code")["return_mean"] == 10

    onnxruntime = pytest.importorskip("onnxruntime")
    output_of(export, run, "--onnx", tmp_path / "policy.onnx")
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(
        None, {"observation": np.eye(3, dtype="f4")}
    )
    assert actions.dtype == np.int64
    assert actions.tolist() == [-5, -4, -3]


@pytest.mark.slow
def test_a_discrete_driving_policy_brings_its_actions_to_any_task_and_is_filmed(tmp_path):
    run = tmp_path / "run"
    task = ["--task", "Straight", "--obs", "vector", "--sim", "builtin", *settings(task__actions="discrete")]
    output_of(train, *task, *SMALL, *settings(task__max_steps=10), "--steps", 300, "--out", run)
    assert carla_rl.load_policy(run).task["actions"] == "discrete"
    assert scores(run, "--task", "Curve", "--sim", "builtin", "--episodes", 2)["task"] == "Curve"
    output_of(evaluate, run, "--sim", "builtin", "--episodes", 1, "--videos", 1, "--out", tmp_path / "test")
    assert list((tmp_path / "test").rglob("*.mp4"))
    with pytest.raises(CarlaRLError, match="does not fit"):
        scores(run, *settings(task__actions="continuous"))
    assert scores("random", *task, "--episodes", 2)["success_rate"] == 0
