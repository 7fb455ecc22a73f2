"""The action space: a pedal and a steer, each from -1 to 1, and the controls that they stand for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner

HALF_STEER_SPEED = 6.0  # m/s


def action_space() -> spaces.Box:
    return spaces.Box(-1, 1, (2,), np.float32)


def steer_scale(speed: np.ndarray, raw: bool = False) -> np.ndarray:
    """CARLA's steer for a full steering action.

    It falls with the square of the speed, so that a full action asks for a little more than the tyres' grip. Unscaled,
    nine tenths of the action's range would mean the same skid at 15 m/s.
    """
    return 1 / (1 + (0.0 if raw else 1.0) * (speed / HALF_STEER_SPEED) ** 2)


_steer_scale: Any = inner(steer_scale)


def to_actions(pedal: np.ndarray, steer: np.ndarray, speed: np.ndarray, raw: bool) -> np.ndarray:
    """(worlds, 2): the actions that come closest to a pedal and CARLA's steer."""
    return np.clip(np.stack([pedal, steer / steer_scale(speed, raw)], 1), -1, 1)


def to_controls(
    actions: np.ndarray, velocity: np.ndarray, raw: bool, controls: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Writes each ego's throttle, steer and brake into `controls`, (worlds, slots, 3).

    Returns the clipped actions, and the pedal with CARLA's steer.
    """
    clipped = np.empty((len(actions), 2))
    pedal_and_steer = np.empty((len(actions), 2))
    if not _convert(actions, velocity, raw, clipped, pedal_and_steer, controls):
        raise CarlaRLError("an action is NaN or infinite. Actions are two numbers from -1 to 1: pedal and steer.")
    return clipped, pedal_and_steer


@inner
def _convert(
    actions: np.ndarray,
    velocity: np.ndarray,
    raw: bool,
    clipped: np.ndarray,
    pedal_and_steer: np.ndarray,
    controls: np.ndarray,
) -> bool:
    """Fills the last three. False if an action is not finite."""
    for world in range(len(actions)):
        if not (math.isfinite(actions[world, 0]) and math.isfinite(actions[world, 1])):
            return False
        pedal = min(max(actions[world, 0], -1.0), 1.0)
        steering = min(max(actions[world, 1], -1.0), 1.0)
        steer = steering * _steer_scale(velocity[world, 0], raw)
        clipped[world, 0] = pedal
        clipped[world, 1] = steering
        pedal_and_steer[world, 0] = pedal
        pedal_and_steer[world, 1] = steer
        controls[world, 0, 0] = max(pedal, 0.0)
        controls[world, 0, 1] = steer
        controls[world, 0, 2] = max(-pedal, 0.0)
    return True
