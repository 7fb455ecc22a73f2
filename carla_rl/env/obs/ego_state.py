"""Only what the car knows of itself, and the task's own target speed or a lower speed limit."""

from __future__ import annotations

import numpy as np

from carla_rl.env.obs.features import ACCELERATION_SCALE, BOUND, SPEED_SCALE, Feature
from carla_rl.env.state import EnvState
from carla_rl.jit import inner

SIZE = 8
LAST_ACTION = (5, 6, 2, 3, 4)  # its columns, and then those that give it away: both accelerations and the yaw rate


_SCALES = SPEED_SCALE, ACCELERATION_SCALE, BOUND


def _ego_state(state: EnvState) -> np.ndarray:
    numbers = np.empty((len(state.frenet), SIZE), np.float32)
    limits = state.route_set.limits[state.frenet["index"]]
    _fill(numbers, state.velocity, state.acceleration, state.scene.bodies, state.action, limits, _SCALES)
    return numbers


@inner
def _fill(
    numbers: np.ndarray,
    velocity: np.ndarray,
    acceleration: np.ndarray,
    bodies: np.ndarray,
    action: np.ndarray,
    limits: np.ndarray,
    scales: tuple[float, float, float],
) -> None:
    speed_scale, acceleration_scale, bound = scales
    for world, row in enumerate(numbers):
        row[0] = velocity[world, 0] / speed_scale
        row[1] = velocity[world, 1] / speed_scale
        row[2] = acceleration[world, 0] / acceleration_scale
        row[3] = acceleration[world, 1] / acceleration_scale
        row[4] = bodies[world, 0].yaw_rate
        row[5] = action[world, 0]
        row[6] = action[world, 1]
        row[7] = limits[world] / speed_scale
        for i in range(SIZE):
            row[i] = min(max(row[i], -bound), bound)


EGO_STATE = Feature(SIZE, _ego_state)
