"""Implicit Q-learning (Kostrikov et al., arXiv:2110.06169): offline RL that values only the data set's own actions.

V is an upper expectile of Q over those actions, Q bootstraps from V, and the policy clones each action with a weight
that grows with its advantage. The encoder learns from the losses of Q and of the policy.
"""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import CriticLoss, OffPolicyAlgorithm, SingleAgentConfig, squared_error
from carla_rl.agents.algorithms.base import UpdateInfo, polyak_update
from carla_rl.agents.algorithms.from_data.cloning import Cloning, CloningConfig
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.replay.loader import Batch
from carla_rl.settings import setting


class IQLConfig(CloningConfig, SingleAgentConfig):
    """Longer returns would credit an action with what its driver did next, so `n_step` is no setting."""

    actor_ramp_updates: ClassVar[int] = 0  # type: ignore[misc]
    n_step: ClassVar[int] = 1  # type: ignore[misc]
    policy_delay: ClassVar[int] = 1  # type: ignore[misc]

    hide_last_action: bool = setting(False, "Learn with noise for the last action; the critics then lack it too")
    expectile: float = setting(
        0.7, "The expectile of Q that V learns: its mean at 0.5, its maximum near 1", ge=0.5, lt=1
    )
    inverse_temperature: float = setting(1.0, "An action's weight is exp(this times its advantage)", ge=0, le=1000)
    max_weight: float = setting(20.0, "The bound on that weight", ge=1, le=1e6)


class IQL(Cloning, OffPolicyAlgorithm):
    CONFIG = IQLConfig
    OFFLINE = True
    NUM_CRITICS = 2

    settings: IQLConfig

    def build(self) -> None:
        OffPolicyAlgorithm.build(self)
        Cloning.build(self)
        self.value_network = Critics(1, self.policy.encoder.features_dim, 1, self.policy_spec.network)

    def make_optimizers(self) -> None:
        learning_rate = self.settings.learning_rate
        self.optimizer = self.adam([*self.critic_parameters(), *self.policy.actor.parameters()], learning_rate)
        self.value_optimizer = self.adam(self.value_network.parameters(), learning_rate)

    def value(self, features: Tensor) -> Tensor:
        """V, (batch,)."""
        no_action = features[:, :0]
        return self.value_network(features, no_action)[0, :, 0]

    def value_loss(self, features: Tensor, q: Tensor) -> Tensor:
        """(batch,): |τ − 1(u < 0)|·u², with u = Q − V and the expectile τ."""
        error = q - self.value(features)
        return (self.settings.expectile - (error < 0).float()).abs() * error.square()

    def advantage_weights(self, advantage: Tensor) -> Tensor:
        """(batch,): min(exp(βA), max_weight), with the inverse temperature β."""
        return (self.settings.inverse_temperature * advantage).exp().clamp(max=self.settings.max_weight)

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """y = r + discount·V(s′)."""
        q, _ = self.predict(self.critics, features, batch.action)
        return squared_error(q, batch.reward + batch.discount * self.value(next_features).detach())

    def update(self, batch: Batch) -> UpdateInfo:
        """V moves first, towards the lower target critic at the stored action. Q and the policy then use the new V."""
        encoder = self.policy.encoder
        observation = self.without_last_action(batch.observation)
        encoder.update_normalizer(observation, self.distributed)
        with torch.set_grad_enabled(not self.critic_is_warming_up):
            features = encoder(observation)
        with torch.no_grad():
            next_features = encoder(self.without_last_action(batch.next_observation))
            both_q, _ = self.predict(self.target_critics, self.target_policy.encoder(observation), batch.action)
            target_q = both_q.amin(0)
        self.optimizer_step(self.value_optimizer, (self.value_loss(features.detach(), target_q) * batch.weight).mean())

        with torch.no_grad():
            value = self.value(features)
            weights = self.advantage_weights(target_q - value)
        with torch.set_grad_enabled(not self.critic_is_warming_up):
            actor_loss = (weights * self.imitation_loss(features, batch.action) * batch.weight).mean()
        critic_loss = self.critic_loss(batch, features, next_features)
        self.optimizer_step(self.optimizer, actor_loss + (critic_loss.losses * batch.weight).mean(1).sum())
        polyak_update(self.target_policy.encoder, encoder, self.settings.tau)
        polyak_update(self.target_critics, self.critics, self.settings.tau)

        td_errors = (critic_loss.target - critic_loss.q.detach()).abs().mean(0)
        metrics = {
            "q": critic_loss.q,
            "value": value,
            "td_error": td_errors,
            "actor_loss": actor_loss,
            "advantage_weight": weights,
        }
        return UpdateInfo({name: values.detach().mean() for name, values in metrics.items()}, td_errors)
