"""A sensor's pose, as CARLA's 4 x 4 matrix. Its columns are forward, right, up and the position."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from carla_rl.jit import kernel


def frame(location: Sequence[float], pitch: float, yaw: float, roll: float = 0.0) -> np.ndarray:
    """The matrix of a location and a rotation in radians."""
    cp = math.cos(pitch)
    sp = math.sin(pitch)
    cy = math.cos(yaw)
    sy = math.sin(yaw)
    cr = math.cos(roll)
    sr = math.sin(roll)
    return np.array(
        [
            (cp * cy, cy * sp * sr - sy * cr, -cy * sp * cr - sy * sr, location[0]),
            (cp * sy, sy * sp * sr + cy * cr, cy * sr - sy * sp * cr, location[1]),
            (sp, -cp * sr, cp * cr, location[2]),
            (0.0, 0.0, 0.0, 1.0),
        ]
    )


def on_egos(bodies: np.ndarray, x: float, z: float, pitch_degrees: float = 0.0) -> np.ndarray:
    """(worlds, 4, 4): the pose of a sensor on each world's ego. `bodies` is BODY (worlds, slots)."""
    return _ego_frames(bodies) @ frame((x, 0, z), math.radians(pitch_degrees), 0)


@kernel
def _ego_frames(bodies: np.ndarray) -> np.ndarray:
    frames = np.zeros((len(bodies), 4, 4))
    for world, matrix in enumerate(frames):
        ego = bodies[world, 0]
        pitch = math.atan(ego.slope)
        matrix[0, 0] = math.cos(pitch) * math.cos(ego.yaw)
        matrix[1, 0] = math.cos(pitch) * math.sin(ego.yaw)
        matrix[2, 0] = math.sin(pitch)
        matrix[0, 1] = -math.sin(ego.yaw)
        matrix[1, 1] = math.cos(ego.yaw)
        matrix[0, 2] = -math.sin(pitch) * math.cos(ego.yaw)
        matrix[1, 2] = -math.sin(pitch) * math.sin(ego.yaw)
        matrix[2, 2] = math.cos(pitch)
        matrix[0, 3] = ego.x
        matrix[1, 3] = ego.y
        matrix[2, 3] = ego.z
        matrix[3, 3] = 1.0
    return frames
