"""How near each road user is to the ego, and when they would meet if both kept their velocities.

These columns follow from the others of its row and from the ego's own motion. A network would need many collisions to
learn their divisions. Each lies between -1 and 1, and is most sensitive for what is near or soon.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

COLUMNS = (
    "gap_ahead", "gap_aside", "side",
    "draws_level", "enters_path", "leaves_path", "entry_ahead", "meets",
    "nearest_time", "nearest_distance",
)  # fmt: skip

TIME_SCALE = 3.0  # s; a time t is given as 1 / (1 + t / TIME_SCALE)², so never is 0
AHEAD_SCALE = 10.0  # m; a distance x is given as x / (|x| + its scale)
ASIDE_SCALE = 2.0
NEAREST_SCALE = 5.0
MIN_SPEED = 0.05  # m/s; what is slower does not close a gap
MAX_SECONDS = 10.0  # for which a velocity is extrapolated to a place


class _Seen(NamedTuple):
    """The arrays of a road_users.Selection, and what they were made from."""

    columns: np.ndarray  # (worlds, count, COLUMNS), to be filled
    mask: np.ndarray
    slots: np.ndarray
    places: np.ndarray  # (worlds, count, 3): ahead of the ego along the route, right of the route, and the route's yaw
    bodies: np.ndarray
    frenets: np.ndarray


@inner
def fill(seen_fields: Fields) -> None:
    seen = _Seen(*seen_fields)
    for world in range(len(seen.mask)):
        ego = seen.bodies[world, 0]
        for rank in range(seen.mask.shape[1]):
            if seen.mask[world, rank]:
                row = seen.columns[world, rank]
                body = seen.bodies[world, seen.slots[world, rank]]
                _along_route(row, ego, seen.frenets[world], body, seen.places[world, rank])
                _in_straight_lines(row, ego, body)


@inner
def _along_route(row: np.ndarray, ego: np.record, frenet: np.record, body: np.record, place: np.ndarray) -> None:
    """The ego's path is the route, moved sideways to where the ego is."""
    ahead = place[0]
    aside = place[1] - frenet.lateral
    route_cos = math.cos(place[2])
    route_sin = math.sin(place[2])
    along = abs(math.cos(body.yaw - place[2]))
    across = math.sqrt(1 - along**2)
    length = ego.half_length + body.half_length * along + body.half_width * across
    width = ego.half_width + body.half_length * across + body.half_width * along
    forwards = body.vx * route_cos + body.vy * route_sin
    rightwards = body.vy * route_cos - body.vx * route_sin

    draws_level, has_passed = _overlap(ahead, forwards - frenet.speed, length)
    enters, leaves = _overlap(aside, rightwards, width)
    meets = max(draws_level, enters)
    row[0] = _squashed(math.copysign(max(abs(ahead) - length, 0.0), ahead), AHEAD_SCALE)
    row[1] = _squashed(abs(aside) - width, ASIDE_SCALE)
    row[2] = _squashed(aside, ASIDE_SCALE)
    row[3] = _soon(draws_level)
    row[4] = _soon(enters)
    row[5] = _soon(leaves)
    row[6] = _squashed(ahead + forwards * min(enters, MAX_SECONDS), AHEAD_SCALE)
    row[7] = _soon(meets) if meets < min(has_passed, leaves) else 0.0


@inner
def _in_straight_lines(row: np.ndarray, ego: np.record, body: np.record) -> None:
    """The closest approach of the two centres."""
    dx = body.x - ego.x
    dy = body.y - ego.y
    vx = body.vx - ego.vx
    vy = body.vy - ego.vy
    seconds = min(max(-(dx * vx + dy * vy) / max(vx**2 + vy**2, MIN_SPEED**2), 0.0), MAX_SECONDS)
    row[8] = _soon(seconds)
    row[9] = _squashed(math.sqrt((dx + vx * seconds) ** 2 + (dy + vy * seconds) ** 2), NEAREST_SCALE)


@inner
def _overlap(offset: float, speed: float, reach: float) -> tuple[float, float]:
    """From when until when |offset + speed t| < reach, for t from 0. Both are infinite if it never is."""
    if abs(speed) < MIN_SPEED:
        return (0.0 if abs(offset) < reach else np.inf), np.inf
    middle = -offset / speed
    half = reach / abs(speed)
    if middle + half <= 0:
        return np.inf, np.inf
    return max(middle - half, 0.0), middle + half


@inner
def _soon(seconds: float) -> float:
    return 1 / (1 + seconds / TIME_SCALE) ** 2


@inner
def _squashed(metres: float, scale: float) -> float:
    return metres / (abs(metres) + scale)
