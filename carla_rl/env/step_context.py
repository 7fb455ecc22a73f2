"""What a user's reward term or observation is given."""

from __future__ import annotations

import dataclasses

import numpy as np

from carla_rl.env import termination
from carla_rl.env.state import SIGHT, EnvState
from carla_rl.sim.scene import Kind


@dataclasses.dataclass(frozen=True)
class StepContext:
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


Moment = StepContext
"""Its name in 0.1.0."""


def step_context_of(state: EnvState) -> StepContext:
    ego = state.scene.bodies[:, :1]
    others = state.scene.bodies[:, 1:]
    frenet = state.frenet
    turn = np.exp(-1j * ego["yaw"])
    at = (others["x"] - ego["x"] + 1j * (others["y"] - ego["y"])) * turn
    velocity = (others["vx"] + 1j * others["vy"]) * turn
    seen = (others["kind"] != Kind.NONE) & (np.abs(at) < SIGHT)
    arrays = (
        *(state.scene.ego[field] for field in ("x", "y", "yaw")),
        *(frenet[field] for field in ("speed", "target", "lateral", "heading")),
        *(state.progress, state.acceleration, state.action, state.earlier_action, np.minimum(state.clearance, SIGHT)),
        np.where(seen[..., None], np.stack([at.real, at.imag, velocity.real, velocity.imag], 2), np.nan),
        *(seen & (others["kind"] == Kind.WALKER), state.steps, termination.failed(state)),
    )
    return StepContext(*(array.copy() for array in arrays))
