"""Double-Q SAC: two actors, each with its own critic. The first actor is the policy, and sets the temperature."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import CriticLoss, SoftActorCritic, squared_error
from carla_rl.agents.algorithms.base import polyak_update
from carla_rl.agents.networks.actors import GaussianActor
from carla_rl.agents.replay.loader import Batch


class DoubleQSAC(SoftActorCritic):
    NUM_CRITICS = 2

    def build(self) -> None:
        super().build()
        spec = self.policy_spec
        self.second_actor = GaussianActor(self.policy.encoder.features_dim, spec.space_spec.actions, spec.network)
        self.second_target = copy.deepcopy(self.second_actor).requires_grad_(False)

    def make_optimizers(self) -> None:
        super().make_optimizers()
        self.second_optimizer = self.adam(self.second_actor.parameters(), self.settings.learning_rate)

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, None]:
        q, _ = self.predict(self.critics, features, action)
        return q[0], None

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """yᵢ = r + discount·(Q′ⱼ(a′ᵢ) − α log π′ᵢ(a′ᵢ)): its own target actor selects, the other critic evaluates."""
        targets = []
        for actor, other_critic in ((self.target_policy.actor, 1), (self.second_target, 0)):
            next_action, log_prob = self.sample(actor, next_features)
            next_q, _ = self.predict(self.target_critics, next_features, next_action)
            targets.append(batch.reward + batch.discount * (next_q[other_critic] - self.alpha * log_prob))
        q, _ = self.predict(self.critics, features, batch.action)
        return squared_error(q, torch.stack(targets))

    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        action, log_prob = self.sample(self.second_actor, features)
        both_q, _ = self.predict(self.critics, features, action)
        second_q = both_q[1]
        self.optimizer_step(self.second_optimizer, (self.alpha * log_prob - second_q).mean())
        polyak_update(self.second_target, self.second_actor, self.settings.tau)
        return super().update_actor(features)
