"""PPO (Schulman et al., arXiv:1707.06347) with generalised advantage estimation (arXiv:1506.02438).

The policy is the soft methods' squashed Gaussian, so its actions are bounded and weights pass between the two kinds.
The encoder learns from both the policy's loss and the value's.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from carla_rl.agents.algorithms.base import Algorithm, UpdateInfo
from carla_rl.agents.networks.actors import GaussianActor, PolicyNetwork
from carla_rl.agents.networks.critics import Critics
from carla_rl.agents.networks.inputs import Inputs

RESCALING = 0.1  # how far the moments of the returns move in each round


class Minibatch(NamedTuple):
    observation: Inputs
    action: Tensor
    log_prob: Tensor  # of the action, under the weights that chose it
    advantage: Tensor  # standardised over the rollout
    target: Tensor  # the λ-return


def advantages(
    reward: np.ndarray, values: np.ndarray, terminated: np.ndarray, made: np.ndarray, gamma: float, smoothing: float
) -> np.ndarray:
    """A = δ + γλA′, with δ = r + γ(1 − terminated)V′ − V, for the steps that are `made`; 0 for the others.

    Arrays are (steps, worlds), and `values` has a row more. A gap follows each ending, so a truncated episode, like one
    that the rollout's end cuts off, bootstraps from its last observation.
    """
    found = (reward + gamma * ~terminated * values[1:] - values[:-1]).astype(np.float32) * made
    for step in reversed(range(len(found) - 1)):
        found[step] += gamma * smoothing * found[step + 1] * made[step]
    return found


class PPO(Algorithm[Minibatch]):
    moments: Tensor  # the running mean and mean square of the returns

    def build(self) -> None:
        self.policy = PolicyNetwork(self.policy_spec)
        self.critics = Critics(1, self.policy.encoder.size, 1, self.policy_spec.network)
        self.register_buffer("moments", torch.tensor([0.0, 1.0], dtype=torch.float64))

    def make_optimizers(self) -> None:
        self.optimizer = self.adam(self.parameters(), self.settings.learning_rate)

    @property
    def _actor(self) -> GaussianActor:
        assert isinstance(self.policy.actor, GaussianActor)
        return self.policy.actor

    def _scale(self) -> tuple[Tensor, Tensor]:
        mean, mean_square = self.moments.unbind()
        return mean.float(), (mean_square - mean.square()).clamp_min(1e-4).sqrt().float()

    def value(self, features: Tensor) -> Tensor:
        mean, deviation = self._scale()
        return mean + deviation * self.critics(features, features[:, :0])[0, :, 0]

    def estimate(self, features: Tensor, action: Tensor) -> tuple[Tensor, None]:
        """V, which is Q's mean over the policy's actions."""
        return self.value(features), None

    def appraise(self, observation: Inputs, action: Tensor) -> tuple[Tensor, Tensor]:
        """The action's log density, and V."""
        features = self.policy.encoder(observation)
        return self._actor.log_prob(features, action), self.value(features)

    @torch.no_grad()
    def rescale(self, returns: Tensor) -> None:
        """Keeps the critic's outputs of order 1 whatever the rewards, and its values as they were (PopArt)."""
        moments = torch.stack([returns.double().mean(), returns.double().square().mean()])
        self.distributed.average([moments])
        old_mean, old_deviation = self._scale()
        self.moments.lerp_(moments, RESCALING if self.updates else 1.0)
        mean, deviation = self._scale()
        self.critics.weights[-1].mul_(old_deviation / deviation)
        self.critics.biases[-1].mul_(old_deviation).add_(old_mean - mean).div_(deviation)

    def update(self, batch: Minibatch) -> UpdateInfo:
        """L = −min(ρA, clip(ρ, 1 ± ε)A) + c_v·((V − G)/σ_G)² − c_H·H, with ρ = π(a)/π_old(a)."""
        rules = self.settings.ppo
        held = self.updates < self.settings.critic_warmup_updates
        with torch.set_grad_enabled(not held):
            features = self.policy.encoder(batch.observation)
            log_ratio = self._actor.log_prob(features, batch.action) - batch.log_prob
            entropy = -self._actor.sample(features, self.randn(*batch.action.shape))[1].mean()
        ratio = log_ratio.clamp(max=20).exp()
        value = self.value(features)
        clipped = ratio.clamp(1 - rules.clip_range, 1 + rules.clip_range)
        actor_loss = -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        value_loss = ((value - batch.target) / self._scale()[1]).square().mean()
        loss = actor_loss + rules.value_coef * value_loss - rules.entropy_coef * entropy
        self.optimizer_step(self.optimizer, loss, rules.max_grad_norm)
        errors = (value - batch.target).detach().abs()
        scalars = {"q": value, "td_error": errors, "actor_loss": actor_loss, "entropy": entropy}
        scalars |= {"kl": ratio - 1 - log_ratio, "clipped": (ratio != clipped).float()}
        return UpdateInfo({name: each.detach().mean() for name, each in scalars.items()}, errors)
