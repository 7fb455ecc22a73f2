"""Calls about traffic lights."""

from __future__ import annotations

from carla_rl.server.engine import Engine
from carla_rl.server.rpc.registry import call, numbers
from carla_rl.server.traffic_lights import Stage


@call
def set_traffic_light_state(engine: Engine, actor: int, state: int) -> None:
    engine.world.lights.set_state(actor, int(state))


@call
def set_traffic_light_green_time(engine: Engine, actor: int, seconds: float) -> None:
    engine.world.lights.set_time(actor, Stage.GREEN, *numbers([seconds], 1))


@call
def set_traffic_light_yellow_time(engine: Engine, actor: int, seconds: float) -> None:
    engine.world.lights.set_time(actor, Stage.YELLOW, *numbers([seconds], 1))


@call
def set_traffic_light_red_time(engine: Engine, actor: int, seconds: float) -> None:
    engine.world.lights.set_time(actor, Stage.RED, *numbers([seconds], 1))


@call
def get_group_traffic_lights(engine: Engine, actor: int) -> list[int]:
    return engine.world.lights.group_of(actor)


@call
def freeze_all_traffic_lights(engine: Engine, frozen: bool) -> None:
    engine.world.lights.freeze(bool(frozen))


@call
def freeze_traffic_light(engine: Engine, actor: int, frozen: bool) -> None:
    """As in Unreal, this freezes them all."""
    engine.world.lights.number(actor)
    freeze_all_traffic_lights(engine, frozen)


@call
def reset_all_traffic_lights(engine: Engine) -> None:
    engine.world.lights.reset()


@call
def reset_traffic_light_group(engine: Engine, actor: int) -> None:
    engine.world.lights.reset(actor)
