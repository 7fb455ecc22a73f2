"""Behaviour cloning and IQL against their equations, and a data set's shard of the replay buffer."""

import numpy as np
import pytest
import torch
from small_agents import FLAT, agent, batch_for, learn, one_step_episodes, random_transitions, space_spec_of

from carla_rl.agents.config import BetaConfig, PriorityConfig
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.replay.buffer import ONE_STEP, ReplayBuffer, Shard, Transitions
from carla_rl.agents.replay.prioritized import PrioritizedReplay
from carla_rl.agents.spaces import Field, SpaceSpec

COUNT = 64
CUES = torch.linspace(-0.9, 0.9, 19)[:, None]


def perturbed(algo, space_spec=FLAT, **changes):
    """Its targets differ from its networks."""
    algorithm = agent(algo, space_spec, **changes)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in algorithm.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return algorithm


def numbers(packed):
    return torch.from_numpy(packed["observation"])


def std_of(policy, state):
    action, _ = policy.actor.sample(state, torch.ones(len(state), 1))
    return (action.atanh() - policy.actor(state).atanh())[:, 0].tolist()


def test_the_gradient_of_cloning_is_that_derived_by_hand():
    """The gradient of a last layer's bias is the batch's mean gradient with respect to that output."""
    old, new = (perturbed("bc") for _ in range(2))
    transitions = random_transitions(FLAT, np.random.default_rng(0), COUNT)
    learn(new, transitions)
    own = old.policy.actor.layers(numbers(transitions.observation))[:, 0].tanh().detach().numpy()
    slope = 2 * (own - transitions.action[:, 0])
    assert new.policy.actor.layers[-1].bias.grad.tolist() == pytest.approx([(slope * (1 - own**2)).mean(), 0], abs=1e-6)


def test_discrete_actions_are_cloned_by_cross_entropy():
    space_spec = SpaceSpec(FLAT.fields, (), (0,), (2,), discrete=True)
    old, new = (perturbed("bc", space_spec) for _ in range(2))
    rng = np.random.default_rng(0)
    transitions = random_transitions(FLAT, rng, COUNT)._replace(action=rng.integers(3, size=(COUNT, 1)))
    learn(new, transitions)
    probabilities = old.policy.actor.logits(numbers(transitions.observation)).softmax(1).detach().numpy()
    expected = (probabilities - np.eye(3)[transitions.action[:, 0]]).mean(0)
    assert new.policy.actor.logits[-1].bias.grad.tolist() == pytest.approx(expected, abs=1e-6)


def test_the_gradients_of_iql_are_those_derived_by_hand():
    settings = {"gamma": 0.9, "reward_scale": 2, "tau": 0.25}
    old, new = (perturbed("iql", expectile=0.8, inverse_temperature=5, max_weight=1.5, **settings) for _ in range(2))
    rng = np.random.default_rng(0)
    transitions = random_transitions(FLAT, rng, COUNT)
    importance = torch.tensor(rng.random(COUNT)).float()
    with torch.no_grad():  # so that advantages have both signs
        state = numbers(transitions.observation)
        action = torch.tensor(transitions.action).float()
        both_targets = old.target_critics(state, action)[:, :, 0]
        target_q = torch.minimum(both_targets[0], both_targets[1])
        shift = (target_q - old.value(state)).median()
        for algorithm in (old, new):
            algorithm.value_network.biases[-1] += shift
    new.learn(batch_for(new, transitions, importance.numpy()), 0.0)

    with torch.no_grad():
        u = target_q - old.value(state)
        of_value = -2 * torch.where(u > 0, 0.8, 0.2) * u
        discount = torch.tensor(0.9**transitions.span * ~transitions.terminated).float()
        y = 2 * torch.tensor(transitions.reward).float() + discount * new.value(numbers(transitions.next_observation))
        of_q = 2 * (old.critics(state, action)[:, :, 0] - y)
        weight = (5 * (target_q - new.value(state))).exp().clamp(max=1.5)
        own = old.policy.actor.layers(state)[:, 0].tanh()
        of_actor = weight * 2 * (own - action[:, 0]) * (1 - own**2)
    assert 0 < (weight == 1.5).sum() < COUNT / 2
    for bias, gradient in [
        (new.value_network.biases[-1], of_value[None]),
        (new.critics.biases[-1], of_q),
        (new.policy.actor.layers[-1].bias, torch.stack([of_actor, 0 * of_actor])),
    ]:
        assert torch.allclose(bias.grad.ravel(), (gradient * importance).mean(1), rtol=1e-3, atol=1e-6)
    moved = 0.75 * old.target_critics.biases[-1] + 0.25 * new.critics.biases[-1]
    assert torch.allclose(new.target_critics.biases[-1], moved)


def test_iql_finds_the_best_action_in_random_data_where_cloning_finds_the_mean():
    errors = {}
    for algo, changes in (("bc", {}), ("iql", {"inverse_temperature": 10, "max_weight": 100, "tau": 0.2})):
        algorithm = agent(algo, learning_rate=1e-2, **changes)
        rng = np.random.default_rng(0)
        for update in range(150):
            learn(algorithm, one_step_episodes(rng, lambda cue, action: -2 * np.abs(action - cue / 2)), update / 150)
        errors[algo] = (algorithm.policy(Inputs((), CUES)) - CUES / 2).abs().mean()
    assert errors["iql"] < 0.05 < 0.2 < errors["bc"]


def test_iql_keeps_its_policy_while_the_critics_warm_up():
    algorithm = agent("iql", critic_warmup_updates=1)
    rng = np.random.default_rng(0)
    actions = [algorithm.policy(Inputs((), CUES))]
    for _ in range(2):
        learn(algorithm, random_transitions(FLAT, rng, COUNT))
        actions.append(algorithm.policy(Inputs((), CUES)))
    assert actions[0].equal(actions[1])
    assert not actions[1].equal(actions[2])


@pytest.mark.parametrize("algo", ["bc", "iql"])
@pytest.mark.parametrize("hide", [False, True])
def test_a_policy_copies_its_last_action_unless_that_is_hidden(algo, hide):
    """The cue is seen through noise, and the last action gives the answer away."""
    space_spec = space_spec_of(Field("observation", (2,)))
    algorithm = agent(algo, space_spec, last_action=(1,), hide_last_action=hide, learning_rate=1e-2)
    rng = np.random.default_rng(0)
    ones = np.ones(256, int)
    for update in range(80):
        action = rng.uniform(-0.7, 0.7, (256, 1))
        packed = {"observation": np.hstack([action + rng.normal(0, 0.1, action.shape), action]).astype("f4")}
        learn(algorithm, Transitions(packed, action, 0 * ones, ones > 0, packed, ones), update / 80)
    after_a_mistake = algorithm.policy(Inputs((), torch.tensor([[0.4, -0.4]]))).item()
    assert after_a_mistake > 0.3 if hide else after_a_mistake < 0.1


def test_a_smoothed_clone_blends_the_label_with_the_last_action_and_still_does_not_copy_it():
    """In the data, the two are equal. The least of (a − label)² + w(a − last)² is at (label + w·last)/(1 + w)."""
    algorithm = agent(
        "bc", space_spec_of(Field("observation", (2,))), last_action=(1,), smoothness=3, learning_rate=1e-2
    )
    rng = np.random.default_rng(0)
    ones = np.ones(256, int)
    for update in range(150):
        action = rng.uniform(-0.7, 0.7, (256, 1))
        packed = {"observation": np.hstack([action, action]).astype("f4")}
        learn(algorithm, Transitions(packed, action, 0 * ones, ones > 0, packed, ones), update / 150)
    actions = algorithm.policy(Inputs((), torch.tensor([[0.4, -0.4], [-0.6, 0.6], [0.5, 0.5]])))
    assert actions.flatten().tolist() == pytest.approx([-0.2, 0.3, 0.5], abs=0.04)


def test_a_cloned_policy_keeps_its_standard_deviation_whatever_it_started_from():
    algorithm = agent("bc", action_std=0.3, learning_rate=0.01)
    algorithm.start_from(perturbed("sac").policy)
    for _ in range(3):
        learn(algorithm, random_transitions(FLAT, np.random.default_rng(0), COUNT))
    assert std_of(algorithm.policy, CUES) == pytest.approx([0.3] * len(CUES), abs=1e-4)


@pytest.mark.parametrize(("source", "target"), [("bc", "td3"), ("td3", "dsac"), ("td3", "ppo"), ("iql", "sac")])
def test_any_continuous_actor_starts_with_the_actions_of_any_other(source, target):
    space_spec = SpaceSpec(FLAT.fields, (2,), (-1.0, -1.0), (1.0, 1.0))
    given = perturbed(source, space_spec).policy
    algorithm = agent(target, space_spec)
    algorithm.start_from(given)
    for policy in (algorithm.policy, getattr(algorithm, "target_policy", algorithm.policy)):
        assert torch.allclose(policy(Inputs((), CUES)), given(Inputs((), CUES)), atol=1e-6)
    if source == "td3":
        assert std_of(algorithm.policy, CUES) == pytest.approx([0.1] * len(CUES), abs=1e-4)


def test_the_teachers_share_falls_linearly_to_nothing():
    beta = BetaConfig(initial=0.8, until=0.5)
    assert [beta.at(progress) for progress in (0, 0.25, 0.5, 1)] == pytest.approx([0.8, 0.4, 0, 0])


def seeded_replay():
    """A data set with rewards from 1 to 11 in two chunks, and an actor that has overwritten its own rewards of -1."""
    dataset = Shard(FLAT, rows=13, worlds=1)
    for first in (0, 6):
        numbers = np.arange(first, first + 6, dtype="f4")[:, None]
        dataset.fill({"obs.observation": numbers[:, :, None], "reward": numbers, "linked": numbers > first})
    replay = ReplayBuffer(FLAT, 14, actors=1, worlds=2, dataset=dataset)
    for row in range(30):
        replay.shards[0].append({"observation": np.full((2, 1), -1.0)}, reward=-1, linked=row > 0)
    return replay


def test_a_data_set_is_sampled_whole_beside_the_actors_steps_and_is_never_overwritten():
    replay = seeded_replay()
    assert (replay.steps, replay.size) == (58, 22)
    batch = replay.sample(11_000, np.random.default_rng(0))
    rewards, counts = np.unique(batch.reward, return_counts=True)
    assert rewards.tolist() == [-1, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11]
    assert counts == pytest.approx([6000] + [500] * 10, rel=0.15)
    of_data = batch.reward > 0
    assert np.array_equal(batch.observation["observation"][of_data, 0], batch.reward[of_data] - 1)


def test_priorities_cover_a_data_set_and_are_restored():
    replay = seeded_replay()
    config = PriorityConfig(enabled=True, alpha=1)
    rng = np.random.default_rng(0)
    priorities = PrioritizedReplay(replay, config)
    batch, _, cells = priorities.sample(1000, rng, ONE_STEP, 0.0)
    assert len(set(batch.reward)) == 11
    priorities.update(cells, np.where(batch.reward == 8, 1000.0, 0.0))
    restored = PrioritizedReplay(replay, config)
    restored.restore(priorities.state())
    batch, _, _ = restored.sample(100, rng, ONE_STEP, 0.0)
    assert set(batch.reward) == {8}
