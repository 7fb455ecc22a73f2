"""Contact tests on BODY arrays: the ground under a body, and overlap between bodies' boxes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from carla_rl.jit import inner, kernel
from carla_rl.roads.town import LEVEL_GAP, Town

CAR_HEIGHT = 1.5  # m; bodies further apart in height than this pass over one another
LANE_MARGIN = 1.0  # m; the ground of a lane reaches this far beyond its edges
MIN_SQUARED_LENGTH = 0.04  # m²; keeps the slope of a very short lane segment finite


def ground_under(town: Town, bodies: np.ndarray, max_depth: float = LEVEL_GAP) -> np.ndarray:
    """The road's height, and its slope along the body's heading, under each body: shape (bodies, 2).

    Both are NaN where there is no road within `max_depth` metres below the body.
    """
    candidate_ranges = town.ground.near(bodies["x"].copy(), bodies["y"].copy())
    return _ground_under(bodies, candidate_ranges, town.ground.items, town.points, LEVEL_GAP, max_depth)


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
    ground = np.full((len(bodies), 2), np.nan)
    for i in range(len(bodies)):
        body = bodies[i]
        best_distance = np.inf
        for k in range(candidate_ranges[i, 0], candidate_ranges[i, 1]):
            start = points[segments[k]]
            end = points[segments[k] + 1]
            dx = end.x - start.x
            dy = end.y - start.y
            squared_length = dx * dx + dy * dy + 1e-9
            fraction = ((body.x - start.x) * dx + (body.y - start.y) * dy) / squared_length
            fraction = min(max(fraction, 0.0), 1.0)
            z = start.z + fraction * (end.z - start.z)
            lateral = math.sqrt((start.x + fraction * dx - body.x) ** 2 + (start.y + fraction * dy - body.y) ** 2)
            vertical = z - body.z
            distance = lateral + abs(vertical)
            over_lane = lateral < start.width / 2 + LANE_MARGIN
            if over_lane and -max_below < vertical < max_above and distance < best_distance:
                best_distance = distance
                along_heading = dx * math.cos(body.yaw) + dy * math.sin(body.yaw)
                ground[i, 0] = z
                ground[i, 1] = (end.z - start.z) * along_heading / max(squared_length, MIN_SQUARED_LENGTH)
    return ground


@kernel
def first_overlap(bodies: np.ndarray, slot: int) -> np.ndarray:
    """For each world of `bodies` (worlds, slots), the first other slot whose box overlaps that of `slot`, or -1."""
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
    for other_slot in range(len(bodies)):
        b = bodies[other_slot]
        max_distance = a.half_length + a.half_width + b.half_length + b.half_width
        near = abs(a.x - b.x) < max_distance and abs(a.y - b.y) < max_distance and abs(a.z - b.z) < CAR_HEIGHT
        if not near or other_slot == slot or b.kind == 0:  # 0 is BodyKind.NONE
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
