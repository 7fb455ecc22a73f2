import json

import av
import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
import support
import torch

import carla_rl
from carla_rl import CarlaRLError, evaluate
from carla_rl.agents import serialization
from carla_rl.evaluation.video.frames import HOLD, SCENE
from carla_rl.runs.seeds import SeedSet


def scores(capsys, *arguments):
    evaluate.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_the_figures_are_those_of_the_test_episodes_driven_one_by_one(capsys):
    result = scores(capsys, "expert", "--task", "Curve", "--episodes", 7, "--seed", 3)
    env = gym.make("CarlaRL/Curve-v1", mode="test")
    episodes = [support.drive(env, carla_rl.Expert(env), SeedSet.TEST.first(3) + i) for i in range(7)]
    settled = [info for _, _, infos in episodes for info in infos[41:]]
    figures = {
        "episodes": 7,
        "success_rate": 1.0,
        "return_mean": pytest.approx(np.mean([sum(rewards) for _, rewards, _ in episodes])),
        "speed_error": pytest.approx(np.mean([abs(info["speed"] - info["target_speed"]) for info in settled])),
        "lateral_error": pytest.approx(np.mean([abs(info["lateral_error"]) for info in settled])),
        "endings": {"goal": 7},
        "route_completion": 1.0,
        "infractions_per_km": 0.0,
        "kilometres": pytest.approx(sum(info["speed"] for _, _, infos in episodes for info in infos[1:]) / 1e4, 0.01),
    }
    felt = [np.array([observation["state"][2:4] for observation in seen[1:]]) * 10 for seen, _, _ in episodes]
    jerks = [np.hypot(*np.diff(each, axis=0).T) / 0.1 for each in felt]
    figures["jerk"] = pytest.approx(np.concatenate(jerks).mean(), 1e-3)
    figures["lateral_acceleration"] = pytest.approx(np.abs(np.concatenate(felt)[:, 1]).mean(), 1e-3)
    assert {key: result[key] for key in figures} == figures
    in_grid = result.pop("by_town")["Grid"]
    assert in_grid.pop("route_split")["apart"]
    about = {"task": "Curve", "task_version": 1, "town": "Grid", "simulator": "builtin"}
    assert result == about | in_grid | {"warnings": [], "routes_apart": True}


@pytest.mark.parametrize("episodes", [1, 203])
def test_as_many_episodes_as_were_asked_for(episodes, capsys):
    result = scores(capsys, "random", "--town", "Grid,Ring", "--episodes", episodes)
    assert sum(result["endings"].values()) == sum(town["episodes"] for town in result["by_town"].values()) == episodes


@pytest.mark.parametrize(
    ("driver", "outcome", "banner"), [("expert", "success", 1), ("random", "failure-off_route", 0)]
)
def test_videos_are_h264_at_real_speed_and_show_the_ending(driver, outcome, banner, tmp_path, capsys):
    result = scores(capsys, driver, "--episodes", 1, "--videos", 1, "--out", tmp_path / "mes vidéos")
    (path,) = (tmp_path / "mes vidéos").glob("*.mp4")
    assert path.name.endswith(f"{outcome}.mp4")
    assert json.loads((path.parent / "scores.json").read_text()) == {"format": 1, **result}
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 10)
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
    assert driver != "expert" or len(frames) == 100 + HOLD
    for part in (np.s_[130:, :SCENE], np.s_[400:, SCENE:]):  # the scene and the charts both move
        assert np.abs(frames[-HOLD - 1][part].astype(int) - frames[0][part]).max() > 100
    assert frames[-1][60, 243].argmax() == banner  # green or red


def test_a_policy_takes_one_observation_or_a_batch_and_knows_its_task(finished_run):
    policy = carla_rl.load_policy(str(finished_run))
    observations, _ = gym.make_vec("CarlaRL/Straight-v0", 4, **policy.task).reset(seed=0)
    state = torch.get_rng_state()
    actions = carla_rl.load_policy(finished_run)(observations)
    assert torch.get_rng_state().equal(state)
    assert (actions.shape, actions.dtype) == ((4, 2), np.float32)
    assert np.array_equal(actions, policy(observations))
    assert np.allclose(policy(observations[2].tolist()), actions[2], atol=1e-6)


def test_a_policy_keeps_its_observation_on_another_task_and_refuses_one_that_does_not_fit(finished_run, capsys):
    assert scores(capsys, finished_run, "--task", "Lane", "--episodes", 2)["town"] == "Ring"
    with pytest.raises(CarlaRLError, match="does not fit the task's observation"):
        scores(capsys, finished_run, "--set", "task.obs=bev")
    policy = carla_rl.load_policy(finished_run)
    reset = gym.make("CarlaRL/Straight-v0").reset(seed=0)
    with pytest.raises(
        CarlaRLError, match=r"takes an array of shape \(70,\), but was given bev of shape \(10, 64, 64\)"
    ):
        policy(reset[0])
    with pytest.raises(CarlaRLError, match="Pass the observation alone"):
        policy(reset)


def test_damaged_and_unrelated_policy_files_are_told_apart(finished_run, tmp_path, monkeypatch):
    good = (finished_run / "policies" / "best.safetensors").read_bytes()
    arrays, notes = serialization.decode("policy", good, "")
    torch.save({"a": torch.zeros(1)}, tmp_path / "pickled")
    with monkeypatch.context() as patch:
        patch.setitem(serialization.FORMATS, "policy", 3)
        newer = serialization.encode("policy", arrays, {**notes, "code": {}})
    cases = {
        b"": "damaged or cut short",
        good[:100]: "damaged or cut short",
        good[:-100]: "damaged or cut short",
        good[:-100] + bytes([good[-100] ^ 1]) + good[-99:]: "damaged or cut short",
        serialization.encode("policy", dict(list(arrays.items())[1:]), notes): "do not fit its description",
        b"version https://git-lfs.github.com/spec/v1": "not a carla_rl policy",
        (tmp_path / "pickled").read_bytes(): "not a carla_rl policy",
        safetensors.numpy.save(arrays): "not a carla_rl policy",
        serialization.encode("learner", arrays, notes): "not a carla_rl policy",
        newer: "format version 3.*Upgrade carla_rl",
    }
    for data, message in cases.items():
        (tmp_path / "policy.safetensors").write_bytes(data)
        with pytest.raises(CarlaRLError, match=message):
            carla_rl.load_policy(tmp_path / "policy.safetensors")
    assert "holds no policy" in support.command("evaluate", tmp_path, status=2).stderr
    assert "cannot read the policy" in support.command("evaluate", tmp_path / "absent", status=2).stderr
