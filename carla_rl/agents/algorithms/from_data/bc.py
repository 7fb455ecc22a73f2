"""Behaviour cloning: supervised learning of a data set's actions. It has no critic."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from carla_rl.agents.algorithms.base import GoalRewardFactory, UpdateInfo
from carla_rl.agents.algorithms.from_data.cloning import Cloning, CloningConfig
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.networks.actors import PolicyNetwork
from carla_rl.agents.replay.buffer import NStepSampler, ReplayBuffer
from carla_rl.agents.replay.loader import Batch, BatchLoader


class BCConfig(CloningConfig):
    """Without a critic, these three are no settings."""

    gamma: ClassVar[float] = 0.0  # type: ignore[misc]
    reward_scale: ClassVar[float] = 1.0  # type: ignore[misc]
    critic_warmup_updates: ClassVar[int] = 0  # type: ignore[misc]


class BC(Cloning):
    CONFIG: ClassVar[type[AgentConfig]] = BCConfig
    OFFLINE = True
    USES_REWARDS = False
    DISCRETE_ACTIONS = True

    def build(self) -> None:
        self.policy = PolicyNetwork(self.policy_spec)
        super().build()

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
        observation = self.without_last_action(batch.observation)
        self.policy.encoder.update_normalizer(observation, self.distributed)
        losses = self.imitation_loss(self.policy.encoder(observation), batch.action)
        self.optimizer_step(self.optimizer, losses.mean())
        return UpdateInfo({"imitation_loss": losses.detach().mean()}, losses.detach())
