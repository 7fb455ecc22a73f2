"""Walkers follow the sidewalks, and now and then cross the road when the cars on it could stop."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner, kernel

WALKER = np.dtype(
    [
        ("walking_speed", "f8"),
        ("offset_fraction", "f8"),  # how much of a node's `max_offset` it keeps to the right
        ("stalled_time", "f8"),  # the seconds for which it has not moved
        ("previous_node", "i8"),
        ("target_node", "i8"),
        ("mode", "i8"),
        ("rng_state", "i8"),
    ]
)
"""Checkpoints store this layout: see `stored`."""

ON_SIDEWALK, WAITING_TO_CROSS, CROSSING = range(3)  # a WALKER's `mode`

ARRIVAL_DISTANCE = 0.5
STALLED_SPEED = 0.2
MAX_STALLED_SECONDS = 6.0  # after which a walker gives up and turns round

# What a walker who wants to cross expects of a car.
CAR_REACTION_SECONDS = 1.0
CAR_DECELERATION = 3.0
CAR_STOPPING_MARGIN = 1.5  # m
CURVE_ALLOWANCE = 0.3  # how far the road may curve aside, for each metre that the car is away

# How a walker who is crossing avoids walking into a car.
MIN_CLEARANCE = 0.5  # m
CAR_PREDICTION_SECONDS = 0.6
NEARBY_DISTANCE = 15.0

LEVEL_GAP = 3.0  # a car this much higher or lower is on another level, m

# The MINSTD random number generator.
_RNG_MULTIPLIER = 48271
_RNG_MODULUS = 2**31 - 1


class WalkParameters(NamedTuple):
    first_slot: int  # of the walkers
    crossing_probability: float  # that a walker wants to cross, at each node
    dt: float
    vehicle_kind: int


@kernel
def walk(
    bodies: np.ndarray,
    walkers: np.ndarray,
    nodes: np.ndarray,
    controls: np.ndarray,
    crossing: np.ndarray,
    parameters: WalkParameters,
) -> None:
    """Writes each walker's speed and heading into `controls`, and marks in `crossing` those who cross a road."""
    vehicle_slots = np.empty(bodies.shape[1], np.int64)
    for world in range(len(bodies)):
        num_vehicles = 0
        for slot in range(bodies.shape[1]):
            if bodies[world, slot].kind == parameters.vehicle_kind:
                vehicle_slots[num_vehicles] = slot
                num_vehicles += 1
        vehicles = vehicle_slots[:num_vehicles]
        _walk_world(bodies[world], vehicles, walkers[world], nodes, controls[world], crossing[world], parameters)


@inner
def _walk_world(
    bodies: np.ndarray,
    vehicles: np.ndarray,
    walkers: np.ndarray,
    nodes: np.ndarray,
    controls: np.ndarray,
    crossing: np.ndarray,
    parameters: WalkParameters,
) -> None:
    first_slot, crossing_probability, dt, _ = parameters
    for i in range(len(walkers)):
        slot = first_slot + i
        walker = walkers[i]
        body = bodies[slot]
        if body.kind == 0:
            crossing[slot] = False
            continue
        _update_target(walker, body, nodes, crossing_probability, dt)
        dx, dy = _to_target(walker, body, nodes)
        distance = math.hypot(dx, dy) + 1e-9
        if walker.mode == WAITING_TO_CROSS and _is_safe_to_cross(bodies, vehicles, body, dx, dy):
            walker.mode = CROSSING
            walker.stalled_time = 0.0

        must_wait = walker.mode == WAITING_TO_CROSS
        if walker.mode == CROSSING:
            ahead_x = body.x + MIN_CLEARANCE * dx / distance
            ahead_y = body.y + MIN_CLEARANCE * dy / distance
            must_wait = _is_blocked(bodies, vehicles, ahead_x, ahead_y, body.z)
        speed = 0.0 if must_wait else walker.walking_speed
        controls[slot, 0] = min(speed, distance / dt)
        controls[slot, 1] = math.atan2(dy, dx)
        crossing[slot] = walker.mode == CROSSING


@inner
def _update_target(
    walker: np.record, body: np.record, nodes: np.ndarray, crossing_probability: float, dt: float
) -> None:
    """Turns a stalled walker round, and sends one who has arrived on to another node."""
    if math.hypot(body.vx, body.vy) < STALLED_SPEED:
        walker.stalled_time += dt
    else:
        walker.stalled_time = 0.0

    if walker.stalled_time > MAX_STALLED_SECONDS:
        walker.stalled_time = 0.0
        if walker.mode == WAITING_TO_CROSS:
            walker.mode = ON_SIDEWALK
            walker.target_node = walker.previous_node
        else:
            walker.previous_node, walker.target_node = walker.target_node, walker.previous_node
        return
    dx, dy = _to_target(walker, body, nodes)
    if math.hypot(dx, dy) < ARRIVAL_DISTANCE:
        _choose_next_node(walker, nodes[walker.target_node], crossing_probability)


@inner
def _choose_next_node(walker: np.record, node: np.record, crossing_probability: float) -> None:
    """Crosses at `node` or walks on. A walker who came from neither neighbour takes either, and turns at a dead end."""
    walker.rng_state = walker.rng_state * _RNG_MULTIPLIER % _RNG_MODULUS
    wants_to_cross = walker.rng_state < crossing_probability * _RNG_MODULUS
    if walker.mode == ON_SIDEWALK and node.across >= 0 and wants_to_cross:
        walker.mode = WAITING_TO_CROSS
        next_node = node.across
    else:
        walker.mode = ON_SIDEWALK
        if walker.previous_node == node.neighbour_b:
            prefers_a = True
        elif walker.previous_node == node.neighbour_a:
            prefers_a = False
        else:
            prefers_a = walker.rng_state % 2 == 0
        takes_a = (prefers_a and node.neighbour_a >= 0) or node.neighbour_b < 0
        next_node = node.neighbour_a if takes_a else node.neighbour_b
    walker.previous_node = walker.target_node
    if next_node >= 0:
        walker.target_node = next_node


@inner
def _to_target(walker: np.record, body: np.record, nodes: np.ndarray) -> tuple[float, float]:
    """The vector from a walker to the point that it aims for, to the right of its target node."""
    target = nodes[walker.target_node]
    dx = target.x - nodes[walker.previous_node].x
    dy = target.y - nodes[walker.previous_node].y
    shift = walker.offset_fraction * target.max_offset / (math.hypot(dx, dy) + 1e-9)
    return target.x - shift * dy - body.x, target.y + shift * dx - body.y


@inner
def _is_safe_to_cross(bodies: np.ndarray, vehicles: np.ndarray, body: np.record, dx: float, dy: float) -> bool:
    """Whether every car could stop before the line that runs (dx, dy) from this body, and none stands on it."""
    length = math.hypot(dx, dy) + 1e-9
    for slot in vehicles:
        car = bodies[slot]
        along = ((car.x - body.x) * dx + (car.y - body.y) * dy) / length
        across = ((car.y - body.y) * dx - (car.x - body.x) * dy) / length
        closing_speed = max(-(car.vy * dx - car.vx * dy) / length * math.copysign(1.0, across), 0.0)
        braking_distance = closing_speed * closing_speed / (2 * CAR_DECELERATION)
        needed = car.half_length + CAR_STOPPING_MARGIN + closing_speed * CAR_REACTION_SECONDS + braking_distance
        allowance = CURVE_ALLOWANCE * abs(across)
        if abs(across) < needed and -allowance < along < length + allowance and abs(car.z - body.z) < LEVEL_GAP:
            return False
    return True


@inner
def _is_blocked(bodies: np.ndarray, vehicles: np.ndarray, x: float, y: float, z: float) -> bool:
    """Whether a car is at (x, y), or is about to be."""
    for slot in vehicles:
        car = bodies[slot]
        dx = x - car.x
        dy = y - car.y
        if abs(dx) < NEARBY_DISTANCE and abs(dy) < NEARBY_DISTANCE and abs(car.z - z) < LEVEL_GAP:
            cos = math.cos(car.yaw)
            sin = math.sin(car.yaw)
            along = dx * cos + dy * sin
            across = abs(dy * cos - dx * sin)
            rear = -car.half_length - MIN_CLEARANCE
            front = car.half_length + MIN_CLEARANCE + CAR_PREDICTION_SECONDS * math.hypot(car.vx, car.vy)
            if rear < along < front and across < car.half_width + MIN_CLEARANCE:
                return True
    return False
