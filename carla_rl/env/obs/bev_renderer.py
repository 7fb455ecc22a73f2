"""The bird's-eye view: heading up, with the car at the centre column.

Shapes are filled straight from the town's outlines rather than cut from a raster. That serves any size and range, and
lets each shape be dropped when it lies on another level.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from carla_rl.env.config.task import CHANNELS, BevConfig
from carla_rl.jit import inner, kernel
from carla_rl.roads.graph import SPACING
from carla_rl.roads.grid import Grid
from carla_rl.roads.shapes import marking_outlines, stop_line_outlines
from carla_rl.roads.town import LEVEL_GAP, Surface, Town
from carla_rl.sim.scene import Kind, Light, Scene

ROUTE_WIDTH = 2.0
ROUTE_BITS = 4  # the route's edges carry coverage, which shows shifts far below a pixel; other channels are binary
SUBROWS = 4
UPRIGHT = 0.3  # columns for each row
FILLED = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)  # words with their first pixels set
ROUTE, LIGHTS, NOW, PAST = range(4)  # the rows of a palette, which gives channels by Light or by Kind, or -1


class BevRenderer:
    def __init__(self, town: Town, view: BevConfig) -> None:
        self.view = view
        self.shape = (len(view.channels), view.size, view.size)
        self._pixel = view.range / view.size
        index = {name: view.channels.index(name) if name in view.channels else -1 for name in CHANNELS}
        self._palette = np.full((4, 4), -1)
        self._palette[ROUTE, 0] = index["route"]
        self._palette[LIGHTS, [Light.RED, Light.YELLOW, Light.GREEN]] = index["red"], index["yellow"], index["green"]
        self._palette[NOW, [Kind.VEHICLE, Kind.WALKER]] = index["vehicles"], index["walkers"]
        self._palette[PAST, [Kind.VEHICLE, Kind.WALKER]] = index["vehicles_past"], index["walkers_past"]

        # Thin things are a pixel wide at least, so that they never fall between pixel centres.
        road = town.pieces(Surface.DRIVING, Surface.PAVED)
        groups = [
            (town.outlines(road, margin=0.05), (town.points["z"][road] + town.points["z"][road + 1]) / 2, "road"),
            (marking_outlines(town.markings, max(self._pixel, 0.15)), town.markings["z"], "markings"),
        ]
        groups = [group for group in groups if index[group[2]] >= 0]  # type: ignore[index]
        stops = town.stop_lines
        self._corners = np.concatenate([g[0] for g in groups] + [stop_line_outlines(stops, max(2 * self._pixel, 1.0))])
        # Each shape's height, and how many pixels it reaches from its first corner.
        sizes = np.linalg.norm(self._corners - self._corners[:, :1], axis=2).max(1, initial=0) / self._pixel
        self._measures = np.stack([np.concatenate([g[1] for g in groups] + [stops["z"]]), sizes])
        # A shape's channel, or for stop line k, -1 - k: its channel depends on its light.
        self._channels = np.concatenate(
            [np.full(len(g[0]), view.channels.index(g[2])) for g in groups] + [-1 - np.arange(len(stops))]
        )
        self._grid = Grid(self._corners, reach=view.range / math.sqrt(2), cell=view.range / 4)
        self._reach = round(view.behind / SPACING) + 6, round(1.5 * view.range / SPACING)  # in points of the route

    def draw(self, scene: Scene, past: np.ndarray, route: np.ndarray, frenet: np.ndarray) -> np.ndarray:
        """uint8 (worlds, channels, size, size). `past` holds earlier bodies; `frenet` index into `route`."""
        images = np.empty((len(frenet), *self.shape), np.uint8)
        lights = scene.lights
        if self.view.signals == "route":
            lights = np.full_like(lights, Light.OFF)
            _copy_own(scene.lights, lights, route, frenet, self._reach[1])
        _draw(
            images, scene.bodies, past, lights, route, frenet,
            self._grid.near(*_centres(scene.bodies, self.view.range / 2 - self.view.behind)), self._grid.items,
            self._corners, self._measures, self._channels, self._palette, self._pixel, self.view.behind, *self._reach,
            LEVEL_GAP,
        )  # fmt: skip
        return images


Camera = tuple[float, float, float, float, float, float]
"""The ego's x and y, its cos and sin per pixel, and its column and row."""

Corner = tuple[float, float]


@inner
def _copy_own(lights: np.ndarray, own: np.ndarray, route: np.ndarray, frenet: np.ndarray, ahead: int) -> None:
    """Copies the states of the stop lines on each route, as far `ahead` as that many points."""
    for world, place in enumerate(frenet):
        for i in range(place.index, min(place.index + ahead, place.end)):
            if route[i].to_light < 2:
                own[world, route[i].light] = lights[world, route[i].light]


@kernel
def _centres(bodies: np.ndarray, ahead: float) -> tuple[np.ndarray, np.ndarray]:
    x = np.empty(len(bodies))
    y = np.empty(len(bodies))
    for world in range(len(bodies)):
        ego = bodies[world, 0]
        x[world] = ego.x + ahead * math.cos(ego.yaw)
        y[world] = ego.y + ahead * math.sin(ego.yaw)
    return x, y


@kernel
def _draw(
    images: np.ndarray,
    bodies: np.ndarray,
    past: np.ndarray,
    lights: np.ndarray,
    route: np.ndarray,
    frenet: np.ndarray,
    slices: np.ndarray,
    shapes: np.ndarray,
    corners: np.ndarray,
    measures: np.ndarray,
    channels: np.ndarray,
    palette: np.ndarray,
    pixel: float,
    behind: float,
    back: int,
    ahead: int,
    gap: float,
) -> None:
    """World by world, so that an image stays in the cache from its clearing to its last shape."""
    size = images.shape[2]
    words = images.view(np.uint64)
    changes = np.zeros((size, size + 2), np.float32)
    extents = np.zeros((size, 2), np.int64)
    for world in range(len(images)):
        image = words[world]
        ego = bodies[world, 0]
        place = frenet[world]
        _clear(image.reshape(-1))
        camera = ego.x, ego.y, math.cos(ego.yaw) / pixel, math.sin(ego.yaw) / pixel, size / 2, size - behind / pixel
        near = shapes[slices[world, 0] : slices[world, 1]]
        _draw_town(image, camera, ego, near, corners, measures, channels, lights[world], palette[LIGHTS], pixel, gap)
        if palette[ROUTE, 0] >= 0:
            stretch = route[max(place.index - back, place.first) : min(place.index + ahead + 1, place.end)]
            _draw_route(images[world, palette[ROUTE, 0]], camera, stretch, changes, extents)
        _draw_bodies(image, camera, ego, bodies[world], palette[NOW], pixel, gap)
        _draw_bodies(image, camera, ego, past[world], palette[PAST], pixel, gap)


@inner
def _clear(pixels: np.ndarray) -> None:
    for i in range(len(pixels)):
        pixels[i] = 0


@inner
def _project(camera: Camera, x: float, y: float) -> Corner:
    dx = x - camera[0]
    dy = y - camera[1]
    return camera[4] + dy * camera[2] - dx * camera[3], camera[5] - dx * camera[2] - dy * camera[3]


@inner
def _lines(a: Corner, b: Corner, c: Corner, d: Corner, size: int, per_pixel: int) -> tuple[int, int]:
    """The range of sampling lines, `per_pixel` to a row, that cross a quad inside the image."""
    if max(a[0], b[0], c[0], d[0]) < 0 or min(a[0], b[0], c[0], d[0]) > size:
        return 0, 0
    top = min(a[1], b[1], c[1], d[1])
    bottom = max(a[1], b[1], c[1], d[1])
    return max(math.ceil(top * per_pixel - 0.5), 0), min(math.ceil(bottom * per_pixel - 0.5), size * per_pixel)


@inner
def _edge(a: Corner, b: Corner) -> tuple[float, float, float, float]:
    """The heights that it spans, and its column as intercept and slope."""
    slope = (b[0] - a[0]) / (b[1] - a[1]) if a[1] != b[1] else 0.0
    return min(a[1], b[1]), max(a[1], b[1]), a[0] - a[1] * slope, slope


@inner
def _span(edges: Any, y: float, size: int) -> tuple[float, float]:
    """Where the line at height `y` enters and leaves a quad, within the image."""
    left = float(size)
    right = 0.0
    for top, bottom, intercept, slope in edges:
        x, crosses = intercept + y * slope, (top <= y) & (y < bottom)  # without branches, which would be mispredicted
        left = x if crosses & (x < left) else left
        right = x if crosses & (x > right) else right
    return left if left > 0 else 0.0, right if right < size else float(size)


@inner
def _fill(plane: np.ndarray, a: Corner, b: Corner, c: Corner, d: Corner) -> None:
    """`plane` has eight pixels to a word."""
    first, end = _lines(a, b, c, d, len(plane), 1)
    if first >= end:
        return
    edges = _edge(a, b), _edge(b, c), _edge(c, d), _edge(d, a)
    for row in range(first, end):
        left, right = _span(edges, row + 0.5, len(plane))
        low = int(left + 0.5)
        high = int(right + 0.5)
        words = plane[np.uint64(row)]
        for word in range(low >> 3, (high + 7) >> 3):
            words[np.uint64(word)] |= (
                FILLED[np.uint64(min(high - 8 * word, 8))] & ~FILLED[np.uint64(max(low - 8 * word, 0))]
            )


@inner
def _on_level(ego: Any, row: float, camera: Camera, pixel: float, z: float, gap: float) -> bool:
    rise = ego.slope * (camera[5] - row) * pixel  # the slope may hold or level off
    return min(rise, 0.0) - gap < z - ego.z < max(rise, 0.0) + gap


@inner
def _draw_town(
    image: np.ndarray,
    camera: Camera,
    ego: Any,
    shapes: np.ndarray,
    corners: np.ndarray,
    measures: np.ndarray,
    channels: np.ndarray,
    lights: np.ndarray,
    light_channels: np.ndarray,
    pixel: float,
    gap: float,
) -> None:
    half = image.shape[1] / 2
    heights = measures[0]
    sizes = measures[1]
    for shape in shapes:
        channel = channels[shape]
        quad = corners[shape]
        a = _project(camera, quad[0, 0], quad[0, 1])
        reach = half + sizes[shape]
        if abs(a[0] - half) > reach or abs(a[1] - half) > reach:
            continue
        if channel < 0:
            channel = light_channels[lights[-1 - channel]]
        if channel >= 0 and _on_level(ego, a[1], camera, pixel, heights[shape], gap):
            b = _project(camera, quad[1, 0], quad[1, 1])
            c = _project(camera, quad[2, 0], quad[2, 1])
            _fill(image[channel], a, b, c, _project(camera, quad[3, 0], quad[3, 1]))


@inner
def _draw_bodies(
    image: np.ndarray, camera: Camera, ego: Any, bodies: np.ndarray, channels: np.ndarray, pixel: float, gap: float
) -> None:
    half = image.shape[1] / 2
    for body in bodies[1:]:
        x, y = _project(camera, body.x, body.y)
        length = max(body.half_length / pixel, 0.75)
        width = max(body.half_width / pixel, 0.75)
        if max(abs(x - half), abs(y - half)) > half + length + width or channels[body.kind] < 0:
            continue
        if _on_level(ego, y, camera, pixel, body.z, gap):
            cos = math.cos(body.yaw - ego.yaw)
            sin = math.sin(body.yaw - ego.yaw)
            (ax, ay) = (length * sin, -length * cos)
            (rx, ry) = (width * cos, width * sin)
            front = (x + ax - rx, y + ay - ry), (x + ax + rx, y + ay + ry)
            _fill(image[channels[body.kind]], *front, (x - ax + rx, y - ay + ry), (x - ax - rx, y - ay - ry))


@inner
def _across(camera: Camera, point: Any) -> tuple[Corner, Corner]:
    dx = -ROUTE_WIDTH / 2 * math.sin(point.yaw)
    dy = ROUTE_WIDTH / 2 * math.cos(point.yaw)
    return _project(camera, point.x - dx, point.y - dy), _project(camera, point.x + dx, point.y + dy)


@inner
def _draw_route(plane: np.ndarray, camera: Camera, route: np.ndarray, changes: np.ndarray, extents: np.ndarray) -> None:
    """Coverage is gathered as its `changes` from column to column, within each row's `extents`. Both are left zero."""
    size = len(plane)
    i = 0
    a, b = _across(camera, route[0])
    while i < len(route) - 1:
        j = i + 1  # where the route is nearly straight, one quad serves for many points
        while j < min(len(route) - 1, i + 32) and abs(route[j + 1].yaw - route[i].yaw) < 0.01:
            j += 1
        d, c = _across(camera, route[j])
        first, end = _lines(a, b, c, d, size, SUBROWS)
        edges = _edge(a, b), _edge(b, c), _edge(c, d), _edge(d, a)
        upright = max(abs(edges[1][3]), abs(edges[3][3])) < UPRIGHT
        below = (min(max(a[1], b[1]), max(c[1], d[1])), max(min(a[1], b[1]), min(c[1], d[1])))
        line = first
        while line < end:
            # Between its ends, one line serves for a whole row of a band that runs up the image.
            whole = upright and line % SUBROWS == 0 and below[0] <= line / SUBROWS <= below[1] - 1
            count = SUBROWS if whole else 1
            left, right = _span(edges, (line + count / 2) / SUBROWS, size)
            if left < right:
                _cover(changes[line // SUBROWS], extents[line // SUBROWS], left, right, count)
            line += count
        i = j
        a = d
        b = c
    _settle(plane, changes, extents)


@inner
def _cover(changes: np.ndarray, extent: np.ndarray, left: float, right: float, weight: int) -> None:
    for edge, change in ((left, weight), (right, -weight)):
        column = np.uint64(edge)
        changes[column] += change * (1 - (edge - column))
        changes[column + np.uint64(1)] += change * (edge - column)
    extent[0], extent[1] = max(extent[0], len(changes) - 2 - int(left)), max(extent[1], int(right) + 2)


@inner
def _settle(plane: np.ndarray, changes: np.ndarray, extents: np.ndarray) -> None:
    size = len(plane)
    levels = (1 << ROUTE_BITS) - 1
    for row in range(size):
        coverage = 0.0
        for index in range(size - extents[row, 0], extents[row, 1]):
            column = np.uint64(index)
            coverage = coverage + changes[row, column]
            changes[row, column] = 0
            if index < size:
                plane[row, column] = min(int(coverage * (levels / SUBROWS) + 0.5), levels) * (255 // levels)
        extents[row, 0] = extents[row, 1] = 0
