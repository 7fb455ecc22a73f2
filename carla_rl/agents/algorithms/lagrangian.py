"""The Lagrangian method for a cost limit d: maximise the return while an episode's expected cost J is at most d.

A cost critic predicts the discounted cost to come, the policy is charged λ for each unit of it, and the multiplier λ
rises while training episodes cost more than d. The losses are added within `optimizer_step`, so a subclass keeps the
limit whatever losses of its own it has.
"""

from __future__ import annotations

import abc
import copy
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from carla_rl.agents.algorithms.actor_critic import SoftActorCritic, SoftConfig
from carla_rl.agents.algorithms.base import Algorithm, BatchType, UpdateInfo, polyak_update
from carla_rl.agents.config import AgentConfig, NetworkConfig
from carla_rl.agents.cost_limit import CostLimitConfig, check_limit_is_kept, cost_limit_of
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.replay.loader import Batch
from carla_rl.errors import CarlaRLError

INITIAL_LOGIT = -3.0  # a new cost critic predicts about 0.05


class CostCritic(torch.nn.Module):
    """Predicts the discounted cost to come as softplus(x).

    Where nothing can go wrong it is then flat, and λ does not magnify its errors into the policy's gradient.
    """

    def __init__(self, input_dim: int, config: NetworkConfig) -> None:
        super().__init__()
        self.network = Critics(1, input_dim, 1, config)

    def _logit(self, features: Tensor, action: Tensor | None) -> Tensor:
        if action is None:
            action = features[:, :0]
        return self.network(features, action)[0, :, 0] + INITIAL_LOGIT

    def forward(self, features: Tensor, action: Tensor | None = None) -> Tensor:
        """(batch,): Q_c, or without an action V_c."""
        return F.softplus(self._logit(features, action))

    def losses(self, features: Tensor, action: Tensor | None, target: Tensor) -> tuple[Tensor, Tensor]:
        """Losses with ∂L/∂x = Q_c − y, and Q_c. A squared error's gradient would vanish where Q_c is wrongly 0."""
        logit = self._logit(features, action)
        predicted = F.softplus(logit.detach())
        return (predicted - target.clamp_min(0)) * logit, predicted


class Lagrangian(Algorithm[BatchType]):
    """An algorithm that takes `agent.cost_limit`. Without that setting it adds nothing."""

    cost_critic: CostCritic
    lagrange_multiplier: Tensor

    @property
    def is_constrained(self) -> bool:
        return cost_limit_of(self.settings) is not None

    def build_constraint(self, input_dim: int) -> None:
        """Makes the cost critic and the multiplier."""
        assert isinstance(self.settings, CostLimitConfig)
        options = self.settings.multiplier
        self.cost_critic = CostCritic(input_dim, self.policy_spec.network)
        self.register_buffer("lagrange_multiplier", torch.tensor(min(options.initial, options.maximum)))
        self._cost_q: Tensor | None = None  # set by each update that trains the cost critic

    @abc.abstractmethod
    def episode_costs(self, batch: BatchType) -> Tensor | None:
        """Those of the latest training episodes, which come with each batch."""

    def add_cost_critic_loss(self, optimizer: torch.optim.Optimizer, loss: Tensor, predicted: Tensor) -> None:
        self.add_loss(optimizer, loss)
        self._cost_q = predicted.mean()

    def learn(self, batch: BatchType, progress: float) -> UpdateInfo:
        if not self.is_constrained:
            return super().learn(batch, progress)
        policy_is_frozen = self.critic_is_warming_up
        info = super().learn(batch, progress)
        if self._cost_q is None or self._added_losses:
            raise CarlaRLError(
                f"{type(self).__name__} bypasses agent.cost_limit. Have its `update` call the inherited one, and "
                "take every step with `self.optimizer_step` on the inherited optimizers. Or leave out the limit."
            )
        episode_costs = self.episode_costs(batch)
        if episode_costs is not None and not policy_is_frozen:
            self._update_multiplier(episode_costs)
        scalars = {**info.scalars, "cost_q": self._cost_q, "lagrange_multiplier": self.lagrange_multiplier.clone()}
        self._cost_q = None
        return info._replace(scalars=scalars)

    @torch.no_grad()
    def _update_multiplier(self, episode_costs: Tensor) -> None:
        """λ ← clip(λ + η(1 + λ)·clip((J − d)/max(d, 1/N), ±1), 0, λ_max), where J is the mean of N episodes.

        The violation is relative and the step grows with λ, so one η serves many scales of cost and reward. Without
        the 1/N, a single incident would be clipped under a small limit, and λ would settle too low.
        """
        assert isinstance(self.settings, CostLimitConfig)
        assert self.settings.cost_limit is not None
        limit = self.settings.cost_limit
        options = self.settings.multiplier
        totals = torch.stack([(episode_costs - limit).sum(), torch.ones_like(episode_costs).sum()])
        self.distributed.average([totals])  # each learner has read the replay buffer at another moment
        excess, count = totals.unbind()
        violation = (excess / (count * limit).clamp_min(1)).clamp(-1, 1)  # 0 until an episode has ended
        step = options.learning_rate * (1 + self.lagrange_multiplier) * violation
        self.lagrange_multiplier.add_(step).clamp_(0, options.maximum)

    def restore(self, arrays: Mapping[str, Tensor | np.ndarray]) -> None:
        check_limit_is_kept("networks.lagrange_multiplier" in arrays, self.settings)
        super().restore(arrays)


class SoftLagrangianConfig(CostLimitConfig, SoftConfig):
    """The settings of a soft actor-critic, and of a cost limit."""


class SoftLagrangian(Lagrangian[Batch], SoftActorCritic):
    """y_c = c + discount·Q_c′(a′), with no entropy bonus, and the actor's loss gains λ·Q_c(s, a)."""

    CONFIG: ClassVar[type[AgentConfig]] = SoftLagrangianConfig

    def build(self) -> None:
        super().build()
        if self.is_constrained:
            self.build_constraint(self.policy.encoder.features_dim + self.policy_spec.space_spec.actions)
            self.target_cost_critic = copy.deepcopy(self.cost_critic).requires_grad_(False)

    def critic_parameters(self) -> list[Tensor]:
        parameters = super().critic_parameters()
        return [*parameters, *self.cost_critic.parameters()] if self.is_constrained else parameters

    def episode_costs(self, batch: Batch) -> Tensor | None:
        return batch.episode_costs

    def update_critics(self, batch: Batch, features: Tensor, next_features: Tensor) -> UpdateInfo:
        if not self.is_constrained:
            return super().update_critics(batch, features, next_features)
        assert batch.cost is not None
        with torch.no_grad():
            next_action, _ = self.sample(self.target_policy.actor, next_features)
            target = batch.cost + batch.discount * self.target_cost_critic(next_features, next_action)
        losses, predicted = self.cost_critic.losses(features, batch.action, target)
        self.add_cost_critic_loss(self.critic_optimizer, (losses * batch.weight).mean(), predicted)
        info = super().update_critics(batch, features, next_features)

        if self.targets_are_due:
            polyak_update(self.target_cost_critic, self.cost_critic, self.settings.tau)
            if not self.critic_is_warming_up:
                action, _ = self.sample(self.policy.actor, features.detach())
                cost_q = self.cost_critic(features.detach(), action)
                self.add_loss(self.actor_optimizer, self.lagrange_multiplier * cost_q.mean())
        return info
