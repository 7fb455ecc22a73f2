"""One episode of a lite server: a town and the actors in it. Clients see a change only in the next tick's snapshot."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np

from carla_rl.roads.opendrive import GENERATED_MAP_NAME
from carla_rl.roads.town import Town
from carla_rl.server import blueprints, wire
from carla_rl.server.actor import SERIALIZED_SCENERY, CarlaActor
from carla_rl.server.physics import collisions
from carla_rl.server.physics.bodies import PROP_KINDS, VEHICLE_MASS, Bodies, Collision
from carla_rl.server.physics.deferred_controls import AckermannControl, DeferredControls
from carla_rl.server.projection import Projection
from carla_rl.server.sensors import SENSOR_CLASSES
from carla_rl.server.sensors.base import Sensor, SensorInput, VisibleActors
from carla_rl.server.traffic_lights import TrafficLights
from carla_rl.server.traffic_signs import TrafficSigns
from carla_rl.server.wire import RpcError
from carla_rl.sim.config import VehicleConfig
from carla_rl.sim.models import MODEL_NUMBERS, MODELS, Model
from carla_rl.sim.perspective import Atmosphere
from carla_rl.sim.scene import BODY, BodyKind
from carla_rl.sim.sensors.poses import frame
from carla_rl.sim.sensors.tags import Tag
from carla_rl.sim.sensors.view import SeenBodies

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
        self,
        map_name: str,
        opendrive: str,
        town: Town,
        actor_ids: Iterator[int],
        vehicle_config: VehicleConfig,
        protocol: wire.ProtocolVersion,
    ) -> None:
        self.map_name = map_name
        self.opendrive = opendrive
        self.town = town
        self._projection = Projection(opendrive, protocol)
        self.spectator = CarlaActor(next(actor_ids), [0, "spectator", []])
        self.bodies = Bodies(town, has_terrain=map_name != GENERATED_MAP_NAME, vehicle_config=vehicle_config)
        self.lights = TrafficLights(town, actor_ids)
        self.signs = TrafficSigns(town, actor_ids)
        self.controls = DeferredControls(self.bodies)
        self._periodic_sensors: dict[int, Sensor] = {}
        self._bodiless_actors = {self.spectator.id: self.spectator}  # and every sensor, but no light or sign
        self.actors = self.lights.actors | self.signs.actors | self._bodiless_actors
        self.elapsed_seconds = 0.0
        self._warm_up()

    def _warm_up(self) -> None:
        """Compiles the kernels and indexes the ground now. In a first tick, that could outlast a client's time-out."""
        high_above_town = [[0.0, 0.0, 1e6], wire.ZERO_VECTOR]
        slot = self.bodies.add(0, MODELS[0], high_above_town) or 0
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

    def project_down(self, location: list[float], distance: float) -> list[Any] | None:
        """The point and semantic tag of the ground within `distance` below a location. Actors are not in the way."""
        x, y, z = location
        probe = np.zeros(1, BODY)
        probe["x"] = x
        probe["y"] = y
        probe["z"] = z
        ground = self.bodies.ground
        height = float(ground.under(probe, grounded=np.zeros(1, np.int64))[0, 0])
        if not z - distance <= height <= z:
            return None
        probe["z"] = height
        if np.isnan(ground.of_lanes(probe)[0, 0]):
            tag = Tag.TERRAIN
        else:
            tag = Tag.SIDEWALKS if self.bodies.kerbs.corners_on_sidewalk(probe)[0] else Tag.ROADS
        return [[x, y, height], int(tag)]

    def get_actor(self, actor_id: int, *kinds: BodyKind) -> CarlaActor:
        """Raises RpcError unless the actor exists and, if `kinds` are given, is of one of them."""
        if actor_id not in self.actors:
            raise RpcError(f"Actor could not be found in the registry. Actor Id: {actor_id}")
        actor = self.actors[actor_id]
        if kinds and actor.kind not in kinds:
            raise RpcError(f"Actor is not a {kinds[0].name.title()}. Actor Id: {actor_id}")
        return actor

    def vehicles(self) -> list[CarlaActor]:
        actor_ids = self.bodies.states["actor_id"][self.bodies.boxes["kind"] == BodyKind.VEHICLE.value]
        return [self.actors[actor_id] for actor_id in actor_ids.tolist()]

    def spawn(self, actor: CarlaActor, stream_port: int) -> None:
        if actor.parent_id:
            self.get_actor(actor.parent_id)  # it must exist
        if actor.type_id not in blueprints.ATTRIBUTES:
            raise RpcError(
                f"Spawn failed because of invalid actor description: the lite server has no '{actor.type_id}'"
            )
        model = blueprints.model_of(actor.type_id, actor.attributes)
        if model is not None:
            self._spawn_body(actor, model)
        elif actor.type_id == blueprints.FRICTION_TRIGGER:
            self._bodiless_actors[actor.id] = actor
        else:
            self._spawn_sensor(actor, stream_port)
        self.actors[actor.id] = actor

    def _spawn_body(self, actor: CarlaActor, model: Model) -> None:
        if actor.parent_id and model.kind in PROP_KINDS:
            raise RpcError("the lite server cannot attach a prop to another actor. Move it with set_transform instead")
        slot = self.bodies.add(actor.id, model, actor.transform)
        if slot is None:
            raise RpcError("Spawn failed because of collision at spawn position")
        actor.kind = BodyKind(self.bodies.boxes["kind"][slot])
        actor.model = model
        actor.slot = slot
        self.bodies.states["invincible"][slot] = actor.is_invincible

    def _spawn_sensor(self, actor: CarlaActor, stream_port: int) -> None:
        if actor.type_id in SENSOR_CLASSES:
            self._periodic_sensors[actor.id] = self.make_sensor(actor)
        if actor.type_id != blueprints.LANE_INVASION:  # the client computes that one's events
            actor.stream_token = wire.stream_token(actor.id, stream_port)
        self._bodiless_actors[actor.id] = actor

    def make_sensor(self, actor: CarlaActor) -> Sensor:
        return SENSOR_CLASSES[actor.type_id](actor, self.town, self._projection)

    def destroy(self, actor_id: int) -> None:
        """What was attached to the actor stays where it is."""
        actor = self.get_actor(actor_id)
        if actor is self.spectator or actor_id in self.lights.actors or actor_id in self.signs.actors:
            raise RpcError("the spectator, traffic lights and signs cannot be destroyed")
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
        hits = self.bodies.tick(dt) + collisions.resolve(self.bodies, dt)
        hits += self.bodies.kerb_collisions(self._sensed_car_slots())
        self.signs.update_speed_limits(self.bodies)
        body_snapshots = self.bodies.take_snapshots(dt)
        self.signs.annotate_vehicles(body_snapshots, self.bodies, dt)
        self.lights.annotate_vehicles(body_snapshots, self.bodies.boxes)
        snapshots = [wire.pack_active(body_snapshots), self.lights.snapshots.tobytes(), self.signs.packed_snapshots]
        for actor in self._bodiless_actors.values():
            snapshots.append(wire.static_actor_snapshot(actor.id, self.transform_of(actor)))
        events = [event for collision in hits for event in self._collision_events(collision)]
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
                yield SensorData(actor, sensor.TYPE, sensor.measure(self.sensor_input(matrix, dt, yaw_rate, air)))

    def sensor_input(self, matrix: np.ndarray, dt: float, yaw_rate: float, air: Atmosphere | None) -> SensorInput:
        lights = self.lights.states_by_stop_line
        return SensorInput(matrix, dt, yaw_rate, self.bodies.visible_boxes, self._visible_actors, lights, air)

    def _visible_actors(self) -> VisibleActors:
        """With their own heights and tags. An open door has its car's tag and id."""
        boxes = self.bodies.visible_boxes()
        slots = [*range(len(self.bodies.boxes)), *(slot for slot, _ in sorted(self.bodies.open_doors))]
        ids = self.bodies.states["actor_id"][slots]
        heights = np.zeros(len(boxes))
        tags = np.zeros(len(boxes), np.uint8)
        for index in np.flatnonzero(ids).tolist():
            actor = self.actors[ids[index]]
            assert actor.model is not None
            heights[index] = 2 * actor.model.half_height
            tags[index] = actor.tag
            if actor.type_id == blueprints.MESH:
                boxes["kind"][index] = BodyKind.VEHICLE
        heights[len(self.bodies.boxes) :] = 2 * MODELS[MODEL_NUMBERS["door"]].half_height
        return VisibleActors(SeenBodies(boxes[None], heights[None], tags[None]), ids)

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
