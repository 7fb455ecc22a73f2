"""Contact tests on BODY arrays: the ground under a body, and overlap between bodies' boxes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from carla_rl.jit import inner, kernel
from carla_rl.roads.cache import tables
from carla_rl.roads.grid import Grid
from carla_rl.roads.town import LEVEL_GAP, Town

CAR_HEIGHT = 1.5  # m; bodies further apart in height than this pass over one another
LANE_MARGIN = 1.0  # m; the ground of a lane reaches this far beyond its edges
MIN_SQUARED_LENGTH = 0.04  # m²; keeps the slope of a very short lane segment finite
COPIED_SEGMENTS = 16  # the most that a GroundFollower copies for one body
NO_BODY = 0  # BodyKind.NONE, which a kernel cannot take from another file
DEBRIS = 7  # BodyKind.DEBRIS

_SEGMENT = np.dtype([(name, "f8") for name in ("x", "y", "z", "dx", "dy", "dz", "reach")])
"""A piece of lane: its start, the way to its end, and how far to either side its ground reaches."""


@tables.shared()
def ground_of(town: Town) -> Grid:
    """`town.ground`, shared between processes."""
    return town.ground


def ground_under(town: Town, bodies: np.ndarray, max_depth: float = LEVEL_GAP) -> np.ndarray:
    """The road's height, and its slope along the body's heading, under each body: shape (bodies, 2).

    Both are NaN where there is no road within `max_depth` metres below the body.
    """
    ground = ground_of(town)
    candidate_ranges = ground.near(bodies["x"].copy(), bodies["y"].copy())
    return _ground_under(bodies, candidate_ranges, ground.items, town.points, LEVEL_GAP, max_depth)


@kernel
def _ground_under(
    bodies: np.ndarray,
    candidate_ranges: np.ndarray,
    segments: np.ndarray,
    points: np.ndarray,
    max_above: float,
    max_below: float,
) -> np.ndarray:
    """Picks each body's nearest lane segment within its range of `segments`, which index their first points."""
    ground = np.empty((len(bodies), 2))
    for i in range(len(bodies)):
        pieces = segments[candidate_ranges[i, 0] : candidate_ranges[i, 1]]
        height, slope = _ground_among(bodies[i], _segments_of(pieces, points), max_above, max_below)
        ground[i, 0] = height
        ground[i, 1] = slope
    return ground


class GroundFollower:
    """Sets a fixed number of bodies on the road, step after step, where `ground_under` finds it.

    Each body has a copy of the segments in its cell of the grid. In a large town, reading them from the town's own
    arrays at every step would mean waiting for memory for longer than the rest of the step takes.
    """

    def __init__(self, town: Town, num_bodies: int) -> None:
        self._grid = ground_of(town)
        self._points = town.points
        self._cells = np.full((num_bodies, 2), np.nan)  # the column and row that each body was last in
        self._ranges = np.zeros((num_bodies, 2), np.int64)
        self._copies = np.zeros((num_bodies, COPIED_SEGMENTS), _SEGMENT)

    def follow(self, bodies: np.ndarray) -> None:
        """A body that is off the road keeps its height and slope."""
        moved, x, y = _find_moved(bodies, self._cells, self._grid.cell)
        ranges = self._grid.near(x, y)
        _follow(bodies, moved, ranges, self._ranges, self._copies, self._grid.items, self._points, LEVEL_GAP)


@kernel
def _find_moved(bodies: np.ndarray, cells: np.ndarray, side: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Updates `cells`, and returns the index, x and y of each body that has entered another."""
    moved = np.empty(len(bodies), np.int64)
    x = np.empty(len(bodies))
    y = np.empty(len(bodies))
    count = 0
    for i, body in enumerate(bodies):
        column = np.floor(body.x / side)
        row = np.floor(body.y / side)
        if column != cells[i, 0] or row != cells[i, 1]:
            cells[i, 0] = column
            cells[i, 1] = row
            moved[count] = i
            x[count] = body.x
            y[count] = body.y
            count += 1
    return moved[:count], x[:count], y[:count]


@kernel
def _follow(
    bodies: np.ndarray,
    moved: np.ndarray,
    new_ranges: np.ndarray,
    ranges: np.ndarray,
    copies: np.ndarray,
    segments: np.ndarray,
    points: np.ndarray,
    level_gap: float,
) -> None:
    for k, i in enumerate(moved):
        ranges[i, 0] = new_ranges[k, 0]
        ranges[i, 1] = new_ranges[k, 1]
        if ranges[i, 1] - ranges[i, 0] <= COPIED_SEGMENTS:
            _copy_segments(copies[i], segments[ranges[i, 0] : ranges[i, 1]], points)
    for i, body in enumerate(bodies):
        count = ranges[i, 1] - ranges[i, 0]
        if count <= COPIED_SEGMENTS:
            height, slope = _ground_among(body, copies[i, :count], level_gap, level_gap)
        else:
            candidates = _segments_of(segments[ranges[i, 0] : ranges[i, 1]], points)
            height, slope = _ground_among(body, candidates, level_gap, level_gap)
        if not math.isnan(height):
            body.z = height
            body.slope = slope


@kernel
def _segments_of(pieces: np.ndarray, points: np.ndarray) -> np.ndarray:
    segments = np.empty(len(pieces), _SEGMENT)
    _copy_segments(segments, pieces, points)
    return segments


@inner
def _copy_segments(segments: np.ndarray, pieces: np.ndarray, points: np.ndarray) -> None:
    for k in range(len(pieces)):
        start = points[pieces[k]]
        end = points[pieces[k] + 1]
        segment = segments[k]
        segment.x = start.x
        segment.y = start.y
        segment.z = start.z
        segment.dx = end.x - start.x
        segment.dy = end.y - start.y
        segment.dz = end.z - start.z
        segment.reach = start.width / 2 + LANE_MARGIN


@inner
def _ground_among(body: Any, segments: np.ndarray, max_above: float, max_below: float) -> tuple[float, float]:
    """The height and slope of the nearest _SEGMENT that the body is over, or NaNs."""
    best_distance = np.inf
    best = -1
    best_z = np.nan
    for k in range(len(segments)):
        segment = segments[k]
        dx = segment.dx
        dy = segment.dy
        fraction = ((body.x - segment.x) * dx + (body.y - segment.y) * dy) / (dx * dx + dy * dy + 1e-9)
        fraction = min(max(fraction, 0.0), 1.0)
        z = segment.z + fraction * segment.dz
        lateral = math.sqrt((segment.x + fraction * dx - body.x) ** 2 + (segment.y + fraction * dy - body.y) ** 2)
        vertical = z - body.z
        distance = lateral + abs(vertical)
        # Without branches, which would be mispredicted.
        is_best = (lateral < segment.reach) & (-max_below < vertical) & (vertical < max_above)
        is_best &= distance < best_distance
        best_distance = distance if is_best else best_distance
        best = k if is_best else best
        best_z = z if is_best else best_z
    if best < 0:
        return np.nan, np.nan
    segment = segments[best]
    along_heading = segment.dx * math.cos(body.yaw) + segment.dy * math.sin(body.yaw)
    squared_length = segment.dx * segment.dx + segment.dy * segment.dy + 1e-9
    return best_z, segment.dz * along_heading / max(squared_length, MIN_SQUARED_LENGTH)


@kernel
def first_overlap(bodies: np.ndarray, slot: int) -> np.ndarray:
    """For each world of `bodies` (worlds, slots), the first other slot whose box overlaps that of `slot`, or -1.

    Debris overlaps nothing.
    """
    hit_slots = np.empty(len(bodies), np.int64)
    for world in range(len(bodies)):
        hit_slots[world] = _first_overlap(bodies[world], slot)
    return hit_slots


@kernel
def first_overlaps(bodies: np.ndarray, kind: int) -> np.ndarray:
    """For each body of one world, the first other slot whose box overlaps it. -1 if none, or if it is not of `kind`."""
    hit_slots = np.full(len(bodies), -1)
    for slot in range(len(bodies)):
        if bodies[slot].kind == kind:
            hit_slots[slot] = _first_overlap(bodies, slot)
    return hit_slots


@inner
def _first_overlap(bodies: np.ndarray, slot: int) -> int:
    a = bodies[slot]
    if a.kind == DEBRIS:
        return -1
    for other_slot in range(len(bodies)):
        b = bodies[other_slot]
        if b.kind in (NO_BODY, DEBRIS):
            continue
        max_distance = a.half_length + a.half_width + b.half_length + b.half_width
        near = abs(a.x - b.x) < max_distance and abs(a.y - b.y) < max_distance and abs(a.z - b.z) < CAR_HEIGHT
        if not near or other_slot == slot:
            continue
        if not _has_separating_axis(a, b) and not _has_separating_axis(b, a):
            return other_slot
    return -1


@kernel
def _has_separating_axis(a: Any, b: Any) -> bool:
    """Whether one of a's two axes separates the boxes: half of the separating axis test."""
    dx = b.x - a.x
    dy = b.y - a.y
    cos = math.cos(a.yaw)
    sin = math.sin(a.yaw)
    relative_cos = abs(math.cos(b.yaw - a.yaw))
    relative_sin = abs(math.sin(b.yaw - a.yaw))
    if abs(dx * cos + dy * sin) > a.half_length + b.half_length * relative_cos + b.half_width * relative_sin:
        return True
    return abs(dy * cos - dx * sin) > a.half_width + b.half_length * relative_sin + b.half_width * relative_cos
