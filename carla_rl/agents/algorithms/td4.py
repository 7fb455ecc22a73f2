"""TD4: the first DSAC's critic with TD3's deterministic, smoothed actor."""

from __future__ import annotations

from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import CriticLoss, DeterministicActorCritic
from carla_rl.agents.algorithms.base import Batch
from carla_rl.agents.algorithms.dsac_v1 import SampledReturn


class TD4(SampledReturn, DeterministicActorCritic):
    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·(Q′ + clip(z, ±2)·σ′), at π′ + noise."""
        value = self.sampled_return(next_features, self.smoothed_action(next_features))
        return self.loss_against(batch.reward + batch.discount * value, features, batch.action)
