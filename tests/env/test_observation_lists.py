"""A list of observations gives their union, however it is written."""

import json

import gymnasium as gym
import numpy as np
import pytest
import support

import carla_rl
from carla_rl import evaluate, train
from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import policy_io_settings
from carla_rl.experiments.differences import format_value
from carla_rl.settings import parse_assignment

SMALL = {"camera": {"width": 32, "height": 16}, "view": {"size": 16}}


def first_observation(obs):
    return gym.make("CarlaRL/Straight-v1", obs=obs, **SMALL).reset(seed=3)[0]


def test_a_list_has_the_arrays_of_each_and_one_state():
    both = first_observation(["camera", "bev"])
    assert both in gym.make("CarlaRL/Straight-v1", obs=["camera", "bev"], **SMALL).observation_space
    np.testing.assert_equal(both, first_observation("camera") | first_observation("bev"))


def test_the_vector_in_a_list_is_its_state():
    expected = {"bev": first_observation("bev")["bev"], "state": first_observation("vector")}
    np.testing.assert_equal(first_observation(["vector", "bev"]), expected)


@pytest.mark.parametrize(
    "written",
    [
        ("camera", "bev"),
        {"camera", "bev"},
        ["bev", "Camera", "bev"],
        "camera, bev",
        parse_assignment("obs=[camera,bev]")["obs"],
    ],
)
def test_order_repeats_and_spelling_do_not_matter(written):
    task = load_task("Straight", {"obs": written})
    assert task == load_task("Straight", {"obs": ["bev", "camera"]})
    assert format_value(task.as_stored()["obs"]) == "[bev,camera]"
    assert {"view", "camera"} <= policy_io_settings(task.as_stored()).keys()


def test_a_list_of_one_is_stored_as_its_name():
    assert load_task("Straight", {"obs": ["vector", "vector"]}).as_stored()["obs"] == "vector"
    assert load_task("Park", {"obs": ["goal"]}) == load_task("Park")


@pytest.mark.parametrize(
    ("task", "obs", "message"),
    [
        ("Straight", [], "names no observation"),
        ("Straight", "", "names no observation"),
        ("Straight", ["bev", "camrea"], "unknown observation 'camrea'.*Did you mean 'camera'"),
        ("Straight", ["bev", 3], "a list such as"),
        ("Straight", None, "a list such as"),
        ("Park", ["goal", "bev"], "'goal' goes with no other"),
        ("Crossing", ["bev", "camera"], "no cameras"),
    ],
)
def test_a_list_that_makes_no_sense_is_refused(task, obs, message):
    with pytest.raises(carla_rl.CarlaRLError, match=message):
        load_task(task, {"obs": obs})


def test_a_list_is_trained_on_resumed_and_evaluated(tmp_path, capsys):
    run = str(tmp_path / "run")
    flags = [*support.TINY, "--serial", "--sim", "builtin", "--set", "task.view.size=16", "--obs", "vector,bev"]
    assert train.main([*flags, "--steps", "400", "--out", run]) == 0
    assert "from bev and vector" in capsys.readouterr().out
    assert train.main(["--resume", run, "--steps", "450", "--set", 'task.obs=["vector", "bev"]']) == 0
    policy = carla_rl.load_policy(run)
    assert policy.task["obs"] == ["bev", "vector"]
    assert policy(gym.make("CarlaRL/Straight-v1", **policy.task).reset(seed=0)[0]).shape == (2,)

    capsys.readouterr()
    assert evaluate.main([run, "--task", "Curve", "--sim", "builtin", "--episodes", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 1
    with pytest.raises(carla_rl.CarlaRLError, match="does not fit"):
        carla_rl.evaluate_policy(policy, obs="bev")
