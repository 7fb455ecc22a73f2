"""Actor networks: from features to actions."""

from __future__ import annotations

import abc
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carla_rl.agents.config import NetworkConfig
from carla_rl.agents.networks.encoders import Encoder
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.networks.precision import lower_precision
from carla_rl.agents.policy.spec import PolicySpec

LOG_STD_RANGE = (-5.0, 1.0)
MAX_ACTION = 1 - 1e-6  # beyond this, tanh can no longer be inverted
INITIAL_LOGIT_SCALE = 0.01  # a new categorical policy is all but uniform


class MLP(nn.Sequential):
    bf16 = False  # of the hidden layers

    def forward(self, features: Tensor) -> Tensor:
        *hidden_layers, output_layer = self
        with lower_precision(features.device, self.bf16):
            for layer in hidden_layers:
                features = layer(features)
        return output_layer(features.float() if self.bf16 else features)


def _mlp(input_dim: int, output_dim: int, config: NetworkConfig) -> MLP:
    layers: list[nn.Module] = []
    for _ in range(config.depth):
        layers.append(nn.Linear(input_dim, config.width))
        layers.append(nn.ReLU(inplace=True))
        input_dim = config.width
    layers.append(nn.Linear(config.width, output_dim))
    return MLP(*layers)


class DeterministicActor(nn.Module):
    """An MLP squashed by tanh into actions from -1 to 1."""

    def __init__(self, features_dim: int, action_dim: int, config: NetworkConfig) -> None:
        super().__init__()
        self.layers = _mlp(features_dim, action_dim, config)

    def unsquashed(self, features: Tensor) -> Tensor:
        """The action before tanh."""
        return self.layers(features)

    def forward(self, features: Tensor) -> Tensor:
        return self.unsquashed(features).tanh()


class SeparateActors(nn.Module):
    """A deterministic actor for each agent. The last features are the one-hot index of the agent that acts."""

    def __init__(self, num_agents: int, features_dim: int, action_dim: int, config: NetworkConfig) -> None:
        super().__init__()
        # One MLP for each agent. `each` is a state_dict key of stored policies.
        self.each = nn.ModuleList(_mlp(features_dim, action_dim, config) for _ in range(num_agents))

    def unsquashed(self, features: Tensor) -> Tensor:
        """The action before tanh."""
        agent_mask = features[:, -len(self.each) :, None] > 0
        actions = torch.stack([mlp(features) for mlp in self.each], dim=1)  # (batch, agents, action_dim)
        return (actions * agent_mask).sum(dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return self.unsquashed(features).tanh()


class Assessment(NamedTuple):
    """What a stochastic actor makes of given actions."""

    log_prob: Tensor  # (batch,)
    entropy: Tensor  # (batch,)
    deterministic_action: Tensor  # its own
    log_std: Tensor | None = None  # of a Gaussian, before tanh


class StochasticActor(nn.Module, abc.ABC):
    """A distribution over actions, each (batch, action_dim). Calling it gives the deterministic action."""

    @abc.abstractmethod
    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action for this standard normal noise, (batch, action_dim), and its log probability."""

    @abc.abstractmethod
    def log_prob(self, features: Tensor, action: Tensor) -> Tensor:
        """The log probability of given actions, (batch,)."""

    def explore(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """As `sample`, but the log probability is that which `log_prob` gives for the action as it was rounded."""
        return self.sample(features, noise)

    @abc.abstractmethod
    def assess(self, features: Tensor, action: Tensor, noise: Tensor) -> Assessment:
        """From one pass through the layers."""

    def entropy(self, features: Tensor, noise: Tensor) -> Tensor:
        """(batch,): exact where there is a closed form, and otherwise from the one sample that the noise gives."""
        _, log_prob = self.sample(features, noise)
        return -log_prob


class CategoricalActor(StochasticActor):
    """For a Discrete space. An action is one float: the index of the choice, from 0."""

    def __init__(self, features_dim: int, choices: int, config: NetworkConfig) -> None:
        super().__init__()
        self.logits = _mlp(features_dim, choices, config)
        with torch.no_grad():
            for parameter in self.logits[-1].parameters():
                parameter.mul_(INITIAL_LOGIT_SCALE)

    def forward(self, features: Tensor) -> Tensor:
        """The likeliest action."""
        return self.logits(features).argmax(1, keepdim=True).float()

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """By inverting the cumulative distribution, so that it takes the same noise as a Gaussian."""
        log_probs = self.logits(features).log_softmax(1)
        cumulative = log_probs.exp().cumsum(1)[:, :-1]
        index = (cumulative <= torch.special.ndtr(noise)).sum(1, keepdim=True)
        return index.float(), log_probs.gather(1, index)[:, 0]

    def log_prob(self, features: Tensor, action: Tensor) -> Tensor:
        return self.logits(features).log_softmax(1).gather(1, action.long())[:, 0]

    def entropy(self, features: Tensor, noise: Tensor) -> Tensor:
        log_probs = self.logits(features).log_softmax(1)
        return -(log_probs.exp() * log_probs).sum(1)

    def assess(self, features: Tensor, action: Tensor, noise: Tensor) -> Assessment:
        log_probs = self.logits(features).log_softmax(1)
        entropy = -(log_probs.exp() * log_probs).sum(1)
        likeliest = log_probs.argmax(1, keepdim=True).float()
        return Assessment(log_probs.gather(1, action.long())[:, 0], entropy, likeliest)


class GaussianActor(StochasticActor):
    """A Gaussian squashed by tanh into actions from -1 to 1."""

    def __init__(self, features_dim: int, action_dim: int, config: NetworkConfig) -> None:
        super().__init__()
        self.layers = _mlp(features_dim, 2 * action_dim, config)

    def forward(self, features: Tensor) -> Tensor:
        """The deterministic action."""
        mean, _ = self.layers(features).chunk(2, dim=1)
        return mean.tanh()

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The reparameterized action for this standard normal noise, (batch, action_dim), and its log probability."""
        mean, log_std = self._mean_and_log_std(features)
        unsquashed = mean + noise * log_std.exp()
        return unsquashed.tanh(), _squashed_log_prob(unsquashed, noise, log_std)

    def explore(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._mean_and_log_std(features)
        action = (mean + noise * log_std.exp()).tanh()
        return action, _log_prob_of(action, mean, log_std)

    def log_prob(self, features: Tensor, action: Tensor) -> Tensor:
        return _log_prob_of(action, *self._mean_and_log_std(features))

    def assess(self, features: Tensor, action: Tensor, noise: Tensor) -> Assessment:
        mean, log_std = self._mean_and_log_std(features)
        sampled = mean + noise * log_std.exp()
        entropy = -_squashed_log_prob(sampled, noise, log_std)
        return Assessment(_log_prob_of(action, mean, log_std), entropy, mean.tanh(), log_std)

    def _mean_and_log_std(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw_log_std = self.layers(features).chunk(2, dim=1)
        low, high = LOG_STD_RANGE
        # The offset of 1 gives a new actor a standard deviation of about 0.5.
        log_std = low + (high - low) * torch.sigmoid(raw_log_std + 1)
        return mean, log_std


def _log_prob_of(action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    unsquashed = action.clamp(-MAX_ACTION, MAX_ACTION).atanh()
    noise = (unsquashed - mean) / log_std.exp()
    return _squashed_log_prob(unsquashed, noise, log_std)


def _squashed_log_prob(unsquashed: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    log_jacobian = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # log(1 − tanh²), without cancellation
    gaussian_log_prob = -0.5 * noise.square() - 0.5 * math.log(2 * math.pi) - log_std
    return (gaussian_log_prob - log_jacobian).sum(dim=1)


class PolicyNetwork(nn.Module):
    """The encoder and the actor: the part of an algorithm that actor processes receive and policy files hold."""

    def __init__(self, policy_spec: PolicySpec) -> None:
        super().__init__()
        self.encoder = Encoder(policy_spec)
        self.actor = _make_actor(policy_spec, self.encoder.features_dim)

    def forward(self, inputs: Inputs) -> Tensor:
        """The deterministic action, (batch, action_dim): from -1 to 1, or the index of a discrete one."""
        return self.actor(self.encoder(inputs))


def _make_actor(policy_spec: PolicySpec, features_dim: int) -> nn.Module:
    action_dim = policy_spec.space_spec.actions
    config = policy_spec.network
    if policy_spec.space_spec.discrete:
        return CategoricalActor(features_dim, policy_spec.space_spec.choices, config)
    if config.separate:
        return SeparateActors(policy_spec.space_spec.agents, features_dim, action_dim, config)
    if policy_spec.deterministic:
        return DeterministicActor(features_dim, action_dim, config)
    return GaussianActor(features_dim, action_dim, config)
