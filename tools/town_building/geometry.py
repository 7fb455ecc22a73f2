"""Plane curves made of straights and arcs."""

from __future__ import annotations

import math

Point = tuple[float, float]
Pose = tuple[float, float, float]  # x, y, heading
Bend = tuple[float, float, float]  # x and y of a corner, and the radius that rounds it
Piece = tuple[float, float]  # length, curvature


def advance(pose: Pose, pieces: list[Piece]) -> Pose:
    """The pose at the end of these pieces."""
    x, y, heading = pose
    for length, curvature in pieces:
        chord = 2 * math.sin(length * curvature / 2) / curvature if curvature else length
        middle = heading + length * curvature / 2
        x = x + chord * math.cos(middle)
        y = y + chord * math.sin(middle)
        heading = heading + length * curvature
    return x, y, heading


def total_length(pieces: list[Piece]) -> float:
    return sum(length for length, _ in pieces)


def reversed_pose(pose: Pose) -> Pose:
    x, y, heading = pose
    return x, y, heading + math.pi


def turn_between(start: Pose, end: Pose) -> float:
    return math.remainder(end[2] - start[2], math.tau)


def fillet(start: Pose, end: Pose) -> list[Piece]:
    """The widest arc that joins two poses, with the straight that is left over."""
    dx = end[0] - start[0]
    dy = end[1] - start[1]
    turn = turn_between(start, end)
    if abs(turn) < 1e-6:
        return [(math.hypot(dx, dy), 0.0)]
    before = (dx * math.sin(end[2]) - dy * math.cos(end[2])) / math.sin(turn)
    after = (dy * math.cos(start[2]) - dx * math.sin(start[2])) / math.sin(turn)
    tangent = min(before, after)
    assert tangent > 0, (start, end)
    radius = tangent / math.tan(turn / 2)
    pieces = [(before - tangent, 0.0), (radius * turn, 1 / radius), (after - tangent, 0.0)]
    return [(length, curvature) for length, curvature in pieces if length > 1e-6]


def shifted(pose: Pose, right: float) -> Pose:
    """The pose this many metres to the right."""
    x, y, heading = pose
    return x + right * math.sin(heading), y - right * math.cos(heading), heading


def ahead(pose: Pose, distance: float) -> Pose:
    return advance(pose, [(distance, 0.0)])


def bearing(start: Point, end: Point) -> float:
    return math.atan2(end[1] - start[1], end[0] - start[0])


def biarc(start: Pose, end: Pose) -> list[Piece]:
    """Two arcs with tangents of one length. Unlike a fillet, they also join parallel poses that are not in line."""
    dx = end[0] - start[0]
    dy = end[1] - start[1]
    along = sum(dx * math.cos(pose[2]) + dy * math.sin(pose[2]) for pose in (start, end))
    square = dx * dx + dy * dy
    tangent = square / (along + math.sqrt(along**2 + 2 * (1 - math.cos(turn_between(start, end))) * square))
    first = ahead(start, tangent)
    second = ahead(end, -tangent)
    joint = ((first[0] + second[0]) / 2, (first[1] + second[1]) / 2)
    piece = _arc_to(start, joint)
    return [piece, _arc_to(advance(start, [piece]), end[:2])]


def _arc_to(start: Pose, end: Point) -> Piece:
    chord = math.dist(start[:2], end)
    half_turn = math.remainder(bearing(start[:2], end) - start[2], math.tau)
    if abs(half_turn) < 1e-7:
        return chord, 0.0
    return chord * half_turn / math.sin(half_turn), 2 * math.sin(half_turn) / chord


def rounded(start: Point, bends: list[Bend], end: Point) -> list[Piece]:
    """The polyline through these points, with an arc at each bend."""
    points = [start, *(bend[:2] for bend in bends), end]
    pieces = []
    used = 0.0  # of the next leg, by the last arc
    for before, (x, y, radius), after in zip(points, bends, points[2:], strict=False):
        turn = math.remainder(bearing((x, y), after) - bearing(before, (x, y)), math.tau)
        tangent = radius * math.tan(abs(turn) / 2)
        pieces.append((math.dist(before, (x, y)) - used - tangent, 0.0))
        pieces.append((radius * abs(turn), math.copysign(1 / radius, turn)))
        used = tangent
    pieces.append((math.dist(points[-2], end) - used, 0.0))
    assert all(length > 0 for length, _ in pieces), f"the bends {bends} are too wide: {pieces}"
    return pieces
