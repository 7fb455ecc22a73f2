"""What the observations from a sensor share."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np
from gymnasium import spaces

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.obs.base import ObservationBuilder, Observer
from carla_rl.env.state import EnvState
from carla_rl.roads.town import Town
from carla_rl.sim.config import CameraConfig
from carla_rl.sim.sensors.poses import on_egos
from carla_rl.sim.sensors.quads import FAR, chunks
from carla_rl.sim.sensors.view import SeenBodies


class SensorObservation(ObservationBuilder):
    """An image and `state`. The image, the sensor and its table of settings have one name."""

    settings_table: ClassVar[str]

    bits: ClassVar[int]
    """How many of each pixel's top bits decide its value."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """The image's planes, height and width."""

    @abc.abstractmethod
    def from_reading(self, reading: np.ndarray, state: EnvState) -> np.ndarray:
        """uint8 (1, *shape), from a server's entry of `Scene.readings`."""

    @abc.abstractmethod
    def simulate(self, town: Town, state: EnvState, images: np.ndarray) -> None:
        """Fills uint8 (worlds, *shape) from our own sensor."""

    def space(self) -> spaces.Dict:
        image = spaces.Box(0, 255, self.shape, np.uint8)
        return spaces.Dict({self.settings_table: image, "state": self.numbers_space()})

    def image_bits(self) -> dict[str, tuple[int, ...]]:
        planes, *size = self.shape
        fills_whole_bytes = math.prod(size) % 8 == 0
        return {self.settings_table: (self.bits if fills_whole_bytes else 8,) * planes}

    def body_range(self) -> float:
        return FAR

    def images(self, town: Town, state: EnvState) -> np.ndarray:
        """uint8 (worlds, *shape)."""
        name = self.settings_table
        scene = state.scene
        if name in scene.stored_views and scene.stored_views[name].size == math.prod(self.shape):
            return scene.stored_views[name].reshape(1, *self.shape)
        # A server carries the sensors of the environment's task, and a teacher's may differ from those.
        if name in scene.readings and getattr(state.task, name) == getattr(self.task, name):
            return self.from_reading(scene.readings[name], state)
        images = np.empty((len(scene.bodies), *self.shape), np.uint8)
        self.simulate(town, state, images)
        return images

    def observer(self, town: Town) -> Observer:
        def observe(state: EnvState) -> dict[str, np.ndarray]:
            return {self.settings_table: self.images(town, state), "state": self.numbers(state)}

        return observe


def camera_frames(
    draw: Callable[..., np.ndarray], camera: CameraConfig, town: Town, state: EnvState
) -> Iterator[tuple[slice, np.ndarray]]:
    """A chunk of worlds at a time: their rows, and what `semantic_images` or `depth_images` draws from their egos."""
    bodies = state.scene.bodies
    poses = on_egos(bodies, camera.x, camera.z, camera.pitch)
    for rows in chunks(len(poses), camera.width * camera.height):
        yield rows, draw(town, poses[rows], SeenBodies(bodies[rows]), (camera.width, camera.height), camera.fov)


def sensor_observations(task: TaskConfig) -> list[SensorObservation]:
    """Those among a task's observations."""
    return [builder(task) for builder in task.observation_builders if issubclass(builder, SensorObservation)]
