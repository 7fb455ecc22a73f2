"""The lidars of a lite server, after CARLA's RayCastSemanticLidar.cpp and RayCastLidar.cpp.

A message is the horizontal angle, the number of channels, each channel's number of points, and the points.
"""

from __future__ import annotations

import abc
import math
import struct

import numpy as np

from carla_rl.roads.town import Town
from carla_rl.server import wire
from carla_rl.server.projection import Projection
from carla_rl.server.sensors.base import Sensor, SensorInput
from carla_rl.sim.sensors import lidar
from carla_rl.sim.sensors.view import View, view_of

MAX_CHANNELS = 1024
MAX_RAYS = 2_000_000  # in a tick; more are spread over the same angle as this many

DETECTION = np.dtype([("point", "<f4", 3), ("intensity", "<f4")])
SEMANTIC_DETECTION = np.dtype([("point", "<f4", 3), ("cosine", "<f4"), ("actor_id", "<u4"), ("tag", "<u4")])


class RotatingLidar(Sensor):
    """A measurement holds what the lasers swept in its own tick, also where `sensor_tick` has skipped earlier ones."""

    _losses = lidar.NO_LOSSES

    def _set_up(self, town: Town, projection: Projection) -> None:
        self._town = town
        self._channels = int(self._attribute("channels", 1, MAX_CHANNELS))
        upper_fov = self._attribute("upper_fov", -90, 90)
        lower_fov = self._attribute("lower_fov", -90, 90)
        if lower_fov > upper_fov:
            raise wire.RpcError("the attribute lower_fov must not be above upper_fov")
        self._elevations = lidar.elevations(self._channels, upper_fov, lower_fov)
        self._range = self._attribute("range")
        self._points_per_second = int(self._attribute("points_per_second"))
        self._frequency = self._attribute("rotation_frequency")
        self._horizontal_fov = self._attribute("horizontal_fov", 0.001, 360)
        self._rng = np.random.default_rng(0)
        self._angle = 0.0  # degrees from the field of view's left edge, which with 360 is straight behind
        self._message = self._header(np.zeros(self._channels))

    def measure(self, inputs: SensorInput) -> bytes:
        columns = lidar.num_columns(min(self._points_per_second * inputs.dt, MAX_RAYS), self._channels)
        if columns == 0:
            return self._message  # Unreal sends its last one again
        sweep = self._frequency * self._horizontal_fov * inputs.dt
        azimuths = lidar.azimuths(columns, self._angle, sweep, self._horizontal_fov)
        self._angle = math.fmod(self._angle + sweep, self._horizontal_fov)

        actors = inputs.actors()
        view = view_of(self._town, inputs.matrix[None], actors.seen)
        scanner = lidar.Scanner(lidar.Beams(self._elevations, azimuths, self._range))
        hits = scanner.cast(view)
        cloud = scanner.clouds(hits, self._losses, self._rng.integers(1 << 64, size=1, dtype=np.uint64))
        channels = (cloud.rays % self._channels).astype(np.int16)
        order = np.argsort(channels, kind="stable")  # by channel, and then by time
        own_hits = lidar.Hits(*(array.ravel()[cloud.rays[order]] for array in hits))
        detections = self._detections(cloud.points.take(order, 0), own_hits, view, actors.ids)
        counts = np.bincount(channels, minlength=self._channels)
        self._message = self._header(counts) + detections.tobytes()
        return self._message

    def _header(self, counts: np.ndarray) -> bytes:
        return struct.pack("<fI", math.radians(self._angle), self._channels) + counts.astype("<u4").tobytes()

    @abc.abstractmethod
    def _detections(self, points: np.ndarray, hits: lidar.Hits, view: View, actor_ids: np.ndarray) -> np.ndarray:
        """A record for each point. `hits` has an entry for each."""


class Lidar(RotatingLidar):
    TYPE = 11

    def _set_up(self, town: Town, projection: Projection) -> None:
        super()._set_up(town, projection)
        self._rng = np.random.default_rng(int(self._attribute("noise_seed")))
        self._losses = lidar.Losses(
            general_rate=self._attribute("dropoff_general_rate"),
            attenuation=self._attribute("atmosphere_attenuation_rate"),
            intensity_limit=self._attribute("dropoff_intensity_limit"),
            zero_intensity=self._attribute("dropoff_zero_intensity"),
            noise=self._attribute("noise_stddev"),
        )

    def _detections(self, points: np.ndarray, hits: lidar.Hits, view: View, actor_ids: np.ndarray) -> np.ndarray:
        detections = np.empty(len(points), DETECTION)
        detections["point"] = points
        detections["intensity"] = np.exp(-self._losses.attenuation * hits.distances)  # from the distance without noise
        return detections


class SemanticLidar(RotatingLidar):
    """It has no drop-off and no noise. Only a body has an actor id."""

    TYPE = 10

    def _detections(self, points: np.ndarray, hits: lidar.Hits, view: View, actor_ids: np.ndarray) -> np.ndarray:
        detections = np.zeros(len(points), SEMANTIC_DETECTION)
        detections["point"] = points
        directions = points @ view.poses[0, :3, :3].T / hits.distances[:, None]
        first_quad = 0
        for layer in view.layers:
            on_layer = np.flatnonzero((first_quad <= hits.quads) & (hits.quads < first_quad + len(layer.corners)))
            quads = hits.quads[on_layer] - first_quad
            first_quad += len(layer.corners)
            corners = layer.corners[quads]
            normals = np.cross(corners[:, 2] - corners[:, 0], corners[:, 3] - corners[:, 1])
            along_normal = np.abs((normals * directions[on_layer]).sum(1))
            detections["cosine"][on_layer] = along_normal / np.linalg.norm(normals, axis=1).clip(min=1e-12)
            detections["tag"][on_layer] = layer.labels[quads]
            if layer is view.layers[-1]:
                detections["actor_id"][on_layer] = actor_ids[view.owners[quads]]
        return detections
