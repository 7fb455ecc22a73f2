"""Top-down images of a town, and the shapes to draw on them. Colours are RGB."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from carla_rl.roads.cache import tables
from carla_rl.roads.grid import Grid
from carla_rl.roads.shapes import crosswalk_stripes, marking_outlines, stop_line_outlines, yield_teeth
from carla_rl.roads.town import LEVEL_GAP, LaneType, Surface, Town

Colour = tuple[int, int, int]

GROUND = (22, 34, 36)
GROUND_DOTS = (38, 54, 56)
SURFACES = {Surface.SIDEWALK: (88, 96, 108), Surface.PAVED: (58, 64, 76), Surface.DRIVING: (46, 51, 62)}
LANE_TINTS = {LaneType.PARKING: (52, 66, 98), LaneType.BIKING: (48, 88, 74)}
WHITE_PAINT = (222, 226, 232)
YELLOW_PAINT = (240, 200, 90)
STOP_PAINT = (150, 156, 168)

_SHIFT = 4  # OpenCV takes coordinates as fixed-point numbers with this many binary places

# Lengths, m
_TOWN_PADDING = 10  # added to a town's extent when all of it is shown
_CULLING_MARGIN = 10  # shapes that begin this far outside the image may still reach into it
_GRID_CELL = 64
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
        return Camera.fit_points(town.points, longest_side, margin)

    @staticmethod
    def fit_points(points: np.ndarray, longest_side: int, margin: int, padding: float = _TOWN_PADDING) -> Camera:
        """A camera that shows these points, which have an `x` and a `y`. `padding` is added to their extent, m."""
        low = np.array([points["x"].min(), points["y"].min()])
        high = np.array([points["x"].max(), points["y"].max()])
        scale = (longest_side - 2 * margin) / ((high - low).max() + padding)
        size = ((high - low + padding) * scale + 2 * margin).round()
        width, height = np.maximum(size, longest_side // 3)
        x, y = (low + high) / 2
        return Camera(x, y, scale, int(width), int(height))

    @property
    def radius(self) -> float:
        """How far from (x, y) a shape may begin and still show, m."""
        return math.hypot(self.width, self.height) / 2 / self.scale + _CULLING_MARGIN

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


_LAYER = np.dtype([("end", "i8"), ("colour", "u1", 3), ("is_line", "?"), ("is_detail", "?")])
"""Shapes of one colour, from the previous layer's `end` to its own. A line is drawn along a shape's right side."""


class _Shapes(NamedTuple):
    """A town's shapes in the world frame, in drawing order."""

    corners: np.ndarray  # (shapes, 4, 2)
    heights: np.ndarray
    layers: np.ndarray  # _LAYER
    grid: Grid  # of their first corners


class _Layer(NamedTuple):
    corners: np.ndarray
    heights: np.ndarray
    colour: Colour
    is_line: bool = False
    is_detail: bool = False


def _layers(town: Town) -> Iterator[_Layer]:
    for surface, colour in SURFACES.items():
        pieces = town.pieces(surface)
        yield _Layer(town.outlines(pieces, _SURFACE_OVERLAP), town.points["z"][pieces], colour)
    paved = town.pieces(Surface.PAVED, Surface.SIDEWALK)
    for lane_type, colour in LANE_TINTS.items():
        pieces = paved[np.isin(town.lane_of_point[paved], np.flatnonzero(town.layout["type"] == lane_type))]
        yield _Layer(town.outlines(pieces, _SURFACE_OVERLAP), town.points["z"][pieces], colour, is_detail=True)
    yield _Layer(*crosswalk_stripes(town.crosswalks), STOP_PAINT, is_detail=True)
    yield _Layer(*yield_teeth(town.sign_lines), WHITE_PAINT, is_detail=True)
    yield _Layer(stop_line_outlines(town.stop_lines, _STOP_LINE_DEPTH), town.stop_lines["z"], STOP_PAINT)
    for yellow, colour in ((False, WHITE_PAINT), (True, YELLOW_PAINT)):
        for double, offset in ((False, 0.0), (True, -_DOUBLE_MARKING_OFFSET), (True, _DOUBLE_MARKING_OFFSET)):
            markings = town.markings[(town.markings["yellow"] == yellow) & (town.markings["double"] == double)]
            yield _Layer(marking_outlines(markings, 0.0, offset), markings["z"], colour, is_line=True)


@tables.shared()
def _shapes_of(town: Town) -> _Shapes:
    layers = list(_layers(town))
    corners = np.concatenate([layer.corners for layer in layers])
    ends = np.cumsum([len(layer.corners) for layer in layers])
    rows = [(end, layer.colour, layer.is_line, layer.is_detail) for end, layer in zip(ends, layers, strict=True)]
    heights = np.concatenate([layer.heights for layer in layers])
    return _Shapes(corners, heights, np.array(rows, _LAYER), Grid(corners[:, :1], reach=0.0, cell=_GRID_CELL))


def _draw_ground_dots(image: np.ndarray, camera: Camera, radius: float) -> None:
    """A grid of dots that is fixed to the ground, so that a moving camera shows its speed."""
    spacing = _GROUND_DOT_SPACING
    offsets = np.arange(-(radius // spacing), radius // spacing) * spacing
    xs = offsets + camera.x // spacing * spacing
    ys = offsets + camera.y // spacing * spacing
    points = np.stack(np.meshgrid(xs, ys), 2).reshape(-1, 1, 2)
    zero_length_lines = camera.pixels(points).repeat(2, 1)
    draw_polylines(image, zero_length_lines, GROUND_DOTS, 2)


def draw_town(town: Town, camera: Camera, level: float | None = None, details: bool = False) -> np.ndarray:
    """The roads as uint8 (height, width, 3). With `level`, roads that pass over that height (m) are left out.

    The `details` are crosswalks, yield lines, and parking and bike lanes. They are for people: observations have none.
    """
    image = np.empty((camera.height, camera.width, 3), np.uint8)
    cv2.rectangle(image, (0, 0), (camera.width, camera.height), GROUND, cv2.FILLED)
    radius = camera.radius
    if camera.scale > _GROUND_DOTS_MIN_SCALE:
        _draw_ground_dots(image, camera, radius)
    shapes = _shapes_of(town)
    nearby = shapes.grid.around(camera.x, camera.y, radius)
    distance = np.hypot(shapes.corners[nearby, 0, 0] - camera.x, shapes.corners[nearby, 0, 1] - camera.y)
    is_visible = distance < radius
    if level is not None:
        is_visible &= shapes.heights[nearby] - level < LEVEL_GAP + _MAX_ROAD_SLOPE * distance
    visible = nearby[is_visible]
    by_layer = np.split(visible, np.searchsorted(visible, shapes.layers["end"][:-1]))
    for layer, indices in zip(shapes.layers, by_layer, strict=True):
        if not len(indices) or (layer["is_detail"] and not details):
            continue
        corners = camera.pixels(shapes.corners[indices])
        colour = tuple(layer["colour"].tolist())
        if camera.scale < _PAINT_MIN_SCALE:  # from this far, paint is noise and asphalt too dark to make out
            if colour in SURFACES.values():
                fill_polygons(image, corners, SURFACES[Surface.SIDEWALK])
        elif layer["is_line"]:
            draw_polylines(image, corners[:, 1:3], colour, _MARKING_WIDTH * camera.scale)
        else:
            fill_polygons(image, corners, colour)
    return image
