"""Goals for hindsight relabelling. One is x, y, the heading's cosine and sine, and the speed, in the lot's axes."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.env.state import EnvState
from carla_rl.env.tasks.parking.config import LotConfig
from carla_rl.env.tasks.parking.lot import frame, half_extents, target_bay
from carla_rl.sim.scene import CAR_EXTENTS

SIZE = 5
SCALE = 10.0  # positions and speeds are divided by this, m and m/s
POSITION = slice(0, 2)
HEADING = slice(2, 4)
SPEED = 4


def achieved(lot: LotConfig, state: EnvState) -> np.ndarray:
    return _as_goals(lot, state.scene.ego, state.velocity[:, 0])


def desired(lot: LotConfig, state: EnvState) -> np.ndarray:
    return _as_goals(lot, target_bay(state), np.zeros(len(state.frenet)))


def _as_goals(lot: LotConfig, poses: np.ndarray, speed: np.ndarray) -> np.ndarray:
    origin, axis = frame(lot)
    position = (poses["x"] + 1j * poses["y"] - origin) / axis / SCALE
    heading = np.exp(1j * poses["yaw"]) / axis
    return np.stack([position.real, position.imag, heading.real, heading.imag, speed / SCALE], 1, dtype=np.float32)


def is_parked(lot: LotConfig, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """For one pair of goals, or any batch of them."""
    error = SCALE * (achieved - desired)
    close = np.hypot(error[..., 0], error[..., 1]) <= lot.max_distance
    slow = np.abs(error[..., SPEED]) <= lot.max_speed
    alignment = (achieved[..., HEADING] * desired[..., HEADING]).sum(-1)
    aligned = alignment >= math.cos(math.radians(lot.max_heading))
    return close & slow & aligned & ~is_outside(lot, achieved)


def is_outside(lot: LotConfig, achieved: np.ndarray) -> np.ndarray:
    """Whether a corner of the car is over the lot's edge."""
    heading = np.abs(achieved[..., HEADING])
    centre = SCALE * np.abs(achieved[..., POSITION])
    outer_corner = centre + CAR_EXTENTS[0] * heading + CAR_EXTENTS[1] * heading[..., ::-1]
    return (outer_corner > half_extents(lot)).any(-1)
