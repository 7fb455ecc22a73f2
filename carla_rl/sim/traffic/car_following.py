"""Car following: slows each car for whatever its box would meet along its path.

That may be traffic, the ego, a walker or another client's car. The safe speed is that of Krauss's model: the speed from
which a car, reacting after its time headway, can still stop behind an obstacle that brakes as hard as it does.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner, kernel

CELL_SIZE = 32.0  # of the spatial hash that finds neighbours, m
SEARCH_MARGIN = 8.0  # no body that matters has its centre further from the path, m
SEARCH_SLACK = 6.0  # metres that cover the margins, the lookahead's spacing, and a car that is off its path
CAR_MARGIN = 0.15  # the side clearance that a car keeps to other cars, m
WALKER_MARGIN = 0.6  # and to walkers
WALKER_PREDICTION_SECONDS = 3.0  # a crossing walker blocks the ground that it covers in this time
ALONGSIDE_GAP = 0.5  # a box at no more than this gap is beside the car, and not ahead of it, m
MAX_ASSURED_DISTANCE = 200.0
MOVING_SPEED = 1.0  # m/s; a slower body counts as standing
SAME_DIRECTION = 0.5  # the cosine above which another car drives along the path
EXTRAPOLATION_SECONDS = 3.0  # for how long a body whose plan is unknown is assumed to keep its speed
SKIP_DISTANCE = 2.5  # successive lookahead points are no further apart than this, m

_HASH_PRIME = 7919
_DEBRIS = 7  # as in BodyKind; a kernel uses no constant from another file


class _WorldRows(NamedTuple):
    """One world's arrays, indexed by slot."""

    bodies: np.ndarray
    cars: np.ndarray
    crossing: np.ndarray


class _SpatialHash(NamedTuple):
    """One world's bodies, as a linked list of slots for each bucket. -1 ends a list."""

    first_in_bucket: np.ndarray
    next_in_bucket: np.ndarray
    cells: np.ndarray  # (slots, 2): column and row
    headings: np.ndarray  # (slots, 2): the cosine and sine of the yaw


class _ObstacleBox(NamedTuple):
    x: float
    y: float
    z: float
    cos: float
    sin: float
    half_length: float
    half_width: float


@kernel
def limit_speeds(
    worlds: np.ndarray,
    bodies: np.ndarray,
    cars: np.ndarray,
    lookahead: np.ndarray,
    crossing: np.ndarray,
    waypoints: np.ndarray,
    walker_kind: int,
    level_gap: float,
) -> None:
    """Sets each car's `limit`, `clearance` and `assured_distance`. `crossing` marks the walkers who cross a road."""
    num_slots = bodies.shape[1]
    spatial_hash = _SpatialHash(
        first_in_bucket=np.empty(2 * num_slots + 1, np.int32),
        next_in_bucket=np.empty(num_slots, np.int32),
        cells=np.empty((num_slots, 2), np.int64),
        headings=np.empty((num_slots, 2)),
    )
    for world in worlds:
        rows = _WorldRows(bodies[world], cars[world], crossing[world])
        _fill_hash(spatial_hash, rows.bodies)
        _limit_world(rows, lookahead[world], waypoints, spatial_hash, walker_kind, level_gap)


@inner
def _fill_hash(spatial_hash: _SpatialHash, bodies: np.ndarray) -> None:
    first_in_bucket, next_in_bucket, cells, headings = spatial_hash
    first_in_bucket[:] = -1
    for slot in range(len(bodies)):
        body = bodies[slot]
        if body.kind == 0 or body.kind == _DEBRIS:
            continue
        cells[slot, 0] = math.floor(body.x / CELL_SIZE)
        cells[slot, 1] = math.floor(body.y / CELL_SIZE)
        bucket = (cells[slot, 0] * _HASH_PRIME + cells[slot, 1]) % len(first_in_bucket)
        next_in_bucket[slot] = first_in_bucket[bucket]
        first_in_bucket[bucket] = slot
        headings[slot, 0] = math.cos(body.yaw)
        headings[slot, 1] = math.sin(body.yaw)


@inner
def _limit_world(
    rows: _WorldRows,
    lookahead: np.ndarray,
    waypoints: np.ndarray,
    spatial_hash: _SpatialHash,
    walker_kind: int,
    level_gap: float,
) -> None:
    for slot in range(len(rows.cars)):
        if rows.cars[slot].active and rows.bodies[slot].kind != 0:
            _limit_car(slot, rows, lookahead[slot], waypoints, spatial_hash, walker_kind, level_gap)


@inner
def _limit_car(
    slot: int,
    rows: _WorldRows,
    points: np.ndarray,
    waypoints: np.ndarray,
    spatial_hash: _SpatialHash,
    walker_kind: int,
    level_gap: float,
) -> None:
    """Visits the bodies near one car's lookahead `points`, and keeps it behind each that is in its way."""
    bodies, cars, crossing = rows
    first_in_bucket, next_in_bucket, cells, headings = spatial_hash
    car = cars[slot]
    own = bodies[slot]
    car.limit = np.inf
    car.clearance = np.inf
    car.assured_distance = MAX_ASSURED_DISTANCE
    relevant_distance = np.inf  # nothing further off than this could lower any of those three
    num_points, min_x, max_x, min_y, max_y = _search_area(own, points, waypoints)
    points = points[:num_points]

    for column in range(math.floor(min_x / CELL_SIZE), math.floor(max_x / CELL_SIZE) + 1):
        for row in range(math.floor(min_y / CELL_SIZE), math.floor(max_y / CELL_SIZE) + 1):
            next_slot = first_in_bucket[(column * _HASH_PRIME + row) % len(first_in_bucket)]
            while next_slot >= 0:
                other = next_slot
                next_slot = next_in_bucket[other]
                body = bodies[other]
                if other == slot or cells[other, 0] != column or cells[other, 1] != row:
                    continue
                if not (min_x < body.x < max_x and min_y < body.y < max_y):
                    continue
                is_walker = body.kind == walker_kind
                if _is_out_of_reach(own, body, is_walker, crossing[other], relevant_distance):
                    continue

                cos = headings[other, 0]
                sin = headings[other, 1]
                half_width = own.half_width + (WALKER_MARGIN if is_walker else CAR_MARGIN)
                box = _swept_box(body, cos, sin, WALKER_PREDICTION_SECONDS if crossing[other] else 0.0)
                gap, alignment = _gap_to_box(points, waypoints, own.half_length, half_width, box, level_gap)
                if crossing[other] and gap <= ALONGSIDE_GAP:
                    # Once a walker's way is beside the car and not ahead, only the walker itself counts.
                    box = _swept_box(body, cos, sin, 0.0)
                    gap, alignment = _gap_to_box(points, waypoints, own.half_length, half_width, box, level_gap)
                if gap < np.inf:
                    speed = 0.0 if is_walker else (body.vx * cos + body.vy * sin) * alignment
                    advance = _expected_advance(cars, other, max(speed, 0.0), alignment)
                    relevant_distance = _keep_behind(car, gap, speed, advance)


@inner
def _search_area(own: np.record, points: np.ndarray, waypoints: np.ndarray) -> tuple[int, float, float, float, float]:
    """How many lookahead points are valid, and the least and greatest x, then y, of a body that could block them."""
    min_x = own.x
    max_x = own.x
    min_y = own.y
    max_y = own.y
    count = 0
    while count < len(points) and points[count].waypoint >= 0:
        waypoint = waypoints[points[count].waypoint]
        min_x = min(min_x, waypoint.x)
        max_x = max(max_x, waypoint.x)
        min_y = min(min_y, waypoint.y)
        max_y = max(max_y, waypoint.y)
        count += 1
    return count, min_x - SEARCH_MARGIN, max_x + SEARCH_MARGIN, min_y - SEARCH_MARGIN, max_y + SEARCH_MARGIN


@inner
def _is_out_of_reach(
    own: np.record, body: np.record, is_walker: bool, is_crossing: bool, relevant_distance: float
) -> bool:
    reach = own.half_length + own.half_width + body.half_length + body.half_width + SEARCH_SLACK
    if is_crossing:
        reach += math.hypot(body.vx, body.vy) * WALKER_PREDICTION_SECONDS
    if is_walker or abs(body.vx) + abs(body.vy) < MOVING_SPEED:
        reach += relevant_distance
    else:
        reach += relevant_distance * 2  # it may be oncoming, and then only half the gap counts
    return (body.x - own.x) ** 2 + (body.y - own.y) ** 2 > reach * reach


@inner
def _swept_box(body: np.record, cos: float, sin: float, seconds: float) -> _ObstacleBox:
    """The box that covers a body now and for the next `seconds`."""
    half_time = seconds / 2
    x = body.x + body.vx * half_time
    y = body.y + body.vy * half_time
    half_length = body.half_length + math.hypot(body.vx, body.vy) * half_time
    return _ObstacleBox(x, y, body.z, cos, sin, half_length, body.half_width)


@inner
def _gap_to_box(
    points: np.ndarray,
    waypoints: np.ndarray,
    half_length: float,
    half_width: float,
    box: _ObstacleBox,
    level_gap: float,
) -> tuple[float, float]:
    """How far a car of this size gets along `points` before it touches the box (infinity if it never does), and the
    cosine between their headings there."""
    radii = math.hypot(half_length, half_width) + math.hypot(box.half_length, box.half_width)
    k = 0
    while k < len(points):
        waypoint = waypoints[points[k].waypoint]
        dx = box.x - waypoint.x
        dy = box.y - waypoint.y
        circle_gap = math.sqrt(dx * dx + dy * dy) - radii
        if circle_gap < 0 and abs(box.z - waypoint.z) < level_gap:
            alignment = waypoint.cos * box.cos + waypoint.sin * box.sin
            along = abs(alignment)
            across = abs(waypoint.cos * box.sin - waypoint.sin * box.cos)
            forward = dx * waypoint.cos + dy * waypoint.sin
            right = dy * waypoint.cos - dx * waypoint.sin
            contact_distance = half_length + box.half_length * along + box.half_width * across
            overlaps = (  # no axis of either box separates them
                abs(forward) < contact_distance
                and abs(right) < half_width + box.half_length * across + box.half_width * along
                and abs(dx * box.cos + dy * box.sin) < box.half_length + half_length * along + half_width * across
                and abs(dy * box.cos - dx * box.sin) < box.half_width + half_length * across + half_width * along
            )
            if overlaps:
                if k == 0 and forward < 0:  # the box is behind the car
                    break
                last_free = points[k - 1].distance if k > 0 else 0.0
                return max(points[k].distance + forward - contact_distance, last_free), alignment
        k += 1 + int(max(circle_gap, 0.0) / SKIP_DISTANCE)
    return np.inf, 0.0


@inner
def _expected_advance(cars: np.ndarray, leader: int, speed: float, alignment: float) -> float:
    """How much further along the follower's path the body in slot `leader` can be counted on to go."""
    is_tracked = leader < len(cars) and cars[leader].active
    is_standing_ego = leader == 0 and speed <= MOVING_SPEED  # its policy need not drive on
    if is_tracked and not is_standing_ego and alignment > SAME_DIRECTION:
        return cars[leader].free_distance
    return EXTRAPOLATION_SECONDS * speed


@inner
def _keep_behind(car: np.record, gap: float, leader_speed: float, leader_advance: float) -> float:
    """Lowers the car's limits for one leader. Returns the distance beyond which no other could lower them further."""
    if leader_speed < -MOVING_SPEED:
        gap *= 0.5  # an oncoming car needs its half of the gap
    leader_speed = max(leader_speed, 0.0)
    net_gap = gap - car.min_gap
    reaction = car.deceleration * car.time_headway  # m/s
    discriminant = reaction * reaction + leader_speed * leader_speed + 2 * car.deceleration * net_gap
    safe_speed = math.sqrt(max(discriminant, 0.0)) - reaction
    car.limit = min(car.limit, max(safe_speed, 0.0))
    car.clearance = min(car.clearance, gap)
    car.assured_distance = min(car.assured_distance, net_gap + leader_advance)
    stopping_distance = car.limit * (car.limit + 2 * reaction) / (2 * car.deceleration)
    return max(car.clearance, max(stopping_distance, car.assured_distance) + car.min_gap)
