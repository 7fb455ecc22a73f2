"""Top-down images of a town, and the shapes to draw on them. Colours are RGB."""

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

# Lengths, m
_TOWN_PADDING = 10  # added to a town's extent when all of it is shown
_CULLING_MARGIN = 10  # shapes that begin this far outside the image may still reach into it
_GROUND_DOT_SPACING = 4
_SURFACE_OVERLAP = 0.03
_STOP_LINE_DEPTH = 0.3
_MARKING_WIDTH = 0.11
_DOUBLE_MARKING_OFFSET = 0.17

_MAX_ROAD_SLOPE = 0.05  # a road that rises no faster than this from the camera's level is not an overpass

# Levels of detail, in pixels per metre
_GROUND_DOTS_MIN_SCALE = 5
_PAINT_MIN_SCALE = 1.5


@dataclasses.dataclass(frozen=True)
class Camera:
    """Looks straight down at the world point (x, y), with the heading `up` (radians) towards the top of the image."""

    x: float
    y: float
    scale: float  # pixels per metre
    width: int
    height: int
    up: float = -math.pi / 2

    @staticmethod
    def fit(town: Town, longest_side: int, margin: int = 12) -> Camera:
        """A camera that shows the whole town. `longest_side` and `margin` are in pixels."""
        low = np.array([town.points["x"].min(), town.points["y"].min()])
        high = np.array([town.points["x"].max(), town.points["y"].max()])
        scale = (longest_side - 2 * margin) / ((high - low).max() + _TOWN_PADDING)
        size = ((high - low + _TOWN_PADDING) * scale + 2 * margin).round()
        width, height = np.maximum(size, longest_side // 3)
        x, y = (low + high) / 2
        return Camera(x, y, scale, int(width), int(height))

    def pixels(self, points: np.ndarray) -> np.ndarray:
        """World points (..., 2) as columns and rows."""
        cos = math.cos(self.up) * self.scale
        sin = math.sin(self.up) * self.scale
        world_to_image = np.array([[-sin, -cos], [cos, -sin]])
        return (points - (self.x, self.y)) @ world_to_image + (self.width / 2, self.height / 2)


def _fixed_point(pixels: np.ndarray) -> np.ndarray:
    return (pixels * 2**_SHIFT).round().astype(np.int32, order="C")


def fill_polygons(image: np.ndarray, shapes: np.ndarray, colour: Colour) -> None:
    """Fills convex polygons, (n, corners, 2) in pixels."""
    for shape in _fixed_point(shapes):
        cv2.fillConvexPoly(image, shape, colour, cv2.LINE_AA, _SHIFT)


def draw_polylines(image: np.ndarray, lines: np.ndarray, colour: Colour, width: float) -> None:
    """Draws open polylines, (n, points, 2) in pixels."""
    thickness = max(round(width), 1)
    cv2.polylines(image, list(_fixed_point(lines)), False, colour, thickness, cv2.LINE_AA, _SHIFT)


def fill_circle(image: np.ndarray, centre: np.ndarray, radius: float, colour: Colour) -> None:
    """Fills a circle, in pixels."""
    x, y = _fixed_point(centre).tolist()
    cv2.circle(image, (x, y), round(radius * 2**_SHIFT), colour, cv2.FILLED, cv2.LINE_AA, _SHIFT)


@dataclasses.dataclass(frozen=True)
class _Layer:
    """Shapes of one colour, in the world frame."""

    shapes: np.ndarray  # (n, corners, 2); two corners make a painted line
    heights: np.ndarray  # (n,)
    colour: Colour


@functools.lru_cache(maxsize=4)
def _layers(town: Town) -> list[_Layer]:
    """In drawing order: surfaces, stop lines, lane markings."""
    layers = []
    for surface, colour in SURFACES.items():
        pieces = town.pieces(surface)
        layers.append(_Layer(town.outlines(pieces, _SURFACE_OVERLAP), town.points["z"][pieces], colour))
    stop_lines = stop_line_outlines(town.stop_lines, _STOP_LINE_DEPTH)
    layers.append(_Layer(stop_lines, town.stop_lines["z"], STOP_PAINT))
    for yellow, colour in ((False, WHITE_PAINT), (True, YELLOW_PAINT)):
        for double, offset in ((False, 0.0), (True, -_DOUBLE_MARKING_OFFSET), (True, _DOUBLE_MARKING_OFFSET)):
            markings = town.markings[(town.markings["yellow"] == yellow) & (town.markings["double"] == double)]
            lines = marking_outlines(markings, 0.0, offset)[:, 1:3]  # one long side of an outline with no width
            layers.append(_Layer(lines, markings["z"], colour))
    return layers


def _draw_ground_dots(image: np.ndarray, camera: Camera, radius: float) -> None:
    """A grid of dots that is fixed to the ground, so that a moving camera shows its speed."""
    spacing = _GROUND_DOT_SPACING
    offsets = np.arange(-(radius // spacing), radius // spacing) * spacing
    xs = offsets + camera.x // spacing * spacing
    ys = offsets + camera.y // spacing * spacing
    points = np.stack(np.meshgrid(xs, ys), 2).reshape(-1, 1, 2)
    zero_length_lines = camera.pixels(points).repeat(2, 1)
    draw_polylines(image, zero_length_lines, GROUND_DOTS, 2)


def draw_town(town: Town, camera: Camera, level: float | None = None) -> np.ndarray:
    """The roads as uint8 (height, width, 3). With `level`, roads that pass over that height (m) are left out."""
    image = np.empty((camera.height, camera.width, 3), np.uint8)
    cv2.rectangle(image, (0, 0), (camera.width, camera.height), GROUND, cv2.FILLED)
    radius = math.hypot(camera.width, camera.height) / 2 / camera.scale + _CULLING_MARGIN
    if camera.scale > _GROUND_DOTS_MIN_SCALE:
        _draw_ground_dots(image, camera, radius)
    for layer in _layers(town):
        distance = np.hypot(layer.shapes[:, 0, 0] - camera.x, layer.shapes[:, 0, 1] - camera.y)
        visible = distance < radius
        if level is not None:
            visible &= layer.heights - level < LEVEL_GAP + _MAX_ROAD_SLOPE * distance
        shapes = camera.pixels(layer.shapes[visible])
        if camera.scale < _PAINT_MIN_SCALE:  # from this far, paint is noise and asphalt too dark to make out
            if layer.colour in SURFACES.values():
                fill_polygons(image, shapes, SURFACES[Surface.SIDEWALK])
        elif layer.shapes.shape[1] > 2:
            fill_polygons(image, shapes, layer.colour)
        else:
            draw_polylines(image, shapes, layer.colour, _MARKING_WIDTH * camera.scale)
    return image
