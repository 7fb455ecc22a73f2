"""The lite server's clock and episodes: when to tick, and what to publish on which stream."""

from __future__ import annotations

import heapq
import itertools
import logging
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from carla_rl import carla_towns
from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog, town_cache
from carla_rl.roads.opendrive import GENERATED_MAP_NAME
from carla_rl.server import blueprints, wire
from carla_rl.server.actor import CarlaActor
from carla_rl.server.world import SensorData, World
from carla_rl.sim.config import VehicleConfig
from carla_rl.sim.perspective import Atmosphere
from carla_rl.sim.sensors import scenery

ASYNCHRONOUS_TICK_SECONDS = 0.05  # the wall-clock period of ticks in asynchronous mode
IDLE_SECONDS = 1.0  # how long to wait for a request in synchronous mode, when nothing is due
MIN_DELTA_SECONDS = 1e-3  # the limits of a variable time step
MAX_DELTA_SECONDS = 0.1
LATE_DATA_PROBABILITY = 0.25  # that sensor data arrives after the client's `tick` has returned
LATE_DATA_SECONDS = 0.003

log = logging.getLogger("carla_rl.server")


class EpisodeSettings(NamedTuple):
    """`carla.WorldSettings`, in the order of the wire. Only the first three have an effect."""

    synchronous_mode: bool = False
    no_rendering_mode: bool = False
    fixed_delta_seconds: tuple[float, ...] = (False,)  # an optional: (False,) or (True, seconds)
    substepping: bool = True
    max_substep_delta_time: float = 0.01
    max_substeps: int = 10
    max_culling_distance: float = 0.0
    deterministic_ragdolls: bool = True
    tile_stream_distance: float = 3000.0
    actor_active_distance: float = 2000.0
    spectator_as_ego: bool = True


class Weather(NamedTuple):
    """`carla.WeatherParameters`, in the order of the wire. The defaults are ClearNoon's."""

    cloudiness: float = 5.0
    precipitation: float = 0.0
    precipitation_deposits: float = 0.0
    wind_intensity: float = 10.0
    sun_azimuth_angle: float = -1.0
    sun_altitude_angle: float = 45.0
    fog_density: float = 2.0
    fog_distance: float = 0.75
    fog_falloff: float = 0.1
    wetness: float = 0.0
    scattering_intensity: float = 1.0
    mie_scattering_scale: float = 0.03
    rayleigh_scattering_scale: float = 0.0331
    dust_storm: float = 0.0


class _QueuedMessage(NamedTuple):
    due: float  # by `time.monotonic`
    frame: int
    stream_id: int
    message: bytes


class Engine:
    """The state of a server that outlasts an episode. It has no sockets: a SocketServer sets its two callbacks."""

    def __init__(
        self,
        town: str,
        port: int,
        protocol: wire.ProtocolVersion,
        tick_delay: float = 0.0,
        vehicle_config: VehicleConfig | None = None,
    ) -> None:
        """`tick_delay` makes each tick take that many seconds, as Unreal's do."""
        self.protocol = protocol
        self.stream_port = port + 1
        self.publish: Callable[[int, bytes], None] = lambda stream_id, message: None
        self.has_subscriber: Callable[[int], bool] = lambda stream_id: True
        self.settings = EpisodeSettings()
        self.weather = Weather()
        self.frame = 0
        self.pending_ticks = 0  # requested by clients, and not yet run
        self.episode_id = random.getrandbits(48)
        self.actor_ids = itertools.count(wire.EPISODE_STREAM + 1)  # a sensor's id is also its stream's
        self.traffic_managers: dict[int, str] = {}  # the host of each that has registered, by its port
        self.client_opendrive: str | None = None  # the last that a client sent
        self._tick_delay = tick_delay
        self._vehicle_config = vehicle_config or VehicleConfig()
        self._sensor_queue: list[_QueuedMessage] = []  # a heap
        self._rng = random.Random(0)
        self._last_tick_time = time.monotonic()

        # Unreal lists CARLA's towns and not ours, so a client has to send ours.
        first_map = catalog.find(town)
        self.maps = {
            name: path for name, path in catalog.known_towns().items() if path.parent != town_cache.shipped_folder()
        }
        self.maps[first_map.stem] = first_map
        self.load_episode(first_map.stem)
        self._compile_sensors()

    def _compile_sensors(self) -> None:
        """Measures once now. In a tick, compiling the kernels could outlast a client's time-out."""
        inputs = self.world.sensor_input(np.eye(4), ASYNCHRONOUS_TICK_SECONDS, 0.0, Atmosphere())
        tiny_image = [[name, wire.INT, "1"] for name in ("image_size_x", "image_size_y")]
        for type_id in (blueprints.RGB_CAMERA, blueprints.LIDAR):
            self.world.make_sensor(CarlaActor(0, [0, type_id, tiny_image])).measure(inputs)
        poses = inputs.matrix[None]
        scenery.terrain_near(poses, scenery.solids_of(self.world.town).near(poses))  # a later town may have terrain

    def load_episode(self, map_name: str) -> None:
        """Replaces the world with an empty one on this map."""
        opendrive, source = self._find_opendrive(map_name)
        town = town_cache.from_text(opendrive, map_name, source)
        self.world = World(map_name, opendrive, town, self.actor_ids, self._vehicle_config, self.protocol)
        self.last_snapshot = b""  # for new subscribers
        self.episode_id += 1
        self._snapshot_flags = wire.MAP_CHANGED
        self._last_tick_time = time.monotonic()
        log.info("loaded %s", map_name)

    def _find_opendrive(self, map_name: str) -> tuple[str, str]:
        """The map's text, and its source for error messages."""
        if map_name == GENERATED_MAP_NAME and self.client_opendrive is not None:
            return self.client_opendrive, "that the client sent"
        for name in (map_name, map_name.removesuffix("_Opt")):  # a layered town has the same roads
            if name in self.maps:
                return catalog.read(self.maps[name]), str(self.maps[name])
        official = carla_towns.official_name(map_name.removesuffix("_Opt"))
        if official is not None and official not in self.maps:
            raise CarlaRLError(f"map not found. Run `{carla_towns.command(official)}`, and start the server again")
        raise CarlaRLError("map not found")

    def has_stream(self, stream_id: int) -> bool:
        if stream_id == wire.EPISODE_STREAM:
            return True
        actor = self.world.actors.get(stream_id)
        return actor is not None and bool(actor.stream_token)

    def poll(self) -> float:
        """Publishes the sensor data that is due and runs at most one tick. Returns the seconds until more is due."""
        now = time.monotonic()
        self._publish_due(now)
        if self.pending_ticks:
            self.pending_ticks -= 1
            self._tick()
        elif not self.settings.synchronous_mode and now >= self._last_tick_time + ASYNCHRONOUS_TICK_SECONDS:
            self._tick()
        return self._seconds_until_due(now)

    def _publish_due(self, now: float) -> None:
        while self._sensor_queue and self._sensor_queue[0].due <= now:
            queued = heapq.heappop(self._sensor_queue)
            self.publish(queued.stream_id, queued.message)

    def _seconds_until_due(self, now: float) -> float:
        if self.pending_ticks:
            return 0.0
        if self.settings.synchronous_mode:
            seconds = IDLE_SECONDS
        else:
            seconds = self._last_tick_time + ASYNCHRONOUS_TICK_SECONDS - now
        if self._sensor_queue:
            seconds = min(seconds, self._sensor_queue[0].due - now)
        return max(seconds, 0.0)

    def _delta_seconds(self, now: float) -> float:
        is_set, *fixed = self.settings.fixed_delta_seconds
        if is_set and fixed[0] > 0:
            return fixed[0]
        return min(max(now - self._last_tick_time, MIN_DELTA_SECONDS), MAX_DELTA_SECONDS)

    def _tick(self) -> None:
        if self._tick_delay:
            time.sleep(self._tick_delay)
        now = time.monotonic()
        dt = self._delta_seconds(now)
        self.frame += 1
        self._last_tick_time = now
        actor_snapshots, collision_events = self.world.tick(dt)
        for data in collision_events:  # Unreal sends these during its physics step, so before the snapshot
            self._queue_sensor_data(data, now)
        self._publish_due(now)
        self._publish_snapshot(actor_snapshots, now, dt)

        air = None
        if not self.settings.no_rendering_mode:
            air = Atmosphere(self.weather.cloudiness, self.weather.sun_altitude_angle, self.weather.fog_density)
        for data in self.world.measure(dt, air, self.has_subscriber):
            self._queue_sensor_data(data, now)

    def _publish_snapshot(self, actor_snapshots: list[bytes], now: float, dt: float) -> None:
        payload = wire.world_snapshot(self.episode_id, now, dt, self._snapshot_flags, actor_snapshots)
        self._snapshot_flags = 0
        self.last_snapshot = wire.sensor_message(
            self.protocol.snapshot_sensor_type, self.frame, self.world.elapsed_seconds, wire.IDENTITY, payload
        )
        self.publish(wire.EPISODE_STREAM, self.last_snapshot)

    def _queue_sensor_data(self, data: SensorData, now: float) -> None:
        """Some of it is delayed, as in Unreal, but none overtakes what is already queued."""
        transform = self.world.transform_of(data.sensor)
        message = wire.sensor_message(data.sensor_type, self.frame, self.world.elapsed_seconds, transform, data.payload)
        due = now
        if self._rng.random() < LATE_DATA_PROBABILITY:
            due += LATE_DATA_SECONDS
        for queued in self._sensor_queue:
            due = max(due, queued.due)
        heapq.heappush(self._sensor_queue, _QueuedMessage(due, self.frame, data.sensor.id, message))
