"""gym-carla's images from above, in its colours. Heading is up."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from carla_rl.rendering.town import Camera, draw_polylines, draw_town, fill_polygons
from carla_rl.roads.shapes import boxes
from carla_rl.roads.town import LEVEL_GAP, Town
from carla_rl.sim.scene import BodyKind

EGO = (255, 0, 0)
ROUTE = (0, 0, 255)
ROUTE_AT_RED = (128, 0, 128)
OTHERS = {BodyKind.VEHICLE: (0, 255, 0), BodyKind.WALKER: (255, 255, 0)}
ROUTE_WIDTH = 2.5
PALEST = 0.8


class BirdeyeRenderer:
    def __init__(self, town: Town, side: int, metres: float, behind: float) -> None:
        self._town = town
        self._side = side
        self._metres = metres
        self._lead = metres / 2 - behind

    def draw(self, past: Sequence[np.ndarray], route: np.ndarray, at_red: bool) -> np.ndarray:
        """`past` has the bodies of the last steps, the present last. Earlier boxes are paler."""
        ego = past[-1][0]
        camera = self._camera(ego)
        image = draw_town(self._town, camera, level=ego["z"])
        self._route(image, camera, route, ROUTE_AT_RED if at_red else ROUTE)
        for age, bodies in zip(range(len(past) - 1, -1, -1), past, strict=True):
            groups = [(bodies[1:][bodies["kind"][1:] == kind], colour) for kind, colour in OTHERS.items()]
            for group, colour in (*groups, (bodies[:1], EGO)):
                red, green, blue = (round(part + (255 - part) * PALEST * age / len(past)) for part in colour)
                fill_polygons(image, self._boxes(camera, group, ego), (red, green, blue))
        return image

    def lidar(self, histogram: np.ndarray, ego: np.void, route: np.ndarray) -> np.ndarray:
        """Red where the lidar's histogram has a point on the ground, green where it has one above, and the route."""
        image = np.zeros((self._side, self._side, 3), np.uint8)
        self._route(image, self._camera(ego), route, ROUTE)
        image[:, :, :2] = np.where(histogram.transpose(1, 2, 0) > 0, 255, 0)
        return image

    def _camera(self, ego: np.void) -> Camera:
        x = ego["x"] + self._lead * math.cos(ego["yaw"])
        y = ego["y"] + self._lead * math.sin(ego["yaw"])
        return Camera(x, y, self._side / self._metres, self._side, self._side, ego["yaw"])

    def _route(self, image: np.ndarray, camera: Camera, route: np.ndarray, colour: tuple[int, int, int]) -> None:
        if len(route) > 1:
            draw_polylines(
                image, camera.pixels(np.stack([route["x"], route["y"]], 1))[None], colour, ROUTE_WIDTH * camera.scale
            )

    def _boxes(self, camera: Camera, bodies: np.ndarray, ego: np.void) -> np.ndarray:
        near = np.hypot(bodies["x"] - camera.x, bodies["y"] - camera.y) < self._metres
        seen = bodies[near & (np.abs(bodies["z"] - ego["z"]) < LEVEL_GAP)]
        return camera.pixels(boxes(*(seen[field] for field in ("x", "y", "yaw", "half_length", "half_width"))))
