"""PPO (Schulman et al., arXiv:1707.06347). Its rollouts and advantages come from replay/rollout_loader.py.

For a Box, the policy is SAC's squashed Gaussian, so its actions are bounded and weights pass between the two kinds. For
a Discrete space it is categorical. The encoder learns from both the policy loss and the value loss.

With a cost limit, the advantage is that of the reward less λ times that of the cost, before it is standardised.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from carla_rl.agents.algorithms.base import GoalRewardFactory, UpdateInfo
from carla_rl.agents.algorithms.kickstart import Kickstarted, KickstartedConfig
from carla_rl.agents.algorithms.lagrangian import Lagrangian
from carla_rl.agents.algorithms.smoothness import Smoothed, SmoothnessConfig
from carla_rl.agents.cost_limit import CostLimitConfig
from carla_rl.agents.networks.actors import PolicyNetwork, StochasticActor
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.replay.buffer import ReplayBuffer
from carla_rl.agents.replay.overlapped_loader import OverlappedLoader
from carla_rl.agents.replay.rollout_loader import Minibatch, RolloutLoader
from carla_rl.settings import Settings, setting

POPART_RATE = 0.1  # how far the statistics of the returns move in each round
MIN_RETURN_VARIANCE = 1e-4
MAX_LOG_RATIO = 20  # keeps the ratio finite
MAX_IMITATING_LOG_RATIO = math.log(3)  # imitation moves the policy far beyond the clip range


class PPOUpdateConfig(Settings):
    """The table `agent.ppo`."""

    rollout_steps: int = setting(2048, "Steps that all actors together collect for one round of updates", ge=2)
    epochs: int = setting(3, "Passes over each rollout", ge=1, le=100)
    clip_range: float = setting(0.2, "How far the probability ratio may move from 1", gt=0, le=1)
    gae_lambda: float = setting(0.9, "Advantages go from one step's TD error at 0 to the whole return at 1", ge=0, le=1)
    entropy_coef: float = setting(0.005, "Weight of the policy's entropy in the loss", ge=0, le=10)
    value_coef: float = setting(0.5, "Weight of the value loss, on standardised returns", gt=0, le=100)
    max_grad_norm: float = setting(1.0, "The gradient is clipped to this norm", gt=0)
    critic_learning_rate: float | None = setting(
        None, "The initial learning rate of the critic's own layers; unset, agent.learning_rate", gt=0, le=1
    )
    overlap: bool = setting(False, "Collect the next rollout during each round, with weights that are older")


class PPOConfig(KickstartedConfig, SmoothnessConfig, CostLimitConfig):
    ROLLOUT_KEY = "agent.ppo.rollout_steps"

    ppo: PPOUpdateConfig = PPOUpdateConfig()

    @property
    def rollout_steps(self) -> int:
        return self.ppo.rollout_steps

    @property
    def overlaps_rollouts(self) -> bool:
        return self.ppo.overlap


class PPO(Lagrangian[Minibatch], Smoothed[Minibatch], Kickstarted):
    CONFIG = PPOConfig
    ON_POLICY = True
    DISCRETE_ACTIONS = True
    BUDGET_MULTIPLIER = 2
    PARALLEL_DEFAULTS: ClassVar[dict[str, Any]] = {"collect": {"device": "auto"}}
    FINE_TUNING_WARMUP_UPDATES = 48  # one round, by default: unlike Q, a state value needs no other actions

    settings: PPOConfig
    moments: Tensor  # the running mean and mean square of the returns

    def build(self) -> None:
        super().build()
        self.policy = PolicyNetwork(self.policy_spec)
        self.critics = Critics(1, self.policy.encoder.features_dim, 1, self.policy_spec.network)
        self.register_buffer("moments", torch.tensor([0.0, 1.0], dtype=torch.float64))
        if self.is_constrained:
            self.build_constraint(self.policy.encoder.features_dim)

    def make_optimizers(self) -> None:
        critic_rate = self.settings.ppo.critic_learning_rate
        apart = list(self.critics.parameters()) if critic_rate else []
        apart_ids = set(map(id, apart))
        others = [parameter for parameter in self.parameters() if id(parameter) not in apart_ids]
        self.optimizer = self.adam(others, self.settings.learning_rate)
        if apart:
            self.optimizer.add_param_group({"params": apart, "lr": critic_rate})

    def make_loader(
        self, replay: ReplayBuffer, make_goal_reward_fn: GoalRewardFactory, prefetch: bool
    ) -> RolloutLoader:
        options = self.settings.ppo
        loader_class = OverlappedLoader if options.overlap else RolloutLoader
        return loader_class(replay, self, options.epochs, options.gae_lambda, self if self.is_constrained else None)

    @property
    def _actor(self) -> StochasticActor:
        assert isinstance(self.policy.actor, StochasticActor)
        return self.policy.actor

    def _return_mean_and_std(self) -> tuple[Tensor, Tensor]:
        mean, mean_square = self.moments.unbind()
        variance = (mean_square - mean.square()).clamp_min(MIN_RETURN_VARIANCE)
        return mean.float(), variance.sqrt().float()

    def value(self, features: Tensor) -> Tensor:
        """V, (batch,), in units of scaled reward."""
        mean, std = self._return_mean_and_std()
        no_action = features[:, :0]
        return mean + std * self.critics(features, no_action)[0, :, 0]

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, None]:
        """V, which is Q's mean over the policy's actions."""
        return self.value(features), None

    def evaluate_actions(self, observation: Inputs, action: Tensor) -> tuple[Tensor, Tensor]:
        """The action's log probability, and V."""
        features = self.policy.encoder(observation)
        return self._actor.log_prob(features, action), self.value(features)

    def cost_value(self, observation: Inputs) -> Tensor:
        """V_c, (batch,). Only with a cost limit."""
        return self.cost_critic(self.policy.encoder(observation))

    def episode_costs(self, batch: Minibatch) -> Tensor | None:
        return batch.episode_costs

    def _run_update(self, batch: Minibatch) -> UpdateInfo:
        """The cost critic learns outside `update`, so that a subclass may replace that."""
        if self.is_constrained:
            assert batch.cost_target is not None
            with torch.set_grad_enabled(not self.critic_is_warming_up):
                features = self.policy.encoder(batch.observation)
            losses, predicted = self.cost_critic.losses(features, None, batch.cost_target)
            self.add_cost_critic_loss(self.optimizer, self.settings.ppo.value_coef * losses.mean(), predicted)
        return super()._run_update(batch)

    @torch.no_grad()
    def update_return_statistics(self, returns: Tensor) -> None:
        """PopArt: keeps the critic's outputs of order 1 whatever the rewards, and its values as they were."""
        moments = torch.stack([returns.double().mean(), returns.double().square().mean()])
        self.distributed.average([moments])
        old_mean, old_std = self._return_mean_and_std()
        self.moments.lerp_(moments, POPART_RATE if self.updates else 1.0)
        mean, std = self._return_mean_and_std()
        self.critics.weights[-1].mul_(old_std / std)
        self.critics.biases[-1].mul_(old_std).add_(old_mean - mean).div_(std)

    def update(self, batch: Minibatch) -> UpdateInfo:
        loss, info = self.loss(batch)
        self.optimizer_step(self.optimizer, loss, self.settings.ppo.max_grad_norm)
        return info

    def loss(self, batch: Minibatch) -> tuple[Tensor, UpdateInfo]:
        """L = −min(ρA, clip(ρ, 1 ± ε)A) + c_v·((V − G)/σ_G)² − c_H·H, with ρ = π(a)/π_old(a).

        `smoothness` adds w‖π(s) − a₋₁‖²/σ_A. It is standardised as A is, so w means the same as off-policy.
        A teacher adds `imitation_weight` times the loss of cloning it, which has w‖π(s) − a₋₁‖² as well.
        """
        options = self.settings.ppo
        with torch.set_grad_enabled(not self.critic_is_warming_up):
            features = self.policy.encoder(batch.observation)
            noise = self.randn(*batch.action.shape)
            assessment = self._actor.assess(features, batch.action, noise)
        metrics = {}
        smoothness = torch.zeros((), device=self.device)
        if self._penalty_is_due:
            metrics["action_change"] = self._action_change(assessment.deterministic_action, batch.previous_action)
            smoothness = self._smoothness * metrics["action_change"]
        if self._imitates:
            metrics["imitation_loss"] = self._imitation_loss(features, assessment, batch)
        if self._only_imitates:
            return metrics["imitation_loss"] + smoothness, _update_info(metrics, torch.zeros_like(batch.target))

        log_ratio = assessment.log_prob - batch.log_prob
        entropy = assessment.entropy.mean()
        ratio = log_ratio.clamp(max=MAX_IMITATING_LOG_RATIO if self._imitates else MAX_LOG_RATIO).exp()
        value = self.value(features)
        clipped_ratio = ratio.clamp(1 - options.clip_range, 1 + options.clip_range)
        actor_loss = -torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage).mean()
        _, return_std = self._return_mean_and_std()
        value_loss = ((value - batch.target) / return_std).square().mean()
        loss = actor_loss + options.value_coef * value_loss - options.entropy_coef * entropy

        errors = (value - batch.target).detach().abs()
        metrics |= {
            "q": value,
            "td_error": errors,
            "actor_loss": actor_loss,
            "entropy": entropy,
            "kl": ratio - 1 - log_ratio,
            "clipped": (ratio != clipped_ratio).float(),
        }
        if self._penalty_is_due:
            assert batch.advantage_std is not None
            loss = loss + smoothness / batch.advantage_std
        if self._imitates:
            loss = loss + self.imitation_weight * (metrics["imitation_loss"] + smoothness)
        return loss, _update_info(metrics, errors)


def _update_info(metrics: dict[str, Tensor], errors: Tensor) -> UpdateInfo:
    return UpdateInfo({name: values.detach().mean() for name, values in metrics.items()}, errors)
