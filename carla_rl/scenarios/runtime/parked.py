"""Shows the parked cars that are near the ego."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

SHOWN_BEHIND = 30.0  # metres along the route
SHOWN_AHEAD = 120.0

PARKED = np.dtype([(name, "f8") for name in ("s", "x", "y", "z", "yaw")] + [("model", "i8")])
"""Sorted by `s`, their distance along the route. Those past the last have a model of -1."""


class _Slots(NamedTuple):
    bodies: np.ndarray
    models: np.ndarray
    serials: np.ndarray
    actors: np.ndarray  # `source` holds the number of the parked car


@inner
def show(
    worlds: np.ndarray,
    frenets: np.ndarray,
    parked: np.ndarray,
    slot_fields: Fields,
    models: np.ndarray,
    first_slot: int,
    end_slot: int,
) -> None:
    """Each car has the slot of its number, modulo the number of slots, so it keeps one while it is shown."""
    slots = _Slots(*slot_fields)
    for world in worlds:
        s = frenets[world].s
        shown = 0
        for number, car in enumerate(parked[world]):
            if car.model < 0 or car.s > s + SHOWN_AHEAD or shown == end_slot - first_slot:
                break
            slot = first_slot + number % (end_slot - first_slot)
            body = slots.bodies[world, slot]
            is_there = body.kind != 0 and slots.actors[world, slot].source == number
            if car.s < s - SHOWN_BEHIND:
                if is_there:
                    body.kind = 0
                continue
            shown += 1
            if not is_there:
                body.x = car.x
                body.y = car.y
                body.z = car.z
                body.yaw = car.yaw
                body.half_length = models[car.model].half_length
                body.half_width = models[car.model].half_width
                body.kind = models[car.model].kind
                slots.models[world, slot] = car.model
                slots.serials[world, slot] += 1
                slots.actors[world, slot].source = number
