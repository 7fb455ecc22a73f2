"""Observed numbers. They are divided by fixed scales, so that they are of order 1 for any learner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from carla_rl.env.state import EnvState

BOUND = 10.0  # every number is clipped to this
SPEED_SCALE = 10.0  # m/s
ACCELERATION_SCALE = 10.0  # m/s²
DISTANCE_SCALE = 25.0  # m


class Feature(NamedTuple):
    """A component of an observation's numbers."""

    size: int
    compute: Callable[[EnvState], np.ndarray]  # gives (worlds, size)


def number_space(size: int) -> spaces.Box:
    return spaces.Box(-BOUND, BOUND, (size,), np.float32)


def clip_and_join(columns: Sequence[np.ndarray]) -> np.ndarray:
    """float32 (worlds, all their sizes)."""
    joined = np.concatenate(columns, 1, dtype=np.float32)
    np.maximum(joined, -BOUND, out=joined)  # np.clip takes several times as long on small arrays
    return np.minimum(joined, BOUND, out=joined)
