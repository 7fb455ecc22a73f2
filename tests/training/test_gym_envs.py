"""Training on any Gymnasium environment, with --env."""

import json
import os

import av
import gymnasium as gym
import in_process
import numpy as np
import pytest
import support
import toys  # noqa: F401 (registers them)
from support import settings

import carla_rl
from carla_rl import CarlaRLError, evaluate, train
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.env.config.external_env import ExternalEnvConfig
from carla_rl.runs.metrics import read_rows

QUICK = settings(
    agent__gamma=0, agent__batch_size=32, agent__learning_rate=3e-3, agent__network__width=32, eval__videos=0
)


@pytest.mark.parametrize(("kind", "algo"), [("flat", "td3"), ("image", "sac"), ("dict", "dsac")])
@pytest.mark.slow
def test_any_spaces_are_learned_and_recorded(kind, algo, tmp_path, capsys):
    arguments = ["--env", "Aim-v0", "--algo", algo, "--serial", "--steps", "2000", "--out", str(tmp_path / "run")]
    train.main([*arguments, *QUICK, *settings(env__options__kind=kind, eval__final_videos=1)])
    capsys.readouterr()
    evaluate.main([str(tmp_path / "run"), "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["simulator"], result["endings"], result["speed_error"]) == ("gymnasium", {"truncated": 100}, None)
    assert result["return_mean"] > -0.8  # the middle action gets -2
    assert result["success_rate"] > 0.9

    env = gym.make("Aim-v0", kind=kind)
    policy = carla_rl.load_policy(tmp_path / "run")
    assert policy(env.reset(seed=0)[0]) in env.action_space
    with av.open(str(next((tmp_path / "run" / "videos").glob("best-*.mp4")))) as container:
        assert (container.streams.video[0].frames, container.streams.video[0].average_rate) == (11, 5)


@pytest.mark.slow
def test_pendulum_runs_on_actor_processes_with_snapshots_videos_and_a_target(trainer):
    changes = settings(eval__every=600, eval__episodes=2, eval__final_videos=1, eval__videos=0)
    changes += settings(eval__stop_at_return=-2000, checkpoint__snapshot_every=500, collect__warmup=100)
    run = trainer("--env", "Pendulum-v1", "--algo", "ddpg", "--actors", 2, "--steps", "1e7", *changes)
    assert "at the target score" in run.ends_with(0)
    assert (run.record["status"], run.record["simulator"]) == ("finished", "gymnasium")
    assert carla_rl.load_policy(run.out / "policies" / "step-000000500.safetensors").steps > 100
    assert read_rows(run.out / "evals.jsonl")[-1].keys() >= {"q_predicted", "q_realised", "q_bias", "q_scatter"}
    assert len(list(run.out.glob("videos/best-*.mp4"))) == 1
    assert "raise its eval.stop_at_* target" in in_process.output_of(train, "--resume", run.out)
    assert in_process.scores("random", "--env", "Pendulum-v1", "--episodes", 3)["success_rate"] is None


@pytest.mark.slow
def test_a_stored_run_imports_code_only_when_trusted(tmp_path):
    out = tmp_path / "run"
    path = {"env": {**os.environ, "PYTHONPATH": str(support.ROOT / "tests")}}
    arguments = ["--env", "toys:Steady-v0", *settings(env__options__ends="true"), "--serial", "--steps", 200]
    assert "no video was made" in support.command("train", *arguments, "--out", out, **path).stdout
    for command in (("evaluate", out), ("train", "--resume", out), ("train", "--config", out / "config.toml")):
        assert "would import the module 'toys'" in support.command(*command, status=2, **path).stderr
    for consent in (["--trust-code"], ["--env", "toys:Steady-v0"]):
        assert "100 terminated" in support.command("evaluate", out, *consent, **path).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPole-v1"], "dsac needs continuous actions"),
        (["Aim-v0", *settings(env__options__kind="tuple")], "observation space Tuple is not supported"),
        (["Aim-v0", *settings(env__options__kind="discrete")], r"Discrete \(under 'gear'\) is not supported"),
        (["Unbounded-v0"], "unbounded actions"),
        (["Pendulm-v1"], "Did you mean 'Pendulum-v1'"),
        (["absent:Thing-v0"], "No module named 'absent'"),
        (["Pendulum-v1", *settings(env__options__gravity=3)], "gravity"),
        (["Pendulum-v1", "--town", "Grid"], "--env goes with no task"),
        (["Pendulum-v1", "--task", "Straight"], "not allowed with"),
        (["Pendulum-v1", "--algo", "ddpg", *settings(agent__temperature=1)], "has no effect on ddpg"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(arguments, message):
    with pytest.raises(CarlaRLError, match=message):
        train.main(["--env", *arguments, "--print-config"])


def test_infinite_bounds_take_the_limit_and_our_own_ids_are_tasks(capsys):
    actions = ExternalEnvConfig(id="Unbounded-v0", action_limit=3).spaces()[1]
    assert (actions.low.tolist(), actions.high.tolist()) == ([0, -3], [3, 3])
    train.main(["--env", "CarlaRL/Curve-v0", "--print-config"])
    assert 'name = "Curve"' in capsys.readouterr().out


def test_odd_spaces_and_options_are_read_correctly(capsys):
    actions = gym.spaces.Box(-0.1, 0.1, (1,), np.float64)
    for shape, planes in {(10, 10, 16): (16, 10, 10), (4, 84, 84): (4, 84, 84), (96, 64, 3): (3, 96, 64)}.items():
        space_spec = SpaceSpec.of(gym.spaces.Box(0, 255, shape, np.uint8), actions, {})
        assert space_spec.fields[0].chw_shape == planes
    assert all(action in actions for action in space_spec.to_env(np.array([[-1.0], [1.0]])))
    with pytest.raises(CarlaRLError, match="empty Dict"):
        SpaceSpec.of(gym.spaces.Dict(), actions, {})
    train.main(["--env", "Pendulum-v1", *settings(env__options__g="inf"), "--print-config"])
    assert "options = { g = inf }" in capsys.readouterr().out
