"""Behaviour cloning: supervised learning of a data set's actions. It has no critic."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from carla_rl.agents.algorithms.base import GoalRewardFactory, UpdateInfo
from carla_rl.agents.algorithms.from_data.cloning import Cloning, CloningConfig
from carla_rl.agents.algorithms.smoothness import Smoothed, SmoothnessConfig
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.networks.actors import PolicyNetwork
from carla_rl.agents.replay.buffer import NStepSampler, ReplayBuffer
from carla_rl.agents.replay.loader import Batch, BatchLoader


class BCConfig(CloningConfig, SmoothnessConfig):
    """Without a critic, these three are no settings."""

    gamma: ClassVar[float] = 0.0  # type: ignore[misc]
    reward_scale: ClassVar[float] = 1.0  # type: ignore[misc]
    critic_warmup_updates: ClassVar[int] = 0  # type: ignore[misc]


class BC(Cloning, Smoothed[Batch]):
    CONFIG: ClassVar[type[AgentConfig]] = BCConfig
    OFFLINE = True
    USES_REWARDS = False
    DISCRETE_ACTIONS = True

    last_action_columns: Tensor  # positions among the observation's numbers

    def build(self) -> None:
        self.policy = PolicyNetwork(self.policy_spec)
        super().build()
        columns = self.last_action_inputs[: self.policy_spec.space_spec.actions]
        self.register_buffer("last_action_columns", torch.tensor(columns, dtype=torch.int64), persistent=False)

    def make_optimizers(self) -> None:
        self.optimizer = self.adam(self.parameters(), self.settings.learning_rate)

    def make_loader(self, replay: ReplayBuffer, make_goal_reward_fn: GoalRewardFactory, prefetch: bool) -> BatchLoader:
        settings = self.settings
        sampler = NStepSampler(settings.observation.steps_back)
        batch_size = settings.batch_size // self.distributed.size
        return BatchLoader(replay, sampler, self.policy_spec.inputs, settings, batch_size, self.device, prefetch)

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, None]:
        raise NotImplementedError("it has no critic")

    def update(self, batch: Batch) -> UpdateInfo:
        """`smoothness` adds w‖π(s) − a₋₁‖², with a₋₁ as the policy is shown it.

        If that is noise, the policy learns to blend it with the label, and still cannot guess the label from it.
        """
        observation = self.without_last_action(batch.observation)
        self.policy.encoder.update_normalizer(observation, self.distributed)
        features = self.policy.encoder(observation)
        losses = self.imitation_loss(features, batch.action)
        loss = losses.mean()
        metrics = {"imitation_loss": loss.detach()}
        if self._penalty_is_due:
            shown_last_action = observation.numbers.index_select(1, self.last_action_columns)
            change = self._action_change(self.policy.actor(features), shown_last_action)
            loss = loss + self._smoothness * change
            metrics["action_change"] = change.detach()
        self.optimizer_step(self.optimizer, loss)
        return UpdateInfo(metrics, losses.detach())
