"""Calls about actors of any kind, and walkers."""

from __future__ import annotations

import math
from typing import Any

from carla_rl.server import blueprints
from carla_rl.server.actor import Actor
from carla_rl.server.engine import Engine
from carla_rl.server.rpc.registry import call, numbers, transform
from carla_rl.sim.scene import Kind

MOVERS = Kind.VEHICLE, Kind.WALKER
MOST_TURNING = 1e13  # Unreal takes these in centimetres and degrees


@call
def get_actor_definitions(engine: Engine) -> list[Any]:
    return blueprints.definitions(engine.dialect)


@call
def get_spectator(engine: Engine) -> list[Any]:
    return engine.world.spectator.record


@call
def get_actors_by_id(engine: Engine, ids: list[int]) -> list[Any]:
    actors = engine.world.actors
    return [actors[actor].record for actor in ids if actor in actors]


@call
def get_actor_bounding_box(engine: Engine, actor: int) -> list[Any]:
    return engine.world.actor(actor).box


@call
def spawn_actor(engine: Engine, description: list[Any], pose: Any) -> list[Any]:
    return spawn_actor_with_parent(engine, description, pose, 0)


@call
def spawn_actor_with_parent(
    engine: Engine, description: list[Any], pose: Any, parent: int, *attachment: Any
) -> list[Any]:
    """Every attachment is rigid."""
    uid, kind, attributes = description  # rebuilt, since a malformed record would abort other clients
    listed = [[str(key), int(code) % 8, str(value)] for key, code, value in attributes]
    actor = Actor(next(engine.actor_ids), [int(uid) % 2**32, str(kind), listed], int(parent), pose=transform(pose))
    return engine.world.spawn(actor, engine.stream_port).record


@call
def destroy_actor(engine: Engine, actor: int) -> bool:
    engine.world.destroy(actor)
    return True


@call
def set_actor_transform(engine: Engine, actor: int, pose: Any) -> None:
    """That of an attached sensor is relative to its parent."""
    found = engine.world.actor(actor)
    found.pose = transform(pose)
    if found.kind:
        engine.world.bodies.teleport(found.slot, found.pose)


@call
def set_actor_location(engine: Engine, actor: int, location: Any) -> None:
    found = engine.world.actor(actor)
    set_actor_transform(engine, actor, [location, (engine.world.pose(found) if found.kind else found.pose)[1]])


@call
def set_actor_target_velocity(engine: Engine, actor: int, velocity: Any) -> None:
    engine.world.bodies.set_velocity(engine.world.slot(actor, *MOVERS), numbers(velocity, 3))


@call
def set_actor_target_angular_velocity(engine: Engine, actor: int, degrees: Any) -> None:
    engine.world.bodies.set_yaw_rate(engine.world.slot(actor, *MOVERS), math.radians(numbers(degrees, 3)[2]))


@call
def add_actor_impulse(engine: Engine, actor: int, impulse: Any) -> None:
    engine.world.orders.push(engine.world.slot(actor, *MOVERS), [*numbers(impulse, 3), 0.0], lasts=False)


@call
def add_actor_force(engine: Engine, actor: int, force: Any) -> None:
    engine.world.orders.push(engine.world.slot(actor, *MOVERS), [*numbers(force, 3), 0.0], lasts=True)


@call
def add_actor_angular_impulse(engine: Engine, actor: int, impulse: Any) -> None:
    engine.world.orders.push(
        engine.world.slot(actor, *MOVERS), [0.0, 0.0, 0.0, numbers(impulse, 3, MOST_TURNING)[2]], lasts=False
    )


@call
def add_actor_torque(engine: Engine, actor: int, torque: Any) -> None:
    engine.world.orders.push(
        engine.world.slot(actor, *MOVERS), [0.0, 0.0, 0.0, numbers(torque, 3, MOST_TURNING)[2]], lasts=True
    )


@call
def set_actor_simulate_physics(engine: Engine, actor: int, enabled: bool) -> None:
    if (found := engine.world.actor(actor)).kind:
        engine.world.bodies.states["simulated"][found.slot] = bool(enabled)


@call
def set_actor_enable_gravity(engine: Engine, actor: int, enabled: bool) -> None:
    engine.world.bodies.states["weightless"][engine.world.slot(actor, *MOVERS)] = not enabled


@call
def apply_control_to_walker(engine: Engine, actor: int, control: list[Any]) -> None:
    engine.world.bodies.walk(engine.world.slot(actor, Kind.WALKER), numbers(control[0], 3), *numbers(control[1:2], 1))


@call
def set_walker_state(engine: Engine, actor: int, pose: Any, speed: float) -> None:
    yaw = math.radians(transform(pose)[1][1])
    apply_control_to_walker(engine, actor, [[math.cos(yaw), math.sin(yaw), 0.0], speed])
    set_actor_transform(engine, actor, pose)
