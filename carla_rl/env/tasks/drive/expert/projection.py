"""Puts the predicted poses into the frame of the ego's route."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.jit import inner

NEAR = 12.0  # a pose further from the route is left out, m
SEARCH_STRIDE = 8  # points
LEVEL_GAP = 3.0

PLACE = np.dtype([(name, "f8") for name in ("s", "lateral", "cos", "sin", "speed")])
"""`s` is in metres from the first of the points given, or NaN. `cos` and `sin` are of the heading against the route,
and `speed` is along it."""


@inner
def project(
    points: np.ndarray,
    headings: np.ndarray,
    spacing: float,
    tracks: np.ndarray,
    poses: np.ndarray,
    step_seconds: float,
    places: np.ndarray,
) -> None:
    """Fills a PLACE for each pose, and `headings` with the cosine and the sine of each point's yaw."""
    for index, point in enumerate(points):
        headings[index, 0] = math.cos(point.yaw)
        headings[index, 1] = math.sin(point.yaw)
    for number, track in enumerate(tracks):
        index = -1
        unreachable = 0.0  # the metres that it must move before it can be near the route
        for step in range(poses.shape[1] if track.is_moving else 1):
            pose = poses[number, step]
            place = places[number, step]
            place.s = np.nan
            unreachable -= pose.speed * step_seconds
            if unreachable > 0:
                continue
            if index < 0:
                index, distance = _search(points, pose)
                if distance > NEAR:
                    unreachable = distance - NEAR
                    index = -1
                    continue
            index = _place(points, headings, spacing, index, pose, place)
            if abs(place.lateral) > NEAR or abs(place.s - index * spacing) > NEAR:
                place.s = np.nan
                index = -1
            elif abs(pose.z - points[index].z) > LEVEL_GAP:
                place.s = np.nan


@inner
def _search(points: np.ndarray, pose: np.record) -> tuple[int, float]:
    best = 0
    least = np.inf
    for index in range(0, len(points), SEARCH_STRIDE):
        point = points[index]
        squared = (point.x - pose.x) ** 2 + (point.y - pose.y) ** 2 + (point.z - pose.z) ** 2
        if squared < least:
            best = index
            least = squared
    return best, math.sqrt(least)


@inner
def _place(
    points: np.ndarray, headings: np.ndarray, spacing: float, index: int, pose: np.record, place: np.record
) -> int:
    """Walks from a point near the pose to the nearest, which it returns."""
    for remaining in range(3, -1, -1):
        cos = headings[index, 0]
        sin = headings[index, 1]
        dx = pose.x - points[index].x
        dy = pose.y - points[index].y
        along = dx * cos + dy * sin
        moved = min(max(index + round(along / spacing), 0), len(points) - 1)
        if moved == index or not remaining:
            break
        index = moved
    place.s = index * spacing + along
    place.lateral = dy * cos - dx * sin
    place.cos = pose.cos * cos + pose.sin * sin
    place.sin = pose.sin * cos - pose.cos * sin
    place.speed = pose.speed * place.cos
    return index
