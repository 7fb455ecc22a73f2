"""DDPG: one critic and a deterministic actor."""

from __future__ import annotations

from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import (
    CriticLoss,
    DeterministicActorCritic,
    DeterministicConfig,
    SingleAgentConfig,
    squared_error,
)
from carla_rl.agents.replay.loader import Batch


class DDPGConfig(DeterministicConfig, SingleAgentConfig):
    """DDPG has no settings beyond its families'."""


class DDPG(DeterministicActorCritic):
    CONFIG = DDPGConfig
    NUM_CRITICS = 1

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·Q′(π′)."""
        next_action = self.target_policy.actor(next_features)
        next_q, _ = self.predict(self.target_critics, next_features, next_action)
        q, _ = self.predict(self.critics, features, batch.action)
        return squared_error(q, batch.reward + batch.discount * next_q)
