"""Every shipped policy does what its card says, on the task as it is shipped."""

import contextlib
import json
import re

import gymnasium as gym
import pytest
import release_facts
import support
import torch

from carla_rl import evaluate, evaluate_policy, load_policy
from carla_rl.env.config.files import load_task
from carla_rl.runs.policy_files import shipped_policies

QUICK = ("Straight", "Curve")
"""These are scored in each town of their cards. The others are scored in the first, behind the marker."""
ROWS = [
    (name, town, int(success), float(earned), float(jerk))
    for name, path in shipped_policies().items()
    for town, success, earned, jerk in re.findall(
        r"\| Policy \| (.+?) \| (\d+)% \| (\S+) \| \S+ \| \S+ \| (\S+)", path.with_suffix(".md").read_text()
    )[: None if name in QUICK else 1]
]


@pytest.mark.parametrize("name", shipped_policies())
def test_it_is_small_and_was_trained_on_the_shipped_task(name):
    assert shipped_policies()[name].stat().st_size < 2e6
    trained_on = load_policy(name.lower()).task
    task = trained_on["name"]
    own_choices = {"obs": trained_on["obs"], "budget_multiplier": trained_on["effort"]}
    assert name.startswith(task)
    assert load_task(task, trained_on) == load_task(f"{task}-v{trained_on.get('version', 0)}", own_choices)
    assert any(row[0] == name for row in ROWS)


@pytest.mark.parametrize(
    ("name", "town", "success", "earned", "jerk"),
    [pytest.param(*row, marks=[pytest.mark.slow] * (row[0] not in QUICK)) for row in ROWS],
)
def test_it_scores_as_its_card_says(name, town, success, earned, jerk, real_map, capsys):
    """Another processor rounds differently, which can turn a close call."""
    where = str(real_map(town)) if town.startswith("Town") else town
    evaluate.main([name, "--town", where, "--leaderboard", "off", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert 100 * result["success_rate"] == pytest.approx(success, abs=4.5)
    assert result["return_mean"] == pytest.approx(earned, rel=0.05)
    assert result["jerk"] == pytest.approx(jerk, rel=0.1)


@pytest.mark.parametrize("name", release_facts.TASKS)
@pytest.mark.parametrize("with_its_task", [False, True])
def test_it_still_fits_version_0(name, with_its_task):
    policy = load_policy(name)
    with contextlib.closing(gym.make_vec(f"CarlaRL/{name}-v0", 4, **policy.task if with_its_task else {})) as env:
        assert env.action_space.contains(policy(env.reset(seed=0)[0]))


@pytest.mark.parametrize("name", QUICK)
def test_it_is_smooth_on_version_0(name):
    result = evaluate_policy(name, task=f"{name}-v0", episodes=20)
    expert = evaluate_policy("expert", task=f"{name}-v0", episodes=20)
    assert result["success_rate"] >= 0.9
    assert result["jerk"] <= max(2 * expert["jerk"], 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", release_facts.TASKS)
def test_it_still_drives_version_0(name):
    assert evaluate_policy(name, task=f"{name}-v0", episodes=100)["success_rate"] >= 0.9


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
