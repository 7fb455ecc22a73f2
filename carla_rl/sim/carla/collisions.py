"""The collision sensors of our learning cars on a server."""

from __future__ import annotations

import collections
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import carla
import numpy as np

from carla_rl.roads.opendrive import GENERATED_MAP_NAME
from carla_rl.sim.carla.connection import ROLE_NAME, Connection
from carla_rl.sim.carla.reading.scene_reader import kind_of
from carla_rl.sim.carla.towns import current_map
from carla_rl.sim.scene import BodyKind

MAX_PENDING_EVENTS = 1000
KERB_TYPE = "sidewalk"  # in the type id of what a car has hit, when that is a kerb
UNTAGGED_TYPE = "static.unknown"  # in a town that was sent as OpenDRIVE, the road and the sidewalks


class _Collision(NamedTuple):
    frame: int
    car_id: int
    other_id: int
    other_kind: BodyKind


class Hits(NamedTuple):
    """Each array is (cars,)."""

    kinds: np.ndarray  # int8: a BodyKind
    actor_ids: np.ndarray  # 0 for scenery, or if nothing was hit


def is_ground(type_id: str, is_generated: bool) -> bool:
    """Whether what a car has hit is a kerb or the road. A generated town has no other scenery."""
    return KERB_TYPE in type_id or (is_generated and type_id == UNTAGGED_TYPE)


class CollisionSensors:
    """One sensor for each learning car. An event that arrives late counts in the next step.

    Kerbs are ignored, as on the Leaderboard.
    """

    def __init__(self, connection: Connection, blueprint_library: Any) -> None:
        self._connection = connection
        self._blueprint_library = blueprint_library
        map_name, _ = current_map(connection)
        self._is_generated = map_name == GENERATED_MAP_NAME
        self.episode_start_frame = 0  # events up to this frame belong to an earlier episode
        self._sensor_ids: dict[int, int] = {}  # by the car's id
        self._events: collections.deque[_Collision] = collections.deque(maxlen=MAX_PENDING_EVENTS)

    def attach(self, car: Any) -> None:
        events = self._events
        car_id = car.id
        is_generated = self._is_generated

        def on_collision(event: Any) -> None:  # runs in the client's thread
            other = event.other_actor
            if is_ground(other.type_id, is_generated):
                return
            events.append(_Collision(event.frame, car_id, other.id, kind_of(other.type_id, default=BodyKind.STATIC)))

        blueprint = self._blueprint_library.find("sensor.other.collision")
        blueprint.set_attribute("role_name", ROLE_NAME)
        self._sensor_ids[car_id] = self._connection.spawn_sensor(blueprint, carla.Transform(), car, on_collision)

    def detach(self, car_id: int) -> None:
        """Destroys this car's sensor, if it has one. Call it before the car is destroyed."""
        if car_id in self._sensor_ids:
            self._connection.destroy_sensor(self._sensor_ids.pop(car_id))

    def pop_collisions(self, car_ids: Sequence[int], ignored_ids: Container[int] = ()) -> Hits:
        """What each car has hit since the last call, with road users before scenery.

        Where two of these cars collide, the first event counts for both. Hitting one of `ignored_ids` does not count.
        """
        kinds = np.zeros(len(car_ids), np.int8)
        actor_ids = np.zeros(len(car_ids), np.int64)
        for _ in range(len(self._events)):  # the client's thread may be appending more
            event = self._events.popleft()
            if event.frame <= self.episode_start_frame or event.other_id in ignored_ids:
                continue
            for slot, car_id in enumerate(car_ids):
                involved = car_id != 0 and car_id in (event.car_id, event.other_id)
                if involved and (kinds[slot] == BodyKind.NONE or event.other_kind < kinds[slot]):
                    kinds[slot] = event.other_kind
                    actor_ids[slot] = event.other_id if car_id == event.car_id else event.car_id
        return Hits(kinds, actor_ids)
