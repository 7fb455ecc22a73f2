"""`obs="depth"`: the front camera's depth on a logarithmic scale, and the ego's state."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.env.obs.sensors.base import SensorObservation, camera_frames
from carla_rl.env.state import EnvState
from carla_rl.roads.town import Town
from carla_rl.sim.sensors.cameras import depth_images


class DepthObservation(SensorObservation):
    settings_table = "depth"
    bits = 8

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1, self.task.depth.height, self.task.depth.width

    def from_reading(self, reading: np.ndarray, state: EnvState) -> np.ndarray:
        """255 at `near`, and 0 from `far` on."""
        camera = self.task.depth
        levels = np.log(camera.far / reading.clip(camera.near, camera.far))
        levels *= 255 / math.log(camera.far / camera.near)
        return np.rint(levels).astype(np.uint8)[:, None]

    def simulate(self, town: Town, state: EnvState, images: np.ndarray) -> None:
        for rows, depths in camera_frames(depth_images, self.task.depth, town, state):
            images[rows] = self.from_reading(depths, state)
