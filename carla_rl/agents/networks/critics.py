"""Critic networks: from features and an action to a value."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carla_rl.agents.config import NetworkConfig
from carla_rl.agents.networks.precision import lower_precision


class Critics(nn.Module):
    """An ensemble of `count` independent MLPs over features and an action, computed as one batched product."""

    def __init__(self, count: int, input_dim: int, output_dim: int, config: NetworkConfig) -> None:
        super().__init__()
        self.bf16 = False  # of the hidden layers
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        hidden_dims = [config.width] * config.depth
        for fan_in, fan_out in itertools.pairwise([input_dim, *hidden_dims, output_dim]):
            bound = 1 / math.sqrt(fan_in)  # as nn.Linear is initialized
            self.weights.append(torch.empty(count, fan_in, fan_out).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, fan_out).uniform_(-bound, bound))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Every critic's output, (count, batch, output_dim)."""
        layers = list(zip(self.weights, self.biases, strict=True))
        output_weight, output_bias = layers[-1]
        count = len(output_weight)
        x = torch.cat([features, action], dim=1).expand(count, -1, -1)
        with lower_precision(x.device, self.bf16):
            for weight, bias in layers[:-1]:
                x = torch.baddbmm(bias, x, weight)
                x = F.relu(F.layer_norm(x, weight.shape[2:]))
        return torch.baddbmm(output_bias, x.to(output_weight.dtype), output_weight)
