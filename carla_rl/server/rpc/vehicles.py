"""RPCs for vehicles."""

from __future__ import annotations

from typing import Any

from carla_rl.server import physics_control
from carla_rl.server.actor import CarlaActor
from carla_rl.server.catalogue import VEHICLES
from carla_rl.server.engine import Engine
from carla_rl.server.physics.deferred_controls import AckermannControl
from carla_rl.server.rpc.registry import parse_floats, rpc
from carla_rl.sim.scene import BodyKind

DOOR_SIDES = {0: [-1], 1: [1], 6: [-1, 1]}
"""The front doors that each `carla.VehicleDoor` stands for. The others have no box."""


def _require_vehicle(engine: Engine, actor_id: int) -> CarlaActor:
    return engine.world.get_actor(actor_id, BodyKind.VEHICLE)


@rpc
def apply_control_to_vehicle(engine: Engine, actor_id: int, control: list[Any]) -> None:
    slot = _require_vehicle(engine, actor_id).slot
    engine.world.bodies.set_vehicle_control(slot, parse_floats(control, 7))
    engine.world.controls.ackermann.pop(slot, None)


@rpc
def apply_ackermann_control_to_vehicle(engine: Engine, actor_id: int, control: list[Any]) -> None:
    steer, _steer_speed, speed, acceleration, _jerk = parse_floats(control, 5)
    slot = _require_vehicle(engine, actor_id).slot
    engine.world.controls.ackermann[slot] = AckermannControl(steer, speed, acceleration)


@rpc
def enable_actor_constant_velocity(engine: Engine, actor_id: int, velocity: Any) -> None:
    velocity = parse_floats(velocity, 3)
    slot = _require_vehicle(engine, actor_id).slot
    engine.world.controls.constant_velocities[slot] = velocity


@rpc
def disable_actor_constant_velocity(engine: Engine, actor_id: int) -> None:
    slot = _require_vehicle(engine, actor_id).slot
    engine.world.controls.constant_velocities.pop(slot, None)


@rpc
def get_physics_control(engine: Engine, actor_id: int) -> list[Any]:
    return _require_vehicle(engine, actor_id).physics


@rpc
def apply_physics_control(engine: Engine, actor_id: int, control: list[Any]) -> None:
    vehicle = _require_vehicle(engine, actor_id)
    control = physics_control.validated(control)
    engine.world.bodies.set_dynamics(vehicle.slot, physics_control.gains(control), physics_control.mass(control))
    vehicle.physics = control


@rpc
def set_vehicle_light_state(engine: Engine, actor_id: int, state: Any) -> None:
    vehicle = _require_vehicle(engine, actor_id)
    flags = state[0] if isinstance(state, list) else state  # a batch command sends the bare number
    vehicle.light_state = int(flags) % 2**32


@rpc
def get_vehicle_light_state(engine: Engine, actor_id: int) -> list[int]:
    return [_require_vehicle(engine, actor_id).light_state]


@rpc
def get_vehicle_light_states(engine: Engine) -> list[Any]:
    return [[actor.id, actor.light_state] for actor in engine.world.vehicles()]


def _set_door(engine: Engine, actor_id: int, door: int, is_open: bool) -> None:
    """As in Unreal, it is no error that the vehicle has no such door."""
    vehicle = _require_vehicle(engine, actor_id)
    if not VEHICLES[vehicle.type_id].has_doors:
        return
    for side in DOOR_SIDES.get(int(door), []):
        if is_open:
            engine.world.bodies.open_doors.add((vehicle.slot, side))
        else:
            engine.world.bodies.open_doors.discard((vehicle.slot, side))


@rpc
def open_vehicle_door(engine: Engine, actor_id: int, door: int) -> None:
    _set_door(engine, actor_id, door, is_open=True)


@rpc
def close_vehicle_door(engine: Engine, actor_id: int, door: int) -> None:
    _set_door(engine, actor_id, door, is_open=False)


@rpc
def set_actor_autopilot(engine: Engine, actor_id: int, enabled: bool, *port: int) -> None:
    """The client's own Traffic Manager does the driving."""
    _require_vehicle(engine, actor_id)


@rpc
def show_vehicle_debug_telemetry(engine: Engine, actor_id: int, enabled: bool) -> None:
    """Accepted, and not drawn."""
    _require_vehicle(engine, actor_id)
