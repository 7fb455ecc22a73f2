"""Double-Q SAC: two actors, each with its own critic. The first actor is the policy, and sets the temperature."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import CriticLoss, SoftActorCritic, squared_error
from carla_rl.agents.algorithms.base import Batch, polyak_update
from carla_rl.agents.networks.actors import GaussianActor


class DoubleQSAC(SoftActorCritic):
    CRITICS = 2

    def build(self) -> None:
        super().build()
        self.second_actor = GaussianActor(
            self.policy.encoder.size, self.policy_spec.space_spec.actions, self.policy_spec.network
        )
        self.second_target = copy.deepcopy(self.second_actor).requires_grad_(False)

    def make_optimizers(self) -> None:
        super().make_optimizers()
        self.second_optimizer = self.adam(self.second_actor.parameters(), self.settings.learning_rate)

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, None]:
        return self.predict(self.critics, features, action)[0][0], None

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """yᵢ = r + discount·(Q′ⱼ(a′ᵢ) − α log π′ᵢ(a′ᵢ)): its own target actor chooses, the other critic judges."""
        targets = []
        for actor, other in ((self.target_policy.actor, 1), (self.second_target, 0)):
            action, log_prob = self.sample(actor, next_features)
            next_q = self.predict(self.target_critics, next_features, action)[0][other]
            targets.append(batch.reward + batch.discount * (next_q - self.alpha * log_prob))
        return squared_error(self.predict(self.critics, features, batch.action)[0], torch.stack(targets))

    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        action, log_prob = self.sample(self.second_actor, features)
        q = self.predict(self.critics, features, action)[0][1]
        self.optimizer_step(self.second_optimizer, (self.alpha * log_prob - q).mean())
        polyak_update(self.second_target, self.second_actor, self.settings.tau)
        return super().update_actor(features)
