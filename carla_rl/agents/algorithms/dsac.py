"""DSAC-T: distributional soft actor-critic with three refinements (Duan et al., arXiv:2310.05858).

Each of two critics predicts a Gaussian return, with mean Q and standard deviation σ.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from carla_rl.agents.algorithms.actor_critic import CriticLoss
from carla_rl.agents.algorithms.lagrangian import SoftLagrangian, SoftLagrangianConfig
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.replay.loader import Batch

HUBER_DELTA = 50.0
EPSILON = 0.1  # keeps a small σ from blowing up the gradients


class DSACConfig(SoftLagrangianConfig):
    """DSAC has no settings beyond its family's and the cost limit's."""


def critic_losses(
    q: Tensor, sigma: Tensor, mean_target: Tensor, sample_target: Tensor, typical_sigma: Tensor
) -> Tensor:
    """Losses whose gradients are, with m the running mean of σ, δ = y_q − Q and e = clip(y_z − Q, ±3m):

        ∂L/∂Q = −w·clip(δ, ±50)
        ∂L/∂σ = −w·(2h(e) − σ²)/(σ + 0.1)        w = clip(m²/(σ² + 0.1), 0.1, 10)

    h is Huber's function, e²/2 near zero. Without the factor 2, σ would settle at 0.7 of its true value.
    """
    with torch.no_grad():
        weight = (typical_sigma.square() / (sigma.square() + EPSILON)).clamp(0.1, 10)
        error = (sample_target - q).clamp(-3 * typical_sigma, 3 * typical_sigma)
        variance_target = 2 * F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=HUBER_DELTA)
        q_gradient = -weight * (mean_target - q).clamp(-HUBER_DELTA, HUBER_DELTA)
        sigma_gradient = -weight * (variance_target - sigma.square()) / (sigma + EPSILON)
    return q_gradient * q + sigma_gradient * sigma


class DSAC(SoftLagrangian):
    CONFIG = DSACConfig
    NUM_CRITICS = 2
    CRITIC_OUTPUTS = 2

    typical_sigma: Tensor  # (critics, 1): the running mean of σ

    def build(self) -> None:
        super().build()
        self.register_buffer("typical_sigma", torch.zeros(self.NUM_CRITICS, 1))

    def predict(self, critics: Critics, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        q, raw_sigma = critics(features, action).unbind(2)
        return q, F.softplus(raw_sigma)

    def targets(self, batch: Batch, next_features: Tensor) -> tuple[Tensor, Tensor]:
        """y_q = r + discount·(Q′ − α log π′(a′)) and y_z = y_q + discount·clip(z, ±3)·σ′, from the lower critic."""
        next_action, log_prob = self.sample(self.target_policy.actor, next_features)
        both_q, both_sigma = self.predict(self.target_critics, next_features, next_action)
        next_q, lower_critic = both_q.min(0)
        next_sigma = both_sigma.gather(0, lower_critic[None])[0]
        mean_target = batch.reward + batch.discount * (next_q - self.alpha * log_prob)
        z = self.randn(len(next_q)).clamp(-3, 3)
        sample_target = mean_target + batch.discount * z * next_sigma
        return mean_target, sample_target

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        mean_target, sample_target = self.targets(batch, next_features)
        q, sigma = self.predict(self.critics, features, batch.action)
        mean_sigma = sigma.detach().mean(1, keepdim=True)
        self.distributed.average([mean_sigma])
        self.typical_sigma.lerp_(mean_sigma, self.settings.tau if self.updates else 1.0)
        losses = critic_losses(q, sigma, mean_target, sample_target, self.typical_sigma)
        return CriticLoss(losses, q, mean_target, sigma)
