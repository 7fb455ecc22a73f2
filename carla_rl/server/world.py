"""One episode of a lite server: a town and the actors in it. Clients see a change only in the next tick's state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import msgpack
import numpy as np

from carla_rl.roads.town import Town
from carla_rl.server import wire
from carla_rl.server.actor import NOWHERE, ROAD_RECORD, Actor
from carla_rl.server.blueprints import ATTRIBUTES, COLLISION, INVASION, KINDS
from carla_rl.server.bodies import MASS, ROAD, Bodies
from carla_rl.server.deferred_controls import Orders
from carla_rl.server.sensors import SENSORS, Sensor, Surroundings
from carla_rl.server.traffic_lights import Lights
from carla_rl.server.wire import Refusal
from carla_rl.sim.carla.address import GENERATED
from carla_rl.sim.perspective import Air, frame
from carla_rl.sim.scene import Kind
from carla_rl.sim.settings import VehicleConfig

SPAWN_REFUSED = "Spawn failed because of collision at spawn position"

Reading = tuple[Actor, int, bytes]
"""A sensor, its type and its data."""


class World:
    def __init__(self, name: str, text: str, town: Town, ids: Iterator[int], car: VehicleConfig) -> None:
        self.name = name
        self.text = text
        self.town = town
        self.spectator = Actor(next(ids), [0, "spectator", []])
        self.bodies = Bodies(town, name != GENERATED, car)
        self.lights = Lights(town, ids)
        self.orders = Orders(self.bodies)
        self._sensors = dict[int, Sensor]()
        self._bodiless = {self.spectator.id: self.spectator}  # the lights apart
        self.actors = self.lights.actors | self._bodiless
        self.seconds = 0.0
        # Compiles the kernels and indexes the ground now. In a first tick, that could outlast a client's time-out.
        slot = self.bodies.add(0, Kind.VEHICLE, [[0.0, 0.0, 1e6], [0.0, 0.0, 0.0]]) or 0
        self.bodies.set_velocity(slot, (2.0, 0.0, 0.0))
        self.orders.ackermann[slot] = 0.0, 0.0, 0.0
        self.tick(1e-9)
        self.orders.forget(slot)
        self.bodies.remove(slot)

    def spawn_points(self) -> list[wire.Transform]:
        lift = 3.0 if self.name == GENERATED else 0.5
        lanes = self.town.lanes
        chosen = [
            lane for lane in self.town.driving_lanes if lanes["junction"][lane] < 0 and lanes["length"][lane] > 15
        ]
        middles = [line[len(line) // 2].item() for line in map(self.town.centre_line, chosen)]
        return [[[x, y, z + lift], [0.0, math.remainder(math.degrees(yaw), 360), 0.0]] for x, y, z, yaw, *_ in middles]

    def actor(self, actor_id: int) -> Actor:
        if actor_id not in self.actors:
            raise Refusal(f"Actor could not be found in the registry. Actor Id: {actor_id}")
        return self.actors[actor_id]

    def slot(self, actor_id: int, *kinds: Kind) -> int:
        """That of an actor which must be of one of these kinds."""
        if (actor := self.actor(actor_id)).kind not in kinds:
            raise Refusal(f"Actor is not a {kinds[0].name.title()}. Actor Id: {actor_id}")
        return actor.slot

    def spawn(self, actor: Actor, stream_port: int) -> Actor:
        if actor.parent:
            self.actor(actor.parent)
        if actor.name not in ATTRIBUTES:
            raise Refusal(f"Spawn failed because of invalid actor description: the lite server has no '{actor.name}'")
        if actor.name in KINDS:
            if (slot := self.bodies.add(actor.id, KINDS[actor.name], actor.pose)) is None:
                raise Refusal(SPAWN_REFUSED)
            actor.kind = KINDS[actor.name]
            actor.slot = slot
        else:
            if actor.name in SENSORS:
                self._sensors[actor.id] = SENSORS[actor.name](actor, self.town, self.text)
            if actor.name != INVASION:  # the client computes that one's events
                actor.token = wire.token(actor.id, stream_port)
            self._bodiless[actor.id] = actor
        self.actors[actor.id] = actor
        return actor

    def destroy(self, actor_id: int) -> None:
        """What was attached to it stays where it is."""
        if (actor := self.actor(actor_id)) is self.spectator or actor_id in self.lights.actors:
            raise Refusal("the spectator and the traffic lights cannot be destroyed")
        for child in self._bodiless.values():
            if child.parent == actor_id:
                child.pose = self.pose(child)
                child.parent = 0
        if actor.kind:
            self.bodies.remove(actor.slot)
            self.orders.forget(actor.slot)
        for table in (self._bodiless, self._sensors, self.actors):
            table.pop(actor_id, None)

    def tick(self, seconds: float) -> tuple[list[bytes], list[Reading]]:
        """Returns every actor's state, and the collision sensors' events."""
        self.seconds += seconds
        self.lights.tick(seconds)
        self.orders.carry_out(seconds)
        hits = self.bodies.tick(seconds)
        owners = self.bodies.states["actor"]
        records = self.bodies.records(seconds)
        self.lights.mark_cars(records, self.bodies.bodies)
        states = [wire.packed(records), self.lights.records.tobytes()]
        states += [wire.resting_actor(actor.id, self.pose(actor)) for actor in self._bodiless.values()]
        events = []
        for slot, other, speed in hits:
            for sensor in self._bodiless.values():
                if sensor.name == COLLISION and sensor.parent == owners[slot]:
                    met = ROAD_RECORD if other == ROAD else self.actors[owners[other]].record
                    event = [self.actors[sensor.parent].record, met, [MASS * speed, 0.0, 0.0]]
                    events.append((sensor, wire.COLLISION_SENSOR, msgpack.packb(event)))
        return states, events

    def measure(self, seconds: float, air: Air | None, is_heard: Callable[[int], bool]) -> Iterator[Reading]:
        """After a tick, the readings of the other sensors that somebody listens to."""
        for number, sensor in self._sensors.items():
            actor = self.actors[number]
            bodies = self.bodies.bodies
            if sensor.is_due(seconds, pose := _matrix(self.pose(actor))) and is_heard(number):
                carrier = self.actors.get(actor.parent, actor)
                yaw_rate = float(bodies["yaw_rate"][carrier.slot]) if carrier.kind else 0.0
                around = Surroundings(pose, yaw_rate, bodies, self.lights.by_stop_line(), air)
                yield actor, sensor.TYPE, sensor.measure(around)

    def pose(self, actor: Actor) -> wire.Transform:
        """In the world's frame."""
        if actor.kind:
            return self.bodies.transform(actor.slot)
        if not actor.parent:
            return actor.pose
        carrier = self.pose(self.actors[actor.parent])
        if actor.pose == NOWHERE:
            return carrier
        own = _matrix(carrier) @ _matrix(actor.pose)
        (x, y, z) = own[:3, 0]
        pitch = math.asin(min(max(own[2, 0], -1), 1))
        yaw = math.atan2(y, x)
        roll = math.atan2(-own[2, 1], own[2, 2])
        if abs(z) > 1 - 1e-9:  # looking straight up or down, yaw and roll are one
            yaw = math.atan2(-own[0, 1], own[1, 1])
            roll = 0.0
        return [own[:3, 3].tolist(), [math.degrees(angle) for angle in (pitch, yaw, roll)]]


def _matrix(transform: wire.Transform) -> np.ndarray:
    return frame(transform[0], *map(math.radians, transform[1]))
