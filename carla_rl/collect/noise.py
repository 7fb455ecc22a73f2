"""Noise on a driver's actions, which takes it to states that it then has to recover from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from carla_rl.agents.spaces import SpaceSpec


class Noise(NamedTuple):
    std: float = 0.0  # of Gaussian noise, for actions from -1 to 1
    epsilon: float = 0.0  # the probability of a uniform random action

    @property
    def is_on(self) -> bool:
        return bool(self.std or self.epsilon)

    def apply(self, actions: np.ndarray, space_spec: SpaceSpec, generator: np.random.Generator) -> np.ndarray:
        """Takes and returns float32 (n, actions), from -1 to 1 or else indices."""
        if self.std:
            actions = np.clip(actions + generator.normal(0, self.std, actions.shape), -1, 1)
        if self.epsilon:
            if space_spec.discrete:
                random = generator.integers(space_spec.choices, size=actions.shape).astype(float)
            else:
                random = generator.uniform(-1, 1, actions.shape)
            actions = np.where(generator.random((len(actions), 1)) < self.epsilon, random, actions)
        return actions.astype(np.float32)
