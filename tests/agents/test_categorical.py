"""PPO's policy for a Discrete space."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from small_agents import FLAT, agent

from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.policy.policy import decode_policy, encode_policy
from carla_rl.agents.replay.rollout_loader import Minibatch
from carla_rl.agents.spaces import SpaceSpec

ACTIONS = spaces.Discrete(4, start=-2)
DISCRETE = SpaceSpec.of(spaces.Box(-1, 1, (1,)), ACTIONS, {})
PROBS = torch.tensor([0.1, 0.2, 0.6, 0.1])


def biased(**changes):
    """Its policy is PROBS in every state."""
    algorithm = agent("ppo", DISCRETE, **changes)
    with torch.no_grad():
        algorithm.policy.actor.logits[-1].weight.zero_()
        algorithm.policy.actor.logits[-1].bias.copy_(PROBS.log())
    return algorithm


def test_samples_follow_the_probabilities():
    noise = torch.randn(20_000, 1, generator=torch.Generator().manual_seed(0))
    noise[:2, 0] = torch.tensor([-40, 40])
    action, log_prob = biased().policy.actor.sample(torch.zeros(20_000, 1), noise)
    index = action[:, 0].long()
    assert (index.bincount() / 20_000).tolist() == pytest.approx(PROBS.tolist(), abs=0.01)
    assert torch.allclose(log_prob, PROBS.log()[index])


def test_gradients_are_those_derived_by_hand():
    algorithm = biased(ppo={"entropy_coef": 0.3, "max_grad_norm": 1e9})
    state, shift, advantage, target = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    index = torch.arange(64) % 4
    old_log_prob = PROBS.log()[index] - shift / 3
    batch = Minibatch(Inputs((), state[:, None]), index[:, None].float(), old_log_prob, advantage, target)
    scalars = algorithm.learn(batch, 0.0).scalars

    ratio = (shift / 3).exp()
    free = torch.where(advantage > 0, ratio < 1.2, ratio > 0.8)
    entropy = -(PROBS * PROBS.log()).sum()
    from_advantage = -((free * ratio * advantage)[:, None] * (torch.eye(4)[index] - PROBS)).mean(0)
    from_entropy = 0.3 * PROBS * (PROBS.log() + entropy)
    assert torch.allclose(algorithm.policy.actor.logits[-1].bias.grad, from_advantage + from_entropy, atol=1e-5)
    assert scalars["entropy"].item() == pytest.approx(entropy.item())


def test_a_stored_policy_gives_the_likeliest_action_of_the_space():
    algorithm = biased()
    policy = decode_policy(encode_policy(algorithm.policy, algorithm.policy_spec, {}), "")
    action = policy(np.zeros(1, "f4"))
    assert action in ACTIONS
    assert action == 0
    assert policy(np.zeros((3, 1), "f4")).tolist() == [0, 0, 0]
    assert "discrete" not in FLAT.as_dict()
