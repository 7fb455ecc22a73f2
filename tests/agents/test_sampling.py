"""n-step returns, histories and priorities."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_agents import DEVICES, FLAT, agent

from carla_rl.agents.config import AgentConfig, PreprocessingConfig, PriorityConfig
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.policy.history import History
from carla_rl.agents.policy.policy import Policy
from carla_rl.agents.replay.buffer import ONE_STEP, NStepSampler, ReplayBuffer
from carla_rl.agents.replay.loader import BatchLoader
from carla_rl.agents.replay.prioritized import PrioritizedReplay

episodes = st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=12)
observation_configs = st.builds(
    PreprocessingConfig, history=st.integers(1, 4), spacing=st.sampled_from(["even", "doubling"])
)


def write_episode(shard, number, length, terminates=False):
    """Episode e observes 100e + t at step t, and gets that reward on arriving."""
    for step in range(length + 1):
        value = 100.0 * number + step
        shard.append({"observation": [[value]]}, value, value, terminates and step == length, linked=step > 0)


@given(episodes, observation_configs, st.integers(1, 4), st.integers(24, 150))
def test_n_step_transitions_stop_at_both_ends_of_an_episode(lengths, config, n, capacity):
    replay = ReplayBuffer(FLAT, capacity, 1, 1)
    for number, (length, terminates) in enumerate(lengths):
        write_episode(replay.shards[0], number, length, terminates)
    drawn = replay.sample(200, np.random.default_rng(0), NStepSampler(config.steps_back, n, 0.5))
    for i, action in enumerate(drawn.action[:, 0]):
        number, step = divmod(int(action) - 1, 100)
        length, terminates = lengths[number]
        span = min(n, length - step)
        for observations, at in ((drawn.observation, step), (drawn.next_observation, step + span)):
            assert observations["observation"][i].tolist() == [
                100 * number + max(at - back, 0) for back in config.steps_back
            ]
        assert drawn.reward[i] == pytest.approx(sum(0.5**k * (action + k) for k in range(span)))
        assert (drawn.span[i], drawn.terminated[i]) == (span, terminates and step + span == length)


@given(observation_configs)
def test_actors_and_policies_see_the_history_that_replay_gives(config):
    algorithm = agent(observation=config.as_dict())
    policy = Policy(algorithm.policy, algorithm.policy_spec, {})
    history = History(config.steps_back, {"observation": np.zeros((2, 1), "f4")})
    for step in range(20):
        steps = np.array([step, step % 9])  # the second world starts again
        observations = (steps[:, None] / 10).astype("f4")
        history.push({"observation": observations}, episode_start=steps == 0)
        expected = (np.maximum(steps[:, None] - config.steps_back, 0) / 10).astype("f4")
        assert np.array_equal(history.stacked()["observation"], expected)
        policy.reset(steps == 0)
        assert np.allclose(policy(observations), algorithm.policy(Inputs((), torch.from_numpy(expected))).detach())


def test_transitions_are_drawn_by_priority_and_weighted_back():
    replay = ReplayBuffer(FLAT, 32, 2, 1)
    rng = np.random.default_rng(0)
    for number, shard in enumerate(replay.shards):
        write_episode(shard, number, 2)
    priorities = PrioritizedReplay(replay, PriorityConfig(enabled=True, alpha=0.5, beta=0.4))
    drawn, weights, cells = priorities.sample(100, rng, ONE_STEP, 0.0)
    assert set(weights) == {1}
    errors = {1: 1.0, 2: -4.0, 101: 9.0, 102: 16.0}
    priorities.update(cells, np.array([errors[reward] for reward in drawn.reward]))
    write_episode(replay.shards[0], 2, 1)  # a new one gets the highest priority so far

    restored = PrioritizedReplay(replay, PriorityConfig(enabled=True, alpha=0.5, beta=0.4))
    restored.restore(priorities.state())
    drawn, weights, _ = restored.sample(30_000, rng, ONE_STEP, 0.5)
    for reward, priority in {1: 1, 2: 2, 101: 3, 102: 4, 201: 4}.items():
        assert (drawn.reward == reward).mean() == pytest.approx(priority / 14, abs=0.01)
        assert weights[drawn.reward == reward] == pytest.approx(priority**-0.7, abs=0.001)


def test_priorities_follow_the_ring_as_it_wraps():
    replay = ReplayBuffer(FLAT, 16, 1, 1)
    rng = np.random.default_rng(0)
    priorities = PrioritizedReplay(replay, PriorityConfig(enabled=True))
    stale = None
    for number in range(12):
        write_episode(replay.shards[0], number, 6)
        drawn, _, cells = priorities.sample(300, rng, ONE_STEP, 0.0)
        assert set(drawn.reward) == set(replay.sample(300, rng).reward)
        assert np.array_equal(drawn.observation["observation"][:, 0] + 1, drawn.reward)
        stale = cells if stale is None else stale
    priorities.update(stale, np.full(len(stale), 1e6))  # errors that arrive after their cells were overwritten
    assert set(priorities.sample(300, rng, ONE_STEP, 0.0)[1]) == {1}


@pytest.mark.parametrize("device", DEVICES)
def test_prefetching_gives_the_same_batches_and_updates_priorities(device):
    replay = ReplayBuffer(FLAT, 200, 1, 1)
    device = torch.device(device)
    write_episode(replay.shards[0], 0, 90)
    priority = PriorityConfig(enabled=device.type == "cpu")  # only then does a CPU get the thread
    direct, ahead = (
        BatchLoader(replay, ONE_STEP, FLAT, AgentConfig(), 16, device, each, priority) for each in (False, True)
    )
    direct.rng = np.random.default_rng(0)
    ahead.rng = np.random.default_rng(0)
    for _ in range(5):
        assert all(a.equal(b) for a, b in zip(direct.next(0).tensors(), ahead.next(0).tensors(), strict=True))

    loader = BatchLoader(
        replay, ONE_STEP, FLAT, AgentConfig(), 64, device, prefetch=True, priority=PriorityConfig(enabled=True, alpha=1)
    )
    loader.rng = np.random.default_rng(0)
    for _ in range(30):
        batch = loader.next(0)
        loader.report((batch.reward == 7).float())
    assert (batch.reward == 7).float().mean() > 0.5


def test_small_batches_that_are_drawn_together_are_whole_and_mix_the_shards():
    replay = ReplayBuffer(FLAT, 400, 2, 1)
    for number, shard in enumerate(replay.shards):
        write_episode(shard, number, 90)
    loader = BatchLoader(replay, ONE_STEP, FLAT, AgentConfig(), 32, torch.device("cpu"), prefetch=True)
    loader.rng = np.random.default_rng(0)
    batches = [loader.next(0) for _ in range(20)]
    assert len({tuple(batch.reward.tolist()) for batch in batches}) == 20
    for batch in batches:
        assert len(batch.reward) == 32
        assert batch.reward.equal(batch.observation.numbers[:, 0] + 1)
        assert 0.2 < (batch.reward > 100).float().mean() < 0.8
