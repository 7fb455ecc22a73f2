"""The ground of a lite server's town: its lanes and, in a built town, terrain at the height of the nearest lane."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.jit import kernel
from carla_rl.roads.town import Town
from carla_rl.sim import contact

TERRAIN_DEPTH = 5.0  # m; the ground is solid to this depth. Scenarios park actors in the void under it.
MAX_FALL = 1000.0  # m; a road is looked for this far below a body


class Ground:
    def __init__(self, town: Town, has_terrain: bool) -> None:
        """A built town has terrain beside its roads. A generated one has nothing."""
        self._town = town
        self._has_terrain = has_terrain
        order = np.argsort(town.points["x"])
        self._lane_points = np.stack([town.points[axis][order] for axis in "xyz"]).astype(np.float64)

    def of_lanes(self, boxes: np.ndarray) -> np.ndarray:
        """(boxes, 2): the height and slope of the lane under each BODY; NaN where there is none."""
        return contact.ground_under(self._town, boxes, max_depth=MAX_FALL)

    def under(self, boxes: np.ndarray, grounded: np.ndarray) -> np.ndarray:
        """Like `of_lanes`, with the terrain. A body that is `grounded` keeps its height when it leaves the lanes."""
        ground = self.of_lanes(boxes)
        if self._has_terrain:
            _add_terrain(ground, boxes, grounded, self._lane_points)
        return ground


@kernel
def _add_terrain(ground: np.ndarray, boxes: np.ndarray, grounded: np.ndarray, lane_points: np.ndarray) -> None:
    for i, box in enumerate(boxes):
        if not math.isnan(ground[i, 0]):
            continue
        height = box.z if grounded[i] else _terrain_height(lane_points, box.x, box.y, box.z)
        if box.z > height - TERRAIN_DEPTH:
            ground[i, 0] = height
            ground[i, 1] = 0.0


@kernel
def _terrain_height(lane_points: np.ndarray, x: float, y: float, z: float) -> float:
    """That of the nearest of `lane_points`, (3, points) and sorted by x. Beside a bridge, the nearer level counts."""
    count = lane_points.shape[1]
    first = np.searchsorted(lane_points[0], x)
    best_distance = math.inf
    height = 0.0
    for step in (-1, 1):
        index = first if step > 0 else first - 1
        while 0 <= index < count and abs(lane_points[0, index] - x) < best_distance:
            distance = math.sqrt((lane_points[0, index] - x) ** 2 + (lane_points[1, index] - y) ** 2)
            distance += min(abs(lane_points[2, index] - z), 2 * TERRAIN_DEPTH)
            if distance < best_distance:
                best_distance = distance
                height = lane_points[2, index]
            index += step
    return height
