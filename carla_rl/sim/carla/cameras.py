"""The ego's cameras on a server. Images come on another thread, often after their tick, and are matched by frame."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Any

import carla
import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.sim.carla.connection import ROLE_NAME, Connection
from carla_rl.sim.config import CameraConfig

RGB_CAMERA = "sensor.camera.rgb"
MAX_BUFFERED_IMAGES = 8  # of one camera
FIRST_IMAGE_WAIT = 0.2  # seconds after each tick, until a new camera sends an image


class _ImageBuffer:
    """The latest BGRA images of one camera, by frame. It is thread-safe."""

    def __init__(self) -> None:
        self._images: dict[int, bytes] = {}
        self._condition = threading.Condition()

    def put(self, image: Any) -> None:
        with self._condition:
            self._images[image.frame] = bytes(image.raw_data)
            if len(self._images) > MAX_BUFFERED_IMAGES:
                del self._images[min(self._images)]
            self._condition.notify()

    def get(self, frame: int, timeout: float) -> bytes | None:
        with self._condition:
            self._condition.wait_for(lambda: frame in self._images, timeout)
            return self._images.get(frame)

    def wait_for_any(self, timeout: float) -> bool:
        with self._condition:
            return self._condition.wait_for(lambda: bool(self._images), timeout)


class Cameras:
    """The RGB cameras on the ego, by name."""

    def __init__(self, connection: Connection, configs: Mapping[str, CameraConfig]) -> None:
        self._connection = connection
        self._configs = configs
        self._buffers = {name: _ImageBuffer() for name in configs}

    def attach(self, ego: Any) -> None:
        """Spawns the cameras, and ticks until each has sent an image: those of the first ticks can be lost."""
        connection = self._connection
        for name, config in self._configs.items():
            transform = carla.Transform(carla.Location(x=config.x, z=config.z), carla.Rotation(pitch=config.pitch))
            connection.spawn_sensor(self._blueprint(config), transform, ego, self._buffers[name].put)
        deadline = time.monotonic() + connection.server.timeouts.load
        for buffer in self._buffers.values():
            connection.world.tick()
            while not buffer.wait_for_any(FIRST_IMAGE_WAIT):
                if time.monotonic() > deadline:
                    raise RuntimeError("its camera sent no image; was it started with -nullrhi?")
                connection.world.tick()

    def _blueprint(self, config: CameraConfig) -> Any:
        """A camera that captures every tick: with a `sensor_tick`, images could fall between our decisions."""
        matches = self._connection.world.get_blueprint_library().filter(RGB_CAMERA)
        if len(matches) == 0:
            raise CarlaRLError(f"the server {self._connection.server} has no {RGB_CAMERA}. Use --obs bev.")
        blueprint = matches[0]
        blueprint.set_attribute("image_size_x", str(config.width))
        blueprint.set_attribute("image_size_y", str(config.height))
        blueprint.set_attribute("fov", str(config.fov))
        if blueprint.has_attribute("role_name"):
            blueprint.set_attribute("role_name", ROLE_NAME)
        if blueprint.has_attribute("motion_blur_intensity"):
            blueprint.set_attribute("motion_blur_intensity", "0")  # the teleport of a reset would blur the image
        return blueprint

    def images(self, frame: int) -> dict[str, np.ndarray]:
        """Waits for each camera's image of this frame: uint8 (1, height, width, 3) in RGB."""
        images = {}
        for name, config in self._configs.items():
            data = self._buffers[name].get(frame, self._connection.server.timeouts.tick)
            if data is None:
                raise RuntimeError(f"its camera sent no image of frame {frame}")
            bgra = np.frombuffer(data, np.uint8).reshape(1, config.height, config.width, 4)
            images[name] = bgra[..., 2::-1]
        return images
