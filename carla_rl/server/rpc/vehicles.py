"""Calls about cars."""

from __future__ import annotations

from typing import Any

from carla_rl.server import physics_control
from carla_rl.server.engine import Engine
from carla_rl.server.rpc.registry import call, numbers
from carla_rl.sim.scene import Kind


def _car(engine: Engine, actor: int) -> int:
    return engine.world.slot(actor, Kind.VEHICLE)


@call
def apply_control_to_vehicle(engine: Engine, actor: int, control: list[Any]) -> None:
    engine.world.bodies.drive(slot := _car(engine, actor), numbers(control, 7))
    engine.world.orders.ackermann.pop(slot, None)


@call
def apply_ackermann_control_to_vehicle(engine: Engine, actor: int, control: list[Any]) -> None:
    angle, _, speed, acceleration, _ = numbers(control, 5)
    engine.world.orders.ackermann[_car(engine, actor)] = angle, speed, acceleration


@call
def enable_actor_constant_velocity(engine: Engine, actor: int, velocity: Any) -> None:
    engine.world.orders.constant[_car(engine, actor)] = numbers(velocity, 3)


@call
def disable_actor_constant_velocity(engine: Engine, actor: int) -> None:
    engine.world.orders.constant.pop(_car(engine, actor), None)


@call
def get_physics_control(engine: Engine, actor: int) -> list[Any]:
    _car(engine, actor)
    return engine.world.actor(actor).physics


@call
def apply_physics_control(engine: Engine, actor: int, control: list[Any]) -> None:
    slot = _car(engine, actor)
    control = physics_control.checked(control)
    engine.world.bodies.retune(slot, physics_control.gains(control), control[physics_control.MASS_AT])
    engine.world.actor(actor).physics = control


@call
def set_vehicle_light_state(engine: Engine, actor: int, state: Any) -> None:
    _car(engine, actor)
    engine.world.actor(actor).lamps = int(state[0] if isinstance(state, list) else state) % 2**32  # bare in a batch


@call
def get_vehicle_light_state(engine: Engine, actor: int) -> list[int]:
    _car(engine, actor)
    return [engine.world.actor(actor).lamps]


@call
def get_vehicle_light_states(engine: Engine) -> list[Any]:
    return [[actor.id, actor.lamps] for actor in engine.world.actors.values() if actor.kind == Kind.VEHICLE]


@call
def set_actor_autopilot(engine: Engine, actor: int, enabled: bool, *port: int) -> None:
    """The client's own Traffic Manager does the driving."""
    _car(engine, actor)


@call
def show_vehicle_debug_telemetry(engine: Engine, actor: int, enabled: bool) -> None:
    _car(engine, actor)
