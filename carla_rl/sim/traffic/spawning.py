"""Finds free places for cars to start from."""

from __future__ import annotations

import numpy as np

from carla_rl.jit import kernel

TRIES = 40  # for each car
APART_ALONG, APART_ACROSS = 9.0, 2.7  # between the centres of two cars


@kernel
def scatter(
    slots: np.ndarray,
    bodies: np.ndarray,
    cars: np.ndarray,
    paths: np.ndarray,
    links: np.ndarray,
    poses: np.ndarray,
    preceding: np.ndarray,
    spots: np.ndarray,
    targets: np.ndarray,
    reach: float,
    ego_distance: float,
) -> np.ndarray:
    """Gives these slots of one world a path and an `s`, and returns the pose of each, or -1 if it found no place.

    Without `targets`, a car takes any of the `spots`. Otherwise it starts within `reach` of one of those links, on its
    way there.
    """
    found = np.full(len(slots), -1)
    way = np.empty(paths.shape[1] // 2, np.int32)
    taken = np.empty((len(bodies), 3))
    count = 0
    for body in bodies:
        if body.kind != 0:
            taken[count, 0] = body.x
            taken[count, 1] = body.y
            taken[count, 2] = body.z
            count = count + 1
    for n, slot in enumerate(slots):
        car = cars[slot]
        for _ in range(TRIES if len(spots) else 0):
            car.luck = car.luck * 48271 % 2147483647
            length = 1
            if len(targets):
                way[0] = targets[car.luck % len(targets)]
                car.luck = car.luck * 48271 % 2147483647
                s = -reach * car.luck / 2147483647
                while s < 0 and length < len(way):
                    link = links[way[length - 1]]
                    car.luck = car.luck * 48271 % 2147483647
                    if link.previous_end == link.previous_first:
                        break
                    way[length] = preceding[link.previous_first + car.luck % (link.previous_end - link.previous_first)]
                    s = s + links[way[length]].length
                    length = length + 1
                link = links[way[length - 1]]
                index = link.first + int(max(s, 0.0) / link.spacing)
            else:
                index = spots[car.luck % len(spots)]
                way[0] = poses[index].link
            pose = poses[index]
            free = pose.spot and (pose.x - bodies[0].x) ** 2 + (pose.y - bodies[0].y) ** 2 >= ego_distance**2
            for other in range(count):
                dx = taken[other, 0] - pose.x
                dy = taken[other, 1] - pose.y
                along = abs(dx * pose.cos + dy * pose.sin)
                across = abs(dy * pose.cos - dx * pose.sin)
                bent = along * along * abs(pose.curvature)
                if along < APART_ALONG and across < APART_ACROSS + bent and abs(taken[other, 2] - pose.z) < 3:
                    free = False
            if free:
                found[n] = index
                car.s = pose.s
                car.links = length
                paths[slot, :length] = way[:length][::-1]
                taken[count, 0] = pose.x
                taken[count, 1] = pose.y
                taken[count, 2] = pose.z
                count = count + 1
                break
    return found


@kernel
def nearest_s(links: np.ndarray, poses: np.ndarray, link: int, x: float, y: float, z: float, yaw: float) -> float:
    """How far into a link a car at this pose is."""
    best = np.inf
    found = 0.0
    for index in range(links[link].first, links[link].last + 1):
        pose = poses[index]
        off = (pose.x - x) ** 2 + (pose.y - y) ** 2 + (pose.z - z) ** 2
        if off < best and np.cos(pose.yaw - yaw) > -0.1:
            best = off
            found = pose.s
    return found
