"""One episode of a lite server: a town and the actors in it. Clients see a change only in the next tick's snapshot."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgpack
import numpy as np

from carla_rl.roads.town import Town
from carla_rl.server import blueprints, wire
from carla_rl.server.actor import SERIALIZED_SCENERY, CarlaActor
from carla_rl.server.bodies import VEHICLE_MASS, Bodies, Collision
from carla_rl.server.deferred_controls import AckermannControl, DeferredControls
from carla_rl.server.sensors import SENSOR_CLASSES, Sensor, SensorInput
from carla_rl.server.traffic_lights import TrafficLights
from carla_rl.server.wire import RpcError
from carla_rl.sim.carla.address import GENERATED_MAP_NAME
from carla_rl.sim.config import VehicleConfig
from carla_rl.sim.perspective import Atmosphere, frame
from carla_rl.sim.scene import BodyKind

SPAWN_HEIGHT = 0.5  # of a spawn point above the road, in metres
GENERATED_SPAWN_HEIGHT = 3.0  # the same, in a world generated from a client's OpenDRIVE
MIN_SPAWN_LANE_LENGTH = 15.0  # m


class SensorData(NamedTuple):
    """A measurement or an event, to publish on a sensor's stream."""

    sensor: CarlaActor
    sensor_type: int
    payload: bytes


class World:
    """The actor registry of an episode, and the parts that simulate its actors."""

    def __init__(
        self, map_name: str, opendrive: str, town: Town, actor_ids: Iterator[int], vehicle_config: VehicleConfig
    ) -> None:
        self.map_name = map_name
        self.opendrive = opendrive
        self.town = town
        self.spectator = CarlaActor(next(actor_ids), [0, "spectator", []])
        self.bodies = Bodies(town, has_terrain=map_name != GENERATED_MAP_NAME, vehicle_config=vehicle_config)
        self.lights = TrafficLights(town, actor_ids)
        self.controls = DeferredControls(self.bodies)
        self._periodic_sensors: dict[int, Sensor] = {}
        self._bodiless_actors = {self.spectator.id: self.spectator}  # and every sensor, but not the lights
        self.actors = self.lights.actors | self._bodiless_actors
        self.elapsed_seconds = 0.0
        self._warm_up()

    def _warm_up(self) -> None:
        """Compiles the kernels and indexes the ground now. In a first tick, that could outlast a client's time-out."""
        high_above_town = [[0.0, 0.0, 1e6], wire.ZERO_VECTOR]
        slot = self.bodies.add(0, BodyKind.VEHICLE, high_above_town) or 0
        self.bodies.set_target_velocity(slot, (2.0, 0.0, 0.0))
        self.controls.ackermann[slot] = AckermannControl(steer=0.0, speed=0.0, acceleration=0.0)
        self.tick(1e-9)
        self.bodies.states["grounded"][slot] = True
        self.bodies.kerb_collisions([slot])
        self.controls.clear(slot)
        self.bodies.remove(slot)

    def spawn_points(self) -> list[wire.Transform]:
        """The middle of each driving lane that is long enough and outside junctions."""
        height = GENERATED_SPAWN_HEIGHT if self.map_name == GENERATED_MAP_NAME else SPAWN_HEIGHT
        lanes = self.town.lanes
        points = []
        for lane in self.town.driving_lanes:
            if lanes["junction"][lane] < 0 and lanes["length"][lane] > MIN_SPAWN_LANE_LENGTH:
                line = self.town.centre_line(lane)
                x, y, z, yaw, *_ = line[len(line) // 2].item()
                yaw_degrees = math.remainder(math.degrees(yaw), 360)
                points.append([[x, y, z + height], [0.0, yaw_degrees, 0.0]])
        return points

    def get_actor(self, actor_id: int, *kinds: BodyKind) -> CarlaActor:
        """Raises RpcError unless the actor exists and, if `kinds` are given, is of one of them."""
        if actor_id not in self.actors:
            raise RpcError(f"Actor could not be found in the registry. Actor Id: {actor_id}")
        actor = self.actors[actor_id]
        if kinds and actor.kind not in kinds:
            raise RpcError(f"Actor is not a {kinds[0].name.title()}. Actor Id: {actor_id}")
        return actor

    def spawn(self, actor: CarlaActor, stream_port: int) -> None:
        if actor.parent_id:
            self.get_actor(actor.parent_id)  # it must exist
        if actor.type_id not in blueprints.ATTRIBUTES:
            raise RpcError(
                f"Spawn failed because of invalid actor description: the lite server has no '{actor.type_id}'"
            )
        if actor.type_id in blueprints.BODY_KINDS:
            self._spawn_body(actor)
        else:
            self._spawn_sensor(actor, stream_port)
        self.actors[actor.id] = actor

    def _spawn_body(self, actor: CarlaActor) -> None:
        kind = blueprints.BODY_KINDS[actor.type_id]
        slot = self.bodies.add(actor.id, kind, actor.transform)
        if slot is None:
            raise RpcError("Spawn failed because of collision at spawn position")
        actor.kind = kind
        actor.slot = slot
        self.bodies.states["invincible"][slot] = actor.is_invincible

    def _spawn_sensor(self, actor: CarlaActor, stream_port: int) -> None:
        if actor.type_id in SENSOR_CLASSES:
            self._periodic_sensors[actor.id] = SENSOR_CLASSES[actor.type_id](actor, self.town, self.opendrive)
        if actor.type_id != blueprints.LANE_INVASION:  # the client computes that one's events
            actor.stream_token = wire.stream_token(actor.id, stream_port)
        self._bodiless_actors[actor.id] = actor

    def destroy(self, actor_id: int) -> None:
        """What was attached to the actor stays where it is."""
        actor = self.get_actor(actor_id)
        if actor is self.spectator or actor_id in self.lights.actors:
            raise RpcError("the spectator and the traffic lights cannot be destroyed")
        for child in self._bodiless_actors.values():
            if child.parent_id == actor_id:
                child.transform = self.transform_of(child)
                child.parent_id = 0
        if actor.has_body:
            self.bodies.remove(actor.slot)
            self.controls.clear(actor.slot)
        for table in (self._bodiless_actors, self._periodic_sensors, self.actors):
            table.pop(actor_id, None)

    def tick(self, dt: float) -> tuple[list[bytes], list[SensorData]]:
        """Returns the packed snapshots of all actors, and the collision sensors' events."""
        self.elapsed_seconds += dt
        for actor_id in self.bodies.expired_actor_ids():
            self.destroy(actor_id)
        self.lights.tick(dt)
        self.controls.apply(dt)
        collisions = self.bodies.tick(dt)
        collisions += self.bodies.kerb_collisions(self._sensed_car_slots())
        body_snapshots = self.bodies.take_snapshots(dt)
        self.lights.annotate_vehicles(body_snapshots, self.bodies.boxes)
        snapshots = [wire.pack_active(body_snapshots), self.lights.snapshots.tobytes()]
        for actor in self._bodiless_actors.values():
            snapshots.append(wire.static_actor_snapshot(actor.id, self.transform_of(actor)))
        events = [event for collision in collisions for event in self._collision_events(collision)]
        return snapshots, events

    def _sensed_car_slots(self) -> list[int]:
        """The slots of the cars that have a collision sensor. A kerb has no effect on any other."""
        sensors = [actor for actor in self._bodiless_actors.values() if actor.type_id == blueprints.COLLISION]
        parents = [self.actors[sensor.parent_id] for sensor in sensors if sensor.parent_id]
        return sorted({parent.slot for parent in parents if parent.kind == BodyKind.VEHICLE})

    def _collision_events(self, collision: Collision) -> Iterator[SensorData]:
        """One for each collision sensor that is attached to the body."""
        actor_ids = self.bodies.states["actor_id"]
        for sensor in self._bodiless_actors.values():
            if sensor.type_id == blueprints.COLLISION and sensor.parent_id == actor_ids[collision.slot]:
                if collision.other_slot in SERIALIZED_SCENERY:
                    other = SERIALIZED_SCENERY[collision.other_slot]
                else:
                    other = self.actors[actor_ids[collision.other_slot]].serialize()
                normal_impulse = [VEHICLE_MASS * collision.speed, 0.0, 0.0]
                event = [self.actors[sensor.parent_id].serialize(), other, normal_impulse]
                yield SensorData(sensor, wire.COLLISION_SENSOR, msgpack.packb(event))

    def measure(self, dt: float, air: Atmosphere | None, has_subscriber: Callable[[int], bool]) -> Iterator[SensorData]:
        """After a tick, the measurements of the periodic sensors that are due and that a client listens to."""
        boxes = self.bodies.boxes
        for actor_id, sensor in self._periodic_sensors.items():
            actor = self.actors[actor_id]
            matrix = _to_matrix(self.transform_of(actor))
            is_due = sensor.tick(dt, matrix)
            if is_due and has_subscriber(actor_id):
                parent = self.actors.get(actor.parent_id, actor)
                yaw_rate = float(boxes["yaw_rate"][parent.slot]) if parent.has_body else 0.0
                inputs = SensorInput(matrix, yaw_rate, boxes, self.lights.states_by_stop_line(), air)
                yield SensorData(actor, sensor.TYPE, sensor.measure(inputs))

    def transform_of(self, actor: CarlaActor) -> wire.Transform:
        """In the world frame."""
        if actor.has_body:
            return self.bodies.transform(actor.slot)
        if not actor.parent_id:
            return actor.transform
        parent_transform = self.transform_of(self.actors[actor.parent_id])
        if actor.transform == wire.IDENTITY:
            return parent_transform
        return _from_matrix(_to_matrix(parent_transform) @ _to_matrix(actor.transform))


def _to_matrix(transform: wire.Transform) -> np.ndarray:
    location, rotation = transform
    return frame(location, *map(math.radians, rotation))


def _from_matrix(matrix: np.ndarray) -> wire.Transform:
    forward_x, forward_y, forward_z = matrix[:3, 0]
    pitch = math.asin(min(max(forward_z, -1), 1))
    if abs(forward_z) > 1 - 1e-9:  # gimbal lock: looking straight up or down, yaw and roll turn about the same axis
        yaw = math.atan2(-matrix[0, 1], matrix[1, 1])
        roll = 0.0
    else:
        yaw = math.atan2(forward_y, forward_x)
        roll = math.atan2(-matrix[2, 1], matrix[2, 2])
    return [matrix[:3, 3].tolist(), [math.degrees(angle) for angle in (pitch, yaw, roll)]]
