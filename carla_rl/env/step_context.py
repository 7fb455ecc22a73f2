"""What a user's reward term or observation is given."""

from __future__ import annotations

import dataclasses

import numpy as np

from carla_rl.env import termination
from carla_rl.env.state import SENSING_RANGE, EnvState
from carla_rl.sim.scene import HIT_AS, VEHICLE_KINDS, BodyKind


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
    earlier_action: np.ndarray  # the one before it
    clearance: np.ndarray  # to the nearest thing on the route to stop for; 50 at most
    others: np.ndarray  # (worlds, n, 4): position and velocity of those within 50 m, in the ego's axes; else NaN
    is_walker: np.ndarray  # (worlds, n)
    steps: np.ndarray
    failed: np.ndarray
    is_vehicle: np.ndarray | None = None  # (worlds, n): a car, a bicycle or a door. What is neither is a prop


Moment = StepContext
"""Its name in 0.1.0."""


def step_context_of(state: EnvState) -> StepContext:
    ego = state.scene.bodies[:, :1]
    others = state.scene.bodies[:, 1:]
    to_ego_axes = np.exp(-1j * ego["yaw"])
    position = (others["x"] - ego["x"] + 1j * (others["y"] - ego["y"])) * to_ego_axes
    velocity = (others["vx"] + 1j * others["vy"]) * to_ego_axes
    # Debris cannot be hit, and is left out.
    in_range = (HIT_AS[others["kind"]] != BodyKind.NONE) & (np.abs(position) < SENSING_RANGE)
    motion = np.stack([position.real, position.imag, velocity.real, velocity.imag], 2)
    return StepContext(
        x=state.scene.ego["x"].copy(),
        y=state.scene.ego["y"].copy(),
        yaw=state.scene.ego["yaw"].copy(),
        speed=state.frenet["speed"].copy(),
        target_speed=state.frenet["target"].copy(),
        lateral_error=state.frenet["lateral"].copy(),
        heading_error=state.frenet["heading"].copy(),
        progress=state.progress,
        acceleration=state.acceleration.copy(),
        action=state.action.copy(),
        earlier_action=state.previous_action.copy(),
        clearance=np.minimum(state.clearance, SENSING_RANGE),
        others=np.where(in_range[..., None], motion, np.nan),
        is_walker=in_range & (others["kind"] == BodyKind.WALKER),
        steps=state.steps.copy(),
        failed=termination.failed(state),
        is_vehicle=in_range & np.isin(others["kind"], VEHICLE_KINDS),
    )
