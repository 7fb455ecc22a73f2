"""RPCs for the episode: its clock, settings, weather and town."""

from __future__ import annotations

from typing import Any

from carla_rl.server import wire
from carla_rl.server.engine import Engine, EpisodeSettings, Weather, log
from carla_rl.server.rpc.registry import parse_float, parse_floats, rpc
from carla_rl.sim.carla.address import LITE_SUFFIX


@rpc
def version(engine: Engine) -> str:
    return engine.protocol.version + LITE_SUFFIX


@rpc
def get_episode_info(engine: Engine) -> list[Any]:
    return [engine.episode_id, get_sensor_token(engine, wire.EPISODE_STREAM)]


@rpc
def get_sensor_token(engine: Engine, stream_id: int) -> list[bytes]:
    return [wire.stream_token(stream_id % 2**32, engine.stream_port)]


@rpc
def get_episode_settings(engine: Engine) -> EpisodeSettings:
    return engine.settings


def _parse_fixed_delta_seconds(optional: list[Any]) -> tuple[float, ...]:
    is_set = optional[0]
    if not is_set:
        return (False,)
    (seconds,) = parse_floats(optional[1:], 1)
    if seconds != 0 and not 1e-6 <= seconds <= 10:
        raise wire.RpcError("fixed_delta_seconds must be from 0.000001 to 10")
    return (True, seconds)


@rpc
def set_episode_settings(engine: Engine, settings: list[Any]) -> int:
    fixed_delta_seconds = _parse_fixed_delta_seconds(settings[2])
    defaults: tuple[Any, ...] = EpisodeSettings()
    values = [type(default)(value) for default, value in zip(defaults, settings, strict=True)]
    engine.settings = EpisodeSettings._make(values)._replace(fixed_delta_seconds=fixed_delta_seconds)
    return engine.frame


@rpc
def tick_cue(engine: Engine) -> int:
    """Requests a tick, and returns the frame that it will have."""
    engine.pending_ticks += 1
    return engine.frame + engine.pending_ticks


@rpc
def get_weather_parameters(engine: Engine) -> Weather:
    return engine.weather


@rpc
def set_weather_parameters(engine: Engine, weather: list[float]) -> None:
    engine.weather = Weather._make(parse_floats(weather, len(Weather._fields)))


@rpc
def get_required_files(engine: Engine, folder: str) -> list[str]:
    return []


@rpc
def get_available_maps(engine: Engine) -> list[str]:
    return [f"/Game/Carla/Maps/{name}" for name in engine.maps]


@rpc
def load_new_episode(engine: Engine, path: str, reset_settings: bool, layers: int) -> None:
    """An empty name reloads the current map."""
    _, _, map_name = path.rpartition("/")
    engine.load_episode(map_name if map_name else engine.world.map_name)
    if reset_settings:
        engine.settings = EpisodeSettings()


@rpc
def copy_opendrive_to_file(engine: Engine, opendrive: str, parameters: list[Any]) -> None:
    engine.client_opendrive = str(opendrive)
    wall_height = float(parameters[2])
    log.info("received OpenDRIVE, with walls %g m high", wall_height)


@rpc
def get_map_info(engine: Engine) -> list[Any]:
    return [f"Carla/Maps/{engine.world.map_name}", engine.world.spawn_points()]


@rpc
def get_map_data(engine: Engine) -> str:
    return engine.world.opendrive


@rpc
def load_map_layer(engine: Engine, layers: int) -> None:
    """Accepted; there is no scenery."""


@rpc
def unload_map_layer(engine: Engine, layers: int) -> None:
    """Accepted; there is no scenery."""


@rpc
def draw_debug_shape(engine: Engine, shape: Any) -> None:
    """Accepted, and not drawn."""


@rpc
def query_lights_state(engine: Engine, client: str) -> list[Any]:
    """The street lights, of which there are none."""
    return []


@rpc
def update_lights_state(engine: Engine, client: str, lights: list[Any], discard_client: bool) -> None:
    """Accepted; there are no street lights."""


@rpc
def update_day_night_cycle(engine: Engine, client: str, active: bool) -> None:
    """Accepted; there are no street lights for the sun to switch."""


@rpc
def project_point(engine: Engine, location: Any, direction: Any, distance: float) -> list[Any]:
    """Whether the ray hits anything, and the point and its label. `ground_projection` casts one straight down."""
    x, y, z = parse_floats(direction, 3)
    if x or y or z >= 0:
        raise wire.RpcError("the lite server projects points only straight down. Use ground_projection")
    hit = engine.world.project_down(parse_floats(location, 3), parse_float(distance))
    return [hit is not None, hit or [wire.ZERO_VECTOR, 0]]


# Clients' Traffic Managers find one another through the server.


@rpc
def is_traffic_manager_running(engine: Engine, port: int) -> bool:
    return port in engine.traffic_managers


@rpc
def get_traffic_manager_running(engine: Engine, port: int) -> list[Any]:
    return [engine.traffic_managers[port], port] if port in engine.traffic_managers else ["", 0]


@rpc
def add_traffic_manager_running(engine: Engine, address: list[Any]) -> bool:
    host = str(address[0])
    port = int(address[1]) % 2**16
    is_new = port not in engine.traffic_managers
    engine.traffic_managers.setdefault(port, host)
    return is_new


@rpc
def destroy_traffic_manager(engine: Engine, port: int) -> bool:
    return engine.traffic_managers.pop(port, None) is not None
