"""Collisions between the bodies of a lite server: boxes exchange momentum where they overlap, and do not spin.

A car keeps some speed through a crash, as in Unreal. That matters to the Leaderboard, which excuses a collision if the
car is at rest when the event arrives. A body without physics, an open door and a large prop do not give way.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner, kernel
from carla_rl.server.physics.bodies import PROP_KINDS, Bodies, Collision
from carla_rl.sim.contact import CAR_HEIGHT
from carla_rl.sim.scene import BodyKind

RESTITUTION = 0.3  # these two are Unreal Engine's defaults
BOUNCE_SPEED = 2.0  # m/s; a slower impact has no rebound
SEPARATION_SPEED = 1.0  # m/s, at which two bodies with physics that overlap at rest are moved apart
CLEARANCE = 0.001  # m, between bodies that have been moved apart
LIGHT_MASS = 200.0  # kg; a lighter body, such as a bicycle or a cone, is knocked over
LETHAL_SPEED = 0.1  # m/s; a slower car only blocks a walker


class _Contact(NamedTuple):
    car: int  # a slot
    other: int
    normal: complex  # the unit vector from the car to the other, as x + iy
    depth: float
    is_door: bool  # whether it is the other's open door that the car touches


def resolve(bodies: Bodies, dt: float) -> list[Collision]:
    """After the bodies have moved. A collision between two is listed once for each."""
    has_physics = bodies.states["simulate_physics"]
    collisions: dict[tuple[int, int], Collision] = {}
    for contact in _contacts(bodies):
        car, other, *_ = contact
        if _has_knocked_over(bodies, car, other) or _has_knocked_over(bodies, other, car):
            continue
        speed = abs(_velocity(bodies, car) - _velocity(bodies, other))
        if speed == 0 and (contact.is_door or not has_physics[car] or not has_physics[other]):
            continue
        collisions[car, other] = Collision(car, other, speed)
        collisions[other, car] = Collision(other, car, speed)
        if bodies.boxes["kind"][other] == BodyKind.WALKER.value:
            _hit_walker(bodies, contact)
        else:
            _hit_solid(bodies, contact, dt)
    return list(collisions.values())


def _contacts(bodies: Bodies) -> list[_Contact]:
    states = bodies.states
    boxes = bodies.visible_boxes() if bodies.open_doors else bodies.boxes
    owners = np.arange(len(boxes))
    owners[len(states) :] = [slot for slot, _ in sorted(bodies.open_doors)]
    kinds = bodies.boxes["kind"]
    is_solid = (kinds != BodyKind.NONE.value) & (kinds != BodyKind.DEBRIS.value)
    is_solid &= (states["invincible"] | states["dead"]) == 0
    overlaps = _overlaps(
        boxes, owners, is_solid, kinds == BodyKind.VEHICLE.value, states["simulate_physics"] > 0, CAR_HEIGHT
    )
    return [
        _Contact(int(car), int(owners[int(box)]), complex(x, y), depth, is_door=box >= len(states))
        for car, box, x, y, depth in overlaps.tolist()
    ]


def _has_knocked_over(bodies: Bodies, slot: int, other_slot: int) -> bool:
    return bool(bodies.states["knocked_over_by"][other_slot] == bodies.states["actor_id"][slot])


def _velocity(bodies: Bodies, slot: int) -> complex:
    return complex(bodies.boxes["vx"][slot], bodies.boxes["vy"][slot])


def _hit_walker(bodies: Bodies, contact: _Contact) -> None:
    if abs(_velocity(bodies, contact.car)) >= LETHAL_SPEED:
        bodies.kill(contact.other)
    elif bodies.states["simulate_physics"][contact.other]:
        _shift(bodies, contact.other, (contact.depth + CLEARANCE) * contact.normal)


def _hit_solid(bodies: Bodies, contact: _Contact, dt: float) -> None:
    car, other, normal, depth, is_door = contact
    car_yield = _inverse_mass(bodies, car)
    other_yield = 0.0 if is_door else _inverse_mass(bodies, other)
    total_yield = car_yield + other_yield
    if total_yield == 0:
        return
    relative_velocity = _velocity(bodies, car) - _velocity(bodies, other)
    closing_speed = (relative_velocity * normal.conjugate()).real
    if closing_speed > 0:
        restitution = RESTITUTION if closing_speed > BOUNCE_SPEED else 0.0
        impulse = (1 + restitution) * closing_speed / total_yield * normal
        _accelerate(bodies, car, -car_yield * impulse)
        _accelerate(bodies, other, other_yield * impulse)
        if max(car_yield, other_yield) > 1 / LIGHT_MASS > min(car_yield, other_yield):
            light, heavy = (car, other) if car_yield > other_yield else (other, car)
            bodies.knock_over(light, by_slot=heavy)
            return
    separation_speed = SEPARATION_SPEED if car_yield and other_yield else 0.0
    distance = min(depth, (abs(relative_velocity) + separation_speed) * dt) + CLEARANCE
    _shift(bodies, car, -car_yield / total_yield * distance * normal)
    _shift(bodies, other, other_yield / total_yield * distance * normal)


def _inverse_mass(bodies: Bodies, slot: int) -> float:
    state = bodies.states[slot]
    is_large_prop = int(state["model_kind"]) in PROP_KINDS and state["mass"] >= LIGHT_MASS
    return 0.0 if is_large_prop or not state["simulate_physics"] else 1 / float(state["mass"])


def _accelerate(bodies: Bodies, slot: int, change: complex) -> None:
    if change:
        velocity = _velocity(bodies, slot) + change
        bodies.set_planar_velocity(slot, velocity.real, velocity.imag)


def _shift(bodies: Bodies, slot: int, displacement: complex) -> None:
    bodies.boxes["x"][slot] += displacement.real
    bodies.boxes["y"][slot] += displacement.imag


@kernel
def _overlaps(
    boxes: np.ndarray,
    owners: np.ndarray,
    is_solid: np.ndarray,
    is_car: np.ndarray,
    has_physics: np.ndarray,
    max_height_gap: float,
) -> np.ndarray:
    """(contacts, 5): a car's slot, the index of a box that it overlaps, the normal's x and y, and the depth.

    `owners` has each box's slot, and the three masks are by slot. One of each pair has physics.
    """
    found = np.empty((0, 5))
    for slot in range(len(is_car)):
        if not (is_car[slot] and is_solid[slot]):
            continue
        car = boxes[slot]
        for index, owner in enumerate(owners):
            is_listed = index < slot and is_car[index]  # under the other car
            if owner == slot or is_listed or not is_solid[owner] or not (has_physics[slot] or has_physics[owner]):
                continue
            box = boxes[index]
            reach = car.half_length + car.half_width + box.half_length + box.half_width
            if abs(car.x - box.x) < reach and abs(car.y - box.y) < reach and abs(car.z - box.z) < max_height_gap:
                x, y, depth = _penetration(car, box)
                if depth > 0:
                    found = np.concatenate((found, np.array([[float(slot), float(index), x, y, depth]])))
    return found


@inner
def _penetration(a: np.record, b: np.record) -> tuple[float, float, float]:
    """The direction of b's shortest way out of a, and its length, which is negative if they are apart."""
    least = (0.0, 0.0, math.inf)
    for axis in (a.yaw, a.yaw + math.pi / 2, b.yaw, b.yaw + math.pi / 2):
        offset = (b.x - a.x) * math.cos(axis) + (b.y - a.y) * math.sin(axis)
        depth = _half_span(a, axis) + _half_span(b, axis) - abs(offset)
        if depth < least[2]:
            sign = math.copysign(1.0, offset)
            least = (sign * math.cos(axis), sign * math.sin(axis), depth)
    return least


@inner
def _half_span(box: np.record, axis: float) -> float:
    return box.half_length * abs(math.cos(box.yaw - axis)) + box.half_width * abs(math.sin(box.yaw - axis))
