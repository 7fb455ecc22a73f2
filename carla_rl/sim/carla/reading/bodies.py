"""Turns what a `WorldReader` read into a scene's bodies. This is where CARLA's degrees become radians."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from carla_rl.sim.models import MODEL_NUMBERS, MODELS, parked_extents
from carla_rl.sim.scene import BodyKind

if TYPE_CHECKING:
    from carla_rl.sim.carla.reading.world_reader import ActorState, Description

MAX_HEIGHT_GAP = 40.0  # from the ego, m; ScenarioRunner keeps its actors 50 m or more underground until they are due
MAX_SPEED = 60.0  # m/s; an actor that was moved faster has been put somewhere else
FLAT_HEIGHT = 0.2  # a car drives over a prop that is lower, m


class Body(NamedTuple):
    """One BODY."""

    x: float
    y: float
    z: float
    yaw: float
    slope: float
    vx: float
    vy: float
    yaw_rate: float
    half_length: float
    half_width: float
    kind: BodyKind


class _Box(NamedTuple):
    ahead: float  # from the actor's origin to the centre of the underside
    right: float
    up: float
    half_length: float
    half_width: float
    kind: BodyKind


def body_of(state: ActorState) -> Body:
    description, x, y, z, yaw, pitch, vx, vy, yaw_rate = state
    box = _box_of(description)
    yaw = math.radians(yaw)
    x += box.ahead * math.cos(yaw) - box.right * math.sin(yaw)
    y += box.ahead * math.sin(yaw) + box.right * math.cos(yaw)
    slope = math.tan(math.radians(pitch))
    return Body(x, y, z + box.up, yaw, slope, vx, vy, math.radians(yaw_rate), box.half_length, box.half_width, box.kind)


@functools.lru_cache(maxsize=4096)
def _box_of(description: Description) -> _Box:
    type_id, base_type, special_type, mesh_path, scale, centre, extent = description
    extent = _known_prop_extent(type_id, mesh_path, scale) or extent
    if type_id.startswith("walker."):
        return _Box(centre[0], centre[1], centre[2] - extent[2], extent[0], extent[1], BodyKind.WALKER)
    if type_id.startswith("vehicle."):
        kind = BodyKind.BICYCLE if base_type.lower() == "bicycle" else BodyKind.VEHICLE
        if special_type.lower() == "emergency":
            kind = BodyKind.EMERGENCY
    elif "parked" in mesh_path.lower():  # the Leaderboard's parked cars
        kind = BodyKind.VEHICLE
    elif type_id in MODEL_NUMBERS:
        kind = MODELS[MODEL_NUMBERS[type_id]].kind
    else:
        kind = BodyKind.DEBRIS if 2 * extent[2] < FLAT_HEIGHT else BodyKind.STATIC
    return _Box(centre[0], centre[1], 0.0, extent[0], extent[1], kind)


def _known_prop_extent(type_id: str, mesh_path: str, scale: str) -> tuple[float, float, float] | None:
    """Unreal reports a prop's extent turned by the yaw that it was spawned with, so its length and width may swap."""
    if type_id.startswith("static.prop.") and type_id in MODEL_NUMBERS:
        return MODELS[MODEL_NUMBERS[type_id]].extents
    if extents := parked_extents(mesh_path):
        half_length, half_width, half_height = (float(scale or 1) * extent for extent in extents)
        return half_length, half_width, half_height
    return None


class OtherBodies:
    """Shows the actors that are not ours in a scene: the nearest ones, each in one slot for as long as it is shown."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}  # by actor id
        self._last_bodies: Mapping[int, Body] = {}
        self._last_seconds = -math.inf

    def fill(self, slots: np.ndarray, ego: Body, others: Mapping[int, Body], seconds: float) -> None:
        """Overwrites `slots`, an array of BODY. `others` is by actor id, and `seconds` is the time of their tick."""
        shown = [actor_id for actor_id, body in others.items() if abs(body.z - ego.z) < MAX_HEIGHT_GAP]
        shown.sort(key=lambda actor_id: math.dist(others[actor_id][:2], ego[:2]))
        del shown[len(slots) :]
        kept = {actor_id: self._slots[actor_id] for actor_id in shown if actor_id in self._slots}
        free = iter(sorted(set(range(len(slots))).difference(kept.values())))
        self._slots = {actor_id: kept[actor_id] if actor_id in kept else next(free) for actor_id in shown}

        slots["kind"] = BodyKind.NONE
        elapsed = seconds - self._last_seconds
        for actor_id, slot in self._slots.items():
            slots[slot] = _with_velocity(others[actor_id], self._last_bodies.get(actor_id), elapsed)
        self._last_bodies = others
        self._last_seconds = seconds


def _with_velocity(body: Body, last: Body | None, elapsed: float) -> Body:
    """An actor without physics, such as a far car in the Traffic Manager's hybrid mode, moves with no velocity."""
    if body.vx or body.vy or last is None or not 0 < math.dist(body[:3], last[:3]) < MAX_SPEED * elapsed:
        return body
    return body._replace(
        vx=(body.x - last.x) / elapsed,
        vy=(body.y - last.y) / elapsed,
        yaw_rate=math.remainder(body.yaw - last.yaw, math.tau) / elapsed,
    )
