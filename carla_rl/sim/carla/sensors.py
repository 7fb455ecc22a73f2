"""The ego's cameras and lidar on a server.

Their data comes on another thread, often after its tick, and is matched by frame.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Any

import carla

from carla_rl.errors import CarlaRLError
from carla_rl.sim.carla.connection import ROLE_NAME, Connection
from carla_rl.sim.config import LidarConfig, SensorConfig
from carla_rl.sim.scene import Scene
from carla_rl.sim.sensors import lidar, raw

MAX_BUFFERED_FRAMES = 8  # of one sensor
FIRST_DATA_WAIT = 0.2  # seconds after each tick, until a new sensor sends data


class FrameBuffer:
    """The latest `raw_data` of one sensor, by frame. It is thread-safe."""

    def __init__(self) -> None:
        self._data: dict[int, bytes] = {}
        self._condition = threading.Condition()

    def put(self, measurement: Any) -> None:
        with self._condition:
            self._data[measurement.frame] = bytes(measurement.raw_data)
            if len(self._data) > MAX_BUFFERED_FRAMES:
                del self._data[min(self._data)]
            self._condition.notify()

    def get(self, frame: int, timeout: float) -> bytes | None:
        with self._condition:
            self._condition.wait_for(lambda: frame in self._data, timeout)
            return self._data.get(frame)

    def wait_for_any(self, timeout: float) -> bool:
        with self._condition:
            return self._condition.wait_for(lambda: bool(self._data), timeout)


class Sensors:
    """Those on the ego, by name."""

    def __init__(self, connection: Connection, configs: Mapping[str, SensorConfig], tick_seconds: float) -> None:
        self._connection = connection
        self._configs = configs
        self._tick_seconds = tick_seconds
        self._buffers = {name: FrameBuffer() for name in configs}

    def attach(self, ego: Any) -> None:
        """Spawns the sensors, and ticks until each has sent data: that of the first ticks can be lost."""
        connection = self._connection
        for name, config in self._configs.items():
            blueprint = sensor_blueprint(connection.world, config, self._tick_seconds)
            if blueprint is None:
                raise CarlaRLError(f"the server {connection.server} has no {config.BLUEPRINT}. Use --obs bev.")
            if blueprint.has_attribute("role_name"):
                blueprint.set_attribute("role_name", ROLE_NAME)
            connection.spawn_sensor(blueprint, mounting(config), ego, self._buffers[name].put)
        deadline = time.monotonic() + connection.server.timeouts.load
        for name, buffer in self._buffers.items():
            connection.world.tick()
            while not buffer.wait_for_any(FIRST_DATA_WAIT):
                if time.monotonic() > deadline:
                    blueprint_id = self._configs[name].BLUEPRINT
                    raise RuntimeError(f"its {blueprint_id} sent no data; was it started with -nullrhi?")
                connection.world.tick()

    def read(self, scene: Scene, frame: int) -> None:
        """Waits for each sensor's data of this frame, and puts it in the scene."""
        raw_data = {}
        for name, buffer in self._buffers.items():
            data = buffer.get(frame, self._connection.server.timeouts.tick)
            if data is None:
                raise RuntimeError(f"its {self._configs[name].BLUEPRINT} sent no data of frame {frame}")
            raw_data[name] = data
        raw.fill(scene, self._configs, raw_data)


def sensor_blueprint(world: Any, config: SensorConfig, tick_seconds: float) -> Any:
    """None if the server has no such sensor.

    It measures at every tick: with a `sensor_tick`, its data could fall between our decisions.
    """
    matches = world.get_blueprint_library().filter(config.BLUEPRINT)
    if len(matches) == 0:
        return None
    blueprint = matches[0]
    for name, value in _attributes(config, tick_seconds).items():
        blueprint.set_attribute(name, str(value))
    if blueprint.has_attribute("motion_blur_intensity"):
        blueprint.set_attribute("motion_blur_intensity", "0")  # the teleport of a reset would blur the image
    return blueprint


def _attributes(config: SensorConfig, tick_seconds: float) -> dict[str, float]:
    if not isinstance(config, LidarConfig):
        return {"image_size_x": config.width, "image_size_y": config.height, "fov": config.fov}
    rays = config.channels * lidar.num_columns(config.points, config.channels)
    return {
        "channels": config.channels,
        "range": config.reach,
        "upper_fov": config.upper_fov,
        "lower_fov": config.lower_fov,
        "dropoff_general_rate": config.dropoff,
        "noise_stddev": config.noise,
        # A measurement holds only what the lasers swept in its tick, so they make a whole turn in each.
        "rotation_frequency": 1 / tick_seconds,
        "points_per_second": round(rays / tick_seconds),
    }


def mounting(config: SensorConfig) -> Any:
    """Its `carla.Transform` on the car."""
    pitch = 0.0 if isinstance(config, LidarConfig) else config.pitch
    return carla.Transform(carla.Location(x=config.x, z=config.z), carla.Rotation(pitch=pitch))
