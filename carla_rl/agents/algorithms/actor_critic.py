"""What the off-policy methods share: critics step at every update; the actor and all targets at every `delay`-th.

The encoder learns through the critics alone, and the actor reads its features detached.
"""

from __future__ import annotations

import abc
import copy
import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from carla_rl.agents.algorithms.base import Algorithm, Batch, UpdateInfo, polyak_update
from carla_rl.agents.networks.actors import GaussianActor, PolicyNetwork
from carla_rl.agents.networks.critics import Critics


class CriticLoss(NamedTuple):
    """How the critics fit their targets; each is (critics, batch)."""

    losses: Tensor
    q: Tensor
    target: Tensor
    sigma: Tensor | None = None


def squared_error(q: Tensor, target: Tensor) -> CriticLoss:
    return CriticLoss((q - target).square(), q, target)


class ActorCritic(Algorithm[Batch]):
    CRITICS: ClassVar[int]
    OUTPUTS: ClassVar[int] = 1  # 2 for a critic that also predicts σ

    def build(self) -> None:
        self.policy = PolicyNetwork(self.policy_spec)
        self.critics = self.make_critics()
        self.target_policy = copy.deepcopy(self.policy).requires_grad_(False)
        self.target_policy.encoder.normaliser = self.policy.encoder.normaliser
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)

    def make_critics(self) -> Critics:
        inputs = self.policy.encoder.size + self.policy_spec.space_spec.actions
        return Critics(self.CRITICS, inputs, self.OUTPUTS, self.policy_spec.network)

    def make_optimizers(self) -> None:
        rate = self.settings.learning_rate
        self.critic_optimizer = self.adam([*self.critics.parameters(), *self.policy.encoder.parameters()], rate)
        self.actor_optimizer = self.adam(self.policy.actor.parameters(), rate)

    def start_from(self, policy: PolicyNetwork) -> None:
        super().start_from(policy)
        self.target_policy.load_state_dict(policy.state_dict())

    def predict(self, critics: Critics, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor | None]:
        """Every critic's Q, and σ if they have one."""
        return critics(features, action)[:, :, 0], None

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor | None]:
        q, sigma = self.predict(self.critics, features, action)
        lowest, which = q.min(0)
        return lowest, None if sigma is None else sigma.gather(0, which[None])[0]

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What the critics know besides the action, before and after each transition."""
        return self.policy.encoder(batch.observation), self.target_policy.encoder(batch.next_observation)

    @abc.abstractmethod
    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """The critics' loss. `next_features` come from the target encoder, without gradient."""

    @abc.abstractmethod
    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        """One step of the actor. Returns scalars to log."""

    def update(self, batch: Batch) -> UpdateInfo:
        self.policy.encoder.observe(batch.observation, self.distributed)
        held = self.updates < self.settings.critic_warmup_updates
        with torch.set_grad_enabled(not held):
            features, next_features = self.encode(batch)
        critic_loss = self.critic_loss(batch, features, next_features)
        self.optimizer_step(self.critic_optimizer, (critic_loss.losses * batch.weight).mean(1).sum())
        errors = (critic_loss.target - critic_loss.q.detach()).abs().mean(0)
        scalars = {"q": critic_loss.q.detach().mean(), "td_error": errors.mean()}
        if critic_loss.sigma is not None:
            scalars["sigma"] = critic_loss.sigma.detach().mean()
        if self.updates % self.settings.policy_delay == 0:
            scalars.update({} if held else self.update_actor(features.detach()))
            polyak_update(self.target_policy, self.policy, self.settings.tau)
            polyak_update(self.target_critics, self.critics, self.settings.tau)
        return UpdateInfo(scalars, errors)


class DeterministicActorCritic(ActorCritic):
    """The actor maximises the lowest Q(s, π(s))."""

    def smoothed_action(self, next_features: Tensor) -> Tensor:
        """π′ + clip(0.2z, ±0.5), kept within the action's bounds."""
        action = self.target_policy.actor(next_features)
        bound = self.settings.target_noise_clip
        return (action + (self.settings.target_policy_noise * self.randn(*action.shape)).clamp(-bound, bound)).clamp(
            -1, 1
        )

    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        loss = -self.estimate(features, self.policy.actor(features))[0].mean()
        self.optimizer_step(self.actor_optimizer, loss)
        return {"actor_loss": loss.detach()}


class SoftActorCritic(ActorCritic):
    """The actor minimises α log π(a) − Q(s, a), with the lowest Q. log α minimises −log α·(log π + H)."""

    NOISE_BOUND: ClassVar[float] = math.inf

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
        assert isinstance(actor, GaussianActor)
        noise = self.randn(len(features), self.policy_spec.space_spec.actions)
        return actor.sample(features, noise.clamp(-self.NOISE_BOUND, self.NOISE_BOUND))

    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        action, log_prob = self.sample(self.policy.actor, features)
        loss = (self.alpha * log_prob - self.estimate(features, action)[0]).mean()
        self.optimizer_step(self.actor_optimizer, loss)
        entropy = -log_prob.detach().mean()
        wanted = self.settings.target_entropy * self.policy_spec.space_spec.actions
        if self.settings.auto_temperature:
            self.optimizer_step(self.alpha_optimizer, self.log_alpha * (entropy - wanted))
        return {"actor_loss": loss.detach(), "entropy": entropy, "alpha": self.alpha}
