"""TD4: TD3 with the distributional critic of the first DSAC."""

from __future__ import annotations

from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import CriticLoss
from carla_rl.agents.algorithms.dsac_v1 import SampledReturnConfig, SampledReturnCritic
from carla_rl.agents.algorithms.td3 import TD3, TD3Config
from carla_rl.agents.replay.loader import Batch


class TD4Config(SampledReturnConfig, TD3Config):
    """The settings of both of TD4's parents."""


class TD4(SampledReturnCritic, TD3):
    CONFIG = TD4Config

    settings: TD4Config

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·(Q′ + clip(z, ±2)·σ′), at π′ + noise."""
        next_value = self.sampled_return(next_features, self.smoothed_action(next_features))
        return self.gaussian_loss(batch.reward + batch.discount * next_value, features, batch.action)
