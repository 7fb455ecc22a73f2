"""What stands still in a town, for the lidar and the semantic and depth cameras: lanes, kerbs, lamps and paint."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from carla_rl import carla_towns
from carla_rl.jit import inner, kernel
from carla_rl.roads.cache import tables
from carla_rl.roads.grid import Grid
from carla_rl.roads.shapes import marking_outlines, stop_line_outlines
from carla_rl.roads.town import Surface, Town
from carla_rl.sim.sensors import boxes
from carla_rl.sim.sensors.quads import FAR, Quads
from carla_rl.sim.sensors.tags import Tag

# Sizes, m
KERB_HEIGHT = 0.1524  # by which CARLA raises a sidewalk
MARKING_HEIGHT = 0.03
MARKING_WIDTH = 0.15
DOUBLE_MARKING_OFFSET = 0.15
STOP_LINE_WIDTH = 0.4

# Pieces of a lane are joined into one quad while that moves no edge by more than the tolerance, m.
JOIN_TOLERANCE = 0.01
MAX_JOINED_LENGTH = 12.0
OVERLAP = JOIN_TOLERANCE  # on every side, so that no ray slips between two lanes


class Layer(NamedTuple):
    corners: np.ndarray  # (quads, 4, 3)
    tags: np.ndarray
    grid: Grid

    @staticmethod
    def of(parts: list[tuple[np.ndarray, Tag]]) -> Layer:
        corners = np.concatenate([quads for quads, _ in parts])
        tags = np.concatenate([np.full(len(quads), tag, np.uint8) for quads, tag in parts])
        return Layer(corners, tags, Grid(corners[:, :, :2], reach=FAR, cell=FAR / 2))

    def near(self, poses: np.ndarray) -> Quads:
        return Quads.near(poses, *self)


def marking_quads(town: Town) -> Iterator[tuple[np.ndarray, bool]]:
    """Groups of painted lines, (quads, 4, 3), and whether each group is yellow."""
    stop_lines = town.stop_lines
    yield _at_height(stop_line_outlines(stop_lines, STOP_LINE_WIDTH), stop_lines["z"] + MARKING_HEIGHT), False
    for is_yellow in (False, True):
        for is_double, offset in ((False, 0.0), (True, -DOUBLE_MARKING_OFFSET), (True, DOUBLE_MARKING_OFFSET)):
            selected = (town.markings["yellow"] == is_yellow) & (town.markings["double"] == is_double)
            markings = town.markings[selected]
            outlines = marking_outlines(markings, MARKING_WIDTH, offset)
            yield _at_height(outlines, markings["z"] + MARKING_HEIGHT), is_yellow


def _at_height(outlines: np.ndarray, heights: np.ndarray) -> np.ndarray:
    return np.dstack([outlines, heights[:, None] + np.zeros(4)])


@tables.shared()
def paint_of(town: Town) -> Layer:
    """Only the semantic camera sees it."""
    return Layer.of([(quads, Tag.ROAD_LINES) for quads, _ in marking_quads(town)])


@tables.shared(boxes.faces)
def solids_of(town: Town) -> Layer:
    roads = _lane_quads(town, Surface.DRIVING, Surface.PAVED)
    below_sidewalks = _lane_quads(town, Surface.SIDEWALK)
    sidewalks = np.add(below_sidewalks, (0, 0, KERB_HEIGHT))
    parts = [(roads, Tag.ROADS), (sidewalks, Tag.SIDEWALKS)]
    for start, end in ((0, 1), (3, 2)):
        kerbs = np.concatenate([below_sidewalks[:, [start, end]], sidewalks[:, [end, start]]], 1)
        parts.append((kerbs, Tag.SIDEWALKS))
    parts.append((boxes.faces(boxes.lamp_shapes(town.stop_lines)), Tag.TRAFFIC_LIGHT))
    return Layer.of(parts)


def has_terrain(town: Town) -> bool:
    """CARLA's own towns have. Any other reaches Unreal as OpenDRIVE, from which it builds the lanes and no more."""
    return carla_towns.official_name(town.name.removesuffix("_Opt")) is not None


def terrain_near(poses: np.ndarray, solids: Quads) -> Quads:
    """For each sensor, the plane of the nearest piece of road, wherever no lane is seen."""
    corners, bounds = _terrain(poses, solids.corners, solids.labels, solids.items, solids.slices, int(Tag.ROADS), FAR)
    return Quads.in_turn(corners, np.full(len(corners), Tag.TERRAIN), bounds)._replace(is_backdrop=True)


def _lane_quads(town: Town, *surfaces: Surface) -> np.ndarray:
    """The corners are the start and the end of the left edge, and the end and the start of the right one."""
    pieces = town.pieces(*surfaces)
    heights = town.points["z"][pieces[:, None] + (0, 1, 1, 0)]
    return _join(np.dstack([town.outlines(pieces, OVERLAP), heights]), pieces)


@kernel
def _join(quads: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    joined = np.empty_like(quads)
    count = 0
    first = 0
    while first < len(quads):
        last = first
        while last + 1 < len(quads) and pieces[last + 1] == pieces[last] + 1 and _may_join(quads, first, last + 1):
            last += 1
        for corner in range(4):
            source = first if corner in (0, 3) else last
            for axis in range(3):
                joined[count, corner, axis] = quads[source, corner, axis]
        count += 1
        first = last + 1
    return joined[:count]


@inner
def _may_join(quads: np.ndarray, first: int, last: int) -> bool:
    for start_corner, end_corner in ((0, 1), (3, 2)):
        start = _point(quads[first, start_corner])
        end = _point(quads[last, end_corner])
        if math.hypot(end[0] - start[0], end[1] - start[1]) > MAX_JOINED_LENGTH:
            return False
        for quad in range(first, last):
            if _nearest_on(start, end, _point(quads[quad, end_corner]))[1] > JOIN_TOLERANCE:
                return False
    return True


@inner
def _point(values: np.ndarray) -> tuple[float, ...]:
    return values[0], values[1], values[2]


@inner
def _between(a: np.ndarray, b: np.ndarray) -> tuple[float, ...]:
    return (a[0] + b[0]) / 2, (a[1] + b[1]) / 2, (a[2] + b[2]) / 2


@inner
def _nearest_on(start: tuple[float, ...], end: tuple[float, ...], point: tuple[float, ...]) -> tuple[float, float]:
    """The fraction of the way along a segment at which it is nearest to a point, and their distance."""
    along = 0.0
    squared_length = 1e-12
    for axis in range(3):
        along += (point[axis] - start[axis]) * (end[axis] - start[axis])
        squared_length += (end[axis] - start[axis]) ** 2
    fraction = min(max(along / squared_length, 0.0), 1.0)
    squared_distance = 0.0
    for axis in range(3):
        squared_distance += (start[axis] + fraction * (end[axis] - start[axis]) - point[axis]) ** 2
    return fraction, math.sqrt(squared_distance)


@kernel
def _terrain(
    poses: np.ndarray,
    corners: np.ndarray,
    tags: np.ndarray,
    items: np.ndarray,
    slices: np.ndarray,
    road_tag: int,
    half_side: float,
) -> tuple[np.ndarray, np.ndarray]:
    """A square around each sensor that has a road in range, and where each sensor's begin."""
    squares = np.empty((len(poses), 4, 3))
    bounds = np.zeros(len(poses) + 1, np.int64)
    for sensor, pose in enumerate(poses):
        position: tuple[float, ...] = pose[0, 3], pose[1, 3], pose[2, 3]
        least_distance = math.inf
        start = end = position
        for quad in items[slices[sensor, 0] : slices[sensor, 1]]:
            if tags[quad] == road_tag:
                own_start = _between(corners[quad, 0], corners[quad, 3])
                own_end = _between(corners[quad, 1], corners[quad, 2])
                _, distance = _nearest_on(own_start, own_end, position)
                if distance < least_distance:
                    least_distance = distance
                    start = own_start
                    end = own_end
        bounds[sensor + 1] = bounds[sensor] + (least_distance < math.inf)

        dx = end[0] - start[0]
        dy = end[1] - start[1]
        rise = (end[2] - start[2]) / (dx * dx + dy * dy + 1e-12)
        square = squares[bounds[sensor]]
        for corner, (sign_x, sign_y) in enumerate(((1, 1), (1, -1), (-1, -1), (-1, 1))):
            x = position[0] + sign_x * half_side
            y = position[1] + sign_y * half_side
            square[corner, 0] = x
            square[corner, 1] = y
            square[corner, 2] = start[2] + rise * ((x - start[0]) * dx + (y - start[1]) * dy)
    return squares[: bounds[-1]], bounds
