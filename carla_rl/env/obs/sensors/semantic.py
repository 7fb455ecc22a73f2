"""`obs="semantic"`: a plane for each class of what the front camera sees, and the ego's state."""

from __future__ import annotations

import functools

import numpy as np

from carla_rl.env.obs.sensors.base import SensorObservation, camera_frames
from carla_rl.env.state import EnvState
from carla_rl.jit import inner
from carla_rl.roads.town import Town
from carla_rl.sim.config import SemanticClass
from carla_rl.sim.sensors.cameras import semantic_images
from carla_rl.sim.sensors.tags import Tag

CLASS_TAGS: dict[SemanticClass, tuple[Tag, ...]] = {
    "road": (Tag.ROADS, Tag.ROAD_LINES),
    "markings": (Tag.ROAD_LINES,),
    "sidewalks": (Tag.SIDEWALKS,),
    "vehicles": (Tag.CAR, Tag.TRUCK, Tag.BUS, Tag.TRAIN, Tag.MOTORCYCLE, Tag.BICYCLE, Tag.RIDER),
    "walkers": (Tag.PEDESTRIANS,),
    "props": (Tag.STATIC, Tag.DYNAMIC),
    "lights": (Tag.TRAFFIC_LIGHT,),
    "signs": (Tag.TRAFFIC_SIGNS,),
    "terrain": (Tag.TERRAIN, Tag.GROUND, Tag.WATER, Tag.RAIL_TRACK),
    "scenery": (Tag.BUILDINGS, Tag.WALLS, Tag.FENCES, Tag.POLES, Tag.VEGETATION, Tag.BRIDGE, Tag.GUARD_RAIL, Tag.OTHER),
    "sky": (Tag.SKY,),
}


class SemanticObservation(SensorObservation):
    settings_table = "semantic"
    bits = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        camera = self.task.semantic
        return len(camera.classes), camera.height, camera.width

    @functools.cached_property
    def _values(self) -> np.ndarray:
        """uint8 (classes, 256): each plane's value for each tag."""
        values = np.zeros((len(self.task.semantic.classes), 256), np.uint8)
        for plane, name in enumerate(self.task.semantic.classes):
            values[plane, list(CLASS_TAGS[name])] = 255
        return values

    def from_reading(self, reading: np.ndarray, state: EnvState) -> np.ndarray:
        images = np.empty((len(reading), *self.shape), np.uint8)
        _fill_planes(images, reading, self._values)
        return images

    def simulate(self, town: Town, state: EnvState, images: np.ndarray) -> None:
        for rows, tags in camera_frames(semantic_images, self.task.semantic, town, state):
            _fill_planes(images[rows], tags, self._values)


@inner
def _fill_planes(images: np.ndarray, tags: np.ndarray, values: np.ndarray) -> None:
    worlds, planes, height, width = images.shape
    for world in range(worlds):
        for plane in range(planes):
            for row in range(height):
                for column in range(width):
                    images[world, plane, row, column] = values[plane, tags[world, row, column]]
