"""Keeps actors on a server where the scripted bodies are. They have no physics, and move by teleport."""

from __future__ import annotations

import collections
import math
import warnings
from typing import Any

import carla
import numpy as np

from carla_rl.sim import contact
from carla_rl.sim.carla.connection import ROLE_NAME, Connection
from carla_rl.sim.models import MODELS, Model, open_door_of
from carla_rl.sim.scene import BODY, POSE, BodyKind, ScriptedBodies

# A spawn is refused if it touches anything, and a teleport never is. So each slot spawns at its own height, m.
SPAWN_HEIGHT = 300.0
SPAWN_SPACING = 6.0
DOOR_REACH = 2.0  # m; a door belongs to a car whose own would open within this distance of it
DOOR_GAP = 1.5  # m; a car that hits a door may be stopped this far before it: a tick's travel
REMEMBERED_DEBRIS = 256  # actors, since an event can arrive after its debris is gone

_CARS = (BodyKind.VEHICLE, BodyKind.EMERGENCY)
_DOORS = {-1: carla.VehicleDoor.FL, 1: carla.VehicleDoor.FR}  # by side
_FLASHING = carla.VehicleLightState(carla.VehicleLightState.Special1 | carla.VehicleLightState.Special2)
_LAST_RESORTS = {BodyKind.VEHICLE: "vehicle.*", BodyKind.EMERGENCY: "vehicle.*", BodyKind.WALKER: "walker.*"}

command = carla.command

Offset = tuple[float, float, float]
"""From an actor's origin to the middle of its underside: ahead, right and up."""


class ScriptedActorWarning(UserWarning):
    """A scripted body is in the scene and can be hit, but the server does not show it as it is."""


class ScriptedActors:
    """The actor in each scripted slot. Like `Actors`, it keeps ids rather than client objects.

    A walker stays invincible, since a dead one could not go on. `warned` holds the warnings that were already given.
    """

    def __init__(self, connection: Connection, num_slots: int, warned: set[str]) -> None:
        self._connection = connection
        self._warned = warned
        self._library = connection.world.get_blueprint_library()
        self._blueprints: dict[int, Any] = {}  # by model; None if the server has nothing like it
        self._offsets: dict[int, Offset] = {}  # by model
        self._ids = np.zeros(num_slots, np.int64)  # 0 for a slot with no actor
        self._models = np.zeros(num_slots, np.int16)
        self._serials = np.zeros(num_slots, np.int32)
        self._sent = np.zeros(num_slots, BODY)
        self._open_doors: dict[tuple[int, int], int] = {}  # their slots, by the car's id and the side
        self.debris_ids: collections.deque[int] = collections.deque(maxlen=REMEMBERED_DEBRIS)

    @property
    def ids(self) -> list[int]:
        return self._ids[self._ids != 0].tolist()

    def update(self, scripted: ScriptedBodies, seconds_early: float = 0.0) -> None:
        """Destroys, spawns and moves actors, so that the next tick shows the first world of `scripted`.

        For a tick that ends `seconds_early`, they are set back by their velocities. If they waited for the step's
        last tick, the ego could hit a car where it no longer is.
        """
        bodies, models, serials = (array[0].copy() for array in scripted)
        for field, rate in (("x", "vx"), ("y", "vy"), ("yaw", "yaw_rate")):
            bodies[field] -= bodies[rate] * seconds_early
        wanted = (bodies["kind"] != BodyKind.NONE) & (bodies["kind"] != BodyKind.DOOR)
        outdated = ~wanted | (serials != self._serials) | (models != self._models)
        self._destroy(np.flatnonzero(outdated & (self._ids != 0)).tolist())
        self._models[:] = models
        self._serials[:] = serials
        new_slots = self._spawn(bodies, np.flatnonzero(wanted & (self._ids == 0)).tolist())
        self._move(bodies, new_slots)
        self._move_doors(bodies)

    def drop_lost(self, snapshot: Any) -> None:
        """Forgets the actors that a `carla.WorldSnapshot` lacks, so that the next update spawns them again."""
        self._lose([slot for slot in np.flatnonzero(self._ids).tolist() if not snapshot.has_actor(self._id(slot))])

    def slot_hit(self, actor_id: int, ego: np.void) -> int | None:
        """The slot of the actor that this BODY has hit, if it is one of these. A server reports a door as its car."""
        if not actor_id or actor_id not in self._ids:
            return None
        for (car_id, _), slot in self._open_doors.items():
            bodies = np.array([ego, self._sent[slot]])
            bodies["half_length"][0] += DOOR_GAP
            if car_id == actor_id and contact.first_overlap(bodies[None], 0)[0] >= 0:
                return slot
        return self._ids.tolist().index(actor_id)

    def _id(self, slot: int) -> int:
        return int(self._ids[slot])

    def _name(self, slot: int) -> str:
        return MODELS[self._models[slot]].blueprint

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"the server {self._connection.server} {problem}", ScriptedActorWarning, stacklevel=2)

    def _lose(self, slots: list[int]) -> None:
        for slot in slots:
            self._warn(f"lost a scenario's {self._name(slot)}, which is spawned again. Does another client destroy it?")
        self._destroy(slots)

    def _destroy(self, slots: list[int]) -> None:
        self._connection.apply_batch(optional=[command.DestroyActor(self._id(slot)) for slot in slots])
        for slot in slots:
            self._connection.spawned_ids.discard(self._id(slot))
            self._ids[slot] = 0

    def _spawn(self, bodies: np.ndarray, slots: list[int]) -> list[int]:
        """Spawns these slots' actors high above their bodies, and returns the slots that have one now."""
        commands = {}
        for slot in slots:
            blueprint = self._blueprint(int(self._models[slot]))
            if blueprint is not None:
                x, y, z, *_ = bodies[slot].item()
                above = carla.Location(x, y, z + SPAWN_HEIGHT + SPAWN_SPACING * slot)
                commands[slot] = command.SpawnActor(blueprint, carla.Transform(above))
        actor_ids = self._connection.apply_batch(optional=list(commands.values()))
        for slot, actor_id in zip(commands, actor_ids, strict=True):
            if not actor_id:
                self._warn(
                    f"refused to spawn a scenario's {self._name(slot)}, which is tried again at each step. It can be "
                    "hit meanwhile, but the server's cameras do not show it."
                )
                continue
            self._ids[slot] = actor_id
            self._connection.spawned_ids.add(actor_id)
            if bodies["kind"][slot] == BodyKind.DEBRIS:
                self.debris_ids.append(actor_id)
        return [slot for slot in commands if self._ids[slot]]

    def _move(self, bodies: np.ndarray, new_slots: list[int]) -> None:
        """In one batch, takes the physics from the new actors, and teleports them and those that have moved."""
        has_moved = bodies[list(POSE)] != self._sent[list(POSE)]
        has_moved[new_slots] = True
        commands = []
        for slot in new_slots:
            commands.append((slot, command.SetSimulatePhysics(self._id(slot), False)))
            if bodies["kind"][slot] == BodyKind.EMERGENCY:
                commands.append((slot, command.SetVehicleLightState(self._id(slot), _FLASHING)))
        for slot in np.flatnonzero(has_moved & (self._ids != 0)).tolist():
            transform = transform_of(bodies[slot], self._offset(slot))
            commands.append((slot, command.ApplyTransform(self._id(slot), transform)))
        actor_ids = self._connection.apply_batch(optional=[each for _, each in commands])
        self._sent[:] = bodies
        self._lose(sorted({slot for (slot, _), actor_id in zip(commands, actor_ids, strict=True) if not actor_id}))

    def _offset(self, slot: int) -> Offset:
        """Asks the server once for each model. A walker's origin is at its middle, and some props' are off centre."""
        model = int(self._models[slot])
        if model not in self._offsets:
            actor = self._connection.world.get_actor(self._id(slot))
            if actor is None:  # its teleport will fail
                return 0.0, 0.0, 0.0
            box = actor.bounding_box
            stands_on_origin = actor.type_id.startswith("vehicle.")
            up = 0.0 if stands_on_origin else box.location.z - box.extent.z
            self._offsets[model] = box.location.x, box.location.y, up
        return self._offsets[model]

    def _move_doors(self, bodies: np.ndarray) -> None:
        """No batch command does this."""
        wanted = {}
        for slot in np.flatnonzero(bodies["kind"] == BodyKind.DOOR).tolist():
            car_and_side = self._car_of(bodies[slot], bodies)
            if car_and_side:
                wanted[car_and_side] = slot
        changed = {(car_id, side) for car_id, side in wanted.keys() ^ self._open_doors if car_id in self._ids}
        self._open_doors = wanted
        for car_id, side in sorted(changed):
            car = self._connection.world.get_actor(car_id)
            if car is None:  # it is lost, and its successor's door will be opened
                continue
            if (car_id, side) not in wanted:
                car.close_door(_DOORS[side])
                continue
            if car.attributes.get("has_dynamic_doors", "true").lower() != "true":
                self._warn(f"cannot open the doors of {car.type_id}, so its cameras do not show a scenario's door.")
            car.open_door(_DOORS[side])
        if changed:
            self._connection.world.get_settings()  # the calls above are not waited for, and a tick could overtake them

    def _car_of(self, door: np.void, bodies: np.ndarray) -> tuple[int, int] | None:
        """The id of the car that a door belongs to, and its side."""
        gaps = np.hypot(bodies["x"] - door["x"], bodies["y"] - door["y"]) - bodies["half_length"]
        candidates = []
        for slot in np.flatnonzero(np.isin(bodies["kind"], _CARS) & (gaps < DOOR_REACH)).tolist():
            for side in _DOORS:
                own = open_door_of(bodies[slot], side)
                candidates.append((math.dist(own.item()[:3], door.item()[:3]), slot, side))
        distance, slot, side = min(candidates, default=(math.inf, 0, 0))
        if distance > DOOR_REACH:
            self._warn("cannot show a scenario's door, since no scripted car stands beside it.")
            return None
        return (self._id(slot), side) if self._ids[slot] else None

    def _blueprint(self, number: int) -> Any:
        if number not in self._blueprints:
            model = MODELS[number]
            found = (each for pattern in _patterns_for(model) for each in self._matches(pattern))
            blueprint = next(found, None)
            if blueprint is None:
                self._warn(f"has nothing like {model.blueprint}. It is in the scene, but no camera there shows it.")
            elif blueprint.id != model.blueprint:
                self._warn(f"has no {model.blueprint}, so {blueprint.id} stands in for it, with its own size.")
            if blueprint is not None and blueprint.has_attribute("role_name"):
                blueprint.set_attribute("role_name", ROLE_NAME)
            self._blueprints[number] = blueprint
        return self._blueprints[number]

    def _matches(self, pattern: str) -> list[Any]:
        return sorted(self._library.filter(pattern), key=lambda blueprint: blueprint.id)


def _patterns_for(model: Model) -> list[str]:
    """Blueprint filters, best first: the model's own, those of its kind by how near they are in size, and the rest."""
    alike = [other for other in MODELS if other.kind == model.kind]
    if model.kind == BodyKind.EMERGENCY:
        alike += [other for other in MODELS if other.kind == BodyKind.VEHICLE]
    alike.sort(key=lambda other: (other.kind != model.kind, math.dist(other.extents, model.extents)))
    patterns = [model.blueprint, *(other.blueprint for other in alike)]
    if model.kind in _LAST_RESORTS:
        patterns.append(_LAST_RESORTS[model.kind])
    return patterns


def transform_of(body: np.void, offset: Offset) -> Any:
    """The `carla.Transform` that puts an actor's box where a BODY is."""
    x, y, z, yaw, slope, *_ = body.item()
    ahead, right, up = offset
    x -= ahead * math.cos(yaw) - right * math.sin(yaw)
    y -= ahead * math.sin(yaw) + right * math.cos(yaw)
    z -= up + ahead * slope
    pitch = 0.0 if body["kind"] == BodyKind.WALKER else math.degrees(math.atan(slope))
    return carla.Transform(carla.Location(x, y, z), carla.Rotation(pitch=pitch, yaw=math.degrees(yaw)))
