"""PPO against its equations, and its rollouts under one version of the weights."""

import os
import signal

import numpy as np
import pytest
import support
import torch
from hypothesis import given
from hypothesis import strategies as st
from in_process import InProcessRun
from small_agents import DEVICES, agent
from support import settings

from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.replay.buffer import ReplayBuffer
from carla_rl.agents.replay.rollout_loader import Minibatch, compute_gae
from carla_rl.env.config.files import read_task
from carla_rl.runs.metrics import read_rows

SMALL = [
    *("--task", "Straight-v0", "--obs", "vector", "--device", "cpu", "--algo", "ppo"),
    *settings(agent__ppo__rollout_steps=1024, agent__network__width=64, eval__videos=0, eval__final_videos=0),
]


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=5), st.floats(0, 1))
def test_advantages_are_the_weighted_n_step_returns_of_each_episode(episodes, gae_lambda):
    rng = np.random.default_rng(0)
    gamma = 0.9
    valid = np.concatenate([[True] * length + [False] for length, _ in episodes])[:-1]
    terminated = np.concatenate([[False] * (length - 1) + [ends, False] for length, ends in episodes])[:-1]
    reward = rng.normal(size=len(valid))
    values = rng.normal(size=len(valid) + 1)
    expected = []
    first = 0
    for length, ends in episodes:
        end = first + length
        for t in range(first, end):
            returns = [
                reward[t:k] @ gamma ** np.arange(k - t) + gamma ** (k - t) * values[k] * (k < end or not ends)
                for k in range(t + 1, end + 1)
            ]
            shares = gae_lambda ** np.arange(end - t) * np.append(np.full(end - t - 1, 1 - gae_lambda), 1)
            expected.append(shares @ returns - values[t])
        first = end + 1
    found = compute_gae(reward[:, None], values[:, None], terminated[:, None], valid[:, None], gamma, gae_lambda)[:, 0]
    assert found[valid] == pytest.approx(expected, abs=1e-5)
    assert not found[~valid].any()


def test_gradients_are_those_derived_by_hand():
    old, new = (agent("ppo", ppo={"entropy_coef": 0.3, "max_grad_norm": 1e9}) for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    state, u, shift, advantage, target, z = torch.randn(6, 64, generator=generator)
    for each in (old, new):
        each.update_return_statistics(torch.tensor([1.0, 5.0]))  # a standard deviation of 2
    new.randn = lambda *shape: z[:, None]
    with torch.no_grad():
        mean, raw = old.policy.actor.layers(state[:, None]).unbind(1)
        std = (-5 + 6 * torch.sigmoid(raw + 1)).exp()
        value = old.value(state[:, None])
    log_prob = torch.distributions.Normal(mean, std).log_prob(u) + 2 * u.cosh().log()
    new.learn(Minibatch(Inputs((), state[:, None]), u.tanh()[:, None], log_prob - shift / 3, advantage, target), 0.0)

    ratio = (shift / 3).exp()
    free = torch.where(advantage > 0, ratio < 1.2, ratio > 0.8)
    assert 0.2 < free.float().mean() < 0.9
    by_hand = -(free * ratio * advantage * (u - mean) / std**2) + 0.3 * 2 * (mean + std * z).tanh()
    assert new.policy.actor.layers[-1].bias.grad[0].item() == pytest.approx(by_hand.mean().item(), rel=1e-3)
    assert new.critics.biases[-1].grad.item() == pytest.approx((0.5 * 2 * (value - target) / 2).mean().item(), rel=1e-3)


def test_rescaling_keeps_the_values():
    algorithm = agent("ppo")
    states = torch.linspace(-1, 1, 9)[:, None]
    before = algorithm.value(states)
    algorithm.update_return_statistics(torch.tensor([-300.0, -100.0]))
    assert torch.allclose(algorithm.value(states), before, atol=1e-3)
    assert algorithm.critics(states, states[:, :0]).mean().item() == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("device", DEVICES)
def test_a_round_takes_only_its_own_version_and_bootstraps_truncation_alone(device):
    algorithm = agent(
        "ppo", device=device, gamma=0.5, batch_size=4, ppo={"rollout_steps": 4, "epochs": 1, "gae_lambda": 0}
    )
    algorithm.updates = 7
    algorithm.value = lambda features: features[:, 0]
    replay = ReplayBuffer(algorithm.policy_spec.space_spec, 100, 2, 1)
    for shard, first, terminates in zip(replay.shards, (10, 20), (True, False), strict=True):
        for step, version in enumerate([0, 6, 7, 7]):
            shard.append({"observation": first + step}, 0.1, 1, terminates and step == 3, step > 0, version)
        shard.append({"observation": 99}, version=7)
    loader = algorithm.make_loader(replay, None, prefetch=False)
    batch = loader.next(0.0)
    targets = dict(zip(batch.observation.numbers[:, 0].tolist(), batch.target.tolist(), strict=True))
    assert targets == {11: 1 + 6, 12: 1, 21: 1 + 11, 22: 1 + 11.5}
    assert torch.allclose(batch.log_prob, algorithm.evaluate_actions(batch.observation, batch.action)[0])
    assert loader.mid_round
    loader.report(batch.target)
    assert not loader.mid_round


def test_actors_wait_for_each_round_and_a_learner_lost_in_one_is_not_missed():
    def run(lose):
        ppo = {"batch_size": 16, "ppo": {"rollout_steps": 64}, "observation": {"normalise": True}}
        task = {**read_task("Straight"), "obs": "vector"}
        values = {"algo": "ppo", "task": task, "actors": 2, "device": "cpu", "collect": {"num_envs": 8}, "agent": ppo}
        parts = InProcessRun(values)
        shared = parts.shared
        rate_limiter = parts.rate_limiter
        assert not rate_limiter.actors_may_step  # there is no policy yet
        learner = parts.make_learner()
        actors = [parts.open_actor(index) for index in range(2)]
        for working in (actors, actors[:1], actors[1:]):
            before = shared.replay.steps
            version = shared.policy.version
            while rate_limiter.actors_may_step:
                assert not rate_limiter.update_is_due
                for actor in working:
                    actor.step()
            assert 64 <= shared.replay.steps - before < 64 + 8
            if lose:
                learner.update(0.0)
                learner.publish()
                learner.snapshot()
                learner = parts.make_learner()
            while rate_limiter.update_is_due:
                assert (shared.policy.version, rate_limiter.actors_may_step) == (version, False)
                learner.update(0.0)
        assert shared.updates == 3 * 3 * 4
        return shared.snapshot.read()[1]

    assert run(lose=True) == run(lose=False)


@pytest.mark.slow
def test_it_learns_straight(tmp_path):
    support.command(
        "train", *SMALL, "--serial", "--steps", 50_000, *settings(eval__episodes=10), "--out", tmp_path / "run"
    )
    result = support.scores(tmp_path / "run", "--episodes", 30)
    assert result["success_rate"] >= 0.95
    assert result["lateral_error"] <= 0.2
    assert {"kl", "clipped", "entropy"} <= read_rows(tmp_path / "run" / "metrics.jsonl")[-2].keys()


@pytest.mark.slow
def test_on_servers_it_survives_the_loss_of_an_actor_and_a_learner_and_resumes(lite, trainer):
    servers = ",".join(lite().address for _ in range(2))
    changes = settings(agent__ppo__rollout_steps=256, eval__episodes=1, eval__every=2000)
    run = trainer(*SMALL, "--servers", servers, "--learners", 2, "--steps", "1e7", *changes)
    for role in ("actor", "learner"):
        run.makes_progress()
        os.kill(run.pid(role), signal.SIGKILL)
        run.until(lambda role=role: run.record["restarts"][role])
    run.makes_progress()
    run.until(lambda: run.record["best"])
    run.process.terminate()
    run.ends_with(143)
    steps = run.record["steps"]
    updates = run.record["updates"]
    further = ["--sim", "builtin", "--learners", 1, "--actors", 3, "--steps", steps + 2000]
    assert f"update {updates:,}," in support.command("train", "--resume", run.out, *further).stdout
    assert run.record["updates"] >= updates + 5 * 6
