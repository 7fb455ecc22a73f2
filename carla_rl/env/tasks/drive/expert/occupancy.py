"""Which stretch of the ego's path each track takes up at each step: the s-t graph."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner

SIDE_MARGIN = 0.12  # m
END_MARGIN = 0.15
PASSING_MARGIN = 0.6  # to oncoming cars, for an ego that need not pull out yet
MAX_SWAY = 0.4  # more, to a car of another direction that is that far off its lane's centre
TURN_LAG = 2.0  # such a car's heading lags this far behind its way, so its nose swings out of a turn, m
MAX_LAG = 0.5  # radians
WALKER_MARGIN = 0.5
WALKER_SECONDS = 0.6  # a crosser takes up the ground that it covers in this time
CROSSING_SPEED = 3.0
STEP = 0.1  # s
ALONG = 0.9  # the cosine of a heading that counts as the ego's way
STRAIGHT = 0.03  # the sine of an angle that counts as none

_WALKER = 2  # as in BodyKind; a kernel uses no constant from another file

BLOCK = np.dtype([("low", "f8"), ("high", "f8"), ("speed", "f8"), ("cos", "f8")])
"""The ego touches it with its centre from s `low` to `high`; never if `low` is infinite. `speed` is its own along the
route, and `cos` that of its heading against the route."""

ZONE = np.dtype([("track", "i8"), ("low", "f8"), ("high", "f8"), ("merges", "i8")])
"""A track that touches the path at some step, and the bounds of all its BLOCKs. It `merges` if it ends up on the path,
going the ego's way."""


class _Ego(NamedTuple):
    half_length: float
    half_width: float


@inner
def occupy(
    path: np.ndarray,
    spacing: float,
    extents: tuple[float, float],
    is_wary: bool,
    predicted: tuple[np.ndarray, np.ndarray, np.ndarray],
    blocks: np.ndarray,
    zones: np.ndarray,
) -> int:
    """Fills a ZONE and a row of BLOCKs for each track that touches the path, and returns how many there are."""
    ego = _Ego(*extents)
    tracks, poses, places = predicted
    count = 0
    for number, track in enumerate(tracks):
        zone = zones[count]
        zone.track = number
        zone.low = np.inf
        zone.high = -np.inf
        for step in range(blocks.shape[1]):
            block = blocks[count, step]
            if step and not track.is_moving:
                if zone.low == np.inf:
                    break
                blocks[count, step] = blocks[count, 0]
                continue
            pose = poses[number, step]
            place = places[number, step]
            block.low = np.inf
            block.high = -np.inf
            if math.isnan(place.s):
                continue
            block.speed = place.speed
            block.cos = place.cos
            margin = _side_margin(track, poses[number, max(step - 1, 0)], pose, place, is_wary)
            _fill(block, path, spacing, ego, margin, track, pose, place)
            if block.low < np.inf:
                zone.low = min(zone.low, block.low)
                zone.high = max(zone.high, block.high)
                zone.merges = place.cos > ALONG
        count += zone.low < np.inf
    return count


@inner
def _side_margin(track: np.record, earlier: np.record, pose: np.record, place: np.record, is_wary: bool) -> float:
    least = PASSING_MARGIN if is_wary and place.cos < -ALONG else SIDE_MARGIN
    if not track.is_moving or place.cos > ALONG or track.off_centre == np.inf:
        return least
    sway = min(track.off_centre, MAX_SWAY)
    curvature = abs(pose.sin * earlier.cos - pose.cos * earlier.sin) / max(pose.speed * STEP, 0.1)
    swing = track.half_length * min(TURN_LAG * curvature, MAX_LAG) * sway / MAX_SWAY
    return max(least, SIDE_MARGIN + sway + swing)


@inner
def _fill(
    block: np.record,
    path: np.ndarray,
    spacing: float,
    ego: _Ego,
    margin: float,
    track: np.record,
    pose: np.record,
    place: np.record,
) -> None:
    length = track.half_length + END_MARGIN
    if place.cos < ALONG:  # it could slip through between two steps
        length += pose.speed * STEP / 2
    width = track.half_width + margin
    lead = 0.0
    if track.kind == _WALKER or (0 < pose.speed < CROSSING_SPEED and abs(place.cos) < 0.7):
        lead = pose.speed * WALKER_SECONDS / 2
        length += lead + WALKER_MARGIN * (pose.speed > 0)
        width += WALKER_MARGIN * (pose.speed > 0)
    along = length * abs(place.cos) + width * abs(place.sin) + lead + ego.half_length + ego.half_width
    across = length * abs(place.sin) + width * abs(place.cos) + lead + ego.half_width
    first = max(int((place.s - along) / spacing), 0)
    last = min(int((place.s + along) / spacing) + 1, len(path) - 1)
    if first >= last:
        return
    a = path[first]
    b = path[last]
    middle = path[(first + last) // 2]
    bend = abs(a.cos * b.sin - a.sin * b.cos) + abs(a.lateral - b.lateral) / (2 * along)
    swing = (ego.half_length + length) * min(bend + abs(middle.slope), 1.0)
    if abs(place.lateral - middle.lateral) > across + swing + STRAIGHT * along:
        return
    box = pose.x + lead * pose.cos, pose.y + lead * pose.sin, pose.cos, pose.sin, length, width
    while first <= last and not _touches(path[first], ego, box):
        first += 1
    while last > first and not _touches(path[last], ego, box):
        last -= 1
    if first <= last:
        block.low = first * spacing - _free_part(path[max(first - 1, 0)], ego, box, spacing)
        block.high = last * spacing + _free_part(path[min(last + 1, len(path) - 1)], ego, box, spacing)


@inner
def _gap(point: np.record, ego: _Ego, box: tuple[float, ...]) -> float:
    """Between the ego there and a box, along the axis that separates them best. It is negative if they overlap."""
    x, y, cos, sin, length, width = box
    dx = x - point.x
    dy = y - point.y
    aligned = abs(cos * point.cos + sin * point.sin)
    crossed = abs(sin * point.cos - cos * point.sin)
    return max(
        abs(dx * point.cos + dy * point.sin) - ego.half_length - length * aligned - width * crossed,
        abs(dy * point.cos - dx * point.sin) - ego.half_width - length * crossed - width * aligned,
        abs(dx * cos + dy * sin) - length - ego.half_length * aligned - ego.half_width * crossed,
        abs(dy * cos - dx * sin) - width - ego.half_length * crossed - ego.half_width * aligned,
    )


@inner
def _touches(point: np.record, ego: _Ego, box: tuple[float, ...]) -> bool:
    return _gap(point, ego, box) < 0


@inner
def _free_part(point: np.record, ego: _Ego, box: tuple[float, ...], spacing: float) -> float:
    """How much of the way from this free point to the next may be blocked."""
    return spacing - min(max(_gap(point, ego, box), 0.0), spacing)
