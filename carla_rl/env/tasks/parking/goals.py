"""Goals in a car park. One is x, y, the heading's cosine and sine, and the speed ahead, in the lot's own axes."""

from __future__ import annotations

import cmath
import math

import numpy as np

from carla_rl.env.config.task import LotConfig
from carla_rl.env.state import EnvState
from carla_rl.roads.graph import SPACING
from carla_rl.sim.scene import CAR_EXTENTS

SIZE = 5
SCALE = 10.0  # m, and m/s
HEADLAND = 4.0  # how far the lot goes on past the last bay of a row, m


def frame(lot: LotConfig) -> tuple[complex, complex]:
    """The lot's origin and the direction of its aisle, as x + iy."""
    return complex(*lot.centre[:2]), cmath.rect(1, math.radians(lot.centre[2]))


def reach(lot: LotConfig) -> tuple[float, float]:
    """Half the lot's length and width."""
    return lot.bays * lot.bay_width / 2 + HEADLAND, lot.aisle / 2 + lot.bay_depth


def bay_of(state: EnvState) -> np.ndarray:
    """The ROUTE_POINT of each world's goal."""
    return state.route_set.points[state.frenet["first"] + np.rint(state.frenet["goal"] / SPACING).astype(int)]


def achieved(state: EnvState) -> np.ndarray:
    return _as_goals(state, state.scene.ego, state.velocity[:, 0])


def desired(state: EnvState) -> np.ndarray:
    return _as_goals(state, bay_of(state), np.zeros(len(state.frenet)))


def _as_goals(state: EnvState, poses: np.ndarray, speed: np.ndarray) -> np.ndarray:
    assert state.route_set.task.lot is not None
    origin, axis = frame(state.route_set.task.lot)
    at = (poses["x"] + 1j * poses["y"] - origin) / axis / SCALE
    heading = np.exp(1j * poses["yaw"]) / axis
    return np.stack([at.real, at.imag, heading.real, heading.imag, speed / SCALE], 1, dtype=np.float32)


def is_met(lot: LotConfig, reached: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For one pair of goals, or any batch of them."""
    gap = SCALE * (reached - wanted)
    aligned = (reached[..., 2:4] * wanted[..., 2:4]).sum(-1) >= math.cos(math.radians(lot.max_heading))
    close = (np.hypot(gap[..., 0], gap[..., 1]) <= lot.max_distance) & (np.abs(gap[..., 4]) <= lot.max_speed)
    return close & aligned & ~is_outside(lot, reached)


def is_outside(lot: LotConfig, reached: np.ndarray) -> np.ndarray:
    """Whether a corner of the car is over the lot's edge."""
    heading = np.abs(reached[..., 2:4])
    corner = SCALE * np.abs(reached[..., :2]) + CAR_EXTENTS[0] * heading + CAR_EXTENTS[1] * heading[..., ::-1]
    return (corner > reach(lot)).any(-1)


def judge(lot: LotConfig, reached: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reward, and whether the episode terminates."""
    met = is_met(lot, reached, wanted)
    return met.astype(np.float32), met | is_outside(lot, reached)
