"""DSAC-T: distributional soft actor-critic with three refinements (Duan et al., arXiv:2310.05858).

Each of two critics predicts a Gaussian return, with mean Q and deviation σ.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from carla_rl.agents.algorithms.actor_critic import CriticLoss, SoftActorCritic
from carla_rl.agents.algorithms.base import Batch
from carla_rl.agents.networks.critics import Critics

HUBER = 50.0
STABILISER = 0.1


def critic_losses(
    q: Tensor, sigma: Tensor, mean_target: Tensor, sample_target: Tensor, typical_sigma: Tensor
) -> Tensor:
    """Losses whose gradients are, with m the running mean of σ, δ = y_q − Q and e = clip(y_z − Q, ±3m):

        ∂L/∂Q = −w·clip(δ, ±50)
        ∂L/∂σ = −w·(2h(e) − σ²)/(σ + 0.1)        w = clip(m²/(σ² + 0.1), 0.1, 10)

    h is Huber's function, e²/2 near zero. Without the factor 2, σ would settle at 0.7 of the true deviation.
    """
    with torch.no_grad():
        weight = (typical_sigma.square() / (sigma.square() + STABILISER)).clamp(0.1, 10)
        error = (sample_target - q).clamp(-3 * typical_sigma, 3 * typical_sigma)
        spread = 2 * F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=HUBER)
        q_gradient = -weight * (mean_target - q).clamp(-HUBER, HUBER)
        sigma_gradient = -weight * (spread - sigma.square()) / (sigma + STABILISER)
    return q_gradient * q + sigma_gradient * sigma


class DSAC(SoftActorCritic):
    CRITICS = 2
    OUTPUTS = 2
    typical_sigma: Tensor

    def build(self) -> None:
        super().build()
        self.register_buffer("typical_sigma", torch.zeros(self.CRITICS, 1))

    def predict(self, critics: Critics, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        q, raw = critics(features, action).unbind(2)
        return q, F.softplus(raw)

    def targets(self, batch: Batch, next_features: Tensor) -> tuple[Tensor, Tensor]:
        """y_q = r + discount·(Q′ − α log π′(a′)) and y_z = y_q + discount·clip(z, ±3)·σ′, from the lower critic."""
        action, log_prob = self.sample(self.target_policy.actor, next_features)
        both_q, both_sigma = self.predict(self.target_critics, next_features, action)
        q, lower = both_q.min(0)
        sigma = both_sigma.gather(0, lower[None])[0]
        mean_target = batch.reward + batch.discount * (q - self.alpha * log_prob)
        return mean_target, mean_target + batch.discount * self.randn(len(q)).clamp(-3, 3) * sigma

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        mean_target, sample_target = self.targets(batch, next_features)
        q, sigma = self.predict(self.critics, features, batch.action)
        mean_sigma = sigma.detach().mean(1, keepdim=True)
        self.distributed.average([mean_sigma])
        self.typical_sigma.lerp_(mean_sigma, self.settings.tau if self.updates else 1.0)
        return CriticLoss(
            critic_losses(q, sigma, mean_target, sample_target, self.typical_sigma), q, mean_target, sigma
        )
