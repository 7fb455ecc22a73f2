"""Reads a CARLA world into a `Scene` without changing it."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from carla_rl.roads.town import Signal, Town
from carla_rl.sim.carla.reading.bodies import Body, OtherBodies, body_of
from carla_rl.sim.carla.reading.world_reader import WorldReader
from carla_rl.sim.scene import BODY, BodyKind, Light, Scene

NO_LIGHT = -1
NO_LINE = -1
_ROAD_USER_KINDS = {"vehicle": BodyKind.VEHICLE, "walker": BodyKind.WALKER}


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
        self._reader = WorldReader(world)
        self._others = OtherBodies()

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
        slots take the nearest other road users and props, apart from `ignored_ids`. Returns the slots that were left
        empty because their actor is gone or its state has a NaN. For the ego, either is an error.
        """
        find_ego(snapshot, actor_ids[0])
        bodies_by_slot, external = self._read_actors(snapshot, actor_ids, ignored_ids)
        if 0 not in bodies_by_slot:
            raise RuntimeError("its physics gave NaN")

        bodies = scene.bodies[0]
        bodies["kind"] = BodyKind.NONE
        for slot, body in bodies_by_slot.items():
            bodies[slot] = body
        if external:
            self._others.fill(bodies[len(actor_ids) :], bodies_by_slot[0], external, snapshot.timestamp.elapsed_seconds)
        return [slot for slot, actor_id in enumerate(actor_ids) if actor_id and slot not in bodies_by_slot]

    def read_lights(self, scene: Scene) -> None:
        """Fills the scene's lights from the last tick."""
        scene.lights[0] = self.lights.by_stop_line(self.lights.states())

    def external_bodies(self, snapshot: Any, actor_ids: Sequence[int], ignored_ids: Container[int] = ()) -> np.ndarray:
        """The BODY of every actor that is in neither `actor_ids` nor `ignored_ids`. It needs no ego."""
        _, external = self._read_actors(snapshot, actor_ids, ignored_ids)
        return np.array([tuple(body) for body in external.values()], BODY)

    def request_relist(self) -> None:
        """Makes the next read list all actors again. Call it after spawning or destroying many."""
        self._reader.request_relist()

    def _read_actors(
        self, snapshot: Any, actor_ids: Sequence[int], ignored_ids: Container[int]
    ) -> tuple[dict[int, Body], dict[int, Body]]:
        """The bodies of `actor_ids` by slot, and those of the other actors by id."""
        slots = {actor_id: slot for slot, actor_id in enumerate(actor_ids)}
        bodies_by_slot = {}
        external = {}
        for actor_id, state in self._reader.actors(snapshot, ignored_ids).items():
            if actor_id in slots:
                bodies_by_slot[slots[actor_id]] = body_of(state)
            elif actor_id not in ignored_ids:
                external[actor_id] = body_of(state)
        return bodies_by_slot, external


class LightMatching:
    """Matches lights to a town's stop lines by their OpenDRIVE ids."""

    def __init__(self, town: Town, opendrive_ids: Sequence[str]) -> None:
        self.opendrive_ids = list(opendrive_ids)
        signal_ids = [opendrive_id.encode() for opendrive_id in opendrive_ids]
        indices = {signal_id: index for index, signal_id in enumerate(signal_ids)}
        self.light_of_line = np.full(len(town.stop_lines), NO_LIGHT)  # indices into `opendrive_ids`
        for line_index in np.flatnonzero(town.stop_lines["kind"] == Signal.LIGHT):
            self.light_of_line[line_index] = indices.get(town.stop_lines["signal"][line_index], NO_LIGHT)
        lines = _line_of_each_light(town)
        self.line_of_light = np.array([lines.get(signal_id, NO_LINE) for signal_id in signal_ids], int)

    def by_stop_line(self, states: Sequence[int]) -> np.ndarray:
        """int8 (stop lines,): the Light at each, from CARLA's state of each light.

        It is off where there is no light for the line, and for CARLA's `Unknown`.
        """
        padded = np.array([*states, Light.OFF], np.int8)  # the last entry is the one that NO_LIGHT indexes
        return np.minimum(padded, Light.OFF.value)[self.light_of_line]


class LightReader(LightMatching):
    """All of a world's traffic lights."""

    def __init__(self, world: Any, town: Town) -> None:
        self.actors: list[Any] = list(world.get_actors().filter("traffic.traffic_light*"))
        super().__init__(town, [light.get_opendrive_id() for light in self.actors])

    def states(self) -> list[int]:
        """The Light of each of `actors` in the last tick."""
        return [min(int(light.state), Light.OFF) for light in self.actors]


def _line_of_each_light(town: Town) -> dict[bytes, int]:
    """By OpenDRIVE id, the first stop line of each light or, for a light that has none, the first of its phase."""
    by_id: dict[bytes, int] = {}
    by_phase: dict[tuple[int, int], int] = {}
    lines = town.stop_lines[["kind", "signal", "group", "phase"]].tolist()
    for index, (kind, signal_id, group, phase) in enumerate(lines):
        if kind == Signal.LIGHT:
            by_id.setdefault(signal_id, index)
            by_phase.setdefault((group, phase), index)
    for kind, signal_id, group, phase in town.signals[["kind", "id", "group", "phase"]].tolist():
        if kind == Signal.LIGHT and (group, phase) in by_phase:
            by_id.setdefault(signal_id, by_phase[group, phase])
    return by_id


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
