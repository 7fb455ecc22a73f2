"""Finds free spawn points for cars."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner, kernel

MAX_TRIES = 40  # for each car

# Two cars' centres must be this far apart in at least one direction, m.
MIN_DISTANCE_ALONG = 9.0
MIN_DISTANCE_ACROSS = 2.7
MIN_DISTANCE_VERTICAL = 3.0

MIN_ALIGNMENT = -0.1  # the cosine between a car and a waypoint, at or below which the waypoint faces the other way

# The MINSTD random number generator.
_RNG_MULTIPLIER = 48271
_RNG_MODULUS = 2**31 - 1


class SpawnTables(NamedTuple):
    """The arrays of a `RoadNetwork` that spawning reads."""

    links: np.ndarray
    waypoints: np.ndarray
    predecessors: np.ndarray


class SpawnArea(NamedTuple):
    """Where cars may spawn: within `reach` metres upstream of one of `target_links` and on their way there, or, if
    there are no such links, on any of `spawn_points`."""

    spawn_points: np.ndarray  # indices of waypoints
    target_links: np.ndarray
    reach: float
    min_ego_distance: float


@kernel
def spawn(
    slots: np.ndarray, bodies: np.ndarray, cars: np.ndarray, paths: np.ndarray, network: SpawnTables, area: SpawnArea
) -> np.ndarray:
    """Gives these slots of one world a path and an `s`. Returns each one's waypoint, or -1 if it found none free."""
    chosen = np.full(len(slots), -1)
    if len(area.spawn_points) == 0:
        return chosen
    reversed_path = np.empty(paths.shape[1] // 2, np.int32)
    occupied = np.empty((len(bodies) + len(slots), 3))  # a car that respawns is still among the bodies
    num_occupied = 0
    for body in bodies:
        if body.kind != 0:
            _store_position(occupied, num_occupied, body)
            num_occupied += 1

    ego = bodies[0]
    for i, slot in enumerate(slots):
        car = cars[slot]
        for _ in range(MAX_TRIES):
            if len(area.target_links):
                index, link_count = _draw_upstream(car, network, area, reversed_path)
            else:
                index = area.spawn_points[_next_random(car) % len(area.spawn_points)]
                reversed_path[0] = network.waypoints[index].link
                link_count = 1
            waypoint = network.waypoints[index]
            far_from_ego = (waypoint.x - ego.x) ** 2 + (waypoint.y - ego.y) ** 2 >= area.min_ego_distance**2
            if waypoint.is_spawn_point and far_from_ego and _is_free(waypoint, occupied, num_occupied):
                chosen[i] = index
                car.s = waypoint.s
                car.link_count = link_count
                paths[slot, :link_count] = reversed_path[:link_count][::-1]
                _store_position(occupied, num_occupied, waypoint)
                num_occupied += 1
                break
    return chosen


@inner
def _next_random(car: np.record) -> int:
    car.rng_state = car.rng_state * _RNG_MULTIPLIER % _RNG_MODULUS
    return car.rng_state


@inner
def _store_position(positions: np.ndarray, row: int, source: np.record) -> None:
    positions[row, 0] = source.x
    positions[row, 1] = source.y
    positions[row, 2] = source.z


@inner
def _draw_upstream(car: np.record, network: SpawnTables, area: SpawnArea, reversed_path: np.ndarray) -> tuple[int, int]:
    """Goes a random distance back from a random target link, and writes the links on the way into `reversed_path`.

    Returns the waypoint reached and the number of links.
    """
    links = network.links
    reversed_path[0] = area.target_links[_next_random(car) % len(area.target_links)]
    link_count = 1
    s = -area.reach * _next_random(car) / _RNG_MODULUS
    while s < 0 and link_count < len(reversed_path):
        link = links[reversed_path[link_count - 1]]
        random = _next_random(car)
        num_predecessors = link.predecessor_end - link.predecessor_first
        if num_predecessors == 0:
            break
        reversed_path[link_count] = network.predecessors[link.predecessor_first + random % num_predecessors]
        s += links[reversed_path[link_count]].length
        link_count += 1
    link = links[reversed_path[link_count - 1]]
    return link.first_waypoint + int(max(s, 0.0) / link.spacing), link_count


@inner
def _is_free(waypoint: np.record, occupied: np.ndarray, num_occupied: int) -> bool:
    for other in range(num_occupied):
        dx = occupied[other, 0] - waypoint.x
        dy = occupied[other, 1] - waypoint.y
        along = abs(dx * waypoint.cos + dy * waypoint.sin)
        across = abs(dy * waypoint.cos - dx * waypoint.sin)
        curve_margin = along * along * abs(waypoint.curvature)
        same_level = abs(occupied[other, 2] - waypoint.z) < MIN_DISTANCE_VERTICAL
        if along < MIN_DISTANCE_ALONG and across < MIN_DISTANCE_ACROSS + curve_margin and same_level:
            return False
    return True


@kernel
def nearest_s(links: np.ndarray, waypoints: np.ndarray, link: int, x: float, y: float, z: float, yaw: float) -> float:
    """How many metres into a link a car at this pose is."""
    least_distance_squared = np.inf
    s = 0.0
    for index in range(links[link].first_waypoint, links[link].last_waypoint + 1):
        waypoint = waypoints[index]
        distance_squared = (waypoint.x - x) ** 2 + (waypoint.y - y) ** 2 + (waypoint.z - z) ** 2
        if distance_squared < least_distance_squared and np.cos(waypoint.yaw - yaw) > MIN_ALIGNMENT:
            least_distance_squared = distance_squared
            s = waypoint.s
    return s
