"""Batches of commands. All but two are calls by another name."""

from __future__ import annotations

from typing import Any

from carla_rl.server.engine import Engine
from carla_rl.server.rpc.registry import CALLS, FAILURES, call
from carla_rl.server.wire import Refusal

SPAWN = 0
CONSOLE = 20
COMMANDS = {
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


@call
def apply_batch(engine: Engine, commands: list[Any], tick: bool) -> list[Any]:
    results = [_carry_out(engine, command, spawned=0) for command in commands]
    if tick:
        CALLS["tick_cue"](engine)
    return results


def _carry_out(engine: Engine, command: Any, spawned: int) -> list[Any]:
    try:
        [[index, fields]], actor = command, 0
        if index == SPAWN:
            description, pose, parent, *_, following = fields
            actor = CALLS["spawn_actor_with_parent"](engine, description, pose, parent[1] if parent[0] else 0)[0]
            for each in following:
                _carry_out(engine, each, spawned=actor)
        elif index in COMMANDS:
            actor = spawned or int(fields[0])
            CALLS[COMMANDS[index]](engine, actor, *fields[1:])
        elif index != CONSOLE:  # there is no console to tell
            raise Refusal(f"the lite server does not support batch command {index}")
    except FAILURES as error:
        return [[0, [str(error)]]]
    return [[1, actor]]
