"""Keeps each car on a path of links: finds it there, plans further, and lists the poses ahead of it."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.jit import inner

STRIDE = 2.0  # metres between the poses ahead; less than a car's length, so that their boxes overlap
TAIL = 4.0  # a link stays in the path until the car is this far past it
SIDEWAYS = 2.5  # m/s² that traffic allows itself in bends
DEAD_END = 4.0  # a car this close to the end of its last link has finished


@inner
def follow(
    worlds: np.ndarray,
    bodies: np.ndarray,
    cars: np.ndarray,
    paths: np.ndarray,
    ahead: np.ndarray,
    links: np.ndarray,
    poses: np.ndarray,
    following: np.ndarray,
    itineraries: np.ndarray,
    preview: float,
    rear_axle: float,
) -> None:
    """Updates `cars`, `paths` and `ahead` in these worlds. `preview` is how many seconds early steering must turn."""
    horizon = STRIDE * ahead.shape[2]
    for world in worlds:
        for slot in range(cars.shape[1]):
            car = cars[world, slot]
            body = bodies[world, slot]
            path = paths[world, slot]
            if not car.active or body.kind == 0:
                continue
            left = _plan(cars[world], slot, path, links, following, itineraries, horizon)
            before = car.s
            for _ in range(2):
                index, beyond = _pose_at(path, car.links, links, car.s)
                pose = poses[index]
                cos = pose.cos
                sin = pose.sin
                along = (body.x - pose.x) * cos + (body.y - pose.y) * sin
                car.s += min(max(along - beyond, -3.0), 3.0)
            car.moved = car.s - before
            car.speed = body.vx * cos + body.vy * sin
            car.lateral = (body.y - pose.y) * cos - (body.x - pose.x) * sin
            car.heading = (body.yaw - pose.yaw - along * pose.curvature + math.pi) % (2 * math.pi) - math.pi
            car.finished = left < DEAD_END
            while car.links > 1 and car.s > links[path[0]].length + TAIL:
                car.s -= links[path[0]].length
                car.links, car.claimed = car.links - 1, max(car.claimed - 1, 0)
                for i in range(car.links):
                    path[i] = path[i + 1]
            car.bend_behind = poses[_pose_at(path, car.links, links, car.s - rear_axle)[0]].curvature
            car.bend_soon = poses[
                _pose_at(path, car.links, links, car.s + car.speed * preview - rear_axle)[0]
            ].curvature

            i = 0
            s = car.s
            slowest = np.inf
            link = links[path[0]]
            per_metre = 1 / link.spacing
            for k in range(ahead.shape[2]):
                while i < car.links and s > link.length:
                    s, i, link = s - link.length, i + 1, links[path[min(i + 1, car.links - 1)]]
                    per_metre = 1 / link.spacing
                point = ahead[world, slot, k]
                if i == car.links:
                    point.pose = -1
                    break
                point.pose = index = link.first + int(max(s, 0.0) * per_metre + 0.5)
                point.distance = k * STRIDE + poses[index].s - s
                bend = abs(poses[index].curvature)
                if bend > 1e-5:
                    slowest = min(
                        slowest, SIDEWAYS / bend + car.braking * max(k - 1, 0) * STRIDE
                    )  # at half its braking
                s += STRIDE
            car.bend_limit = math.sqrt(slowest)


@inner
def _plan(
    cars: np.ndarray,
    slot: int,
    path: np.ndarray,
    links: np.ndarray,
    following: np.ndarray,
    itineraries: np.ndarray,
    horizon: float,
) -> float:
    """Lengthens the path to the horizon. Returns the metres left before a dead end, or else infinity."""
    car = cars[slot]
    left = -car.s
    for i in range(car.links):
        left += links[path[i]].length
    while left < horizon + 2 * TAIL and car.links < len(path):
        last = links[path[car.links - 1]]
        if car.script >= 0 and itineraries[car.script] >= 0:
            path[car.links] = itineraries[car.script]
            car.script += 1
        elif last.next_end > last.next_first:
            car.script, car.luck = -1, car.luck * 48271 % 2147483647
            path[car.links] = following[last.next_first + car.luck % (last.next_end - last.next_first)]
        else:
            return left
        left += links[path[car.links]].length
        car.links += 1
    return np.inf


@inner
def _pose_at(path: np.ndarray, count: int, links: np.ndarray, s: float) -> tuple[int, float]:
    """The pose nearest to `s` metres along a path, and how far beyond it that is."""
    i = 0
    while i < count - 1 and s > links[path[i]].length:
        s -= links[path[i]].length
        i += 1
    link = links[path[i]]
    steps = min(int(max(s, 0.0) / link.spacing + 0.5), link.last - link.first)
    return link.first + steps, s - steps * link.spacing
