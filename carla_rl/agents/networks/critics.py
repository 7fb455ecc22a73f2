"""Critic networks: from features and an action to a value."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carla_rl.agents.config import NetworkConfig


class Critics(nn.Module):
    """Independent perceptrons over features and an action, computed as one batched product."""

    def __init__(self, count: int, inputs: int, outputs: int, sizes: NetworkConfig) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for fan_in, fan_out in itertools.pairwise([inputs, *[sizes.width] * sizes.depth, outputs]):
            bound = 1 / math.sqrt(fan_in)
            self.weights.append(torch.empty(count, fan_in, fan_out).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, fan_out).uniform_(-bound, bound))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """(critics, batch, outputs)."""
        *hidden, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        x = torch.cat([features, action], 1).expand(len(last_weight), -1, -1)
        for weight, bias in hidden:
            x = F.relu(F.layer_norm(torch.baddbmm(bias, x, weight), weight.shape[2:]))
        return torch.baddbmm(last_bias, x, last_weight)
