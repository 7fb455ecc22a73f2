"""An encoder for the bird's-eye view, with batch norm. A features extractor of Stable-Baselines3 works the same way.

carla-rl train --task Curve --set agent.network.encoder=examples/custom_encoder.py:Encoder
"""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, observation_space, image_features=64):
        super().__init__()
        channels = observation_space["bev"].shape[0]
        self.cnn = nn.Sequential(
            nn.Conv2d(channels, 16, 4, stride=4),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=4),
            nn.ReLU(),
            nn.Flatten(),
            nn.LazyLinear(image_features),
            nn.LayerNorm(image_features),
            nn.Tanh(),
        )
        self.features_dim = image_features + observation_space["state"].shape[0]

    def forward(self, observation):
        return torch.cat([self.cnn(observation["bev"]), observation["state"]], dim=1)
