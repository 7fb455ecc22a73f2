"""Actor networks: from features to actions."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carla_rl.agents.config import NetworkConfig
from carla_rl.agents.networks.encoders import Encoder
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.policy.spec import PolicySpec

LOG_STD_RANGE = (-5.0, 1.0)
NEAR_BOUND = 1 - 1e-6  # an action beyond this no longer tells what was squashed


def _perceptron(inputs: int, outputs: int, sizes: NetworkConfig) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in [inputs] + [sizes.width] * (sizes.depth - 1):
        layers += [nn.Linear(size, sizes.width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(sizes.width, outputs))


class DeterministicActor(nn.Module):
    def __init__(self, features: int, actions: int, sizes: NetworkConfig) -> None:
        super().__init__()
        self.layers = _perceptron(features, actions, sizes)

    def unsquashed(self, features: Tensor) -> Tensor:
        return self.layers(features)

    def forward(self, features: Tensor) -> Tensor:
        return self.unsquashed(features).tanh()


class SeparateActors(nn.Module):
    """A deterministic actor for each agent. The last features say whose turn it is."""

    def __init__(self, agents: int, features: int, actions: int, sizes: NetworkConfig) -> None:
        super().__init__()
        self.each = nn.ModuleList(_perceptron(features, actions, sizes) for _ in range(agents))

    def unsquashed(self, features: Tensor) -> Tensor:
        acting = features[:, -len(self.each) :, None] > 0
        return (torch.stack([layers(features) for layers in self.each], 1) * acting).sum(1)

    def forward(self, features: Tensor) -> Tensor:
        return self.unsquashed(features).tanh()


class GaussianActor(nn.Module):
    """A Gaussian squashed by tanh into actions from -1 to 1."""

    def __init__(self, features: int, actions: int, sizes: NetworkConfig) -> None:
        super().__init__()
        self.layers = _perceptron(features, 2 * actions, sizes)

    def forward(self, features: Tensor) -> Tensor:
        """The deterministic action."""
        return self.layers(features).chunk(2, 1)[0].tanh()

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action for this standard normal noise, and its log density."""
        mean, log_std = self._gaussian(features)
        unsquashed = mean + noise * log_std.exp()
        return unsquashed.tanh(), _log_prob(unsquashed, noise, log_std)

    def log_prob(self, features: Tensor, action: Tensor) -> Tensor:
        (mean, log_std) = self._gaussian(features)
        unsquashed = action.clamp(-NEAR_BOUND, NEAR_BOUND).atanh()
        return _log_prob(unsquashed, (unsquashed - mean) / log_std.exp(), log_std)

    def _gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        (mean, raw) = self.layers(features).chunk(2, 1)
        (low, high) = LOG_STD_RANGE
        return mean, low + (high - low) * torch.sigmoid(raw + 1)  # a new actor's deviation is about 0.5


def _log_prob(unsquashed: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    log_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # log(1 − tanh²), without cancellation
    return (-0.5 * noise.square() - 0.5 * math.log(2 * math.pi) - log_std - log_slope).sum(1)


class PolicyNetwork(nn.Module):
    """What it takes to act: the part of an algorithm that actors receive and policy files hold."""

    def __init__(self, policy_spec: PolicySpec) -> None:
        super().__init__()
        self.encoder = Encoder(policy_spec)
        shape = self.encoder.size, policy_spec.space_spec.actions, policy_spec.network
        kind = DeterministicActor if policy_spec.deterministic else GaussianActor
        self.actor: nn.Module = (
            SeparateActors(policy_spec.space_spec.agents, *shape) if policy_spec.network.separate else kind(*shape)
        )

    def forward(self, inputs: Inputs) -> Tensor:
        return self.actor(self.encoder(inputs))
