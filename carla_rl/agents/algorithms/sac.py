"""SAC, with two critics or one. As in DSAC, the next action comes from a target actor."""

from __future__ import annotations

from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import Fit, Soft, squared_error
from carla_rl.agents.algorithms.base import Batch


class Sac(Soft):
    CRITICS = 2

    def fit(self, batch: Batch, features: Tensor, next_features: Tensor) -> Fit:
        """y = r + discount·(min Q′(a′) − α log π′(a′))."""
        action, log_density = self.sample(self.target_policy.actor, next_features)
        next_q, _ = self.predict(self.target_critics, next_features, action)
        q, _ = self.predict(self.critics, features, batch.action)
        return squared_error(q, batch.reward + batch.discount * (next_q.amin(0) - self.alpha * log_density))


class SingleQSac(Sac):
    CRITICS = 1
