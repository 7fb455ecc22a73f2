"""The GNSS and the IMU of a lite server."""

from __future__ import annotations

import math

import msgpack
import numpy as np

from carla_rl.roads.town import Town
from carla_rl.server import blueprints
from carla_rl.server.projection import Projection
from carla_rl.server.sensors.base import MAX_ATTRIBUTE, Sensor, SensorInput
from carla_rl.sim.vehicle import GRAVITY


class Gnss(Sensor):
    TYPE = 4

    def _set_up(self, town: Town, projection: Projection) -> None:
        self._projection = projection
        self._rng = np.random.default_rng(int(self._attribute("noise_seed")))
        self._bias = [self._attribute(f"noise_{axis}_bias", low=-MAX_ATTRIBUTE) for axis in blueprints.GNSS_AXES]
        self._std = [self._attribute(f"noise_{axis}_stddev") for axis in blueprints.GNSS_AXES]

    def measure(self, inputs: SensorInput) -> bytes:
        geolocation = self._projection.geolocation(*inputs.matrix[:3, 3].tolist())
        noise = self._rng.normal(self._bias, self._std)
        return msgpack.packb(np.add(noise, geolocation).tolist())


class Imu(Sensor):
    """As in Unreal, acceleration comes from the last three positions, and north is -y."""

    TYPE = 5

    def _set_up(self, town: Town, projection: Projection) -> None:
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
