"""Batches of commands. All but two of the commands are RPCs by another name."""

from __future__ import annotations

from typing import Any

from carla_rl.server import wire
from carla_rl.server.engine import Engine
from carla_rl.server.rpc.actors import spawn_actor_with_parent
from carla_rl.server.rpc.episode import tick_cue
from carla_rl.server.rpc.registry import HANDLERS, REQUEST_ERRORS, rpc

# A command's type is its index in CARLA's variant of commands.
SPAWN_COMMAND = 0
CONSOLE_COMMAND = 20
COMMAND_RPCS = {
    1: "destroy_actor",
    2: "apply_control_to_vehicle",
    3: "apply_ackermann_control_to_vehicle",
    4: "apply_control_to_walker",
    5: "apply_physics_control",
    6: "set_actor_transform",
    7: "set_walker_state",
    8: "set_actor_target_velocity",
    9: "set_actor_target_angular_velocity",
    10: "add_actor_impulse",
    11: "add_actor_force",
    12: "add_actor_angular_impulse",
    13: "add_actor_torque",
    14: "set_actor_simulate_physics",
    15: "set_actor_enable_gravity",
    16: "set_actor_autopilot",
    17: "show_vehicle_debug_telemetry",
    18: "set_vehicle_light_state",
    19: "set_actor_location",
    21: "set_traffic_light_state",
}


@rpc
def apply_batch(engine: Engine, commands: list[Any], tick: bool) -> list[Any]:
    responses = [_execute(engine, command) for command in commands]
    if tick:
        tick_cue(engine)
    return responses


def _execute(engine: Engine, command: Any, future_actor_id: int = 0) -> list[Any]:
    """Returns the command's response. In a command chained to a spawn, `future_actor_id` replaces the actor id."""
    try:
        [[command_type, fields]] = command
        if command_type == SPAWN_COMMAND:
            actor_id = _spawn(engine, fields)
        elif command_type in COMMAND_RPCS:
            actor_id = future_actor_id if future_actor_id else int(fields[0])
            handler = HANDLERS[COMMAND_RPCS[command_type]]
            handler(engine, actor_id, *fields[1:])
        elif command_type == CONSOLE_COMMAND:  # accepted, though there is no console
            actor_id = 0
        else:
            raise wire.RpcError(f"the lite server does not support batch command {command_type}")
    except REQUEST_ERRORS as error:
        return wire.failure(error)
    return wire.success(actor_id)


def _spawn(engine: Engine, fields: list[Any]) -> int:
    """Spawns an actor, executes the commands chained to it with `then`, and returns its id."""
    description, transform, optional_parent, *_, chained_commands = fields
    parent_id = optional_parent[1] if optional_parent[0] else 0
    actor_id, *_ = spawn_actor_with_parent(engine, description, transform, parent_id)
    for command in chained_commands:
        _execute(engine, command, future_actor_id=actor_id)
    return actor_id
