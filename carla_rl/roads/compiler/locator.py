"""Finds the driving lanes around a place, for what a file does not tie to a lane."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from carla_rl.roads.compiler.network import Pose
from carla_rl.roads.grid import Grid
from carla_rl.roads.town import LEVEL_GAP, Surface, Town

MAX_DISTANCE = 20.0  # m
MAX_ANGLE = math.radians(45)


class NearbyLane(NamedTuple):
    distance: float  # to its centre line
    lane: int
    s: float


class LaneLocator:
    def __init__(self, town: Town) -> None:
        self._town = town

    @functools.cached_property
    def _grid(self) -> Grid:
        pieces = self._town.pieces(Surface.DRIVING)
        return Grid(self._town.outlines(pieces), MAX_DISTANCE, cell=40.0, ids=pieces)

    def heading_like(self, pose: Pose) -> list[NearbyLane]:
        """The lanes within MAX_DISTANCE that run the way that `pose` points, the nearest first."""
        town = self._town
        first, end = self._grid.near(np.array([pose.x]), np.array([pose.y]))[0]
        pieces = self._grid.items[first:end]
        starts = town.points[pieces]
        is_aligned = np.cos(starts["yaw"] - pose.yaw) > math.cos(MAX_ANGLE)
        pieces = pieces[is_aligned & (np.abs(starts["z"] - pose.z) < LEVEL_GAP)]
        fraction, distance = town.project(pieces, pose.x, pose.y)
        s = town.points["s"][pieces] * (1 - fraction) + town.points["s"][pieces + 1] * fraction
        nearest: dict[int, NearbyLane] = {}
        for found in sorted(map(NearbyLane, distance.tolist(), town.lane_of_point[pieces].tolist(), s.tolist())):
            if found.distance < MAX_DISTANCE:
                nearest.setdefault(found.lane, found)
        return list(nearest.values())
