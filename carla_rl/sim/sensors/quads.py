"""What sensors see: flat, convex quadrilaterals."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from carla_rl.roads.grid import Grid

FAR = 120.0  # how far any sensor sees, m
CHUNK_SAMPLES = 1 << 17  # pixels or rays, whose buffers then stay in the processor's cache


class Quads(NamedTuple):
    """One layer of what a batch of sensors can see."""

    corners: np.ndarray  # float64 (quads, 4, 3), in order around each
    labels: np.ndarray  # uint8 (quads,): a palette index or a Tag, and never 0
    items: np.ndarray  # int32: indices of quads
    slices: np.ndarray  # int64 (sensors, 2): where each sensor's begin and end in `items`
    is_backdrop: bool = False  # whether it shows only where no earlier layer does, from however far its corners are

    @staticmethod
    def near(poses: np.ndarray, corners: np.ndarray, labels: np.ndarray, grid: Grid) -> Quads:
        """Those that a grid of the quads lists for each pose."""
        return Quads(corners, labels, grid.items, slices_near(poses, grid))

    @staticmethod
    def in_turn(corners: np.ndarray, labels: np.ndarray, bounds: np.ndarray) -> Quads:
        """Each sensor has quads of its own, from its entry of `bounds` to the next."""
        slices = np.empty((len(bounds) - 1, 2), np.int64)
        slices[:, 0] = bounds[:-1]
        slices[:, 1] = bounds[1:]
        return Quads(corners, labels.astype(np.uint8), np.arange(len(corners), dtype=np.int32), slices)


def slices_near(poses: np.ndarray, grid: Grid) -> np.ndarray:
    return grid.near(poses[:, 0, 3].copy(), poses[:, 1, 3].copy())


def chunks(num_sensors: int, samples: int) -> Iterator[slice]:
    """Splits a batch of sensors, which have that many pixels or rays each."""
    size = max(CHUNK_SAMPLES // samples, 1)
    return (slice(first, first + size) for first in range(0, num_sensors, size))
