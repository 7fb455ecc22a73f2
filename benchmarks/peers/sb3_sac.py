"""Stable-Baselines3's SAC, given our settings as JSON. It exits with status 0 once it solves Straight."""

from __future__ import annotations

import json
import sys
from typing import Any

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from carla_rl.training.runtime.resources import keep_freed_memory
from peers.envs import IMAGE_BYTES, IMAGE_SHAPE, StraightAdapter, UntilSolved
from peers.recipe import sac_keywords


class SmallEncoder(BaseFeaturesExtractor):
    """The same shape as ours."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 64 + (space.shape[0] - IMAGE_BYTES) // 4)
        layers = nn.Conv2d(3, 16, 4, 4), nn.Conv2d(16, 32, 3, 2, 1), nn.Conv2d(32, 32, 3, 2, 1)
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        convolutions = [part for layer in layers for part in (layer, nn.ReLU())]
        self.image = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 64), nn.LayerNorm(64), nn.Tanh())

    def forward(self, obs: Tensor) -> Tensor:
        image = obs[:, :IMAGE_BYTES].reshape(-1, *IMAGE_SHAPE) / 255
        state = obs[:, IMAGE_BYTES:].to(torch.uint8).contiguous().view(torch.float32)
        return torch.cat([self.image(image), state], 1)


def make_sac(settings: dict[str, Any], device: str = "cpu") -> SAC:
    network = {
        "features_extractor_class": SmallEncoder,
        "net_arch": [settings["agent"]["network"]["width"]] * 2,
        "optimizer_kwargs": {"fused": True},
    }
    envs = StraightAdapter(settings["collect"]["num_envs"], settings["seed"])
    return SAC("MlpPolicy", envs, policy_kwargs=network, device=device, **sac_keywords(settings))


if __name__ == "__main__":
    keep_freed_memory()
    ours = json.loads(sys.argv[1])
    callback = UntilSolved(ours)
    make_sac(ours).learn(ours["steps"], callback)
    sys.exit(not callback.solved)
