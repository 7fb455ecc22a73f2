"""What the off-policy algorithms share, and their two families: deterministic and soft actors.

The critics learn at every update; the actor and all targets move at every `policy_delay`-th. The encoder learns
through the critics alone, and the actor reads its features detached.
"""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Hashable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from carla_rl.agents.algorithms.base import Algorithm, GoalRewardFactory, UpdateInfo, polyak_update, require_goals
from carla_rl.agents.algorithms.smoothness import CapsConfig, Smoothed
from carla_rl.agents.config import AgentConfig, ExplorationConfig, HindsightConfig, PriorityConfig
from carla_rl.agents.networks.actors import GaussianActor, PolicyNetwork
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.replay.buffer import NStepSampler, ReplayBuffer, TransitionSampler
from carla_rl.agents.replay.her import HERSampler
from carla_rl.agents.replay.loader import Batch, BatchLoader
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.settings import setting


class OffPolicyConfig(AgentConfig):
    tau: float = setting(0.04, "Polyak coefficient: how far target networks move at each of their updates", gt=0, le=1)
    policy_delay: int = setting(2, "Critic updates for each update of the actor, temperature and targets", ge=1, le=100)
    n_step: int = setting(1, "Rewards summed before bootstrapping", ge=1, le=50)
    actor_ramp_updates: int = setting(0, "Updates after the critic warm-up in which the actor's rate rises", ge=0)
    priority: PriorityConfig = PriorityConfig()

    @property
    def prioritizes(self) -> bool:
        return self.priority.enabled

    @property
    def td_steps(self) -> int:
        return self.n_step

    @property
    def compiling_updates(self) -> int:
        return 2 * self.policy_delay


class SingleAgentConfig(OffPolicyConfig):
    """For algorithms whose critic sees one agent, so that its transitions can be relabelled."""

    hindsight: HindsightConfig = HindsightConfig()


class CriticLoss(NamedTuple):
    """How the critics fit their targets. Each is (critics, batch), or broadcasts to that."""

    losses: Tensor
    q: Tensor
    target: Tensor
    sigma: Tensor | None = None


def squared_error(q: Tensor, target: Tensor) -> CriticLoss:
    return CriticLoss((q - target).square(), q, target)


def _enabled_hindsight(settings: AgentConfig) -> HindsightConfig | None:
    if isinstance(settings, SingleAgentConfig) and settings.hindsight.enabled:
        return settings.hindsight
    return None


class OffPolicyAlgorithm(Algorithm[Batch]):
    """A policy, critics of its actions and the target networks of both, with batches from the replay buffer."""

    CONFIG: ClassVar[type[AgentConfig]] = OffPolicyConfig
    NUM_CRITICS: ClassVar[int]
    CRITIC_OUTPUTS: ClassVar[int] = 1  # 2 for a critic that also predicts σ

    settings: OffPolicyConfig

    @classmethod
    def check_env(
        cls, settings: AgentConfig, env_name: str, space_spec: SpaceSpec, make_goal_reward_fn: GoalRewardFactory
    ) -> None:
        if _enabled_hindsight(settings):
            require_goals("agent.hindsight", env_name, space_spec)
            make_goal_reward_fn()  # raises if the environment has none
        super().check_env(settings, env_name, space_spec, make_goal_reward_fn)

    def build(self) -> None:
        self.policy = PolicyNetwork(self.policy_spec)
        self.critics = self.make_critics()
        self.target_policy = copy.deepcopy(self.policy).requires_grad_(False)
        self.target_policy.encoder.normaliser = self.policy.encoder.normaliser
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)

    def make_critics(self) -> Critics:
        input_size = self.policy.encoder.features_dim + self.policy_spec.space_spec.actions
        return Critics(self.NUM_CRITICS, input_size, self.CRITIC_OUTPUTS, self.policy_spec.network)

    def critic_parameters(self) -> list[Tensor]:
        """Those that the critics' loss trains."""
        return [*self.critics.parameters(), *self.policy.encoder.parameters()]

    def make_sampler(self, n_step: NStepSampler, make_goal_reward_fn: GoalRewardFactory) -> TransitionSampler:
        """What builds transitions from the replay buffer: `n_step`, or a wrapper of it."""
        hindsight = _enabled_hindsight(self.settings)
        if hindsight is None:
            return n_step
        return HERSampler(n_step, hindsight, make_goal_reward_fn())

    def make_loader(self, replay: ReplayBuffer, make_goal_reward_fn: GoalRewardFactory, prefetch: bool) -> BatchLoader:
        settings = self.settings
        n_step = NStepSampler(settings.observation.steps_back, settings.n_step, settings.gamma)
        sampler = self.make_sampler(n_step, make_goal_reward_fn)
        batch_size = settings.batch_size // self.distributed.size
        return BatchLoader(
            replay, sampler, self.policy_spec.inputs, settings, batch_size, self.device, prefetch, settings.priority
        )

    def start_from(self, policy: PolicyNetwork) -> None:
        super().start_from(policy)
        self.target_policy.load_state_dict(self.policy.state_dict())

    def predict(self, critics: Critics, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor | None]:
        """Every critic's Q, and σ if they have one. Each is (critics, batch)."""
        return critics(features, action)[:, :, 0], None

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor | None]:
        q, sigma = self.predict(self.critics, features, action)
        min_q, lowest_critic = q.min(0)
        if sigma is None:
            return min_q, None
        return min_q, sigma.gather(0, lowest_critic[None])[0]


class ActorCritic(Smoothed[Batch], OffPolicyAlgorithm):
    """The actor climbs the critics' Q. A subclass gives `critic_loss` and `update_actor`."""

    def make_optimizers(self) -> None:
        learning_rate = self.settings.learning_rate
        self.critic_optimizer = self.adam(self.critic_parameters(), learning_rate)
        self.actor_optimizer = self.adam(self.policy.actor.parameters(), learning_rate)

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The critics' input besides the action, before and after each transition."""
        features = self.policy.encoder(batch.observation)
        next_features = self.target_policy.encoder(batch.next_observation)
        return features, next_features

    @abc.abstractmethod
    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """The critics' loss. `next_features` come from the target encoder, without gradient."""

    def actor_loss(self, features: Tensor, action: Tensor) -> Tensor:
        """What the actor minimises for its own actions, (batch,), besides any entropy term: −Q."""
        q, _ = self.estimate(features, action)
        return -q

    @abc.abstractmethod
    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        """One step of the actor. Returns scalars to log."""

    def update_critics(self, batch: Batch, features: Tensor, next_features: Tensor) -> UpdateInfo:
        """One step of the critics and the encoder."""
        critic_loss = self.critic_loss(batch, features, next_features)
        self.optimizer_step(self.critic_optimizer, (critic_loss.losses * batch.weight).mean(1).sum())
        td_errors = (critic_loss.target - critic_loss.q.detach()).abs().mean(0)
        scalars = {"q": critic_loss.q.detach().mean(), "td_error": td_errors.mean()}
        if critic_loss.sigma is not None:
            scalars["sigma"] = critic_loss.sigma.detach().mean()
        return UpdateInfo(scalars, td_errors)

    @property
    def targets_are_due(self) -> bool:
        """Whether this update also moves the target networks, and the actor unless it is frozen."""
        return self.updates % self.settings.policy_delay == 0

    @property
    def _phase(self) -> Hashable | None:
        is_ramping = 0 <= self.updates - self.settings.critic_warmup_updates < self.settings.actor_ramp_updates
        return None if is_ramping else (self.critic_is_warming_up, self.targets_are_due)

    def _ramp_actor_rate(self) -> None:
        """After a critic warm-up, the actor's rate rises from 0. Adam's first full steps would undo a cloned policy."""
        if ramp := self.settings.actor_ramp_updates:
            fraction = min((self.updates - self.settings.critic_warmup_updates + 1) / ramp, 1.0)
            for group in self.actor_optimizer.param_groups:
                group["lr"] *= fraction  # `learn` sets it anew for each update

    def _own_features(self, features: Tensor) -> Tensor:
        """What the actor takes of the critics' input."""
        return features[:, : self.policy.encoder.features_dim]

    @property
    def _penalty_is_due(self) -> bool:
        return super()._penalty_is_due and self.targets_are_due

    def update(self, batch: Batch) -> UpdateInfo:
        self.policy.encoder.update_normalizer(batch.observation, self.distributed)
        with torch.set_grad_enabled(not self.critic_is_warming_up):
            features, next_features = self.encode(batch)

        scalars, td_errors = self.update_critics(batch, features, next_features)
        if self._penalty_is_due:
            both_states = self._own_features(torch.cat([features, next_features]).detach())
            change = self._action_change(*self.policy.actor(both_states).chunk(2))
            self.add_loss(self.actor_optimizer, self._smoothness * change)
            scalars["action_change"] = change.detach()
        if self.targets_are_due:
            if not self.critic_is_warming_up:
                self._ramp_actor_rate()
                scalars.update(self.update_actor(features.detach()))
            polyak_update(self.target_policy, self.policy, self.settings.tau)
            polyak_update(self.target_critics, self.critics, self.settings.tau)
        return UpdateInfo(scalars, td_errors)


class DeterministicConfig(CapsConfig, OffPolicyConfig):
    exploration: ExplorationConfig = ExplorationConfig()

    @property
    def action_noise(self) -> ExplorationConfig:
        return self.exploration


class DeterministicActorCritic(ActorCritic):
    """The actor maximises the lowest Q(s, π(s))."""

    CONFIG: ClassVar[type[AgentConfig]] = DeterministicConfig
    DETERMINISTIC = True

    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        loss = self.actor_loss(features, self.policy.actor(features)).mean()
        self.optimizer_step(self.actor_optimizer, loss)
        return {"actor_loss": loss.detach()}


class SoftConfig(CapsConfig, SingleAgentConfig):
    temperature: float = setting(0.1, "The initial entropy coefficient, alpha", gt=0, le=100)
    auto_temperature: bool = setting(True, "Tune alpha towards the target entropy, rather than keep it fixed")
    temperature_learning_rate: float = setting(3e-3, "Adam's initial learning rate for log alpha", gt=0, le=1)
    target_entropy: float = setting(-1.0, "Target entropy for each action dimension", ge=-10, le=0.69)


class SoftActorCritic(ActorCritic):
    """The actor minimises α log π(a) − Q(s, a), with the lowest Q. log α minimises −log α·(log π + H)."""

    CONFIG: ClassVar[type[AgentConfig]] = SoftConfig
    NOISE_CLIP: ClassVar[float] = math.inf  # on the standard normal noise that actions are sampled with

    settings: SoftConfig

    def build(self) -> None:
        super().build()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(self.settings.temperature)))

    def make_optimizers(self) -> None:
        super().make_optimizers()
        self.alpha_optimizer = self.adam([self.log_alpha], self.settings.temperature_learning_rate)

    @property
    def alpha(self) -> Tensor:
        return self.log_alpha.detach().exp()

    def sample(self, actor: nn.Module, features: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterised action, and its log probability."""
        assert isinstance(actor, GaussianActor)
        noise = self.randn(len(features), self.policy_spec.space_spec.actions)
        return actor.sample(features, noise.clamp(-self.NOISE_CLIP, self.NOISE_CLIP))

    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        action, log_prob = self.sample(self.policy.actor, features)
        entropy_cost = self.alpha * log_prob
        loss = (entropy_cost + self.actor_loss(features, action)).mean()
        self.optimizer_step(self.actor_optimizer, loss)

        entropy = -log_prob.detach().mean()
        if self.settings.auto_temperature:
            target_entropy = self.settings.target_entropy * self.policy_spec.space_spec.actions
            self.optimizer_step(self.alpha_optimizer, self.log_alpha * (entropy - target_entropy))
        return {"actor_loss": loss.detach(), "entropy": entropy, "alpha": self.alpha}
