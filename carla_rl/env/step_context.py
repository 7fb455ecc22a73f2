"""What a user's reward term or observation is given."""

from __future__ import annotations

import dataclasses

import numpy as np

from carla_rl.env import termination as endings
from carla_rl.env.state import SIGHT, Situation
from carla_rl.sim.scene import Kind


@dataclasses.dataclass(frozen=True)
class Moment:
    """A batch of worlds after a step or reset. Every array has one row for each world, and is the function's own.

    Metres, seconds and radians; sideways is positive to the right.
    """

    x: np.ndarray
    y: np.ndarray
    yaw: np.ndarray
    speed: np.ndarray  # along the route
    target_speed: np.ndarray  # as lowered for bends and hazards
    lateral_error: np.ndarray
    heading_error: np.ndarray
    progress: np.ndarray  # 0 at the start, 1 at the goal
    acceleration: np.ndarray  # (worlds, 2): ahead and to the right
    action: np.ndarray  # (worlds, 2)
    earlier_action: np.ndarray
    clearance: np.ndarray  # to the nearest thing on the route to stop for; 50 at most
    others: np.ndarray  # (worlds, n, 4): position and velocity of those within 50 m, in the ego's axes; else NaN
    is_walker: np.ndarray  # (worlds, n)
    steps: np.ndarray
    failed: np.ndarray


def moment_of(now: Situation) -> Moment:
    ego, others, places = now.scene.bodies[:, :1], now.scene.bodies[:, 1:], now.places
    turn = np.exp(-1j * ego["yaw"])
    at, velocity = (
        (others["x"] - ego["x"] + 1j * (others["y"] - ego["y"])) * turn,
        (others["vx"] + 1j * others["vy"]) * turn,
    )
    seen = (others["kind"] != Kind.NONE) & (np.abs(at) < SIGHT)
    arrays = (
        *(now.scene.ego[field] for field in ("x", "y", "yaw")),
        *(places[field] for field in ("speed", "target", "lateral", "heading")),
        *(now.progress, now.acceleration, now.action, now.earlier_action, np.minimum(now.clearance, SIGHT)),
        np.where(seen[..., None], np.stack([at.real, at.imag, velocity.real, velocity.imag], 2), np.nan),
        *(seen & (others["kind"] == Kind.WALKER), now.steps, endings.failed(now)),
    )
    return Moment(*(array.copy() for array in arrays))
