"""The ego's errors on its route, and points of the route ahead in the ego's axes."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.env.obs.features import BOUND
from carla_rl.env.state import EnvState
from carla_rl.jit import inner
from carla_rl.roads.graph import SPACING

LOOKAHEAD = np.array([2.0, 4.0, 7.0, 10.0, 14.0, 18.0, 24.0, 30.0, 40.0, 50.0, 65.0, 80.0])  # m; 80 stops from 25 m/s
ERRORS = 2  # lateral and heading
POINT_COLUMNS = ("ahead", "right", "turn", "curvature")  # the first two as fractions of the point's LOOKAHEAD
SIZE = ERRORS + len(LOOKAHEAD) * len(POINT_COLUMNS)
HEADING_GAIN = 10  # heading errors and curvatures are small numbers
CURVATURE_GAIN = 10


def describe(state: EnvState) -> np.ndarray:
    """float32 (worlds, SIZE)."""
    numbers = np.empty((len(state.frenet), SIZE), np.float32)
    _fill(numbers, state.frenet, state.scene.bodies, state.route_set.points, SPACING, BOUND)
    return numbers


@inner
def _fill(
    numbers: np.ndarray, frenets: np.ndarray, bodies: np.ndarray, points: np.ndarray, spacing: float, bound: float
) -> None:
    for world, row in enumerate(numbers):
        frenet = frenets[world]
        ego = bodies[world, 0]
        cos = math.cos(ego.yaw)
        sin = math.sin(ego.yaw)
        row[0] = frenet.lateral
        row[1] = HEADING_GAIN * frenet.heading
        for number, metres in enumerate(LOOKAHEAD):
            position = frenet.first + (frenet.s + metres) / spacing
            index = min(max(int(position), frenet.first), frenet.end - 2)
            fraction = position - index  # outside 0 to 1 beyond the route's ends, where it goes straight on
            a = points[index]
            b = points[index + 1]
            dx = a.x + fraction * (b.x - a.x) - ego.x
            dy = a.y + fraction * (b.y - a.y) - ego.y
            column = ERRORS + number * len(POINT_COLUMNS)
            row[column] = (dx * cos + dy * sin) / metres
            row[column + 1] = (dy * cos - dx * sin) / metres
            row[column + 2] = a.yaw - points[frenet.index].yaw
            row[column + 3] = CURVATURE_GAIN * a.curvature if fraction <= 1 else 0.0
        for i in range(SIZE):
            row[i] = min(max(row[i], -bound), bound)
