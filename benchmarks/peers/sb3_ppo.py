"""Stable-Baselines3's PPO on Drive from `objects`, with our network, rollout, batch and epochs."""

from __future__ import annotations

import math
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from peers.envs import Adapter

INITIAL_STD = 0.5  # as ours, so that both drive alike and reset as often


class SetEncoder(BaseFeaturesExtractor):
    """The same shape as ours. On a CPU it also skips the padding."""

    def __init__(self, space: Any) -> None:
        self._vector_keys = sorted(space.keys() - {"objects", "mask"})
        super().__init__(space, 64 + sum(space[key].shape[0] for key in self._vector_keys))
        self.rows = nn.Sequential(nn.Linear(space["objects"].shape[1], 64), nn.ReLU(), nn.Linear(64, 64))
        self.features = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh())

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        is_present = obs["mask"] > 0
        if is_present.is_cuda:
            pooled = (self.rows(obs["objects"]) * is_present[:, :, None]).amax(1).relu()
        else:
            encoded = self.rows(obs["objects"][is_present])
            owners = is_present.nonzero()[:, :1].expand_as(encoded)
            pooled = encoded.new_zeros(len(is_present), 64).scatter_reduce(0, owners, encoded, "amax")
        return torch.cat([self.features(pooled), *(obs[key] for key in self._vector_keys)], 1)


def make_ppo(settings: dict[str, Any], device: str = "cpu") -> PPO:
    """`settings` are those of `Trainer.settings`."""
    agent = settings["agent"]
    worlds = settings["collect"]["num_envs"]
    network = {
        "features_extractor_class": SetEncoder,
        "net_arch": [agent["network"]["width"]] * 2,
        "activation_fn": nn.ReLU,
        "log_std_init": math.log(INITIAL_STD),
        "optimizer_kwargs": {"fused": True},
    }
    return PPO(
        "MultiInputPolicy",
        Adapter(gym.make_vec("CarlaRL/Drive-v1", worlds, obs="objects"), settings["seed"]),
        agent["learning_rate"],
        n_steps=agent["ppo"]["rollout_steps"] // worlds,
        batch_size=agent["batch_size"],
        n_epochs=agent["ppo"]["epochs"],
        policy_kwargs=network,
        device=device,
        seed=settings["seed"],
    )
