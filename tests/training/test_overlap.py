"""PPO whose actors collect the next rollout during each round."""

import json

import numpy as np
import pytest
import torch
from in_process import InProcessRun
from small_agents import agent

from carla_rl import Trainer
from carla_rl.agents.replay.buffer import ReplayBuffer
from carla_rl.agents.replay.overlapped_loader import MAX_WEIGHT, OverlappedLoader
from carla_rl.env.config.files import read_task

ROLLOUT = 64
ROUND = 3 * ROLLOUT // 16  # updates


@pytest.fixture
def run():
    options = {"batch_size": 16, "ppo": {"rollout_steps": ROLLOUT, "overlap": True}}
    task = {**read_task("Straight"), "obs": "vector"}
    values = {"algo": "ppo", "task": task, "actors": 2, "device": "cpu", "collect": {"num_envs": 8}, "agent": options}
    return InProcessRun(values)


def collect(run, actor):
    before = run.shared.replay.steps
    while run.rate_limiter.actors_may_step:
        actor.step()
    return run.shared.replay.steps - before


@pytest.fixture
def rollouts(monkeypatch):
    """Each that a learner reads."""
    read = OverlappedLoader._read_rollout
    seen = []
    monkeypatch.setattr(OverlappedLoader, "_read_rollout", lambda self: seen.append(read(self)) or seen[-1])
    return seen


def test_actors_get_one_rollout_ahead_and_every_step_is_learned_from_once(run, rollouts):
    learner = run.make_learner()
    fast = run.open_actor(0)
    slow = run.open_actor(1)
    collect(run, fast)
    for _ in range(8):  # the ring wraps
        assert run.rate_limiter.update_is_due
        assert not run.rate_limiter.actors_may_step
        learner.update(0.0)
        assert ROLLOUT <= collect(run, fast) < ROLLOUT + 4
        slow.step()  # it began long ago, and nobody waited for it
        for _ in range(ROUND - 1):
            learner.update(0.0)
    assert run.shared.updates == 8 * ROUND
    actions = np.concatenate([rollout.action for rollout in rollouts])
    assert len(actions) == len(np.unique(actions, axis=0)) == run.shared.steps_learned
    assert run.shared.replay.steps - len(actions) < ROLLOUT + 8

    first, *later = (np.abs(rollout.log_prob - rollout.actor_log_prob).max() for rollout in rollouts)
    assert first < 1e-4  # the same weights acted
    assert min(later) > 1e-3  # older ones did


def test_a_learner_lost_in_a_round_loses_no_step(run, rollouts):
    learner = run.make_learner()
    actor = run.open_actor(0)
    collect(run, actor)
    learner.update(0.0)
    collect(run, actor)
    learner = run.make_learner()
    while run.rate_limiter.update_is_due:
        learner.update(0.0)
    assert len(rollouts[-1].action) == run.shared.replay.steps >= 2 * ROLLOUT
    assert run.shared.updates == ROUND


def test_advantages_are_weighted_by_how_much_likelier_their_actions_have_become():
    def advantages(log_ratios):
        algorithm = agent("ppo", batch_size=3, ppo={"rollout_steps": 3, "overlap": True})
        algorithm.evaluate_actions = lambda observation, action: (torch.zeros(len(action)), torch.zeros(len(action)))
        replay = ReplayBuffer(algorithm.policy_spec.space_spec, 100, 1, 1)
        replay.shards[0].append({"observation": 0})
        for reward, log_ratio in zip((1, -4, 2), log_ratios, strict=True):
            replay.shards[0].append({"observation": 0}, 0.1, reward, linked=True, log_prob=-log_ratio)
        loader = algorithm.make_loader(replay, None, prefetch=False)
        loader.restore({}, {}, [0])
        loader.take_rollout([4])
        return loader._read_rollout().advantage

    weights = advantages([np.log(0.5), np.log(1.5), 500]) / advantages([0, 0, 0])
    assert weights == pytest.approx([0.5, 1.5, MAX_WEIGHT])


@pytest.mark.parametrize(("worlds", "taken"), [([4, 4], 0), ([3, 3], ROLLOUT)])
def test_steps_that_were_moved_to_other_shards_are_not_learned_from_again(run, worlds, taken):
    loader = run.make_learner()._loader
    collect(run, run.open_actor(0))
    loader.restore({}, {"steps_learned": [0, 0], "worlds": worlds}, [0])
    assert taken <= loader.steps_taken < taken + 4


def test_only_drive_overlaps_by_default():
    def overlaps(task, **flags):
        return Trainer(task=task, algo="ppo", **flags).settings["agent"]["ppo"]["overlap"]

    assert overlaps("Drive")
    assert Trainer(task="Straight", algo="ppo").settings["collect"]["device"] == "auto"
    assert not overlaps("Follow")
    assert not overlaps("Drive", settings={"agent.ppo.overlap": False})


@pytest.mark.parametrize("changes", [{}, {"collect.num_envs": 3}, {"checkpoint.replay": False}])
def test_it_resumes_and_learns_on(tmp_path, changes):
    small = {"agent.ppo.rollout_steps": 256, "agent.ppo.overlap": True, "eval.episodes": 1, "eval.final_videos": 0}
    small |= {key: value for key, value in changes.items() if key.startswith("checkpoint")}
    flags = {"serial": True, "verbose": False}
    first = Trainer(task="Straight", obs="vector", algo="ppo", steps=700, out=tmp_path / "run", settings=small, **flags)
    before = first.train().policy._notes["updates"]
    resumed = Trainer(resume=tmp_path / "run", steps=1400, settings=changes, **flags).train()
    assert before == 2 * 6
    assert json.loads((resumed.path / "run.json").read_text())["updates"] >= before + 2 * 6
