"""`obs="lidar"`: the lidar's points counted from above, in a plane for each range of heights, and the ego's state.

That is the form of TransFuser's input. Heading is up, as in the bird's-eye view.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from carla_rl.env.obs.sensors.base import SensorObservation
from carla_rl.env.state import EnvState
from carla_rl.jit import Fields, inner
from carla_rl.roads.town import Town
from carla_rl.sim.sensors import lidar
from carla_rl.sim.sensors.poses import on_egos
from carla_rl.sim.sensors.quads import chunks
from carla_rl.sim.sensors.view import SeenBodies, view_of

BITS = 2
POINT_VALUE = 255 // (2**BITS - 1)  # what a point adds to its cell, up to 255
EGO_MARGIN = 0.15  # around the ego's box, within which a point counts as the car itself, m

_SEED_FACTORS = np.array([0x2545F4914F6CDD1D, 0x1B03738712FAD5C9, 0x369DEA0F31A53F85])


class _Histogram(NamedTuple):
    """In metres, from the centre of the car's underside."""

    sensor_x: float
    sensor_z: float
    ahead: float  # to the top edge
    half_side: float
    cells_per_metre: float


class LidarObservation(SensorObservation):
    settings_table = "lidar"
    bits = BITS

    @property
    def shape(self) -> tuple[int, int, int]:
        config = self.task.lidar
        return len(config.heights), config.size, config.size

    def body_range(self) -> float:
        return self.task.lidar.reach + abs(self.task.lidar.x)

    @functools.cached_property
    def _scanner(self) -> lidar.Scanner:
        config = self.task.lidar
        elevations = lidar.elevations(config.channels, config.upper_fov, config.lower_fov)
        azimuths = lidar.azimuths(lidar.num_columns(config.points, config.channels))
        return lidar.Scanner(lidar.Beams(elevations, azimuths, config.reach))

    def from_reading(self, reading: np.ndarray, state: EnvState) -> np.ndarray:
        images = np.empty((1, *self.shape), np.uint8)
        self._count(images, reading[0], np.array([0, reading.shape[1]]), state.scene.bodies)
        return images

    def simulate(self, town: Town, state: EnvState, images: np.ndarray) -> None:
        config = self.task.lidar
        bodies = state.scene.bodies
        poses = on_egos(bodies, config.x, config.z)
        losses = lidar.Losses(general_rate=config.dropoff, noise=config.noise)
        seeds = _seeds(state)
        for rows in chunks(len(poses), self._scanner.beams.size):
            hits = self._scanner.cast(view_of(town, poses[rows], SeenBodies(bodies[rows])))
            clouds = self._scanner.clouds(hits, losses, seeds[rows])
            self._count(images[rows], clouds.points, clouds.bounds, bodies[rows])

    def _count(self, images: np.ndarray, points: np.ndarray, bounds: np.ndarray, bodies: np.ndarray) -> None:
        config = self.task.lidar
        ahead = config.range - config.behind
        histogram = _Histogram(config.x, config.z, ahead, config.range / 2, config.size / config.range)
        _count_points(images, points, bounds, bodies, tuple(histogram), np.array(config.heights))


def _seeds(state: EnvState) -> np.ndarray:
    """From the step and the ego's place, so that a resumed run and a video lose the rays that the policy did."""
    ego = state.scene.ego
    whole_numbers = np.stack([state.steps, np.rint(ego["x"]), np.rint(ego["y"])], 1).astype(np.int64)
    return (whole_numbers @ _SEED_FACTORS).view(np.uint64)


@inner
def _count_points(
    images: np.ndarray, points: np.ndarray, bounds: np.ndarray, bodies: np.ndarray, fields: Fields, heights: np.ndarray
) -> None:
    histogram = _Histogram(*fields)
    size = images.shape[-1]
    for world in range(len(images)):
        image = images[world]
        image[:] = 0
        ego_half_length = bodies[world, 0].half_length + EGO_MARGIN
        ego_half_width = bodies[world, 0].half_width + EGO_MARGIN
        for point in range(np.uint64(bounds[world]), np.uint64(bounds[world + 1])):
            x = points[point, 0] + histogram.sensor_x
            y = points[point, 1]
            z = points[point, 2] + histogram.sensor_z
            row = (histogram.ahead - x) * histogram.cells_per_metre
            column = (histogram.half_side + y) * histogram.cells_per_metre
            is_on_ego = abs(x) < ego_half_length and abs(y) < ego_half_width
            if is_on_ego or not (0 <= row < size and 0 <= column < size and z <= heights[-1]):
                continue
            plane = 0
            while z > heights[plane]:
                plane += 1
            cell = np.uint64(plane), np.uint32(row), np.uint32(column)  # unsigned indices need no check
            image[cell] = min(image[cell] + POINT_VALUE, 255)
