"""Reads a CARLA world into plain tuples, without changing it. Units are still CARLA's, so angles are in degrees.

The Leaderboard agent loads this file into the evaluator's Python. So it imports only the standard library, and runs in
Python 3.7.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Container

    Vector = tuple[float, float, float]
    Description = tuple[str, str, str, str, str, Vector, Vector]
    """What never changes: the type id, the ATTRIBUTES, and the centre and the extent of the bounding box."""

    ActorState = tuple[Description, float, float, float, float, float, float, float, float]
    """After the description: x, y, z, yaw, pitch, vx, vy and the yaw rate."""

    Reading = tuple[float, dict[int, ActorState], dict[str, int]]
    """One tick: its time in seconds, the actors by id, and the lights' states by OpenDRIVE id."""

RELIST_INTERVAL = 10  # snapshots after which all actors are listed again
RANGE = 200.0  # beyond which neither a policy nor the expert takes notice of anything, m
ATTRIBUTES = ("base_type", "special_type", "mesh_path", "scale")
_SOLID_TYPES = ("vehicle.", "walker.", "static.prop.")


class WorldReader:
    """Follows the vehicles, walkers, props and lights of a `carla.World` that anyone may own.

    It calls the server only to ask about an actor that it has not seen before, or whose box was empty. All else comes
    from the client's copy of the last tick. Like the client, it reports failures as RuntimeError.
    """

    def __init__(self, world: Any) -> None:
        self._world = world
        self._known_ids: set[int] = set()  # of every actor, when they were last listed
        self._descriptions: dict[int, Description] = {}
        self._lights: dict[int, tuple[str, Any]] = {}  # the OpenDRIVE id and the actor of each
        self._snapshots_read = 0

    def read(self, snapshot: Any, vehicle_id: int) -> Reading:
        """The lights, and the actors within RANGE of a vehicle. There are no actors if it is not in the snapshot."""
        vehicle = snapshot.find(vehicle_id)
        actors = {} if vehicle is None else self.actors(snapshot, around=vehicle.get_transform().location)
        lights = {signal_id: int(light.state) for signal_id, light in self._lights.values()}
        return snapshot.timestamp.elapsed_seconds, actors, lights

    def actors(self, snapshot: Any, ignored_ids: Container[int] = (), around: Any = None) -> dict[int, ActorState]:
        """By id, those of a `carla.WorldSnapshot` whose state has no NaN: all, or those within RANGE of a location.

        The server is not asked about `ignored_ids`.
        """
        states = {}
        for actor_id, actor in self._find_all(snapshot, ignored_ids).items():
            transform = actor.get_transform()
            location = transform.location
            if around is not None and location.distance(around) > RANGE:
                continue
            if not any(self._descriptions[actor_id][-1]) and self._snapshots_read % RELIST_INTERVAL == 0:
                self._describe_again(actor_id)
            rotation = transform.rotation
            velocity = actor.get_velocity()
            yaw_rate = actor.get_angular_velocity().z
            values = location.x, location.y, location.z, rotation.yaw, rotation.pitch, velocity.x, velocity.y, yaw_rate
            if math.isfinite(sum(values)):
                states[actor_id] = (self._descriptions[actor_id], *values)
        return states

    def request_relist(self) -> None:
        """Makes the next read list all actors again. Call it after spawning or destroying many."""
        self._snapshots_read = -1

    def _describe_again(self, actor_id: int) -> None:
        """0.9.16 gives an empty box for an actor that is dormant, as a large map's far ones are."""
        for actor in self._world.get_actors([actor_id]):
            self._descriptions[actor_id] = _describe(actor)

    def _find_all(self, snapshot: Any, ignored_ids: Container[int]) -> dict[int, Any]:
        """The `carla.ActorSnapshot` of each solid actor, by id."""
        found = {actor_id: snapshot.find(actor_id) for actor_id in self._descriptions}
        self._snapshots_read += 1
        actors_changed = len(snapshot) != len(self._known_ids) or not all(found.values())
        # That test misses a road user that arrives just as another kind of actor leaves, hence the interval.
        if actors_changed or self._snapshots_read % RELIST_INTERVAL == 0:
            self._list_actors(snapshot, ignored_ids)
            found = {actor_id: snapshot.find(actor_id) for actor_id in self._descriptions}
        return found

    def _list_actors(self, snapshot: Any, ignored_ids: Container[int]) -> None:
        """Updates the known actors. It asks about each only once, since a bounding box costs a round trip."""
        present_ids = {actor.id for actor in snapshot}
        new_ids = [actor_id for actor_id in sorted(present_ids - self._known_ids) if actor_id not in ignored_ids]
        for actor in self._world.get_actors(new_ids) if new_ids else ():
            if actor.type_id.startswith(_SOLID_TYPES):
                self._descriptions[actor.id] = _describe(actor)
            elif actor.type_id.startswith("traffic.traffic_light"):
                self._lights[actor.id] = actor.get_opendrive_id(), actor
        for actor_id in self._known_ids - present_ids:
            self._descriptions.pop(actor_id, None)
            self._lights.pop(actor_id, None)
        self._known_ids = present_ids


def _describe(actor: Any) -> Description:
    attributes = actor.attributes
    base_type, special_type, mesh_path, scale = (attributes.get(name, "") for name in ATTRIBUTES)
    box = actor.bounding_box
    centre = box.location.x, box.location.y, box.location.z
    extent = box.extent.x, box.extent.y, box.extent.z
    return actor.type_id, base_type, special_type, mesh_path, scale, centre, extent
