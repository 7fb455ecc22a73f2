"""Finds the cars that cross a kerb, the edge of a sidewalk. Unreal reports that as a collision."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.jit import inner, kernel
from carla_rl.roads.town import Surface, Town

MAX_HEIGHT_GAP = 1.0  # m; a lane that is further above or below a car is not under it
_CORNERS = ((1, 1), (1, -1), (-1, -1), (-1, 1))  # along and across, in half extents


class Kerbs:
    """A town's kerbs. They have no height, so a car drives over one unhindered."""

    def __init__(self, town: Town) -> None:
        self._town = town
        self._is_sidewalk = town.lanes["surface"][town.lane_of_point] == Surface.SIDEWALK  # by piece

    def straddled_by(self, boxes: np.ndarray) -> np.ndarray:
        """For each BODY, whether some of its corners are on a sidewalk, and some are not."""
        counts = self.corners_on_sidewalk(boxes)
        return (counts > 0) & (counts < len(_CORNERS))

    def corners_on_sidewalk(self, boxes: np.ndarray) -> np.ndarray:
        """How many, for each BODY."""
        ground = self._town.ground
        corners = _corners(boxes)
        candidate_ranges = ground.near(corners[0], corners[1])
        on_sidewalk = _on_sidewalk(corners, candidate_ranges, ground.items, self._town.points, self._is_sidewalk)
        return on_sidewalk.reshape(-1, len(_CORNERS)).sum(1)


@kernel
def _corners(boxes: np.ndarray) -> np.ndarray:
    """(3, 4 * boxes): x, y and z of each corner of each underside."""
    corners = np.empty((3, len(_CORNERS) * len(boxes)))
    column = 0
    for box in boxes:
        cos = math.cos(box.yaw)
        sin = math.sin(box.yaw)
        for along, across in _CORNERS:
            ahead = along * box.half_length
            right = across * box.half_width
            corners[0, column] = box.x + ahead * cos - right * sin
            corners[1, column] = box.y + ahead * sin + right * cos
            corners[2, column] = box.z + ahead * box.slope
            column += 1
    return corners


@kernel
def _on_sidewalk(
    corners: np.ndarray, candidate_ranges: np.ndarray, pieces: np.ndarray, points: np.ndarray, is_sidewalk: np.ndarray
) -> np.ndarray:
    """Whether each corner is over a sidewalk and over no other lane, of those in its range of `pieces`."""
    result = np.zeros(corners.shape[1], np.bool_)
    for i in range(len(result)):
        for piece in pieces[candidate_ranges[i, 0] : candidate_ranges[i, 1]]:
            if _is_over(points[piece], points[piece + 1], corners[0, i], corners[1, i], corners[2, i]):
                result[i] = is_sidewalk[piece]
                if not is_sidewalk[piece]:
                    break
    return result


@inner
def _is_over(start: np.record, end: np.record, x: float, y: float, z: float) -> bool:
    """Whether a position is over the piece of lane between two POINTs."""
    dx = end.x - start.x
    dy = end.y - start.y
    fraction = ((x - start.x) * dx + (y - start.y) * dy) / (dx * dx + dy * dy + 1e-9)
    fraction = min(max(fraction, 0.0), 1.0)
    lateral = math.hypot(start.x + fraction * dx - x, start.y + fraction * dy - y)
    width = start.width + fraction * (end.width - start.width)
    height = start.z + fraction * (end.z - start.z)
    return lateral < width / 2 and abs(height - z) < MAX_HEIGHT_GAP
