"""The collision sensors of our learning cars on a server."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import carla
import numpy as np

from carla_rl.sim.carla.connection import ROLE, Connection
from carla_rl.sim.scene import Kind

KINDS = {"vehicle": Kind.VEHICLE, "walker": Kind.WALKER}


def kind_of(type_id: str, otherwise: Kind) -> Kind:
    return KINDS.get(type_id.partition(".")[0], otherwise)


class Collisions:
    """Reports can be late, and then count in the next step. Their frames tell those of an earlier episode apart."""

    def __init__(self, connection: Connection, library: Any) -> None:
        self._connection = connection
        self._library = library
        self.since_frame = 0
        self._sensors: dict[int, int] = {}  # by car
        self._hits: collections.deque[tuple[int, int, int, Kind]] = collections.deque(maxlen=1000)

    def watch(self, car: Any) -> None:
        connection = self._connection
        hits = self._hits
        own = car.id
        blueprint = self._library.find("sensor.other.collision")
        blueprint.set_attribute("role_name", ROLE)

        def note(hit: Any) -> None:  # in the client's thread
            hits.append((hit.frame, own, hit.other_actor.id, kind_of(hit.other_actor.type_id, Kind.STATIC)))

        connection.actors.append(connection.world.spawn_actor(blueprint, carla.Transform(), car))
        connection.actors[-1].listen(note)
        connection.listening.append(connection.actors[-1])
        self._sensors[own] = connection.actors[-1].id

    def release(self, car: int) -> None:
        """Before that car is destroyed."""
        connection = self._connection
        wanted = self._sensors.pop(car, None)
        for sensor in [each for each in connection.listening if each.id == wanted]:
            sensor.stop()
            connection.listening.remove(sensor)
            connection.actors.remove(sensor)
            connection.apply([], [carla.command.DestroyActor(sensor.id)])

    def take(self, cars: Sequence[int]) -> np.ndarray:
        """The Kind that each has hit since the last call; a road user rather than scenery. Where two of them meet,
        the first report counts for both."""
        kinds = np.zeros(len(cars), np.int8)
        for frame, own, other, kind in [self._hits.popleft() for _ in range(len(self._hits))]:
            for slot, car in enumerate(cars):
                if car and car in (own, other) and frame > self.since_frame:
                    kinds[slot] = min(kind, kinds[slot] or kind)
        return kinds
