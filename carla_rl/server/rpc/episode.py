"""Calls about the episode: its clock, settings, weather and town."""

from __future__ import annotations

from typing import Any

from carla_rl.server import wire
from carla_rl.server.engine import DEFAULT_SETTINGS, Engine, log
from carla_rl.server.rpc.registry import call, numbers
from carla_rl.sim.carla.address import LITE_MARK


@call
def version(engine: Engine) -> str:
    return engine.dialect.version + LITE_MARK


@call
def get_episode_info(engine: Engine) -> list[Any]:
    return [engine.episode, get_sensor_token(engine, wire.EPISODE_STREAM)]


@call
def get_sensor_token(engine: Engine, stream: int) -> list[bytes]:
    return [wire.token(stream % 2**32, engine.stream_port)]


@call
def get_episode_settings(engine: Engine) -> list[Any]:
    return engine.settings


@call
def set_episode_settings(engine: Engine, settings: list[Any]) -> int:
    fixed = [True, *numbers(settings[2][1:], 1)] if settings[2][0] else [False]
    if fixed[0] and not (fixed[1] == 0 or 1e-6 <= fixed[1] <= 10):
        raise wire.Refusal("fixed_delta_seconds must be from 0.000001 to 10")
    kept = [type(default)(value) for default, value in zip(DEFAULT_SETTINGS, settings, strict=True)]
    engine.settings = [*kept[:2], fixed, *kept[3:]]
    return engine.frame


@call
def tick_cue(engine: Engine) -> int:
    engine.cues += 1
    return engine.frame + engine.cues


@call
def get_weather_parameters(engine: Engine) -> list[float]:
    return engine.weather


@call
def set_weather_parameters(engine: Engine, weather: list[float]) -> None:
    engine.weather = numbers(weather, 14)


@call
def get_required_files(engine: Engine, folder: str) -> list[str]:
    return []


@call
def get_available_maps(engine: Engine) -> list[str]:
    return [f"/Game/Carla/Maps/{name}" for name in engine.maps]


@call
def load_new_episode(engine: Engine, name: str, reset_settings: bool, layers: int) -> None:
    engine.load(name.rpartition("/")[2] or engine.world.name)
    if reset_settings:
        engine.settings = list(DEFAULT_SETTINGS)


@call
def copy_opendrive_to_file(engine: Engine, text: str, parameters: list[Any]) -> None:
    engine.sent_text = str(text)
    log.info("received OpenDRIVE, with walls %g m high", float(parameters[2]))


@call
def get_map_info(engine: Engine) -> list[Any]:
    return [f"Carla/Maps/{engine.world.name}", engine.world.spawn_points()]


@call
def get_map_data(engine: Engine) -> str:
    return engine.world.text


@call
def load_map_layer(engine: Engine, layers: int) -> None:
    """Accepted; there is no scenery."""


@call
def unload_map_layer(engine: Engine, layers: int) -> None:
    """Accepted too."""


@call
def draw_debug_shape(engine: Engine, shape: Any) -> None:
    """Accepted, and not drawn."""


@call
def query_lights_state(engine: Engine, client: str) -> list[Any]:
    """Of street lights."""
    return []


# Clients' Traffic Managers find one another through the server.


@call
def is_traffic_manager_running(engine: Engine, port: int) -> bool:
    return port in engine.managers


@call
def get_traffic_manager_running(engine: Engine, port: int) -> list[Any]:
    return [engine.managers[port], port] if port in engine.managers else ["", 0]


@call
def add_traffic_manager_running(engine: Engine, address: list[Any]) -> bool:
    host = str(address[0])
    port = int(address[1]) % 2**16
    is_new = port not in engine.managers
    engine.managers.setdefault(port, host)
    return is_new


@call
def destroy_traffic_manager(engine: Engine, port: int) -> bool:
    return engine.managers.pop(port, None) is not None
