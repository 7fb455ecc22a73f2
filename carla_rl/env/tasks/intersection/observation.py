"""What a car at the intersection observes besides the usual."""

from __future__ import annotations

import numpy as np

from carla_rl.env.obs.features import SPEED_SCALE, Feature
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.intersection.config import MAX_AGENTS
from carla_rl.sim.scene import BodyKind

ARM_SIZE = 4
DISTANCE_SCALE = 10.0  # m


def _arms(state: EnvState) -> np.ndarray:
    """For each agent, from the car itself on: whether it is there, the junction's centre in its axes, and its speed.

    Unlike the nearest road users, these keep their places.
    """
    cars = state.scene.bodies[:, :MAX_AGENTS]
    centre = state.junction_centre
    to_centre = centre[:, :1] - cars["x"] + 1j * (centre[:, 1:] - cars["y"])
    to_centre = to_centre * np.exp(-1j * cars["yaw"]) / DISTANCE_SCALE
    speed = np.hypot(cars["vx"], cars["vy"]) / SPEED_SCALE
    present = cars["kind"] != BodyKind.NONE

    arms = np.zeros((len(cars), MAX_AGENTS, ARM_SIZE))  # a stored episode's scene may have fewer slots
    values = np.stack([np.ones(cars.shape), to_centre.real, to_centre.imag, speed], 2)
    arms[:, : cars.shape[1]] = values * present[..., None]
    return arms.reshape(len(arms), -1)


def _agent_id(state: EnvState) -> np.ndarray:
    """One-hot, or all 0 for an agent that does not act."""
    return state.agent_id[:, None] == np.arange(1, MAX_AGENTS + 1)


ARMS = Feature(MAX_AGENTS * ARM_SIZE, _arms)
AGENT_ID = Feature(MAX_AGENTS, _agent_id)
