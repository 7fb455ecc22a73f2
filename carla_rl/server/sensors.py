"""The sensors of a lite server that measure periodically: GNSS, IMU and the RGB camera."""

from __future__ import annotations

import abc
import functools
import math
import struct
from typing import Any, ClassVar, NamedTuple

import msgpack
import numpy as np

from carla_rl.roads.town import Town
from carla_rl.server import blueprints, wire
from carla_rl.server.actor import CarlaActor
from carla_rl.sim.perspective import Atmosphere, renderer_for
from carla_rl.sim.vehicle import GRAVITY

MAX_IMAGE_SIDE = 4096  # pixels
MAX_ATTRIBUTE = 1e9


class SensorInput(NamedTuple):
    """What a sensor can measure at one tick."""

    matrix: np.ndarray  # (4, 4): from the sensor's frame to the world's
    yaw_rate: float  # of the body that it is attached to, in radians a second
    boxes: np.ndarray  # a BODY for each slot
    light_states: np.ndarray  # by stop line
    air: Atmosphere | None  # None while rendering is off


class Sensor(abc.ABC):
    """Configured by the attributes of its actor's blueprint."""

    TYPE: ClassVar[int]  # the sensor type in the header of its messages

    def __init__(self, actor: CarlaActor, town: Town, opendrive: str) -> None:
        defaults = {attribute.name: attribute.default for attribute in blueprints.ATTRIBUTES[actor.type_id]}
        _, _, attributes = actor.description
        self._attributes = defaults | {name: value for name, _, value in attributes}
        self._period = self._attribute("sensor_tick")
        self._seconds_since_due = math.inf
        self._set_up(town, opendrive)

    def _attribute(self, name: str, low: float = 0.0, high: float = MAX_ATTRIBUTE) -> float:
        value = float(self._attributes[name])
        if not low <= value <= high:
            raise wire.RpcError(f"the attribute {name} must be from {low:g} to {high:g}")
        return value

    def tick(self, dt: float, matrix: np.ndarray) -> bool:
        """Called at every tick, with the sensor's pose. Returns whether a measurement is due."""
        self._seconds_since_due += dt
        is_due = self._seconds_since_due >= self._period - 1e-6
        if is_due:
            self._seconds_since_due = 0.0
        return is_due

    @abc.abstractmethod
    def _set_up(self, town: Town, opendrive: str) -> None:
        """Reads the attributes of this kind of sensor."""

    @abc.abstractmethod
    def measure(self, inputs: SensorInput) -> bytes:
        """The payload of one message."""


@functools.lru_cache(maxsize=1)
def _carla_map(opendrive: str) -> Any:
    import carla

    return carla.Map("lite", opendrive)


class Gnss(Sensor):
    """The projection is the installed client's own, since releases differ in it."""

    TYPE = 4

    def _set_up(self, town: Town, opendrive: str) -> None:
        self._map = _carla_map(opendrive)
        self._rng = np.random.default_rng(int(self._attribute("noise_seed")))
        self._bias = [self._attribute(f"noise_{axis}_bias", low=-MAX_ATTRIBUTE) for axis in blueprints.GNSS_AXES]
        self._std = [self._attribute(f"noise_{axis}_stddev") for axis in blueprints.GNSS_AXES]

    def measure(self, inputs: SensorInput) -> bytes:
        import carla

        location = carla.Location(*inputs.matrix[:3, 3].tolist())
        geo = self._map.transform_to_geolocation(location)
        noise = self._rng.normal(self._bias, self._std)
        return msgpack.packb(np.add(noise, (geo.latitude, geo.longitude, geo.altitude)).tolist())


class Imu(Sensor):
    """As in Unreal, acceleration comes from the last three positions, and north is -y."""

    TYPE = 5

    def _set_up(self, town: Town, opendrive: str) -> None:
        self._rng = np.random.default_rng(int(self._attribute("noise_seed")))
        self._accel_std = [self._attribute(f"noise_accel_stddev_{axis}") for axis in "xyz"]
        self._gyro_std = [self._attribute(f"noise_gyro_stddev_{axis}") for axis in "xyz"]
        self._gyro_bias = [self._attribute(f"noise_gyro_bias_{axis}", low=-MAX_ATTRIBUTE) for axis in "xyz"]
        # In the world frame, and NaN until enough ticks have passed.
        self._position = np.full(3, np.nan)
        self._velocity = np.full(3, np.nan)
        self._acceleration = np.full(3, np.nan)

    def tick(self, dt: float, matrix: np.ndarray) -> bool:
        position = matrix[:3, 3]
        velocity = (position - self._position) / dt
        self._acceleration = (velocity - self._velocity) / dt
        self._velocity = velocity
        self._position = position
        return super().tick(dt, matrix)

    def measure(self, inputs: SensorInput) -> bytes:
        rotation = inputs.matrix[:3, :3]
        specific_force = np.add(np.nan_to_num(self._acceleration), (0, 0, GRAVITY))
        accelerometer = specific_force @ rotation + self._rng.normal(0, self._accel_std)
        gyroscope = inputs.yaw_rate * rotation[2] + self._rng.normal(self._gyro_bias, self._gyro_std)
        compass = math.atan2(rotation[0, 0], -rotation[1, 0]) % math.tau
        return msgpack.packb([accelerometer.tolist(), gyroscope.tolist(), compass])


class RgbCamera(Sensor):
    """Its images are black while rendering is off."""

    TYPE = 13

    def _set_up(self, town: Town, opendrive: str) -> None:
        self._width = int(self._attribute("image_size_x", 1, MAX_IMAGE_SIDE))
        self._height = int(self._attribute("image_size_y", 1, MAX_IMAGE_SIDE))
        self._fov = self._attribute("fov", 1, 179)
        self._perspective = renderer_for(town)

    def measure(self, inputs: SensorInput) -> bytes:
        bgra = np.full((self._height, self._width, 4), 255, np.uint8)
        rgb = bgra[:, :, 2::-1]  # a view
        if inputs.air is None:
            rgb[:] = 0
        else:
            size = (self._width, self._height)
            rgb[:] = self._perspective.draw(
                inputs.matrix, size, self._fov, inputs.boxes, inputs.light_states, inputs.air
            )
        return struct.pack("<IIf", self._width, self._height, self._fov) + bgra.tobytes()


SENSOR_CLASSES: dict[str, type[Gnss | Imu | RgbCamera]] = {
    blueprints.GNSS: Gnss,
    blueprints.IMU: Imu,
    blueprints.RGB_CAMERA: RgbCamera,
}
