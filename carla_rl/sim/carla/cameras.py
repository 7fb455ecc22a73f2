"""The ego's cameras on a server. Images come on another thread, often after their tick, and are matched by frame."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Any

import carla
import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.sim.carla.connection import ROLE, Connection
from carla_rl.sim.settings import CameraConfig

RGB = "sensor.camera.rgb"
MOST_WAITING = 8  # images of one camera


class _Inbox:
    def __init__(self) -> None:
        self._images: dict[int, bytes] = {}
        self._arrival = threading.Condition()

    def put(self, image: Any) -> None:
        with self._arrival:
            self._images[image.frame] = bytes(image.raw_data)
            if len(self._images) > MOST_WAITING:
                del self._images[min(self._images)]
            self._arrival.notify()

    def take(self, frame: int, seconds: float) -> bytes | None:
        with self._arrival:
            self._arrival.wait_for(lambda: frame in self._images, seconds)
            return self._images.get(frame)

    def has_begun(self, seconds: float) -> bool:
        with self._arrival:
            return self._arrival.wait_for(lambda: bool(self._images), seconds)


class Cameras:
    def __init__(self, connection: Connection, mounts: Mapping[str, CameraConfig]) -> None:
        self._connection = connection
        self._mounts = mounts
        self._inboxes = {name: _Inbox() for name in mounts}

    def attach(self) -> None:
        """Returns once each has sent an image: those of the first ticks after `listen` can be lost."""
        connection = self._connection
        for name, mount in self._mounts.items():
            found = connection.world.get_blueprint_library().filter(RGB)
            if not len(found):
                raise CarlaRLError(f"the server {connection.server} has no {RGB}. Use --obs bev.")
            # Every tick is captured: with a `sensor_tick`, images could fall between our decisions.
            blueprint = found[0]
            wanted = {"image_size_x": mount.width, "image_size_y": mount.height, "fov": mount.fov}
            for key, value in {**wanted, "role_name": ROLE, "motion_blur_intensity": 0}.items():  # a reset would blur
                if key in wanted or blueprint.has_attribute(key):
                    blueprint.set_attribute(key, str(value))
            at = carla.Transform(carla.Location(x=mount.x, z=mount.z), carla.Rotation(pitch=mount.pitch))
            connection.actors.append(connection.world.spawn_actor(blueprint, at, connection.actors[0]))
            connection.actors[-1].listen(self._inboxes[name].put)
            connection.listening.append(connection.actors[-1])
        deadline = time.monotonic() + connection.server.timeouts.load
        for inbox in self._inboxes.values():
            while connection.world.tick() and not inbox.has_begun(0.2):
                if time.monotonic() > deadline:
                    raise RuntimeError("its camera sent no image; was it started with -nullrhi?")

    def pictures(self, frame: int) -> dict[str, np.ndarray]:
        """uint8 (1, height, width, 3) in RGB, from each."""
        found = {}
        for name, mount in self._mounts.items():
            if (data := self._inboxes[name].take(frame, self._connection.server.timeouts.tick)) is None:
                raise RuntimeError(f"its camera sent no image of frame {frame}")
            found[name] = np.frombuffer(data, np.uint8).reshape(1, mount.height, mount.width, 4)[..., 2::-1]
        return found
