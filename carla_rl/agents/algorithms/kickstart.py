"""Kickstarting (Schmitt et al., arXiv:1803.03835): an on-policy student imitates a teacher in its own rollouts.

The teacher never drives, so the rollouts stay on-policy. A run has up to three stages:

1. In the warm-up, the student only imitates. That is DAgger on the newest rollout, with a learning rate of its own.
2. It learns from its rewards as well, while the weight of imitation falls.
3. It learns from its rewards alone.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from carla_rl.agents.algorithms.base import Algorithm, UpdateInfo
from carla_rl.agents.config import AgentConfig, KickstartConfig
from carla_rl.agents.networks.actors import Assessment, StochasticActor
from carla_rl.agents.replay.rollout_loader import Minibatch

SPREAD_WEIGHT = 0.1  # c in the imitation loss


class KickstartedConfig(AgentConfig):
    kickstart: KickstartConfig = KickstartConfig()

    @property
    def teaching(self) -> KickstartConfig:
        return self.kickstart


class Kickstarted(Algorithm[Minibatch]):
    """An on-policy algorithm that takes a teacher. Without one it adds nothing."""

    TAKES_TEACHER = True

    settings: KickstartedConfig
    imitation_weight: Tensor
    _imitates = False  # in this update
    _only_imitates = False

    def build(self) -> None:
        self.register_buffer("imitation_weight", torch.zeros(()), persistent=False)

    @property
    def _phase(self) -> Hashable:
        return self.critic_is_warming_up, self._imitates, self._only_imitates

    def learn(self, batch: Minibatch, progress: float) -> UpdateInfo:
        kickstart = self.settings.kickstart
        weight = kickstart.weight_at(progress)
        self.imitation_weight.fill_(weight)
        self._imitates = weight > 0 and batch.teacher_action is not None and not self.critic_is_warming_up
        self._only_imitates = self._imitates and progress < kickstart.warmup
        if not self._imitates:  # a phase's batches must all have the same fields
            batch = batch._replace(teacher_action=None, is_labelled=None)
        return super().learn(batch, progress)

    def _learning_rate_fraction(self, progress: float) -> float:
        """The warm-up anneals from its own rate to the algorithm's, whose annealing begins only then."""
        kickstart = self.settings.kickstart
        if not self.has_teacher:
            return super()._learning_rate_fraction(progress)
        if not self._only_imitates:
            return super()._learning_rate_fraction(kickstart.after_warmup(progress))
        initial = kickstart.learning_rate / self.settings.learning_rate
        return 1 + (initial - 1) * (1 + math.cos(math.pi * progress / kickstart.warmup)) / 2

    def _imitation_loss(self, features: Tensor, assessment: Assessment, batch: Minibatch) -> Tensor:
        """The mean over the labelled steps of Σ(π − a)² + c·Σ(log σ − log σ_teacher)², or of −log π(a) if discrete.

        Imitation moves the mean far within a round. Left to a clipped objective, σ would grow to cover that.
        """
        assert batch.teacher_action is not None
        assert batch.is_labelled is not None
        if assessment.log_std is None:
            assert isinstance(self.policy.actor, StochasticActor)
            losses = -self.policy.actor.log_prob(features, batch.teacher_action)
        else:
            error = assessment.deterministic_action - batch.teacher_action
            spread_error = assessment.log_std - math.log(self.settings.kickstart.std)
            losses = (error.square() + SPREAD_WEIGHT * spread_error.square()).sum(1)
        return (losses * batch.is_labelled).sum() / batch.is_labelled.sum().clamp_min(1)
