"""MADDPG (Lowe et al., arXiv:1706.02275): each actor sees its own observation, and its critic sees every agent's.

A critic's input is the joint features (its agent's features, then the features and action of each of the others), and
then its agent's own action. An agent's features end with its one-hot index. An inactive agent is all zeros.
"""

from __future__ import annotations

import torch
from torch import Tensor

from carla_rl.agents.algorithms.actor_critic import (
    CriticLoss,
    DeterministicActorCritic,
    DeterministicConfig,
    squared_error,
)
from carla_rl.agents.algorithms.base import GoalRewardFactory
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.networks.actors import DeterministicActor, SeparateActors
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.replay.buffer import NStepSampler
from carla_rl.agents.replay.loader import Batch
from carla_rl.agents.replay.samplers import JointSampler
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.errors import CarlaRLError

PRE_TANH_PENALTY = 1e-3  # early crashes drive every actor to full brake, where tanh would pass no gradient back


class MADDPGConfig(DeterministicConfig):
    """It has no hindsight replay: a joint transition cannot be relabelled."""


class MADDPG(DeterministicActorCritic):
    CONFIG = MADDPGConfig
    SEPARATE_ACTORS = True

    @classmethod
    def check_env(
        cls, settings: AgentConfig, env_name: str, space_spec: SpaceSpec, make_goal_reward_fn: GoalRewardFactory
    ) -> None:
        if space_spec.agents == 1:
            raise CarlaRLError(
                f"maddpg needs several learning cars, and {env_name} has one. Use --task Crossing, or ddpg."
            )
        super().check_env(settings, env_name, space_spec, make_goal_reward_fn)

    def make_critics(self) -> Critics:
        space_spec = self.policy_spec.space_spec
        network = self.policy_spec.network
        num_critics = space_spec.agents if network.separate else 1
        input_size = space_spec.agents * (self.policy.encoder.features_dim + space_spec.actions)
        return Critics(num_critics, input_size, 1, network)

    def make_sampler(self, n_step: NStepSampler, make_goal_reward_fn: GoalRewardFactory) -> JointSampler:
        return JointSampler(n_step)

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Joint features: with the others' stored actions, and at the next state with their target actors'."""
        features, next_features = super().encode(batch)
        others = batch.others
        assert others is not None
        with torch.no_grad():
            other_features = self.policy.encoder(others.observation)
            other_next_features = self.target_policy.encoder(others.next_observation)
        other_next_actions = self.target_policy.actor(other_next_features)
        joint = self._join(features, other_features, others.action)
        next_joint = self._join(next_features, other_next_features, other_next_actions)
        return joint, next_joint

    def critic_loss(self, batch: Batch, features: Tensor, next_features: Tensor) -> CriticLoss:
        """yᵢ = rᵢ + discount·Qᵢ′(o₁′…oₙ′, π₁′…πₙ′)."""
        next_action = self.target_policy.actor(self._own_features(next_features))
        next_q = self._own_q(self.target_critics, next_features, next_action)
        q = self._own_q(self.critics, features, batch.action)
        return squared_error(q, batch.reward + batch.discount * next_q)

    def actor_loss(self, features: Tensor, action: Tensor) -> Tensor:
        return -self._own_q(self.critics, features, action)[0]

    def update_actor(self, features: Tensor) -> dict[str, Tensor]:
        """πᵢ = tanh u maximises Qᵢ(o₁…oₙ, a₁…πᵢ(oᵢ)…aₙ) − PRE_TANH_PENALTY·u²."""
        assert isinstance(self.policy.actor, (DeterministicActor, SeparateActors))
        u = self.policy.actor.unsquashed(self._own_features(features))
        penalty = PRE_TANH_PENALTY * u.square().mean()
        loss = penalty + self.actor_loss(features, u.tanh()).mean()
        self.optimizer_step(self.actor_optimizer, loss)
        return {"actor_loss": loss.detach()}

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, None]:
        """The rows must be whole worlds, with each world's agents in order."""
        agents = self.policy_spec.space_spec.agents
        rows = torch.arange(len(features), device=features.device)[:, None]
        offsets = torch.arange(1, agents, device=features.device)
        first_of_world = rows // agents * agents
        others = (first_of_world + (rows + offsets) % agents).ravel()
        joint = self._join(features, features[others], action[others])
        return self._own_q(self.critics, joint, action)[0], None

    def _join(self, own_features: Tensor, other_features: Tensor, other_actions: Tensor) -> Tensor:
        """The others have (agents − 1) consecutive rows for each row of `own_features`."""
        one_hot_index = other_features[:, -self.policy_spec.space_spec.agents :]
        active = one_hot_index.amax(1, keepdim=True) > 0
        others = torch.cat([other_features, other_actions], 1) * active
        return torch.cat([own_features, others.reshape(len(own_features), -1)], 1)

    def _own_q(self, critics: Critics, joint: Tensor, action: Tensor) -> Tensor:
        """(1, batch): from the critic of each row's agent."""
        q = critics(joint, action)[:, :, 0]
        if len(q) == 1:
            return q
        agent_index = self._own_features(joint)[:, -len(q) :].argmax(1)
        return q.gather(0, agent_index[None])
