"""SAC, with two critics or one. As in DSAC, the next action comes from a target actor."""

from __future__ import annotations

from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import CriticLoss, SoftActorCritic, squared_error
from carla_rl.agents.replay.loader import Batch


class SAC(SoftActorCritic):
    NUM_CRITICS = 2

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·(min Q′(a′) − α log π′(a′))."""
        next_action, log_prob = self.sample(self.target_policy.actor, next_features)
        next_q, _ = self.predict(self.target_critics, next_features, next_action)
        q, _ = self.predict(self.critics, features, batch.action)
        return squared_error(q, batch.reward + batch.discount * (next_q.amin(0) - self.alpha * log_prob))


class SingleQSAC(SAC):
    NUM_CRITICS = 1
