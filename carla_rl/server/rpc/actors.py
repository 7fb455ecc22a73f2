"""RPCs for actors of any kind, and for walkers."""

from __future__ import annotations

import math
from typing import Any

from carla_rl.server import blueprints
from carla_rl.server.actor import EMPTY_BOX, CarlaActor
from carla_rl.server.engine import Engine
from carla_rl.server.physics.bodies import PROP_KINDS
from carla_rl.server.rpc.registry import parse_floats, parse_transform, rpc
from carla_rl.server.wire import RpcError
from carla_rl.sim.scene import BodyKind

MAX_TORQUE = 1e13  # large, since Unreal takes torques and angular impulses in centimetres and degrees


def _body_slot(engine: Engine, actor_id: int) -> int:
    return engine.world.get_actor(actor_id, BodyKind.VEHICLE, BodyKind.WALKER, *PROP_KINDS).slot


@rpc
def get_actor_definitions(engine: Engine) -> list[Any]:
    return blueprints.definitions(engine.protocol)


@rpc
def get_spectator(engine: Engine) -> list[Any]:
    return engine.world.spectator.serialize()


@rpc
def get_actors_by_id(engine: Engine, actor_ids: list[int]) -> list[Any]:
    actors = engine.world.actors
    return [actors[actor_id].serialize() for actor_id in actor_ids if actor_id in actors]


@rpc
def get_actor_bounding_box(engine: Engine, actor_id: int) -> list[Any]:
    """As in Unreal, a missing actor's is empty. A Traffic Manager asks for it, and an error would abort its process."""
    actor = engine.world.actors.get(actor_id)
    return EMPTY_BOX if actor is None else actor.bounding_box


@rpc
def spawn_actor(engine: Engine, description: list[Any], transform: Any) -> list[Any]:
    return spawn_actor_with_parent(engine, description, transform, 0)


@rpc
def spawn_actor_with_parent(
    engine: Engine, description: list[Any], transform: Any, parent_id: int, *attachment: Any
) -> list[Any]:
    """Every attachment is rigid."""
    # The description is rebuilt from checked values, since a malformed one would abort other clients.
    uid, type_id, attributes = description
    attributes = [[str(name), int(type_code) % 8, str(value)] for name, type_code, value in attributes]
    actor = CarlaActor(
        id=next(engine.actor_ids),
        description=[int(uid) % 2**32, str(type_id), attributes],
        parent_id=int(parent_id),
        transform=parse_transform(transform),
    )
    engine.world.spawn(actor, engine.stream_port)
    return actor.serialize()


@rpc
def destroy_actor(engine: Engine, actor_id: int) -> bool:
    engine.world.destroy(actor_id)
    return True


@rpc
def set_actor_transform(engine: Engine, actor_id: int, transform: Any) -> None:
    """That of an attached sensor is relative to its parent."""
    actor = engine.world.get_actor(actor_id)
    actor.transform = parse_transform(transform)
    if actor.has_body:
        engine.world.bodies.teleport(actor.slot, actor.transform)


@rpc
def set_actor_location(engine: Engine, actor_id: int, location: Any) -> None:
    actor = engine.world.get_actor(actor_id)
    _, rotation = engine.world.transform_of(actor) if actor.has_body else actor.transform
    set_actor_transform(engine, actor_id, [location, rotation])


@rpc
def set_actor_target_velocity(engine: Engine, actor_id: int, velocity: Any) -> None:
    slot = _body_slot(engine, actor_id)
    engine.world.bodies.set_target_velocity(slot, parse_floats(velocity, 3))


@rpc
def set_actor_target_angular_velocity(engine: Engine, actor_id: int, degrees_per_second: Any) -> None:
    slot = _body_slot(engine, actor_id)
    _, _, about_z = parse_floats(degrees_per_second, 3)
    engine.world.bodies.set_yaw_rate(slot, math.radians(about_z))


@rpc
def add_actor_impulse(engine: Engine, actor_id: int, impulse: Any) -> None:
    slot = _body_slot(engine, actor_id)
    engine.world.controls.add_impulse(slot, linear=parse_floats(impulse, 3))


@rpc
def add_actor_force(engine: Engine, actor_id: int, force: Any) -> None:
    slot = _body_slot(engine, actor_id)
    engine.world.controls.add_force(slot, linear=parse_floats(force, 3))


@rpc
def add_actor_angular_impulse(engine: Engine, actor_id: int, impulse: Any) -> None:
    slot = _body_slot(engine, actor_id)
    _, _, about_z = parse_floats(impulse, 3, MAX_TORQUE)
    engine.world.controls.add_impulse(slot, angular=about_z)


@rpc
def add_actor_torque(engine: Engine, actor_id: int, torque: Any) -> None:
    slot = _body_slot(engine, actor_id)
    _, _, about_z = parse_floats(torque, 3, MAX_TORQUE)
    engine.world.controls.add_force(slot, angular=about_z)


@rpc
def set_actor_simulate_physics(engine: Engine, actor_id: int, enabled: bool) -> None:
    actor = engine.world.get_actor(actor_id)
    if actor.has_body:
        engine.world.bodies.set_physics(actor.slot, bool(enabled))


@rpc
def set_actor_enable_gravity(engine: Engine, actor_id: int, enabled: bool) -> None:
    slot = _body_slot(engine, actor_id)
    engine.world.bodies.states["gravity_disabled"][slot] = not enabled


@rpc
def apply_control_to_walker(engine: Engine, actor_id: int, control: list[Any]) -> None:
    walker = engine.world.get_actor(actor_id, BodyKind.WALKER)
    direction = parse_floats(control[0], 3)
    (speed,) = parse_floats(control[1:2], 1)
    engine.world.bodies.set_walker_control(walker.slot, direction, speed)


@rpc
def set_walker_state(engine: Engine, actor_id: int, transform: Any, speed: float) -> None:
    walker = engine.world.get_actor(actor_id, BodyKind.WALKER)
    if engine.world.bodies.states["dead"][walker.slot]:
        raise RpcError(f"Walker is dead. Actor Id: {actor_id}")
    _, (_, yaw_degrees, _) = parse_transform(transform)
    yaw = math.radians(yaw_degrees)
    direction = [math.cos(yaw), math.sin(yaw), 0.0]
    apply_control_to_walker(engine, actor_id, [direction, speed])
    set_actor_transform(engine, actor_id, transform)
