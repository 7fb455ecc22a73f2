"""Finds the lanes nearest to a position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner, kernel
from carla_rl.roads.grid import Grid
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.town import LaneType, Town

REACH = 8.0  # a position that is further from every lane is compared with them all, m
CELL = 32.0
MAX_TIE_HEIGHT = 1.0  # between lanes that are equally near, m


class Place(NamedTuple):
    """The point of a lane's centre line that is nearest to some position."""

    lane: int
    s: float
    distance: float  # from that position, in plan


class _Index(NamedTuple):
    boxes: np.ndarray  # (lanes, 2, 2): the least x and y of each centre line, and the greatest
    grid: Grid


def nearest_lane(town: Town, x: float, y: float, z: float, types: Sequence[LaneType] = (LaneType.DRIVING,)) -> Place:
    """The nearest lane of these types. As for CARLA, height counts in the choice, though not in `distance`."""
    return nearest_lanes(town, np.array([[x, y, z]], float), types)[0][0]


def nearest_lanes(
    town: Town, positions: np.ndarray, types: Sequence[LaneType] = (LaneType.DRIVING,), tie: float = 0.0
) -> list[list[Place]]:
    """For each row of x, y and z, the nearest lane, and then those that are less than `tie` metres further off."""
    if not math.isfinite(positions.sum()):
        raise CarlaRLError(f"cannot find a lane near {positions.tolist()}. Give finite numbers for x, y and z.")
    index = _index(town)
    slices = index.grid.near(positions[:, 0].copy(), positions[:, 1].copy())
    type_bits = sum(1 << lane_type for lane_type in set(types))
    network = (town.lanes, town.points, town.layout, index.boxes)
    found: list[list[Place]] = [[] for _ in positions]
    for row, lane, s, distance in _nearest(network, index.grid.items, slices, positions, type_bits, tie):
        found[row].append(Place(lane, s, distance))
    if not all(found):
        names = " or ".join(LaneType(lane_type).name.lower() for lane_type in types)
        raise CarlaRLError(f"{town.name} has no {names} lane. Choose another town.")
    return found


def s_beside(town: Town, lane: int, s: float, other: int) -> float:
    """The s of the place on the `other` lane that is beside this place on `lane`."""
    return _s_beside(town.lanes, town.points, lane, s, other)


@per_town
def _index(town: Town) -> _Index:
    boxes = np.empty((len(town.lanes), 2, 2))
    for column, name in enumerate("xy"):
        boxes[:, 0, column] = np.minimum.reduceat(town.points[name], town.lanes["first"])
        boxes[:, 1, column] = np.maximum.reduceat(town.points[name], town.lanes["first"])
    return _Index(boxes, Grid(boxes, REACH, CELL))


@inner
def _project(points: np.ndarray, first: int, end: int, x: float, y: float, z: float) -> tuple[float, float, float]:
    """The s of a lane's nearest point, its distance in plan, and its height above the position."""
    least = np.inf
    best = (0.0, np.inf, 0.0)
    for piece in range(first, end - 1):
        a = points[piece]
        b = points[piece + 1]
        dx = b.x - a.x
        dy = b.y - a.y
        fraction = min(max(((x - a.x) * dx + (y - a.y) * dy) / (dx * dx + dy * dy + 1e-12), 0.0), 1.0)
        squared = (a.x + fraction * dx - x) ** 2 + (a.y + fraction * dy - y) ** 2
        height = a.z + fraction * (b.z - a.z) - z
        if squared + height**2 < least:
            least = squared + height**2
            best = (a.s + fraction * (b.s - a.s), math.sqrt(squared), height)
    return best


@inner
def _distance_to_box(boxes: np.ndarray, lane: int, x: float, y: float) -> float:
    dx = max(boxes[lane, 0, 0] - x, x - boxes[lane, 1, 0], 0.0)
    dy = max(boxes[lane, 0, 1] - y, y - boxes[lane, 1, 1], 0.0)
    return math.sqrt(dx * dx + dy * dy)


@inner
def _nearest_of(
    network: tuple[np.ndarray, ...], candidates: np.ndarray, x: float, y: float, z: float, type_bits: int
) -> tuple[int, float, float, float]:
    """The lane, or -1, and what `_project` says of it."""
    lanes, points, layout, boxes = network
    least = np.inf
    best = (-1, 0.0, np.inf, 0.0)
    for lane in candidates:
        if type_bits >> layout[lane].type & 1 and _distance_to_box(boxes, lane, x, y) < least:
            s, distance, height = _project(points, lanes[lane].first, lanes[lane].end, x, y, z)
            if math.hypot(distance, height) < least:
                least = math.hypot(distance, height)
                best = (int(np.int64(lane)), s, distance, height)
    return best


@kernel
def _nearest(
    network: tuple[np.ndarray, ...],
    items: np.ndarray,
    slices: np.ndarray,
    positions: np.ndarray,
    type_bits: int,
    tie: float,
) -> list[tuple[int, int, float, float]]:
    """The row of `positions`, the lane, s and the distance of each find."""
    lanes, points, layout, boxes = network
    found = []
    for row in range(len(positions)):
        x, y, z = positions[row]
        candidates = items[slices[row, 0] : slices[row, 1]]
        nearest, s, least, level = _nearest_of(network, candidates, x, y, z, type_bits)
        if math.hypot(least, level) > REACH:
            every_lane = np.arange(len(lanes)).astype(np.int32)
            nearest, s, least, level = _nearest_of(network, every_lane, x, y, z, type_bits)
        if nearest < 0:
            continue
        found.append((row, nearest, s, least))
        if tie == 0:
            continue
        for lane in candidates:
            is_wanted = lane != nearest and type_bits >> layout[lane].type & 1
            if is_wanted and _distance_to_box(boxes, lane, x, y) < least + tie:
                s, distance, height = _project(points, lanes[lane].first, lanes[lane].end, x, y, z)
                if distance < least + tie and abs(height - level) < MAX_TIE_HEIGHT:
                    found.append((row, int(np.int64(lane)), s, distance))
    return found


@inner
def _s_beside(lanes: np.ndarray, points: np.ndarray, lane: int, s: float, other: int) -> float:
    if s <= 0 and lanes[lane].road == lanes[other].road:  # also on a closed loop, whose end is as near
        return 0.0
    piece = lanes[lane].first
    while piece < lanes[lane].end - 2 and points[piece + 1].s < s:
        piece += 1
    a = points[piece]
    b = points[piece + 1]
    fraction = (s - a.s) / max(b.s - a.s, 1e-9)
    x = a.x + fraction * (b.x - a.x)
    y = a.y + fraction * (b.y - a.y)
    return _project(points, lanes[other].first, lanes[other].end, x, y, a.z + fraction * (b.z - a.z))[0]
