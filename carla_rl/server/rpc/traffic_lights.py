"""RPCs for traffic lights."""

from __future__ import annotations

from carla_rl.server.engine import Engine
from carla_rl.server.rpc.registry import parse_float, rpc
from carla_rl.server.traffic_lights import SignalInterval


@rpc
def set_traffic_light_state(engine: Engine, actor_id: int, state: int) -> None:
    engine.world.lights.set_state(actor_id, int(state))


@rpc
def set_traffic_light_green_time(engine: Engine, actor_id: int, seconds: float) -> None:
    engine.world.lights.set_duration(actor_id, SignalInterval.GREEN, parse_float(seconds))


@rpc
def set_traffic_light_yellow_time(engine: Engine, actor_id: int, seconds: float) -> None:
    engine.world.lights.set_duration(actor_id, SignalInterval.YELLOW, parse_float(seconds))


@rpc
def set_traffic_light_red_time(engine: Engine, actor_id: int, seconds: float) -> None:
    engine.world.lights.set_duration(actor_id, SignalInterval.RED, parse_float(seconds))


@rpc
def get_group_traffic_lights(engine: Engine, actor_id: int) -> list[int]:
    return engine.world.lights.group_members(actor_id)


@rpc
def freeze_all_traffic_lights(engine: Engine, frozen: bool) -> None:
    engine.world.lights.freeze(bool(frozen))


@rpc
def freeze_traffic_light(engine: Engine, actor_id: int, frozen: bool) -> None:
    """As in Unreal, this freezes them all."""
    engine.world.lights.index_of(actor_id)  # it must be a light
    freeze_all_traffic_lights(engine, frozen)


@rpc
def reset_all_traffic_lights(engine: Engine) -> None:
    engine.world.lights.reset()


@rpc
def reset_traffic_light_group(engine: Engine, actor_id: int) -> None:
    engine.world.lights.reset_group(actor_id)
