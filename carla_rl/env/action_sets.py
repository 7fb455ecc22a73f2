"""What a policy may output: a pedal and a steer, or the index of a point on a grid of them."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np
from gymnasium import spaces

from carla_rl.env.actions import action_space
from carla_rl.errors import CarlaRLError

# Stored policies hold indices into this grid, so it never changes. Steers are finest near 0, where a lane is kept.
PEDALS = np.array([-1.0, -0.5, -0.2, 0.0, 0.25, 0.5, 1.0])
STEERS = np.array([-1.0, -0.55, -0.25, -0.08, 0.0, 0.08, 0.25, 0.55, 1.0])
GRID = np.array([(pedal, steer) for pedal in PEDALS for steer in STEERS])


class ActionSet(abc.ABC):
    """Converts between an action space and the pedals and steers that the environment applies."""

    description: str  # of one action, for messages

    @abc.abstractmethod
    def space(self) -> spaces.Space[Any]: ...

    @abc.abstractmethod
    def decode(self, actions: Any, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
        """Checks one action, or a batch of that shape. Returns float64 (worlds, 2): pedal and steer."""

    @abc.abstractmethod
    def encode(self, pedal_and_steer: np.ndarray) -> np.ndarray:
        """The batch of actions that come closest to these, (worlds, 2)."""


class ContinuousActions(ActionSet):
    description = "a pedal and a steer"

    def space(self) -> spaces.Box:
        return action_space()

    def decode(self, actions: Any, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
        array = np.asarray(actions, float, order="C")
        shape = (*batch_shape, 2)
        if array.shape != shape:
            raise CarlaRLError(f"expected actions of shape {shape} (pedal, then steer), and got {array.shape}.")
        return array.reshape(-1, 2)

    def encode(self, pedal_and_steer: np.ndarray) -> np.ndarray:
        return pedal_and_steer.astype(np.float32)


class DiscreteActions(ActionSet):
    description = f"a whole number from 0 to {len(GRID) - 1}"

    def space(self) -> spaces.Space[Any]:
        return spaces.Discrete(len(GRID))

    def decode(self, actions: Any, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
        array = np.asarray(actions)
        if array.shape != batch_shape:
            raise CarlaRLError(
                f"expected discrete actions of shape {batch_shape}, each {self.description}, and got {array.shape}."
            )
        values = array.ravel()
        if values.dtype.kind in "iuf":
            values = values[~((values >= 0) & (values < len(GRID)) & (values == values.round()))]
        if len(values):
            raise CarlaRLError(f"a discrete action is {self.description}; got {values.tolist()[0]!r}.")
        return GRID[array.ravel().astype(int)]

    def encode(self, pedal_and_steer: np.ndarray) -> np.ndarray:
        pedal = np.abs(pedal_and_steer[:, :1] - PEDALS).argmin(1)
        steer = np.abs(pedal_and_steer[:, 1:] - STEERS).argmin(1)
        return pedal * len(STEERS) + steer


ACTION_SETS = {"continuous": ContinuousActions(), "discrete": DiscreteActions()}
"""By the value of a task's `actions`."""
