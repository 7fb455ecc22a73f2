"""PPO with a teacher."""

import json

import numpy as np
import pytest
import torch
from in_process import InProcessRun
from small_agents import agent

from carla_rl import Trainer, evaluate_policy
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.replay.rollout_loader import Minibatch
from carla_rl.env.config.files import read_task

QUIET = {"eval.episodes": 4, "eval.videos": 0, "eval.final_videos": 0, "eval.bias_episodes": 0}


def minibatch(algorithm, seed=0):
    """The teacher's action is half the state. The unlabelled steps have nonsense in its place."""
    generator = torch.Generator().manual_seed(seed)
    state = 2 * torch.rand(256, 1, generator=generator) - 1
    observation = Inputs((), state)
    with torch.no_grad():
        features = algorithm.policy.encoder(observation)
        action, log_prob = algorithm.policy.actor.explore(features, torch.randn(256, 1, generator=generator))
    is_labelled = torch.arange(256) % 2 == 0
    teacher_action = torch.where(is_labelled[:, None], state / 2, -1.0)
    batch = Minibatch(observation, action, log_prob, torch.zeros(256), torch.ones(256))
    return batch._replace(teacher_action=teacher_action, is_labelled=is_labelled)


def test_the_warm_up_clones_the_labelled_steps_with_its_spread_and_leaves_the_critic():
    algorithm = agent("ppo", kickstart={"std": 0.1, "learning_rate": 5e-3})
    critic = [parameter.clone() for parameter in algorithm.critics.parameters()]
    for update in range(400):
        scalars = algorithm.learn(minibatch(algorithm, update), 0.3 * update / 400).scalars
    state = torch.linspace(-0.8, 0.8, 5)[:, None]
    assessment = algorithm.policy.actor.assess(state, state, state)
    assert torch.allclose(assessment.deterministic_action, state / 2, atol=0.03)
    assert torch.allclose(assessment.log_std.exp(), torch.tensor(0.1), atol=0.02)
    assert scalars.keys() == {"imitation_loss"}
    assert all(map(torch.equal, critic, algorithm.critics.parameters()))


def test_with_smoothness_it_imitates_a_blend_with_the_last_action():
    algorithm = agent("ppo", smoothness=3, kickstart={"learning_rate": 5e-3})
    for update in range(300):
        batch = minibatch(algorithm, update)
        algorithm.learn(batch._replace(previous_action=-batch.observation.numbers / 2), 0.3 * update / 300)
    state = torch.linspace(-0.8, 0.8, 5)[:, None]
    assert torch.allclose(algorithm.policy(Inputs((), state)), (state / 2 - 3 * state / 2) / 4, atol=0.03)


def test_afterwards_the_weight_falls_to_zero_and_batches_may_lack_labels():
    algorithm = agent("ppo", kickstart={"warmup": 0.2, "until": 0.5, "weight": 8})
    for progress, weight in ((0.2, 8), (0.5, 2), (0.61, 0)):
        for update in range(12):  # enough for each kind to be captured
            batch = minibatch(algorithm)
            if update % 2:
                batch = batch._replace(teacher_action=None, is_labelled=None)
            scalars = algorithm.learn(batch, progress).scalars
            assert "actor_loss" in scalars
            assert ("imitation_loss" in scalars) == (weight > 0 and not update % 2)
        assert algorithm.imitation_weight.item() == pytest.approx(weight)


def test_the_loss_is_that_of_ppo_plus_the_weighted_imitation():
    taught, plain = (agent("ppo", kickstart={"warmup": 0}, learning_rate=1e-12) for _ in range(2))
    batch = minibatch(taught)
    taught.learn(batch, 0.5)
    plain.learn(batch._replace(teacher_action=None), 0.5)
    loss, info = taught.loss(batch)
    assert (loss - plain.loss(batch)[0]).item() == pytest.approx(2 * info.scalars["imitation_loss"].item(), rel=1e-4)


@pytest.mark.parametrize(
    ("progress", "is_taught", "rate"),
    [(0, True, 1e-2), (0.25, True, 5.5e-3), (0.5, True, 1e-3), (0.75, True, 5e-4), (0.5, False, 5e-4)],
)
def test_each_stage_anneals_its_own_learning_rate_and_the_critic_has_its_own(progress, is_taught, rate):
    kickstart = {"warmup": 0.5, "learning_rate": 1e-2}
    algorithm = agent("ppo", final_lr_fraction=0, kickstart=kickstart, ppo={"critic_learning_rate": 3e-3})
    algorithm.has_teacher = is_taught
    batch = minibatch(algorithm)
    algorithm.learn(batch if is_taught else batch._replace(teacher_action=None), progress)
    own, critic = algorithm.optimizer.param_groups
    assert (float(own["lr"]), float(critic["lr"])) == pytest.approx((rate, 3 * rate))
    assert set(map(id, critic["params"])) == set(map(id, algorithm.critics.parameters()))


@pytest.mark.parametrize(
    ("teacher", "kickstart", "share"),
    [("expert", {}, 1), ("expert", {"warmup": 0, "label_share": 0.3}, 0.3), ("Straight", {"warmup": 0}, 1)],
)
def test_the_teacher_labels_its_share_of_the_steps_and_never_drives(teacher, kickstart, share):
    values = {"task": {**read_task("Straight"), "obs": "vector"}, "algo": "ppo", "teacher": teacher, "serial": True}
    values |= {"device": "cpu", "sim": "builtin", "collect": {"num_envs": 4}, "agent": {"kickstart": kickstart}}
    run = InProcessRun(values)
    run.make_learner().publish()
    actor = run.open_actor()
    for _ in range(300):
        actor.step()
    _, rows = run.shared.replay.shards[0].read(1, 301)
    labelled = rows["is_labelled"] & rows["linked"]
    assert rows["is_labelled"].mean() == pytest.approx(share, abs=0.07)
    assert not np.isclose(rows["action"], rows["teacher_action"])[labelled].all(1).any()
    assert (rows["teacher_action"] - rows["action"])[labelled][:, 0].mean() > 0.15  # the student dawdles


@pytest.mark.parametrize("actions", ["continuous", "discrete"])
def test_it_learns_to_drive_in_a_few_rollouts(actions, tmp_path):
    settings = {**QUIET, "agent.kickstart.warmup": 0.8, "agent.learning_rate": 1e-4}
    flags = {"task": "Straight", "obs": "vector", "actions": actions, "algo": "ppo", "sim": "builtin", "serial": True}
    run = Trainer(**flags, teacher="expert", steps=30_000, out=tmp_path, settings=settings, verbose=False).train()
    assert evaluate_policy(run.policy, episodes=20)["success_rate"] >= 0.8
    assert any("imitation_loss" in json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines())
