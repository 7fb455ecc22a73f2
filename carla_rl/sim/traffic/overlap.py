"""Finds where cars on two links would touch."""

from __future__ import annotations

import numpy as np

from carla_rl.jit import inner


@inner
def touching_ranges(
    a: np.ndarray, b: np.ndarray, half_length: float, half_width: float, level_gap: float
) -> tuple[float, float, float, float]:
    """The least and greatest `s` of the WAYPOINTs `a` at which a car touches one on `b`, and then the same of `b`.

    If there are none, the least is infinite.
    """
    first_a = np.inf
    last_a = -np.inf
    first_b = np.inf
    last_b = -np.inf
    reach = 2 * (half_length + half_width)
    for p in a:
        for q in b:
            if abs(p.x - q.x) > reach or abs(p.y - q.y) > reach or abs(p.z - q.z) >= level_gap:
                continue
            if _overlaps(p, q, half_length, half_width) and _overlaps(q, p, half_length, half_width):
                first_a = min(first_a, p.s)
                last_a = max(last_a, p.s)
                first_b = min(first_b, q.s)
                last_b = max(last_b, q.s)
    return first_a, last_a, first_b, last_b


@inner
def _overlaps(a: np.record, b: np.record, length: float, width: float) -> bool:
    """Whether neither axis of a car at waypoint `a` separates it from one at `b`."""
    dx = b.x - a.x
    dy = b.y - a.y
    along = abs(a.cos * b.cos + a.sin * b.sin)
    across = abs(a.cos * b.sin - a.sin * b.cos)
    overlaps_along = abs(dx * a.cos + dy * a.sin) < length + length * along + width * across
    return overlaps_along and abs(dy * a.cos - dx * a.sin) < width + length * across + width * along
