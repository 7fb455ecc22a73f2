"""Passes a trained policy's weights to another algorithm's policy, whose actor may be of the other continuous kind."""

from __future__ import annotations

import math

import torch
from torch import nn

from carla_rl.agents.networks.actors import LOG_STD_RANGE, DeterministicActor, GaussianActor, PolicyNetwork

DEFAULT_STD = 0.1  # before tanh; about where SAC's target entropy puts it


def copy_policy(source: PolicyNetwork, target: PolicyNetwork) -> None:
    """Afterwards both give the same deterministic action. A Gaussian actor that gets no spread has DEFAULT_STD."""
    if type(source.actor) is type(target.actor):
        target.load_state_dict(source.state_dict())
        return
    assert isinstance(source.actor, (DeterministicActor, GaussianActor))
    assert isinstance(target.actor, (DeterministicActor, GaussianActor))
    target.encoder.load_state_dict(source.encoder.state_dict())
    with torch.no_grad():
        for own, given in zip(target.actor.parameters(), source.actor.parameters(), strict=True):
            rows = min(len(own), len(given))  # the mean comes first in a Gaussian's last layer
            own[:rows] = given[:rows]
    set_std(target, DEFAULT_STD)


@torch.no_grad()
def set_std(policy: PolicyNetwork, std: float) -> None:
    """Gives a Gaussian actor this standard deviation in every state. Other actors stay as they are."""
    if not isinstance(policy.actor, GaussianActor):
        return
    low, high = LOG_STD_RANGE
    fraction = (math.log(std) - low) / (high - low)
    output = policy.actor.layers[-1]
    assert isinstance(output, nn.Linear)
    action_dim = output.out_features // 2
    output.weight[action_dim:] = 0
    output.bias[action_dim:] = math.log(fraction / (1 - fraction)) - 1  # the inverse of the actor's offset sigmoid
