"""Users' reward terms and observations. The example in the manual is run by test_docs."""

import gymnasium as gym
import numpy as np
import pytest
import support

import carla_rl
from carla_rl import CarlaRLError


def task_with(folder, code, extra='[reward]\nextra = [{ term = "mine" }]'):
    (folder / "terms.py").write_text(f"import carla_rl\n{code}\n")
    (folder / "task.toml").write_text(f'plugins = ["terms.py"]\n{extra}')
    return folder / "task.toml"


def test_functions_registered_in_the_program_see_the_step_context():
    @carla_rl.register_reward
    def offset(state):
        state.speed[:] = 99  # its own copy
        return state.lateral_error

    @carla_rl.register_observation(size=2)
    def leader(state):
        return np.nan_to_num(state.others[:, 0, :2]) / 10

    env = gym.make(
        "CarlaRL/Follow-v0", extra_observations="leader", reward={"extra": [{"term": "offset", "weight": 3}]}
    )
    seen, rewards, infos = support.drive(env, carla_rl.Expert(env), 0)
    assert infos[-1]["is_success"]
    assert all(observation in env.observation_space for observation in seen)
    assert all(0.5 < observation["state"][8] < 5 for observation in seen[:20])
    assert infos[1]["reward_terms"]["offset"] == pytest.approx(3 * infos[1]["lateral_error"])
    assert rewards[0] == pytest.approx(sum(infos[1]["reward_terms"].values()))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def mine(now:", r"cannot import the plugin .*terms\.py: SyntaxError"),
        ("@carla_rl.register_observation\ndef mine(now): ...", r"size=1\)"),
        ("@carla_rl.register_reward\ndef mine(now): return now.sped", r"'mine' failed: Attr.*terms\.py, line 3"),
        ("@carla_rl.register_reward\ndef mine(now): return 1.0", r"gave the shape \(\) for 1 world"),
        ("@carla_rl.register_reward\ndef mine(now): return now.x * float('nan')", "gave NaN"),
    ],
)
def test_a_faulty_plugin_is_named_with_its_fault(code, message, tmp_path):
    with pytest.raises(CarlaRLError, match=message):
        gym.make("CarlaRL/Straight-v0", task=task_with(tmp_path, code)).reset(seed=0)


def test_two_files_may_use_one_name(tmp_path):
    def paid(value):
        (folder := tmp_path / str(value)).mkdir(exist_ok=True)
        env = gym.make(
            "CarlaRL/Straight-v0",
            task=task_with(folder, f"@carla_rl.register_reward\ndef mine(now): return 0 * now.x + {value}"),
        )
        env.reset(seed=0)
        return env.step(np.zeros(2))[-1]["reward_terms"]["mine"]

    assert [paid(value) for value in (1, 2, 1)] == [1, 2, 1]
    with pytest.raises(CarlaRLError, match="is not a Python file"):
        gym.make("CarlaRL/Straight-v0", plugins="absent.py")


def test_a_missing_or_faulty_term_stops_training_before_it_starts(tmp_path):
    for code, message in (("", "no reward term 'mine'"), ("@carla_rl.register_reward\ndef mine(now): 1 / 0", "line 3")):
        done = support.command("train", "--task", task_with(tmp_path, code), "--out", tmp_path / "run", status=2)
        assert message in done.stderr
        assert not (tmp_path / "run").exists()
