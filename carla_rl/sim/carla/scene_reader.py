"""Reads a CARLA world into a `Scene` without changing it. This is where CARLA's degrees become radians."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from carla_rl.roads.town import Signal, Town
from carla_rl.sim.scene import BODY, BodyKind, Light, Scene

RELIST_INTERVAL = 10  # snapshots after which all actors are listed again
NO_LIGHT = -1
_ROAD_USER_KINDS = {"vehicle": BodyKind.VEHICLE, "walker": BodyKind.WALKER}

BodyValues = tuple[float, ...]  # the fields of one BODY, in order


class _Box(NamedTuple):
    """The part of a road user's BODY that never changes."""

    half_length: float
    half_width: float
    kind: BodyKind
    z_offset: float  # from the actor's origin to its underside


class SceneReader:
    """Fills a scene of one world from a `carla.World` that anyone may own.

    It never ticks, spawns or destroys, and changes no setting or light. It calls the server only to ask about an actor
    that it has not seen before; all else comes from the client's copy of the last tick. Collisions and camera images
    need sensors, so it leaves those parts of the scene alone. In a script that owns the world and has spawned `ego`:

        reader = SceneReader(world, town)
        scene = Scene.empty(town, worlds=1, slots=ActorCounts().slots)
        world.tick()
        reader.read(scene, [ego.id])

    It holds client objects, so drop it together with the client (see `Connection`). Like the client, it reports
    failures as RuntimeError.
    """

    def __init__(self, world: Any, town: Town) -> None:
        self._world = world
        self._town = town
        self._known_ids: set[int] = set()  # of every actor, when they were last listed
        self._boxes: dict[int, _Box] = {}  # of the road users among them, by id
        self._snapshots_read = 0

    @functools.cached_property
    def lights(self) -> LightReader:
        """The world's traffic lights. They are looked up at first use, since a new client knows no actors yet."""
        return LightReader(self._world, self._town)

    def read(self, scene: Scene, actor_ids: Sequence[int]) -> None:
        """Fills the scene's bodies and lights from the last tick. `actor_ids` is as in `read_bodies`."""
        self.read_bodies(scene, self._world.get_snapshot(), actor_ids)
        self.read_lights(scene)

    def read_bodies(
        self, scene: Scene, snapshot: Any, actor_ids: Sequence[int], ignored_ids: Container[int] = ()
    ) -> list[int]:
        """Fills the scene's bodies from a `carla.WorldSnapshot`.

        `actor_ids` has the actor of each of the first slots, with the ego first and 0 for an empty slot. The other
        slots take the other road users, nearest to the ego first, apart from `ignored_ids`. Returns the slots that
        were left empty because their actor is gone or its state has a NaN. For the ego, either is an error.
        """
        find_ego(snapshot, actor_ids[0])
        bodies_by_slot, external = self._read_road_users(snapshot, actor_ids, ignored_ids)
        if 0 not in bodies_by_slot:
            raise RuntimeError("its physics gave NaN")
        ego_position = bodies_by_slot[0][:2]
        external.sort(key=lambda body: math.dist(body[:2], ego_position))

        bodies = scene.bodies[0]
        bodies["kind"] = BodyKind.NONE
        for slot, body in bodies_by_slot.items():
            bodies[slot] = body
        for slot, body in zip(range(len(actor_ids), len(bodies)), external, strict=False):
            bodies[slot] = body
        return [slot for slot, actor_id in enumerate(actor_ids) if actor_id and slot not in bodies_by_slot]

    def read_lights(self, scene: Scene) -> None:
        """Fills the scene's lights from the last tick."""
        scene.lights[0] = self.lights.stop_line_states()

    def external_bodies(self, snapshot: Any, actor_ids: Sequence[int], ignored_ids: Container[int] = ()) -> np.ndarray:
        """The BODY of every road user that is in neither `actor_ids` nor `ignored_ids`. It needs no ego."""
        _, external = self._read_road_users(snapshot, actor_ids, ignored_ids)
        return np.array(external, BODY)

    def request_relist(self) -> None:
        """Makes the next read list all actors again. Call it after spawning or destroying many."""
        self._snapshots_read = -1

    def _read_road_users(
        self, snapshot: Any, actor_ids: Sequence[int], ignored_ids: Container[int]
    ) -> tuple[dict[int, BodyValues], list[BodyValues]]:
        """The bodies of `actor_ids` by slot, and those of the other road users. Leaves out any with a NaN."""
        slots = {actor_id: slot for slot, actor_id in enumerate(actor_ids)}
        bodies_by_slot = {}
        external = []
        for actor_id, state in self._road_user_states(snapshot, ignored_ids).items():
            body = _body_values(state, self._boxes[actor_id])
            if not math.isfinite(sum(body)):
                continue
            if actor_id in slots:
                bodies_by_slot[slots[actor_id]] = body
            elif actor_id not in ignored_ids:
                external.append(body)
        return bodies_by_slot, external

    def _road_user_states(self, snapshot: Any, ignored_ids: Container[int]) -> dict[int, Any]:
        """The `carla.ActorSnapshot` of each road user, by id."""
        states = {actor_id: snapshot.find(actor_id) for actor_id in self._boxes}
        self._snapshots_read += 1
        actors_changed = len(snapshot) != len(self._known_ids) or not all(states.values())
        # That test misses a road user that arrives just as another kind of actor leaves, hence the interval.
        if actors_changed or self._snapshots_read % RELIST_INTERVAL == 0:
            self._list_actors(snapshot, ignored_ids)
            states = {actor_id: snapshot.find(actor_id) for actor_id in self._boxes}
        return states

    def _list_actors(self, snapshot: Any, ignored_ids: Container[int]) -> None:
        """Updates the known actors. It asks about each only once, since a bounding box costs a round trip."""
        present_ids = [state.id for state in snapshot]
        unknown_ids = [actor_id for actor_id in present_ids if actor_id not in self._known_ids]
        new_ids = [actor_id for actor_id in unknown_ids if actor_id not in ignored_ids]
        if new_ids:
            for actor in self._world.get_actors(new_ids):
                kind = kind_of(actor.type_id, default=BodyKind.NONE)
                if kind != BodyKind.NONE:
                    self._boxes[actor.id] = _box_of(actor, kind)
        self._known_ids = set(present_ids)
        self._boxes = {actor_id: self._boxes[actor_id] for actor_id in present_ids if actor_id in self._boxes}


class LightReader:
    """A world's traffic lights, matched to the town's stop lines by their OpenDRIVE ids."""

    def __init__(self, world: Any, town: Town) -> None:
        self.actors: list[Any] = list(world.get_actors().filter("traffic.traffic_light*"))
        indices = {light.get_opendrive_id().encode(): index for index, light in enumerate(self.actors)}
        self.light_of_line = np.full(len(town.stop_lines), NO_LIGHT)  # indices into `actors`
        for line_index, line in enumerate(town.stop_lines):
            if line["kind"] == Signal.LIGHT:
                self.light_of_line[line_index] = indices.get(line["signal"], NO_LIGHT)

    def states(self) -> list[int]:
        """The Light of each of `actors` in the last tick. CARLA's `Unknown` counts as off."""
        return [min(int(light.state), Light.OFF) for light in self.actors]

    def stop_line_states(self) -> np.ndarray:
        """int8 (stop lines,): the Light at each. It is off where the server has no light for the line."""
        states = self.states()
        states.append(Light.OFF)  # the last entry is the one that NO_LIGHT indexes
        return np.array(states, np.int8)[self.light_of_line]


def kind_of(type_id: str, default: BodyKind) -> BodyKind:
    """The BodyKind of a CARLA type id, or `default` if it is not a road user's."""
    category = type_id.partition(".")[0]
    return _ROAD_USER_KINDS.get(category, default)


def find_ego(snapshot: Any, ego_id: int) -> Any:
    """The ego's `carla.ActorSnapshot`. Raises RuntimeError if it is not in the world."""
    state = snapshot.find(ego_id)
    if state is None:
        raise RuntimeError("our car is gone: another client destroyed it or loaded a town")
    return state


def _box_of(actor: Any, kind: BodyKind) -> _Box:
    box = actor.bounding_box
    z_offset = box.location.z - box.extent.z if kind == BodyKind.WALKER else 0.0
    return _Box(box.extent.x, box.extent.y, kind, z_offset)


def _body_values(state: Any, box: _Box) -> BodyValues:
    half_length, half_width, kind, z_offset = box
    transform = state.get_transform()
    location = transform.location
    rotation = transform.rotation
    velocity = state.get_velocity()
    z = location.z + z_offset
    yaw = math.radians(rotation.yaw)
    slope = math.tan(math.radians(rotation.pitch))
    yaw_rate = math.radians(state.get_angular_velocity().z)
    return location.x, location.y, z, yaw, slope, velocity.x, velocity.y, yaw_rate, half_length, half_width, kind
