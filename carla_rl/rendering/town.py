"""Pictures of a town, for people. Colours are RGB."""

from __future__ import annotations

import dataclasses
import functools
import math

import cv2
import numpy as np

from carla_rl.roads.shapes import marking_outlines, stop_line_outlines
from carla_rl.roads.town import LEVEL_GAP, Surface, Town

Colour = tuple[int, int, int]

GROUND = (22, 34, 36)
GROUND_DOTS = (38, 54, 56)
SURFACES = {Surface.SIDEWALK: (88, 96, 108), Surface.PAVED: (58, 64, 76), Surface.DRIVING: (46, 51, 62)}
WHITE_PAINT = (222, 226, 232)
YELLOW_PAINT = (240, 200, 90)
STOP_PAINT = (150, 156, 168)

_SHIFT = 4  # OpenCV takes coordinates as fixed-point numbers with this many binary places


@dataclasses.dataclass(frozen=True)
class Camera:
    """Looks straight down at (x, y), with the world direction `up` towards the top of the picture."""

    x: float
    y: float
    scale: float  # pixels to a metre
    width: int
    height: int
    up: float = -math.pi / 2

    @staticmethod
    def over(town: Town, longest_side: int, margin: int = 12) -> Camera:
        """Takes in the whole town."""
        low, high = (np.array([bound(town.points[axis]) for axis in "xy"]) for bound in (np.min, np.max))
        scale = (longest_side - 2 * margin) / ((high - low).max() + 10)
        width, height = np.maximum(((high - low + 10) * scale + 2 * margin).round(), longest_side // 3).astype(int)
        return Camera(*(low + high) / 2, scale, int(width), int(height))  # type: ignore[call-arg]

    def pixels(self, points: np.ndarray) -> np.ndarray:
        """World points (..., 2) as columns and rows."""
        cos = math.cos(self.up) * self.scale
        sin = math.sin(self.up) * self.scale
        return (points - (self.x, self.y)) @ np.array([[-sin, -cos], [cos, -sin]]) + (self.width / 2, self.height / 2)


def fill(image: np.ndarray, shapes: np.ndarray, colour: Colour) -> None:
    """Fills convex shapes, (n, corners, 2) in pixels."""
    for shape in (shapes * 2**_SHIFT).round().astype(np.int32):
        cv2.fillConvexPoly(image, shape, colour, cv2.LINE_AA, _SHIFT)


def stroke(image: np.ndarray, lines: np.ndarray, colour: Colour, width: float) -> None:
    """Draws open lines, (n, points, 2) in pixels."""
    fixed = list((lines * 2**_SHIFT).round().astype(np.int32, order="C"))
    cv2.polylines(image, fixed, False, colour, max(round(width), 1), cv2.LINE_AA, _SHIFT)


def dot(image: np.ndarray, at: np.ndarray, radius: float, colour: Colour) -> None:
    x, y = (at * 2**_SHIFT).round().astype(int).tolist()
    cv2.circle(image, (x, y), round(radius * 2**_SHIFT), colour, -1, cv2.LINE_AA, _SHIFT)


@dataclasses.dataclass(frozen=True)
class _Layer:
    shapes: np.ndarray  # (n, corners, 2); two corners make a painted line
    heights: np.ndarray
    colour: Colour


@functools.lru_cache(maxsize=4)
def _layers(town: Town) -> list[_Layer]:
    layers = []
    for surface, colour in SURFACES.items():
        pieces = town.pieces(surface)
        layers.append(_Layer(town.outlines(pieces, 0.03), town.points["z"][pieces], colour))
    layers.append(_Layer(stop_line_outlines(town.stop_lines, 0.3), town.stop_lines["z"], STOP_PAINT))
    for yellow, colour in ((False, WHITE_PAINT), (True, YELLOW_PAINT)):
        for double, shift in ((False, 0.0), (True, -0.17), (True, 0.17)):
            marks = town.markings[(town.markings["yellow"] == yellow) & (town.markings["double"] == double)]
            layers.append(_Layer(marking_outlines(marks, 0.0, shift)[:, 1:3], marks["z"], colour))
    return layers


def draw_town(town: Town, camera: Camera, level: float | None = None) -> np.ndarray:
    """The roads as uint8 (height, width, 3). With `level`, roads that pass over that height are left out."""
    image = np.empty((camera.height, camera.width, 3), np.uint8)
    cv2.rectangle(image, (0, 0), (camera.width, camera.height), GROUND, -1)
    radius = math.hypot(camera.width, camera.height) / 2 / camera.scale + 10
    if camera.scale > 5:  # dots that stay on the ground show the speed
        steps = np.arange(-(radius // 4), radius // 4) * 4
        grid = np.stack(np.meshgrid(steps + camera.x // 4 * 4, steps + camera.y // 4 * 4), 2).reshape(-1, 1, 2)
        stroke(image, camera.pixels(grid).repeat(2, 1), GROUND_DOTS, 2)
    for layer in _layers(town):
        distance = np.hypot(layer.shapes[:, 0, 0] - camera.x, layer.shapes[:, 0, 1] - camera.y)
        seen = distance < radius
        if level is not None:
            seen &= layer.heights - level < LEVEL_GAP + 0.05 * distance
        shapes = camera.pixels(layer.shapes[seen])
        if camera.scale < 1.5:  # from this far, paint is noise and asphalt too dark to make out
            fill(image, shapes if layer.colour in SURFACES.values() else shapes[:0], SURFACES[Surface.SIDEWALK])
        elif layer.shapes.shape[1] > 2:
            fill(image, shapes, layer.colour)
        else:
            stroke(image, shapes, layer.colour, 0.11 * camera.scale)
    return image
