"""The first DSAC: one critic that predicts a Gaussian return and learns from a sampled target."""

from __future__ import annotations

import torch
from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import (
    ActorCritic,
    CriticLoss,
    OffPolicyConfig,
    SoftActorCritic,
    SoftConfig,
)
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.replay.loader import Batch
from carla_rl.settings import setting


class SampledReturnConfig(OffPolicyConfig):
    td_bound: float = setting(20.0, "Clips the TD error that sigma learns from", gt=0)
    adaptive_bound: bool = setting(False, "First clip the target to three sigmas around Q")


class SampledReturnCritic(ActorCritic):
    """The distributional critic of DSAC-v1 and TD4."""

    NUM_CRITICS = 1
    CRITIC_OUTPUTS = 2

    settings: SampledReturnConfig

    def predict(self, critics: Critics, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """With t = tanh(x/4), log σ is 4t if positive and otherwise 0.1t, so σ spans 0.90 to 54.6."""
        q, raw_sigma = critics(features, action).unbind(2)
        t = torch.tanh(raw_sigma / 4)
        return q, torch.where(t > 0, 4 * t, 0.1 * t).exp()

    def sampled_return(self, next_features: Tensor, action: Tensor) -> Tensor:
        """Q′ + clip(z, ±2)·σ′."""
        q, sigma = self.predict(self.target_critics, next_features, action)
        return q + self.randn(len(action)).clamp(-2, 2) * sigma

    def gaussian_loss(self, target: Tensor, features: Tensor, action: Tensor) -> CriticLoss:
        """L = (Q − y)²/(2 sg(σ)²) + (sg(Q) − ȳ)²/(2σ²) + log σ, where ȳ = Q + clip(y − Q, ±bound).

        sg stops gradients, so that bound affects only σ. The adaptive one first clips y to Q ± 3σ, and affects Q too.
        """
        q, sigma = self.predict(self.critics, features, action)
        fixed_q = q.detach()
        fixed_sigma = sigma.detach()
        if self.settings.adaptive_bound:
            target = target.clamp(fixed_q - 3 * fixed_sigma, fixed_q + 3 * fixed_sigma)
        bounded_error = (target - fixed_q).clamp(-self.settings.td_bound, self.settings.td_bound)
        q_loss = (q - target).square() / (2 * fixed_sigma.square())
        sigma_loss = bounded_error.square() / (2 * sigma.square())
        return CriticLoss(q_loss + sigma_loss + sigma.log(), q, target, sigma)


class DSACv1Config(SampledReturnConfig, SoftConfig):
    """The settings of its critic and of its actor."""


class DSACv1(SampledReturnCritic, SoftActorCritic):
    CONFIG = DSACv1Config
    NOISE_CLIP = 3.0

    settings: DSACv1Config

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·(Q′ + clip(z, ±2)·σ′ − α log π′(a′))."""
        next_action, log_prob = self.sample(self.target_policy.actor, next_features)
        next_value = self.sampled_return(next_features, next_action) - self.alpha * log_prob
        return self.gaussian_loss(batch.reward + batch.discount * next_value, features, batch.action)
