"""A parking lot from above."""

from __future__ import annotations

import math

import cv2
import numpy as np

from carla_rl.env.tasks.parking.config import LotConfig
from carla_rl.env.tasks.parking.lot import frame, half_extents
from carla_rl.rendering.scene import ROUTE
from carla_rl.rendering.town import WHITE_PAINT, YELLOW_PAINT, Camera, draw_polylines, draw_town, fill_polygons
from carla_rl.roads.shapes import boxes
from carla_rl.roads.town import Town

_ARROW = np.array([1.2, -0.6 + 0.7j, -0.6 - 0.7j])


def draw_lot(town: Town, lot: LotConfig, bay: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, Camera]:
    """The whole lot, with its edge, its bays, and an arrow in the one to park in. `bay` holds one ROUTE_POINT."""
    origin, axis = frame(lot)
    half_length, half_width = half_extents(lot)
    scale = min(size[0] / (2 * half_length + 4), size[1] / (2 * half_width + 10))
    camera = Camera(origin.real, origin.imag, scale, *size, math.radians(lot.centre[2] - 90))
    image = draw_town(town, camera, level=bay["z"][0], details=True)

    def pixels(points: np.ndarray) -> np.ndarray:
        return camera.pixels(np.stack([points.real, points.imag], -1))

    along = (np.arange(lot.bays + 1)[:, None] - lot.bays / 2) * lot.bay_width
    for side in (1j, -1j):
        dividers = origin + axis * (along + side * np.array([lot.aisle / 2, half_width]))
        draw_polylines(image, pixels(dividers), WHITE_PAINT, 2)
    corners = half_length * np.array([1, 1, -1, -1, 1]) + 1j * half_width * np.array([1, -1, -1, 1, 1])
    draw_polylines(image, pixels(origin + axis * corners)[None], YELLOW_PAINT, 2)

    tinted = image.copy()
    outline = boxes(bay["x"], bay["y"], bay["yaw"], lot.bay_depth / 2, lot.bay_width / 2)
    fill_polygons(tinted, camera.pixels(outline), ROUTE)
    cv2.addWeighted(tinted, 0.3, image, 0.7, 0, image)
    arrow = bay["x"] + 1j * bay["y"] + np.exp(1j * bay["yaw"]) * _ARROW
    fill_polygons(image, pixels(arrow)[None], ROUTE)
    return image, camera
