"""DDPG: one critic and a deterministic actor."""

from __future__ import annotations

from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import CriticLoss, DeterministicActorCritic, squared_error
from carla_rl.agents.algorithms.base import Batch


class DDPG(DeterministicActorCritic):
    CRITICS = 1

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·Q′(π′)."""
        next_q, _ = self.predict(self.target_critics, next_features, self.target_policy.actor(next_features))
        q, _ = self.predict(self.critics, features, batch.action)
        return squared_error(q, batch.reward + batch.discount * next_q)
