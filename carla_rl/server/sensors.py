"""The sensors of a lite server that measure at every tick: GNSS, IMU and the RGB camera."""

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
from carla_rl.server.actor import Actor
from carla_rl.sim.perspective import Air, perspective_of
from carla_rl.sim.vehicle import GRAVITY

LARGEST_SIDE = 4096


class Surroundings(NamedTuple):
    pose: np.ndarray  # the sensor's, as a matrix
    yaw_rate: float
    bodies: np.ndarray
    lights: np.ndarray
    air: Air | None  # None while rendering is off


class Sensor(abc.ABC):
    TYPE: ClassVar[int]  # in the header of its messages

    def __init__(self, actor: Actor, town: Town, text: str) -> None:
        defaults = {each.name: each.values for each in blueprints.ATTRIBUTES[actor.name]}
        self._attributes = defaults | {key: value for key, _, value in actor.description[2]}
        self._period = self._number("sensor_tick")
        self._waited = math.inf
        self._set_up(town, text)

    def _number(self, name: str, least: float = 0.0, most: float = 1e9) -> float:
        if not least <= (value := float(self._attributes[name])) <= most:
            raise wire.Refusal(f"the attribute {name} must be from {least:g} to {most:g}")
        return value

    def is_due(self, seconds: float, pose: np.ndarray) -> bool:
        """Called at every tick."""
        self._waited += seconds
        if due := self._waited >= self._period - 1e-6:
            self._waited = 0.0
        return due

    @abc.abstractmethod
    def _set_up(self, town: Town, text: str) -> None: ...

    @abc.abstractmethod
    def measure(self, around: Surroundings) -> bytes: ...


@functools.lru_cache(maxsize=1)
def _map_of(text: str) -> Any:
    import carla

    return carla.Map("lite", text)


class Gnss(Sensor):
    """The projection is the installed client's own, since releases differ in it."""

    TYPE = 4

    def _set_up(self, town: Town, text: str) -> None:
        self._map, self._random = _map_of(text), np.random.default_rng(int(self._number("noise_seed")))
        self._bias = [self._number(f"noise_{axis}_bias", -1e9) for axis in blueprints.GNSS_AXES]
        self._noise = [self._number(f"noise_{axis}_stddev") for axis in blueprints.GNSS_AXES]

    def measure(self, around: Surroundings) -> bytes:
        import carla

        place = self._map.transform_to_geolocation(carla.Location(*around.pose[:3, 3].tolist()))
        errors = self._random.normal(self._bias, self._noise)
        return msgpack.packb(np.add(errors, (place.latitude, place.longitude, place.altitude)).tolist())


class Imu(Sensor):
    """As in Unreal, acceleration comes from the last three positions, and north is -y."""

    TYPE = 5

    def _set_up(self, town: Town, text: str) -> None:
        self._random = np.random.default_rng(int(self._number("noise_seed")))
        self._shake, self._drift, self._bias = (
            [self._number(f"noise_{noise}_{axis}", -1e9 * noise.endswith("bias")) for axis in "xyz"]
            for noise in blueprints.IMU_NOISES
        )
        self._motion = np.full((3, 3), np.nan)  # position, velocity and acceleration

    def is_due(self, seconds: float, pose: np.ndarray) -> bool:
        velocity = (pose[:3, 3] - self._motion[0]) / seconds
        self._motion = np.array([pose[:3, 3], velocity, (velocity - self._motion[1]) / seconds])
        return super().is_due(seconds, pose)

    def measure(self, around: Surroundings) -> bytes:
        axes = around.pose[:3, :3]
        felt = np.add(np.nan_to_num(self._motion[2]), (0, 0, GRAVITY)) @ axes + self._random.normal(0, self._shake)
        turning = around.yaw_rate * axes[2] + self._random.normal(self._bias, self._drift)
        return msgpack.packb([felt.tolist(), turning.tolist(), math.atan2(axes[0, 0], -axes[1, 0]) % math.tau])


class Rgb(Sensor):
    """Its pictures are black while rendering is off."""

    TYPE = 13

    def _set_up(self, town: Town, text: str) -> None:
        self._width, self._height = (int(self._number(f"image_size_{axis}", 1, LARGEST_SIDE)) for axis in "xy")
        self._fov = self._number("fov", 1, 179)
        self._perspective = perspective_of(town)

    def measure(self, around: Surroundings) -> bytes:
        pixels = np.full((self._height, self._width, 4), 255, np.uint8)
        pixels[:, :, 2::-1] = (
            0
            if around.air is None
            else self._perspective.draw(
                around.pose, (self._width, self._height), self._fov, around.bodies, around.lights, around.air
            )
        )
        return struct.pack("<IIf", self._width, self._height, self._fov) + pixels.tobytes()


SENSORS: dict[str, type[Gnss | Imu | Rgb]] = {blueprints.GNSS: Gnss, blueprints.IMU: Imu, blueprints.RGB: Rgb}
