"""Where bodies touch the ground and one another."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from carla_rl.jit import inner, kernel
from carla_rl.roads.town import LEVEL_GAP, Town

CAR_HEIGHT = 1.5  # bodies further apart in height than this pass over one another


def ground_under(town: Town, bodies: np.ndarray, deepest: float = LEVEL_GAP) -> np.ndarray:
    """The road's height and slope under each body, (bodies, 2); NaN where there is no road within `deepest` below."""
    slices = town.ground.near(bodies["x"].copy(), bodies["y"].copy())
    return _ground(bodies, slices, town.ground.items, town.points, LEVEL_GAP, deepest)


@kernel
def _ground(
    bodies: np.ndarray, slices: np.ndarray, pieces: np.ndarray, points: np.ndarray, highest: float, deepest: float
) -> np.ndarray:
    found = np.full((len(bodies), 2), np.nan)
    for i in range(len(bodies)):
        body = bodies[i]
        best = np.inf
        for k in range(slices[i, 0], slices[i, 1]):
            a = points[pieces[k]]
            b = points[pieces[k] + 1]
            dx = b.x - a.x
            dy = b.y - a.y
            squared = dx * dx + dy * dy + 1e-9
            share = min(max(((body.x - a.x) * dx + (body.y - a.y) * dy) / squared, 0.0), 1.0)
            z = a.z + share * (b.z - a.z)
            off = math.sqrt((a.x + share * dx - body.x) ** 2 + (a.y + share * dy - body.y) ** 2)
            if off < a.width / 2 + 1 and -deepest < z - body.z < highest and off + abs(z - body.z) < best:
                best = off + abs(z - body.z)
                found[i, 0] = z
                found[i, 1] = (b.z - a.z) * (dx * math.cos(body.yaw) + dy * math.sin(body.yaw)) / max(squared, 0.04)
    return found


@kernel
def first_overlap(bodies: np.ndarray, slot: int) -> np.ndarray:
    """For each world of `bodies` (worlds, slots), the first other slot whose box overlaps that of `slot`, or -1."""
    found = np.empty(len(bodies), np.int64)
    for world in range(len(bodies)):
        found[world] = _first_overlap(bodies[world], slot)
    return found


@kernel
def first_overlaps(bodies: np.ndarray, kind: int) -> np.ndarray:
    """The same in one world, for each slot; -1 also for those of another kind."""
    found = np.full(len(bodies), -1)
    for slot in range(len(bodies)):
        if bodies[slot].kind == kind:
            found[slot] = _first_overlap(bodies, slot)
    return found


@inner
def _first_overlap(bodies: np.ndarray, slot: int) -> int:
    a = bodies[slot]
    for other in range(len(bodies)):
        b = bodies[other]
        reach = a.half_length + a.half_width + b.half_length + b.half_width
        near = abs(a.x - b.x) < reach and abs(a.y - b.y) < reach and abs(a.z - b.z) < CAR_HEIGHT
        if near and other != slot and b.kind != 0 and not (_apart(a, b) or _apart(b, a)):
            return other
    return -1


@kernel
def _apart(a: Any, b: Any) -> bool:
    """Whether one of a's two axes separates the boxes."""
    dx = b.x - a.x
    dy = b.y - a.y
    cos = math.cos(a.yaw)
    sin = math.sin(a.yaw)
    along = abs(math.cos(b.yaw - a.yaw))
    across = abs(math.sin(b.yaw - a.yaw))
    return (
        abs(dx * cos + dy * sin) > a.half_length + b.half_length * along + b.half_width * across
        or abs(dy * cos - dx * sin) > a.half_width + b.half_length * across + b.half_width * along
    )
