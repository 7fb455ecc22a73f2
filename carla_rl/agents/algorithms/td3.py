"""TD3: two critics, and a deterministic actor whose target action is smoothed by noise."""

from __future__ import annotations

from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import CriticLoss, DeterministicActorCritic, squared_error
from carla_rl.agents.algorithms.base import Batch


class TD3(DeterministicActorCritic):
    CRITICS = 2

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·min Q′(π′ + noise)."""
        next_q, _ = self.predict(self.target_critics, next_features, self.smoothed_action(next_features))
        q, _ = self.predict(self.critics, features, batch.action)
        return squared_error(q, batch.reward + batch.discount * next_q.amin(0))
