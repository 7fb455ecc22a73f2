"""The setting keys of 0.1.0 mean what their new names mean, in every layer."""

import gymnasium as gym
import pytest
import release_facts

import carla_rl
from carla_rl import CarlaRLError, train
from carla_rl.former_names import FORMER_NAMES
from carla_rl.training.config.schema import Config


def printed(*arguments):
    return release_facts.printed_by(train.main, *arguments, "--sim", "builtin", "--device", "cpu", "--print-config")


def test_every_new_name_is_a_setting_or_a_table_and_no_former_name_is():
    keys = [key for key, _ in Config.describe()]
    for key, former in FORMER_NAMES.items():
        assert any(known == key or known.startswith(f"{key}.") for known in keys), key
        assert f"{key.rpartition('.')[0]}.{former}" not in keys


@pytest.mark.parametrize("names", [("worlds", "num_envs"), ("num_envs", "worlds")])
def test_a_later_layer_wins_under_either_name(names, tmp_path):
    earlier, later = names
    (tmp_path / "config.toml").write_text(f"[collect]\n{earlier} = 5\n")
    arguments = ["--task", "Straight", "--config", tmp_path / "config.toml"]
    assert "num_envs = 5\n" in printed(*arguments)
    assert "num_envs = 7\n" in printed(*arguments, "--set", f"collect.{earlier}=6", "--set", f"collect.{later}=7")


def test_former_keywords_reach_the_environment():
    env = carla_rl.parallel_env(meeting={"fewest": 4})
    assert all(len(env.reset(seed=seed)[0]) == 4 for seed in range(5))
    with pytest.raises(CarlaRLError, match=r"task\.effort is the former name of task\.budget_multiplier"):
        gym.make("CarlaRL/Straight-v0", effort=2, budget_multiplier=3)


@pytest.mark.parametrize(
    ("key", "meant"),
    [("worlds", "collect.num_envs"), ("agent.worlds", "collect.num_envs"), ("agent.dealy", "agent.policy_delay")],
)
def test_a_misplaced_or_mistyped_former_key_points_to_the_new_one(key, meant):
    with pytest.raises(CarlaRLError, match=f"Did you mean '{meant}'"):
        printed("--task", "Straight", "--set", f"{key}=7")
