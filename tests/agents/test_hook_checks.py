"""What a user's overrides return is checked, and what is right trains as the parent does."""

import dataclasses
import re

import numpy as np
import pytest
import torch
from small_agents import FLAT, agent, batch_for, random_transitions

from carla_rl.user_code import Reference, UserCodeError


def updated(algo, method, change):
    """After one update, a subclass whose `method` changes what the inherited one returns, and its parent."""
    ours = agent(algo)
    parent = type(ours)

    def override(self, *arguments):
        return change(getattr(parent, method)(self, *arguments))

    subclass = type("Mine", (parent,), {method: override, "__module__": __name__})
    named_as_code = Reference(f"{parent.__module__}:{parent.__name__}")
    mine = subclass(dataclasses.replace(ours.policy_spec, algo=named_as_code), ours.settings, 0)
    batch = batch_for(ours, random_transitions(FLAT, np.random.default_rng(0), 8))
    for algorithm in (mine, ours):
        assert algorithm.learn(batch, 0.0).errors.shape == (8,)
    return mine, ours


@pytest.mark.parametrize(
    ("algo", "method", "change", "message"),
    [
        ("dsac", "actor_loss", lambda x: x[:, None] - x, "(8, 8). It must be a tensor of shape (8,), or its mean"),
        ("td3", "actor_loss", lambda x: x[:, None], "shape (8, 1). It must be"),
        ("maddpg", "actor_loss", lambda x: None, "returned None"),
        ("dsac", "estimate", lambda x: x[0], "It must be the pair"),
        ("dsac", "estimate", lambda x: (x[0], x[1][None]), "(1, 8) as sigma. It must be a tensor of shape (8,)"),
        ("dsac", "targets", lambda x: (x[0][:, None], x[1]), "(8, 1) as the target of Q"),
        ("sac", "critic_loss", lambda x: x.losses, "It must be a CriticLoss"),
        ("sac", "critic_loss", lambda x: x._replace(losses=x.losses.mean()), "() as losses"),
        ("ddpg", "critic_loss", lambda x: x._replace(losses=x.q - x.q.T), "(8, 8) as losses"),
        ("sac", "update_actor", lambda x: None, "It must be a dict"),
        ("ppo", "loss", lambda x: x[0], "It must be the pair"),
        ("ppo", "loss", lambda x: (x[0].expand(8), x[1]), "(8,) as the loss. It must be a tensor of shape ()"),
    ],
)
def test_a_wrong_return_is_refused(algo, method, change, message):
    with pytest.raises(UserCodeError, match=rf"^Mine\.{method} .*{re.escape(message)}"):
        updated(algo, method, change)


@pytest.mark.parametrize(
    ("algo", "method", "change"),
    [
        ("dsac", "actor_loss", torch.mean),
        ("td3", "actor_loss", torch.mean),
        ("dsac", "targets", tuple),
        ("sac", "estimate", tuple),
        ("double-q-sac", "critic_loss", lambda x: x),
        ("maddpg", "critic_loss", lambda x: x),
        ("ddpg", "critic_loss", lambda x: x._replace(losses=x.losses[0], q=x.q[0], target=x.target[0])),
        ("ppo", "loss", tuple),
    ],
)
def test_a_right_return_gives_the_parents_gradients(algo, method, change):
    mine, ours = updated(algo, method, change)
    torch.testing.assert_close(*([each.grad for each in algorithm.parameters()] for algorithm in (mine, ours)))
    assert mine.first_nan() is None
