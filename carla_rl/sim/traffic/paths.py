"""Tracks each car along a path of links: locates it, extends the path, and lists the waypoints ahead of it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner

LOOKAHEAD_SPACING = 2.0  # metres; less than a car's length, so that its boxes at successive points overlap
TRAILING_DISTANCE = 4.0  # a link stays in the path until the car is this far past it
LATERAL_ACCELERATION = 2.5  # m/s² that traffic allows itself in curves
DEAD_END_DISTANCE = 4.0  # a car this close to the end of its last link has finished
MAX_CORRECTION = 3.0  # the most that one projection moves a car along its path, m
MIN_CURVATURE = 1e-5  # below this, per metre, the road counts as straight
SPEED_MARGIN = 0.01  # m/s; covers rounding

# The MINSTD random number generator.
_RNG_MULTIPLIER = 48271
_RNG_MODULUS = 2**31 - 1


class PathTables(NamedTuple):
    """The arrays of a `RoadNetwork` that paths run over, and the links of every route, each route followed by -1."""

    links: np.ndarray
    waypoints: np.ndarray
    successors: np.ndarray
    itineraries: np.ndarray


@inner
def track(
    worlds: np.ndarray,
    bodies: np.ndarray,
    cars: np.ndarray,
    paths: np.ndarray,
    lookahead: np.ndarray,
    network: PathTables,
    preview_seconds: float,
    rear_axle: float,
) -> None:
    """Updates `cars`, `paths` and `lookahead`, each indexed by world and slot, in these worlds.

    Steering must turn `preview_seconds` early. The rear axle is `rear_axle` metres behind a car's centre.
    """
    links = network.links
    waypoints = network.waypoints
    horizon = LOOKAHEAD_SPACING * lookahead.shape[2]
    for world in worlds:
        for slot in range(cars.shape[1]):
            car = cars[world, slot]
            body = bodies[world, slot]
            path = paths[world, slot]
            if not car.active or body.kind == 0:
                continue
            to_dead_end = _extend_path(car, path, links, network.successors, network.itineraries, horizon)
            car.finished = to_dead_end < DEAD_END_DISTANCE
            _locate(car, body, path, links, waypoints)
            _drop_passed_links(car, path, links)

            rear, _ = _nearest_waypoint(path, car.link_count, links, car.s - rear_axle)
            preview, _ = _nearest_waypoint(path, car.link_count, links, car.s + car.speed * preview_seconds - rear_axle)
            car.rear_curvature = waypoints[rear].curvature
            car.preview_curvature = waypoints[preview].curvature
            car.curve_speed = _look_ahead(car, path, links, waypoints, lookahead[world, slot])


@inner
def _extend_path(
    car: np.record, path: np.ndarray, links: np.ndarray, successors: np.ndarray, itineraries: np.ndarray, horizon: float
) -> float:
    """Extends the path to the horizon. Returns the metres left before a dead end, or else infinity."""
    remaining = -car.s
    for i in range(car.link_count):
        remaining += links[path[i]].length
    while remaining < horizon + 2 * TRAILING_DISTANCE and car.link_count < len(path):
        last = links[path[car.link_count - 1]]
        num_successors = last.successor_end - last.successor_first
        if car.itinerary_index >= 0 and itineraries[car.itinerary_index] >= 0:
            path[car.link_count] = itineraries[car.itinerary_index]
            car.itinerary_index += 1
        elif num_successors > 0:
            car.itinerary_index = -1
            car.rng_state = car.rng_state * _RNG_MULTIPLIER % _RNG_MODULUS
            path[car.link_count] = successors[last.successor_first + car.rng_state % num_successors]
        else:
            return remaining
        remaining += links[path[car.link_count]].length
        car.link_count += 1
    return np.inf


@inner
def _locate(car: np.record, body: np.record, path: np.ndarray, links: np.ndarray, waypoints: np.ndarray) -> None:
    """Projects the body onto the path, and sets the car's `s`, speed and errors."""
    previous_s = car.s
    for _ in range(2):  # the second projection starts from the waypoint that the first one found
        index, past_waypoint = _nearest_waypoint(path, car.link_count, links, car.s)
        waypoint = waypoints[index]
        dx = body.x - waypoint.x
        dy = body.y - waypoint.y
        along = dx * waypoint.cos + dy * waypoint.sin
        car.s += min(max(along - past_waypoint, -MAX_CORRECTION), MAX_CORRECTION)
    car.step_distance = car.s - previous_s
    car.speed = body.vx * waypoint.cos + body.vy * waypoint.sin
    car.lateral_error = dy * waypoint.cos - dx * waypoint.sin
    heading_error = body.yaw - waypoint.yaw - along * waypoint.curvature
    car.heading_error = (heading_error + math.pi) % (2 * math.pi) - math.pi


@inner
def _drop_passed_links(car: np.record, path: np.ndarray, links: np.ndarray) -> None:
    while car.link_count > 1 and car.s > links[path[0]].length + TRAILING_DISTANCE:
        car.s -= links[path[0]].length
        car.link_count -= 1
        car.reserved_links = max(car.reserved_links - 1, 0)
        for i in range(car.link_count):
            path[i] = path[i + 1]


@inner
def _look_ahead(
    car: np.record, path: np.ndarray, links: np.ndarray, waypoints: np.ndarray, points: np.ndarray
) -> float:
    """Fills in the car's lookahead points. Returns the speed from which it can slow for every curve among them.

    Curves that it can take at over its desired speed may be left out.
    """
    link_count = car.link_count
    deceleration = car.deceleration
    s = car.s
    path_index = 0
    link = links[path[0]]
    waypoints_per_metre = 1 / link.spacing
    top_speed_squared = (car.desired_speed + SPEED_MARGIN) ** 2
    speed_squared = np.inf
    for k in range(len(points)):
        while path_index < link_count and s > link.length:
            s -= link.length
            path_index += 1
            link = links[path[min(path_index, link_count - 1)]]
            waypoints_per_metre = 1 / link.spacing
        point = points[k]
        if path_index == link_count:
            point.waypoint = -1
            break
        # Waypoints are read only in tight curves: in a large town, each read means waiting for memory.
        steps = int(max(s, 0.0) * waypoints_per_metre + 0.5)
        point.waypoint = link.first_waypoint + steps
        waypoint_s = link.length if point.waypoint == link.last_waypoint else steps * link.spacing
        point.distance = k * LOOKAHEAD_SPACING + waypoint_s - s
        lost_by_braking = deceleration * max(k - 1, 0) * LOOKAHEAD_SPACING  # at half its deceleration
        if LATERAL_ACCELERATION * link.min_radius + lost_by_braking < top_speed_squared:
            curvature = abs(waypoints[point.waypoint].curvature)
            if curvature > MIN_CURVATURE:
                speed_squared = min(speed_squared, LATERAL_ACCELERATION / curvature + lost_by_braking)
        s += LOOKAHEAD_SPACING
    return math.sqrt(speed_squared)


@inner
def _nearest_waypoint(path: np.ndarray, link_count: int, links: np.ndarray, s: float) -> tuple[int, float]:
    """The waypoint nearest to `s` metres along a path, and how far past that waypoint `s` is."""
    i = 0
    while i < link_count - 1 and s > links[path[i]].length:
        s -= links[path[i]].length
        i += 1
    link = links[path[i]]
    steps = min(int(max(s, 0.0) / link.spacing + 0.5), link.last_waypoint - link.first_waypoint)
    return link.first_waypoint + steps, s - steps * link.spacing
