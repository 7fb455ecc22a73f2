"""The nearest road users, nearest first. For each: car or walker, and its position, velocity and heading, all relative
to the ego and in its axes. A row with nobody is all 0.

Bicycles, doors and emergency vehicles count as cars. A prop is neither car nor walker, and debris is left out.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from carla_rl.env.obs.features import DISTANCE_SCALE, SPEED_SCALE, Feature
from carla_rl.env.state import SENSING_RANGE, EnvState
from carla_rl.jit import Fields, inner, kernel
from carla_rl.roads.town import LEVEL_GAP
from carla_rl.sim.scene import VEHICLE_KINDS, BodyKind

COUNT = 4
ROW_SIZE = 8
VEHICLE_BITS = sum(1 << kind for kind in VEHICLE_KINDS)  # one for each kind


class _Constants(NamedTuple):
    vehicle_bits: int = VEHICLE_BITS
    walker: int = int(BodyKind.WALKER)
    debris: int = int(BodyKind.DEBRIS)
    sensing_range: float = SENSING_RANGE
    level_gap: float = LEVEL_GAP
    distance_scale: float = DISTANCE_SCALE
    speed_scale: float = SPEED_SCALE


_CONSTANTS = tuple(_Constants())


def _neighbours(state: EnvState) -> np.ndarray:
    return _find_nearest(state.scene.bodies, _CONSTANTS).reshape(len(state.frenet), -1)


@kernel
def _find_nearest(bodies: np.ndarray, constant_fields: Fields) -> np.ndarray:
    """An insertion sort into each world's COUNT rows."""
    constants = _Constants(*constant_fields)
    nearest = np.zeros((len(bodies), COUNT, ROW_SIZE))
    squared_distances = np.empty(COUNT)
    for world in range(len(bodies)):
        ego = bodies[world, 0]
        rows = nearest[world]
        cos = math.cos(ego.yaw)
        sin = math.sin(ego.yaw)
        squared_distances[:] = constants.sensing_range**2
        for other in bodies[world, 1:]:
            if other.kind in (0, constants.debris):
                continue
            dx = other.x - ego.x
            dy = other.y - ego.y
            squared = dx * dx + dy * dy
            row = COUNT - 1
            if squared >= squared_distances[row] or abs(other.z - ego.z) >= constants.level_gap:
                continue
            while row and squared < squared_distances[row - 1]:
                squared_distances[row] = squared_distances[row - 1]
                for column in range(ROW_SIZE):
                    rows[row, column] = rows[row - 1, column]
                row -= 1
            squared_distances[row] = squared
            _describe(rows[row], ego, other, cos, sin, constants)
    return nearest


@inner
def _describe(row: np.ndarray, ego: Any, other: Any, cos: float, sin: float, constants: _Constants) -> None:
    dx = other.x - ego.x
    dy = other.y - ego.y
    vx = other.vx - ego.vx
    vy = other.vy - ego.vy
    row[0] = (constants.vehicle_bits >> other.kind) & 1
    row[1] = other.kind == constants.walker
    row[2] = (dx * cos + dy * sin) / constants.distance_scale
    row[3] = (dy * cos - dx * sin) / constants.distance_scale
    row[4] = (vx * cos + vy * sin) / constants.speed_scale
    row[5] = (vy * cos - vx * sin) / constants.speed_scale
    row[6] = math.cos(other.yaw - ego.yaw)
    row[7] = math.sin(other.yaw - ego.yaw)


NEIGHBOURS = Feature(COUNT * ROW_SIZE, _neighbours)
