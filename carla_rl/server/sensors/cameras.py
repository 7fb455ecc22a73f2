"""The cameras of a lite server. A message is the width, the height, the field of view and the pixels in BGRA."""

from __future__ import annotations

import abc
import struct

import numpy as np

from carla_rl.roads.town import Town
from carla_rl.server.projection import Projection
from carla_rl.server.sensors.base import Sensor, SensorInput
from carla_rl.sim.perspective import Atmosphere, renderer_for
from carla_rl.sim.sensors.cameras import FAR_PLANE, depth_images, semantic_images

MAX_IMAGE_SIDE = 4096  # pixels
MAX_DEPTH_LEVEL = (1 << 24) - 1


class Camera(Sensor):
    """Its images are black while rendering is off."""

    def _set_up(self, town: Town, projection: Projection) -> None:
        width = int(self._attribute("image_size_x", 1, MAX_IMAGE_SIDE))
        height = int(self._attribute("image_size_y", 1, MAX_IMAGE_SIDE))
        self._size = width, height
        self._fov = self._attribute("fov", 1, 179)
        self._town = town

    def measure(self, inputs: SensorInput) -> bytes:
        width, height = self._size
        bgra = np.zeros((height, width, 4), np.uint8)
        bgra[:, :, 3] = 255
        if inputs.air is not None:
            self._draw(bgra[:, :, 2::-1], inputs, inputs.air)
        return struct.pack("<IIf", width, height, self._fov) + bgra.tobytes()

    @abc.abstractmethod
    def _draw(self, rgb: np.ndarray, inputs: SensorInput, air: Atmosphere) -> None:
        """Draws into a black image."""


class RgbCamera(Camera):
    TYPE = 13

    def _draw(self, rgb: np.ndarray, inputs: SensorInput, air: Atmosphere) -> None:
        renderer = renderer_for(self._town)
        rgb[:] = renderer.draw(inputs.matrix, self._size, self._fov, inputs.boxes(), inputs.light_states(), air)


class SemanticCamera(Camera):
    """The tag is in the red channel."""

    TYPE = 14

    def _draw(self, rgb: np.ndarray, inputs: SensorInput, air: Atmosphere) -> None:
        rgb[:, :, 0] = semantic_images(self._town, inputs.matrix[None], inputs.actors().seen, self._size, self._fov)[0]


class DepthCamera(Camera):
    """The depth is a 24-bit fraction of the far plane's, with its lowest byte in the red channel."""

    TYPE = 1

    def _draw(self, rgb: np.ndarray, inputs: SensorInput, air: Atmosphere) -> None:
        metres = depth_images(self._town, inputs.matrix[None], inputs.actors().seen, self._size, self._fov)[0]
        levels = np.rint(metres.astype(float) * (MAX_DEPTH_LEVEL / FAR_PLANE))
        levels[metres > FAR_PLANE - 1e-3] = MAX_DEPTH_LEVEL  # the sky's, whatever was rounded
        rgb[:] = levels.astype("<u4")[:, :, None].view(np.uint8)[:, :, :3]
