"""TD3: two critics, and a deterministic actor whose target action is smoothed by noise."""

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
from carla_rl.settings import setting


class TD3Config(DeterministicConfig, SingleAgentConfig):
    target_policy_noise: float = setting(0.2, "Standard deviation of the noise on the target's action", ge=0, le=2)
    target_noise_clip: float = setting(0.5, "The bound on that noise", ge=0, le=2)


class TD3(DeterministicActorCritic):
    CONFIG = TD3Config
    NUM_CRITICS = 2

    settings: TD3Config

    def smoothed_action(self, next_features: Tensor) -> Tensor:
        """Target policy smoothing: π′ + clip(0.2z, ±0.5) by default, kept within the action's bounds."""
        action = self.target_policy.actor(next_features)
        noise = self.settings.target_policy_noise * self.randn(*action.shape)
        clip = self.settings.target_noise_clip
        return (action + noise.clamp(-clip, clip)).clamp(-1, 1)

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·min Q′(π′ + noise)."""
        next_q, _ = self.predict(self.target_critics, next_features, self.smoothed_action(next_features))
        q, _ = self.predict(self.critics, features, batch.action)
        return squared_error(q, batch.reward + batch.discount * next_q.amin(0))
