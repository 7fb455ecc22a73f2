"""How actors choose actions while they train."""

from __future__ import annotations

import numpy as np
import torch

from carla_rl.agents.config import ExplorationConfig
from carla_rl.agents.networks.actors import PolicyNetwork, StochasticActor
from carla_rl.agents.networks.inputs import CPU, to_inputs
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.spaces import Packed


class Explorer:
    """A stochastic policy is sampled; a deterministic one gets noise. Actions are as `to_env` takes them."""

    def __init__(self, policy_spec: PolicySpec, config: ExplorationConfig, worlds: int, seed: int) -> None:
        self._policy_spec = policy_spec
        self._config = config
        self.generator = torch.Generator().manual_seed(seed)
        self.noise_state = np.zeros((worlds, policy_spec.space_spec.actions), np.float32)  # Ornstein-Uhlenbeck's
        self.log_prob = np.zeros(worlds, np.float32)  # of the last actions that a stochastic policy gave

    def random_actions(self) -> np.ndarray:
        """Uniform random actions, (worlds, action_dim)."""
        space_spec = self._policy_spec.space_spec
        if space_spec.discrete:
            return torch.randint(space_spec.choices, self.noise_state.shape, generator=self.generator).float().numpy()
        uniform = torch.rand(self.noise_state.shape, generator=self.generator)
        return (2 * uniform - 1).numpy()

    @torch.inference_mode()
    def act(
        self, network: PolicyNetwork, observations: Packed, progress: float, device: torch.device = CPU
    ) -> np.ndarray:
        """Exploring actions, (worlds, action_dim). Added noise decays as `progress` goes from 0 to 1."""
        features = network.encoder(to_inputs(self._policy_spec.inputs, observations, device))
        noise = torch.randn(self.noise_state.shape, generator=self.generator)
        if isinstance(network.actor, StochasticActor):
            actions, log_prob = network.actor.explore(features, noise.to(device))
            self.log_prob = log_prob.cpu().numpy()
            return actions.cpu().numpy()
        config = self._config
        correlation = 1 - config.theta if config.kind == "ou" else 0.0
        std = config.std * (1 - progress * (1 - config.final_fraction))
        self.noise_state[:] = correlation * self.noise_state + std * noise.numpy()
        return np.clip(network.actor(features).cpu().numpy() + self.noise_state, -1, 1)

    def reset(self, worlds: np.ndarray) -> None:
        """Resets the noise of the worlds whose episodes have ended."""
        self.noise_state[worlds] = 0
