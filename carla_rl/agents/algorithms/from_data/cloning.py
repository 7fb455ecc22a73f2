"""Fitting a policy to given actions, which behaviour cloning, DAgger and IQL all do.

For a Box, the policy is SAC's Gaussian with a fixed standard deviation, so RL can go on from it. Its deterministic
action is fitted in the action's own range: a likelihood under tanh would be ruled by the actions that lie on a bound.
"""

from __future__ import annotations

import torch
from torch import Tensor

from carla_rl.agents.algorithms.base import Algorithm
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.networks.actors import CategoricalActor, PolicyNetwork
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.policy.warm_start import DEFAULT_STD, set_std
from carla_rl.agents.replay.loader import Batch
from carla_rl.settings import setting

HIDING_NOISE = 0.5  # the standard deviation of what stands in for the hidden inputs, which are of order 1


class CloningConfig(AgentConfig):
    action_std: float = setting(DEFAULT_STD, "The policy's standard deviation, where it is sampled", ge=0.01, le=2)
    hide_last_action: bool = setting(True, "Learn with noise for the last action and what gives it away")


class Cloning(Algorithm[Batch]):
    SUCCESSOR_RAMP_UPDATES = 2000

    settings: CloningConfig
    hidden_inputs: Tensor  # positions among the observation's numbers

    def build(self) -> None:
        """Call it once `policy` exists."""
        set_std(self.policy, self.settings.action_std)
        hidden = self.last_action_inputs if self.settings.hide_last_action else ()
        self.register_buffer("hidden_inputs", torch.tensor(hidden, dtype=torch.int64), persistent=False)

    def start_from(self, policy: PolicyNetwork) -> None:
        super().start_from(policy)
        set_std(self.policy, self.settings.action_std)

    def without_last_action(self, observation: Inputs) -> Inputs:
        """A smooth driver's last action predicts its next. A policy that learns so repeats its own mistakes."""
        if not len(self.hidden_inputs):
            return observation
        noise = HIDING_NOISE * self.randn(len(observation.numbers), len(self.hidden_inputs))
        return observation._replace(numbers=observation.numbers.index_copy(1, self.hidden_inputs, noise))

    def imitation_loss(self, features: Tensor, action: Tensor) -> Tensor:
        """(batch,): Σ(π − a)² over a continuous action, and −log π(a) for a discrete one."""
        actor = self.policy.actor
        if isinstance(actor, CategoricalActor):
            return -actor.log_prob(features, action)
        return (actor(features) - action).square().sum(1)
