"""Every shipped policy does what its card says, on the task as it is shipped."""

import json
import re

import gymnasium as gym
import pytest
import support
import torch

from carla_rl import evaluate, evaluate_policy, load_policy
from carla_rl.env.config.files import load_task
from carla_rl.runs.policy_files import shipped_policies

ROWS = [
    (name, town, int(success), float(earned))
    for name, path in shipped_policies().items()
    for town, success, earned in re.findall(
        r"\| Policy \| (.+?) \| (\d+)% \| (\S+)", path.with_suffix(".md").read_text()
    )
]
QUICK = ("Straight", "Curve", "Junction")


@pytest.mark.parametrize("name", shipped_policies())
def test_it_is_small_and_was_trained_on_the_shipped_task(name):
    assert shipped_policies()[name].stat().st_size < 2e6
    trained_on = load_policy(name.lower()).task
    assert load_task(name, trained_on) == load_task(
        f"{name}-v{trained_on.get('version', 0)}", {"obs": trained_on["obs"], "budget_multiplier": trained_on["effort"]}
    )
    assert any(row[0] == name for row in ROWS)


@pytest.mark.parametrize(
    ("name", "town", "success", "earned"),
    [pytest.param(*row, marks=[pytest.mark.slow] * (row[0] not in QUICK)) for row in ROWS],
)
def test_it_scores_as_its_card_says(name, town, success, earned, real_map, capsys):
    """Another processor rounds differently, which can turn a close call."""
    where = str(real_map(town)) if town.startswith("Town") else town
    evaluate.main([name, "--town", where, "--leaderboard", "off", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert 100 * result["success_rate"] == pytest.approx(success, abs=4.5)
    assert result["return_mean"] == pytest.approx(earned, rel=0.05)


@pytest.mark.parametrize("name", [name for name in shipped_policies() if load_policy(name).task.get("version")])
def test_a_retrained_policy_is_smooth_and_still_drives_version_0(name):
    result = evaluate_policy(name, task=f"{name}-v0", episodes=20)
    expert = evaluate_policy("expert", task=f"{name}-v0", episodes=20)
    policy = load_policy(name)
    with gym.make(f"CarlaRL/{name}-v0", **policy.task) as env:
        assert env.action_space.contains(policy(env.reset(seed=0)[0]))
    assert result["success_rate"] >= 0.9
    assert result["jerk"] <= max(2 * expert["jerk"], 3)


def test_scoring_a_policy_leaves_the_other_cores_to_the_servers():
    threads_in_use = set()
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: threads_in_use.add(torch.get_num_threads()))
    torch.set_num_threads(2)
    try:
        evaluate.main(["Straight", "--episodes", "1"])
        assert threads_in_use == {1}
        assert torch.get_num_threads() == 2
    finally:
        hook.remove()
        torch.set_num_threads(1)


@pytest.mark.slow
def test_a_new_user_gets_videos_and_can_train_on_from_one(tmp_path):
    support.command("evaluate", "Straight", "--episodes", 3, "--videos", 1, cwd=tmp_path)
    assert len(list(tmp_path.glob("videos/*success.mp4"))) == 1
    config = support.command("train", "--task", "Lane", "--init-from", "Straight", "--print-config").stdout
    assert "Straight.safetensors" in config
    assert "one of ours: " in support.command("evaluate", "Strait", status=2).stderr
