"""Car following: slows each car for whatever its box would meet along its path.

That may be traffic, the ego, a walker or another client's car. The safe speed is that of Krauss's model: the speed from
which a car, reacting after its time headway, can still stop behind an obstacle that brakes as hard as it does.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner, kernel

SWEEP_POINTS = 12  # lookahead points that are searched together
SWEEP_SLACK = 0.01  # m; covers rounding
CAR_MARGIN = 0.15  # the side clearance that a car keeps to other cars, m
WALKER_MARGIN = 0.6  # and to walkers
WALKER_PREDICTION_SECONDS = 3.0  # a crossing walker blocks the ground that it covers in this time
ALONGSIDE_GAP = 0.5  # a box at no more than this gap is beside the car, and not ahead of it, m
MAX_ASSURED_DISTANCE = 200.0
MOVING_SPEED = 1.0  # m/s; a slower body counts as standing
SAME_DIRECTION = 0.5  # the cosine above which another car drives along the path
EXTRAPOLATION_SECONDS = 3.0  # for how long a body whose plan is unknown is assumed to keep its speed
SKIP_DISTANCE = 2.5  # successive lookahead points are no further apart than this, m

_DEBRIS = 7  # as in BodyKind; a kernel uses no constant from another file

_BOX_FIELDS = [(name, "f8") for name in ("x", "y", "cos", "sin", "half_length", "half_width")]
_OBSTACLE = np.dtype([*_BOX_FIELDS, ("slot", "i8"), ("seen_by", "i8")])
"""The ground that a body blocks, and the last car that has looked at it."""


class _WorldRows(NamedTuple):
    """One world's arrays, indexed by slot."""

    bodies: np.ndarray
    cars: np.ndarray
    crossing: np.ndarray


class _Strips(NamedTuple):
    """One world's obstacles, sorted into strips by x."""

    obstacles: np.ndarray  # _OBSTACLE
    starts: np.ndarray  # strip i has `obstacles[starts[i] : starts[i + 1]]`
    nearby: np.ndarray  # scratch space, for positions in `obstacles`
    min_x: float
    per_metre: float  # strips
    radius: float  # no obstacle reaches further from its centre


class _Sweep(NamedTuple):
    """A rectangle that holds a car's box at each of several successive lookahead points."""

    x: float
    y: float
    cos: float
    sin: float
    half_length: float
    half_width: float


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
    unsorted = np.empty(num_slots, _OBSTACLE)
    obstacles = np.empty(num_slots, _OBSTACLE)
    starts = np.empty(num_slots + 2, np.int64)
    nearby = np.empty(num_slots, np.int64)
    for world in worlds:
        rows = _WorldRows(bodies[world], cars[world], crossing[world])
        count = _list_obstacles(unsorted, rows)
        min_x, per_metre, radius = _sort_into_strips(unsorted[:count], obstacles, starts)
        strips = _Strips(obstacles, starts, nearby, min_x, per_metre, radius)
        _limit_world(rows, lookahead[world], waypoints, strips, walker_kind, level_gap)


@inner
def _list_obstacles(obstacles: np.ndarray, rows: _WorldRows) -> int:
    """Returns their number."""
    count = 0
    for slot in range(len(rows.bodies)):
        body = rows.bodies[slot]
        if body.kind == 0 or body.kind == _DEBRIS:
            continue
        seconds = WALKER_PREDICTION_SECONDS if rows.crossing[slot] else 0.0
        box = _swept_box(body, math.cos(body.yaw), math.sin(body.yaw), seconds)
        obstacle = obstacles[count]
        obstacle.x = box.x
        obstacle.y = box.y
        obstacle.cos = box.cos
        obstacle.sin = box.sin
        obstacle.half_length = box.half_length
        obstacle.half_width = box.half_width
        obstacle.slot = slot
        obstacle.seen_by = -1
        count += 1
    return count


@inner
def _sort_into_strips(unsorted: np.ndarray, obstacles: np.ndarray, starts: np.ndarray) -> tuple[float, float, float]:
    """A counting sort. Returns the last three fields of `_Strips`."""
    min_x = np.inf
    max_x = -np.inf
    radius = 0.0
    for obstacle in unsorted:
        min_x = min(min_x, obstacle.x)
        max_x = max(max_x, obstacle.x)
        radius = max(radius, obstacle.half_length + obstacle.half_width)
    per_metre = (len(starts) - 2) / max(max_x - min_x, 1.0)
    starts[:] = 0
    for obstacle in unsorted:
        starts[_strip_of(obstacle.x, min_x, per_metre, starts)] += 1
    for strip in range(1, len(starts)):
        starts[strip] += starts[strip - 1]
    for i in range(len(unsorted)):
        strip = _strip_of(unsorted[i].x, min_x, per_metre, starts)
        starts[strip] -= 1
        obstacles[starts[strip]] = unsorted[i]
    return min_x, per_metre, radius


@inner
def _strip_of(x: float, min_x: float, per_metre: float, starts: np.ndarray) -> int:
    return min(max(int((x - min_x) * per_metre), 0), len(starts) - 2)


@inner
def _limit_world(
    rows: _WorldRows, lookahead: np.ndarray, waypoints: np.ndarray, strips: _Strips, walker_kind: int, level_gap: float
) -> None:
    for slot in range(len(rows.cars)):
        if rows.cars[slot].active and rows.bodies[slot].kind != 0:
            _limit_car(slot, rows, lookahead[slot], waypoints, strips, walker_kind, level_gap)


@inner
def _limit_car(
    slot: int,
    rows: _WorldRows,
    points: np.ndarray,
    waypoints: np.ndarray,
    strips: _Strips,
    walker_kind: int,
    level_gap: float,
) -> None:
    """Searches along one car's lookahead `points`, the nearest first, and keeps it behind each body in its way."""
    bodies, cars, crossing = rows
    car = cars[slot]
    own = bodies[slot]
    car.limit = np.inf
    car.clearance = np.inf
    car.assured_distance = MAX_ASSURED_DISTANCE
    relevant_distance = np.inf  # no greater gap could lower any of those three
    num_points = 0
    while num_points < len(points) and points[num_points].waypoint >= 0:
        num_points += 1

    for first in range(0, num_points, SWEEP_POINTS):
        if first and points[first - 1].distance > 2 * relevant_distance:  # of an oncoming car, half the gap counts
            break
        end = min(first + SWEEP_POINTS, num_points)
        sweep = _sweep_over(points[first:end], waypoints, own.half_length, own.half_width + WALKER_MARGIN)
        for k in range(_list_nearby(strips, sweep)):
            obstacle = strips.obstacles[strips.nearby[k]]
            other = obstacle.slot
            if other == slot or obstacle.seen_by == slot:
                continue
            obstacle.seen_by = slot
            body = bodies[other]
            is_walker = body.kind == walker_kind
            half_width = own.half_width + (WALKER_MARGIN if is_walker else CAR_MARGIN)
            rest = points[:num_points] if crossing[other] else points[max(first - 1, 0) : num_points]
            box = _swept_box(body, obstacle.cos, obstacle.sin, WALKER_PREDICTION_SECONDS if crossing[other] else 0.0)
            gap, alignment = _gap_to_box(rest, waypoints, own.half_length, half_width, box, level_gap)
            if crossing[other] and gap <= ALONGSIDE_GAP:
                # Once a walker's way is beside the car and not ahead, only the walker itself counts.
                box = _swept_box(body, obstacle.cos, obstacle.sin, 0.0)
                gap, alignment = _gap_to_box(rest, waypoints, own.half_length, half_width, box, level_gap)
            if gap < np.inf:
                speed = 0.0 if is_walker else (body.vx * obstacle.cos + body.vy * obstacle.sin) * alignment
                advance = _expected_advance(cars, other, max(speed, 0.0), alignment)
                relevant_distance = _keep_behind(car, gap, speed, advance)


@inner
def _sweep_over(points: np.ndarray, waypoints: np.ndarray, half_length: float, half_width: float) -> _Sweep:
    """Along the middle point's heading."""
    middle = waypoints[points[len(points) // 2].waypoint]
    front = 0.0
    rear = 0.0
    right = 0.0
    left = 0.0
    for point in points:
        waypoint = waypoints[np.uint32(point.waypoint)]
        dx = waypoint.x - middle.x
        dy = waypoint.y - middle.y
        ahead = dx * middle.cos + dy * middle.sin
        aside = dy * middle.cos - dx * middle.sin
        across = abs(waypoint.cos * middle.sin - waypoint.sin * middle.cos)
        front = max(front, ahead + half_width * across)
        rear = max(rear, half_width * across - ahead)
        right = max(right, aside + half_length * across)
        left = max(left, half_length * across - aside)
    ahead = (front - rear) / 2
    aside = (right - left) / 2
    x = middle.x + ahead * middle.cos - aside * middle.sin
    y = middle.y + ahead * middle.sin + aside * middle.cos
    length = (front + rear) / 2 + half_length + SWEEP_SLACK
    width = (right + left) / 2 + half_width + SWEEP_SLACK
    return _Sweep(x, y, middle.cos, middle.sin, length, width)


@inner
def _list_nearby(strips: _Strips, sweep: _Sweep) -> int:
    """Writes into `strips.nearby` the obstacles that neither axis of the sweep separates from it. Returns how many.

    It has no branches, which would be mispredicted.
    """
    obstacles, starts, nearby, min_x, per_metre, radius = strips
    reach_x = sweep.half_length * abs(sweep.cos) + sweep.half_width * abs(sweep.sin) + radius
    reach_y = sweep.half_length * abs(sweep.sin) + sweep.half_width * abs(sweep.cos) + radius
    first = starts[_strip_of(sweep.x - reach_x, min_x, per_metre, starts)]
    end = starts[_strip_of(sweep.x + reach_x, min_x, per_metre, starts) + 1]
    candidates = 0
    for i in range(first, end):
        nearby[np.uint64(candidates)] = i
        candidates += abs(obstacles[np.uint64(i)].y - sweep.y) < reach_y

    count = 0
    for i in nearby[:candidates]:
        obstacle = obstacles[np.uint64(i)]
        dx = obstacle.x - sweep.x
        dy = obstacle.y - sweep.y
        along = abs(sweep.cos * obstacle.cos + sweep.sin * obstacle.sin)
        across = abs(sweep.cos * obstacle.sin - sweep.sin * obstacle.cos)
        length = sweep.half_length + obstacle.half_length * along + obstacle.half_width * across
        width = sweep.half_width + obstacle.half_length * across + obstacle.half_width * along
        nearby[np.uint64(count)] = i
        count += (abs(dx * sweep.cos + dy * sweep.sin) < length) & (abs(dy * sweep.cos - dx * sweep.sin) < width)
    return count


@inner
def _swept_box(body: np.record, cos: float, sin: float, seconds: float) -> _ObstacleBox:
    """The box that covers a body now and for the next `seconds`."""
    if not seconds:
        return _ObstacleBox(body.x, body.y, body.z, cos, sin, body.half_length, body.half_width)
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
    radii = math.sqrt(half_length**2 + half_width**2) + math.sqrt(box.half_length**2 + box.half_width**2)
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
