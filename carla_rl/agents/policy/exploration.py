"""How actors choose actions while they train."""

from __future__ import annotations

import numpy as np
import torch

from carla_rl.agents.config import ExplorationConfig
from carla_rl.agents.networks.actors import GaussianActor, PolicyNetwork
from carla_rl.agents.networks.inputs import CPU, to_inputs
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.spaces import Packed


class Explorer:
    """A stochastic policy is sampled; a deterministic one gets noise. Actions are from -1 to 1."""

    def __init__(self, policy_spec: PolicySpec, settings: ExplorationConfig, worlds: int, seed: int) -> None:
        self._policy_spec = policy_spec
        self._settings = settings
        self.generator = torch.Generator().manual_seed(seed)
        self.drift = np.zeros((worlds, policy_spec.space_spec.actions), np.float32)  # the Ornstein-Uhlenbeck state

    def at_random(self) -> np.ndarray:
        return (2 * torch.rand(self.drift.shape, generator=self.generator) - 1).numpy()

    @torch.inference_mode()
    def act(self, network: PolicyNetwork, observations: Packed, progress: float) -> np.ndarray:
        features = network.encoder(to_inputs(self._policy_spec.inputs, observations, CPU))
        noise = torch.randn(self.drift.shape, generator=self.generator)
        settings = self._settings
        if isinstance(network.actor, GaussianActor):
            return network.actor.sample(features, noise)[0].numpy()
        kept = 1 - settings.theta if settings.kind == "ou" else 0.0
        self.drift[:] = (
            kept * self.drift + settings.std * (1 - progress * (1 - settings.final_fraction)) * noise.numpy()
        )
        return np.clip(network.actor(features).numpy() + self.drift, -1, 1)

    def restart(self, worlds: np.ndarray) -> None:
        self.drift[worlds] = 0
