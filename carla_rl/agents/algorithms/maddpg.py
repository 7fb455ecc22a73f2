"""MADDPG (Lowe et al., arXiv:1706.02275): each actor sees its own observation, and its critic sees every agent's.

A critic's input is its agent's features, then the features and action of each of the others, and then its agent's own
action. An agent that does not act is all zeros.
"""

from __future__ import annotations

import torch
from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import CriticLoss, DeterministicActorCritic, squared_error
from carla_rl.agents.algorithms.base import Batch
from carla_rl.agents.networks.actors import DeterministicActor, SeparateActors
from carla_rl.agents.networks.critics import Critics

RESTRAINT = 1e-3  # early crashes drive every actor to full brake, where tanh would pass no gradient back


class MADDPG(DeterministicActorCritic):
    def make_critics(self) -> Critics:
        space_spec = self.policy_spec.space_spec
        sizes = self.policy_spec.network
        inputs = space_spec.agents * (self.policy.encoder.size + space_spec.actions)
        return Critics(space_spec.agents if sizes.separate else 1, inputs, 1, sizes)

    def _joined(self, own: Tensor, features: Tensor, actions: Tensor) -> Tensor:
        acting = features[:, -self.policy_spec.space_spec.agents :].amax(1, keepdim=True) > 0
        return torch.cat([own, (torch.cat([features, actions], 1) * acting).reshape(len(own), -1)], 1)

    def _own(self, joined: Tensor) -> Tensor:
        return joined[:, : self.policy.encoder.size]

    def _q(self, critics: Critics, joined: Tensor, action: Tensor) -> Tensor:
        """(1, batch): from the critic of each row's agent."""
        q = critics(joined, action)[:, :, 0]
        return q if len(q) == 1 else q.gather(0, self._own(joined)[:, -len(q) :].argmax(1)[None])

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Now the others do what they did, and next what their target actors would."""
        (own, own_next) = super().encode(batch)
        others = batch.others
        target = self.target_policy
        assert others is not None
        with torch.no_grad():
            now = self.policy.encoder(others.observation)
            then = target.encoder(others.next_observation)
        return self._joined(own, now, others.action), self._joined(own_next, then, target.actor(then))

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """yᵢ = rᵢ + discount·Qᵢ′(o₁′…oₙ′, π₁′…πₙ′)."""
        next_q = self._q(self.target_critics, next_features, self.target_policy.actor(self._own(next_features)))
        return squared_error(self._q(self.critics, features, batch.action), batch.reward + batch.discount * next_q)

    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        """πᵢ = tanh u maximises Qᵢ(o₁…oₙ, a₁…πᵢ(oᵢ)…aₙ) − RESTRAINT·u²."""
        assert isinstance(self.policy.actor, (DeterministicActor, SeparateActors))
        u = self.policy.actor.unsquashed(self._own(features))
        loss = RESTRAINT * u.square().mean() - self._q(self.critics, features, u.tanh()).mean()
        self.optimizer_step(self.actor_optimizer, loss)
        return {"actor_loss": loss.detach()}

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, None]:
        agents = self.policy_spec.space_spec.agents
        rows = torch.arange(len(features), device=features.device)[:, None]
        others = (rows // agents * agents + (rows + torch.arange(1, agents, device=rows.device)) % agents).ravel()
        return self._q(self.critics, self._joined(features, features[others], action[others]), action)[0], None
