"""A new algorithm is one file and one line of registration."""

import json
import subprocess
import sys

import gymnasium as gym
import pytest
from support import TINY, settings

from carla_rl import CarlaRLError, load_policy, train
from carla_rl.agents.algorithms import ALGORITHMS
from carla_rl.runs.metrics import read_rows
from carla_rl.settings import tomllib


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "anchored", "toy_algorithm:Anchored")


@pytest.mark.parametrize("anchor", [-0.5, 0.5])
def test_it_trains_with_its_own_setting_resumes_and_loads(anchor, registered, tmp_path):
    out = tmp_path / "run"
    changes = settings(agent__anchor=anchor, agent__learning_rate=0.01, agent__policy_delay=1, task__max_steps=20)
    assert train.main([*TINY, "--algo", "anchored", "--serial", "--steps", "1000", *changes, "--out", str(out)]) == 0
    assert "anchor_loss" in read_rows(out / "metrics.jsonl")[-1]

    assert train.main(["--resume", str(out), "--steps", "1500"]) == 0
    assert json.loads((out / "run.json").read_text())["updates"] == (1500 - 300) // 8
    assert tomllib.loads((out / "config.toml").read_text())["agent"]["anchor"] == anchor

    policy = load_policy(out / "policies" / "last.safetensors")
    observation, _ = gym.make("CarlaRL/Straight-v0", obs="vector").reset(seed=0)
    assert policy(observation) == pytest.approx([anchor, anchor], abs=0.15)


def test_its_setting_is_checked_and_refused_for_another_algorithm(registered):
    with pytest.raises(CarlaRLError, match=r"agent\.anchor has no effect on dsac; it is for anchored"):
        train.main([*TINY, *settings(agent__anchor=0.5), "--print-config"])
    with pytest.raises(CarlaRLError, match=r"agent\.anchor must be at least -1 and at most 1"):
        train.main([*TINY, "--algo", "anchored", *settings(agent__anchor=2), "--print-config"])


def test_help_lists_the_algorithms_without_loading_torch():
    command = [sys.executable, "-X", "importtime", "-m", "carla_rl.train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "maddpg" in done.stdout
    assert "torch" not in done.stderr
