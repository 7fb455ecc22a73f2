"""Double-Q SAC: two actors, each with its own critic. The first actor is the policy, and sets the temperature."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import Fit, Soft, squared_error
from carla_rl.agents.algorithms.base import Batch, follow
from carla_rl.agents.networks.actors import GaussianActor


class DoubleQSac(Soft):
    CRITICS = 2

    def build(self) -> None:
        super().build()
        self.second_actor = GaussianActor(self.policy.encoder.size, self.design.layout.actions, self.design.network)
        self.second_target = copy.deepcopy(self.second_actor).requires_grad_(False)

    def equip(self) -> None:
        super().equip()
        self.second_optimiser = self.adam(self.second_actor.parameters(), self.settings.learning_rate)

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, None]:
        return self.predict(self.critics, features, action)[0][0], None

    def fit(self, batch: Batch, features: Tensor, next_features: Tensor) -> Fit:
        """yᵢ = r + discount·(Q′ⱼ(a′ᵢ) − α log π′ᵢ(a′ᵢ)): its own target actor chooses, the other critic judges."""
        targets = []
        for actor, other in ((self.target_policy.actor, 1), (self.second_target, 0)):
            action, log_density = self.sample(actor, next_features)
            next_q = self.predict(self.target_critics, next_features, action)[0][other]
            targets.append(batch.reward + batch.discount * (next_q - self.alpha * log_density))
        return squared_error(self.predict(self.critics, features, batch.action)[0], torch.stack(targets))

    def improve(self, features: Tensor) -> dict[str, Tensor]:
        action, log_density = self.sample(self.second_actor, features)
        q = self.predict(self.critics, features, action)[0][1]
        self.descend(self.second_optimiser, (self.alpha * log_density - q).mean())
        follow(self.second_target, self.second_actor, self.settings.tau)
        return super().improve(features)
