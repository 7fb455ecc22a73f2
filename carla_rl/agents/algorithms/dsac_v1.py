"""The first DSAC: one critic that predicts a Gaussian return and learns from a sampled target."""

from __future__ import annotations

import torch
from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import ActorCritic, CriticLoss, SoftActorCritic
from carla_rl.agents.algorithms.base import Batch
from carla_rl.agents.networks.critics import Critics


class SampledReturn(ActorCritic):
    """The critic of DSAC and TD4."""

    CRITICS = 1
    OUTPUTS = 2

    def predict(self, critics: Critics, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """With t = tanh(x/4), log σ is 4t if positive and otherwise 0.1t, so σ spans 0.90 to 54.6."""
        q, raw = critics(features, action).unbind(2)
        t = torch.tanh(raw / 4)
        return q, torch.where(t > 0, 4 * t, 0.1 * t).exp()

    def sampled_return(self, next_features: Tensor, action: Tensor) -> Tensor:
        """Q′ + clip(z, ±2)·σ′."""
        q, sigma = self.predict(self.target_critics, next_features, action)
        return q + self.randn(len(action)).clamp(-2, 2) * sigma

    def loss_against(self, target: Tensor, features: Tensor, action: Tensor) -> CriticLoss:
        """L = (Q − y)²/(2 sg(σ)²) + (sg(Q) − ȳ)²/(2σ²) + log σ, where ȳ = Q + clip(y − Q, ±bound).

        sg stops gradients, so that bound affects only σ. The adaptive one first clips y to Q ± 3σ, and affects Q too.
        """
        q, sigma = self.predict(self.critics, features, action)
        fixed_q = q.detach()
        fixed_sigma = sigma.detach()
        if self.settings.adaptive_bound:
            target = target.clamp(fixed_q - 3 * fixed_sigma, fixed_q + 3 * fixed_sigma)
        bounded = (target - fixed_q).clamp(-self.settings.td_bound, self.settings.td_bound)
        losses = (q - target).square() / (2 * fixed_sigma.square()) + bounded.square() / (2 * sigma.square())
        return CriticLoss(losses + sigma.log(), q, target, sigma)


class DSACv1(SampledReturn, SoftActorCritic):
    NOISE_BOUND = 3.0

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·(Q′ + clip(z, ±2)·σ′ − α log π′(a′))."""
        action, log_prob = self.sample(self.target_policy.actor, next_features)
        value = self.sampled_return(next_features, action) - self.alpha * log_prob
        return self.loss_against(batch.reward + batch.discount * value, features, batch.action)
