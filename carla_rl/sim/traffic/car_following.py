"""Slows each car for whatever its box would meet along its path: traffic, the ego, walkers, other clients' cars."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.jit import inner, kernel

CELL = 32.0  # of the grid that finds neighbours
WIDEST = 8.0  # no body that matters has its centre further from the path
CAR_MARGIN = 0.15
WALKER_MARGIN = 0.6
WALKER_SECONDS = 3.0  # a walker who crosses blocks the way that it covers in this time
FAR = 200.0
SLACK = 6.0  # for the margins, the stride of the poses ahead, and a car that is off its path


@kernel
def scan(
    worlds: np.ndarray,
    bodies: np.ndarray,
    cars: np.ndarray,
    ahead: np.ndarray,
    crossing: np.ndarray,
    poses: np.ndarray,
    walker_kind: int,
    level_gap: float,
) -> None:
    """Sets each car's `limit`, `clearance` and `assured`. `crossing` marks the bodies that walk across a road."""
    slots = bodies.shape[1]
    buckets = 2 * slots + 1
    heads = np.empty(buckets, np.int32)
    behind = np.empty(slots, np.int32)
    cells = np.empty((slots, 2), np.int64)
    headings = np.empty((slots, 2))
    for world in worlds:
        heads[:] = -1
        for slot in range(slots):
            body = bodies[world, slot]
            if body.kind != 0:
                cells[slot, 0] = math.floor(body.x / CELL)
                cells[slot, 1] = math.floor(body.y / CELL)
                bucket = (cells[slot, 0] * 7919 + cells[slot, 1]) % buckets
                behind[slot] = heads[bucket]
                heads[bucket] = slot
                headings[slot, 0] = math.cos(body.yaw)
                headings[slot, 1] = math.sin(body.yaw)

        for slot in range(cars.shape[1]):
            car = cars[world, slot]
            own = bodies[world, slot]
            points = ahead[world, slot]
            if not car.active or own.kind == 0:
                continue
            car.limit = np.inf
            car.clearance = np.inf
            car.assured = FAR
            matters = np.inf  # nothing further off than this could lower any of the three
            count = 0
            west = own.x
            east = own.x
            north = own.y
            south = own.y
            while count < len(points) and points[count].pose >= 0:
                pose = poses[points[count].pose]
                west = min(west, pose.x)
                east = max(east, pose.x)
                north = min(north, pose.y)
                south = max(south, pose.y)
                count += 1
            west = west - WIDEST
            east = east + WIDEST
            north = north - WIDEST
            south = south + WIDEST

            for column in range(math.floor(west / CELL), math.floor(east / CELL) + 1):
                for row in range(math.floor(north / CELL), math.floor(south / CELL) + 1):
                    following = heads[(column * 7919 + row) % buckets]
                    while following >= 0:
                        other = following
                        following = behind[following]
                        body = bodies[world, other]
                        if other == slot or cells[other, 0] != column or cells[other, 1] != row:
                            continue
                        if not (west < body.x < east and north < body.y < south):
                            continue
                        cos = headings[other, 0]
                        sin = headings[other, 1]
                        walks = body.kind == walker_kind
                        reach = own.half_length + own.half_width + body.half_length + body.half_width + SLACK
                        reach += math.hypot(body.vx, body.vy) * WALKER_SECONDS if crossing[world, other] else 0.0
                        reach += matters * (1 if walks or abs(body.vx) + abs(body.vy) < 1 else 2)
                        if (body.x - own.x) ** 2 + (body.y - own.y) ** 2 > reach * reach:
                            continue
                        margin = WALKER_MARGIN if walks else CAR_MARGIN
                        gap = -1.0
                        aligned = 0.0
                        for seconds in (WALKER_SECONDS * crossing[world, other], 0.0):
                            # Once a walker's way is beside the car and not ahead, only the walker itself counts.
                            half = seconds / 2
                            gap, aligned = _gap(
                                points, count, poses, own.half_length, own.half_width + margin,
                                body.x + body.vx * half, body.y + body.vy * half, body.z, cos, sin,
                                body.half_length + math.hypot(body.vx, body.vy) * half, body.half_width, level_gap,
                            )  # fmt: skip
                            if gap > 0.5 or seconds == 0:
                                break
                        if gap == np.inf:
                            continue
                        speed = 0.0 if walks else (body.vx * cos + body.vy * sin) * aligned
                        gap *= 0.5 if speed < -1 else 1.0  # an oncoming car needs its share of the way
                        speed = max(speed, 0.0)
                        room = gap - car.standoff
                        lag = car.braking * car.headway
                        safe = math.sqrt(max(lag * lag + speed * speed + 2 * car.braking * room, 0.0)) - lag
                        car.limit, car.clearance = min(car.limit, max(safe, 0.0)), min(car.clearance, gap)
                        known = other < cars.shape[1] and cars[world, other].active and (other > 0 or speed > 1)
                        onward = cars[world, other].free if known and aligned > 0.5 else 3 * speed
                        car.assured = min(car.assured, room + onward)
                        stopping = car.limit * (car.limit + 2 * lag) / (2 * car.braking)
                        matters = max(car.clearance, max(stopping, car.assured) + car.standoff)


@inner
def _gap(
    points: np.ndarray,
    count: int,
    poses: np.ndarray,
    own_length: float,
    own_width: float,
    x: float,
    y: float,
    z: float,
    cos: float,
    sin: float,
    length: float,
    width: float,
    level_gap: float,
) -> tuple[float, float]:
    """How far a car gets along `points` before it touches a box, and the cosine between them there. Sizes are half."""
    k = 0
    reach = math.hypot(own_length, own_width) + math.hypot(length, width)
    while k < count:
        pose = poses[points[k].pose]
        dx = x - pose.x
        dy = y - pose.y
        apart = math.sqrt(dx * dx + dy * dy) - reach
        if apart < 0 and abs(z - pose.z) < level_gap:
            aligned = pose.cos * cos + pose.sin * sin
            along = abs(aligned)
            across = abs(pose.cos * sin - pose.sin * cos)
            forward = dx * pose.cos + dy * pose.sin
            depth = own_length + length * along + width * across
            if (
                abs(forward) < depth
                and abs(dy * pose.cos - dx * pose.sin) < own_width + length * across + width * along
                and abs(dx * cos + dy * sin) < length + own_length * along + own_width * across
                and abs(dy * cos - dx * sin) < width + own_length * across + own_width * along
            ):
                if k == 0 and forward < 0:  # it is behind
                    break
                return max(points[k].distance + forward - depth, points[k - 1].distance if k else 0.0), aligned
        k += 1 + int(max(apart, 0.0) / 2.5)
    return np.inf, 0.0
