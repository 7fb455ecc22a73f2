"""The `Simulator` that owns one world on a CARLA or lite server.

The modules that import `carla` are imported only after `Connection` has checked that the client is installed.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from carla_rl.errors import SimulatorError
from carla_rl.roads.town import Town
from carla_rl.sim import contact
from carla_rl.sim.carla import towns
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.sim.carla.connection import Connection
from carla_rl.sim.config import CameraConfig, SensorConfig
from carla_rl.sim.scene import (
    HIT_AS,
    STEP,
    TICKS,
    ActorCounts,
    BodyKind,
    EpisodeWeather,
    Light,
    Scene,
    ScriptedBodies,
    bodies_at,
)

if TYPE_CHECKING:
    from carla_rl.sim.carla.lights import LightController


class CarlaSimulator:
    """Owns a server's world: its town, settings, ticks, actors, lights and weather. A `SceneReader` reads it.

    `preferred_town` is loaded instead of `town` if the server has it. After a SimulatorError, the next `place`
    reconnects.
    """

    def __init__(
        self,
        server: ServerAddress,
        town: str,
        preferred_town: str,
        blueprint: str,
        actor_counts: ActorCounts,
        ticks: int = TICKS,
        sensors: Mapping[str, SensorConfig] | None = None,
    ) -> None:
        self._town_name = town
        self._preferred_town = preferred_town
        self._blueprint = blueprint
        self._actor_counts = actor_counts
        self._ticks = ticks
        self._sensor_configs = sensors or {}
        self._weather: Any = None  # the `carla.WeatherParameters` that each `place` sets
        self._scripted = ScriptedBodies.empty(1, actor_counts.scripted)
        self._warned: set[str] = set()
        self._exit_stack = contextlib.ExitStack()
        # This also runs at exit: a world that was left in synchronous mode would stand still.
        self._finaliser = weakref.finalize(self, self._exit_stack.close)
        try:
            self._server = self._exit_stack.enter_context(server.claim())
            self._connection = Connection(self._server)
            self._exit_stack.callback(self._connection.close)
            self.name = self._connection.simulator
            self.town = self._connect()
        except BaseException:
            self.close()
            raise
        self.scene = Scene.empty(self.town, 1, actor_counts.slots)

    def _connect(self) -> Town:
        """Connects, loads the town and puts the world in synchronous mode. Returns the town as the server has it."""
        from carla_rl.sim.carla.actors import Actors
        from carla_rl.sim.carla.scripted_actors import ScriptedActors
        from carla_rl.sim.carla.sensors import Sensors
        from carla_rl.sim.carla.traffic_manager import TrafficManager

        connection = self._connection
        tick_seconds = STEP / self._ticks
        connection.open()
        connection.take_over()
        town = towns.load(connection, self._town_name, self._preferred_town)
        has_camera = any(isinstance(config, CameraConfig) for config in self._sensor_configs.values())
        connection.set_synchronous(tick_seconds, rendering=has_camera)
        connection.create_reader(town)
        self._sensors = Sensors(connection, self._sensor_configs, tick_seconds)
        with connection.guard("listing its blueprints"):
            self._actors = Actors(connection, self._blueprint, self._actor_counts, tick_seconds, self._sensors)
            self._scripted_actors = ScriptedActors(connection, self._actor_counts.scripted, self._warned)
            connection.world.tick()
        with connection.guard("starting the Traffic Manager"):
            self._traffic_manager = TrafficManager(connection) if self._actor_counts.managed else None
        self._light_controller: LightController | None = None  # until lights are first set
        return town

    def _reconnect(self) -> None:
        if not self._finaliser.alive:
            raise SimulatorError(f"the environment on {self._server} is closed. Make a new one.")
        self._server.wait()
        town = self._connect()
        if town.digest != self.town.digest:
            self._connection.close()
            raise SimulatorError(f"the server {self._server} came back with another {self.town.name}.")

    def place(self, worlds: np.ndarray, starts: np.ndarray, lights: np.ndarray | None = None) -> np.ndarray:
        if self._connection.world is None:
            self._reconnect()
        with self._connection.guard("starting an episode"):
            placed = self._start_episode(starts[0], lights)
        return np.array([placed])

    def _start_episode(self, starts: np.ndarray, lights: np.ndarray | None) -> bool:
        """Returns False if the ego's spot is occupied."""
        starts = self._without_occupied(starts)
        if starts["kind"][0] == BodyKind.NONE or self._scripted_hit(bodies_at(starts[:1])) != BodyKind.NONE:
            return False
        self._update_scripted_actors()  # first, since those of the last episode may stand on the ego's spot
        traffic_manager = self._traffic_manager
        managed_slots = self._actor_counts.managed_slots
        if traffic_manager is not None:
            traffic_manager.set_autopilot(self._actors.ids[managed_slots], enabled=False)
            traffic_manager.seed(starts)
            if lights is None:  # the Traffic Manager would obey lights that the ego cannot see
                lights = np.full_like(self.scene.lights, Light.OFF)
        if self._weather is not None:
            self._connection.set_weather(self._weather)
        if lights is not None:
            self._set_lights(lights, force=traffic_manager is not None)  # seeding it has reset them
        if not self._actors.place(starts):
            return False
        self._connection.reader.request_relist()
        self._update_scene()
        if traffic_manager is not None:
            traffic_manager.set_autopilot(self._actors.ids[managed_slots], enabled=True)
        return True

    def _without_occupied(self, starts: np.ndarray) -> np.ndarray:
        """Empties the STARTs that other clients' actors stand on. A teleport, unlike a spawn, is never refused."""
        snapshot = self._connection.world.get_snapshot()
        external = self._connection.reader.external_bodies(snapshot, self._actors.ids, self._ignored_ids())
        starts = starts.copy()
        if len(external) == 0:
            return starts
        for slot, body in enumerate(bodies_at(starts)):
            bodies = np.append(body, external)
            if contact.first_overlap(bodies[None], 0)[0] >= 0:
                starts["kind"][slot] = BodyKind.NONE
        return starts

    def step(self, controls: np.ndarray, lights: np.ndarray | None = None) -> None:
        with self._guard("ticking"):
            if lights is not None:
                self._set_lights(lights)
            commands = self._actors.control_commands(controls[0])
            for ticks_left in reversed(range(self._ticks)):
                self._update_scripted_actors(seconds_early=ticks_left * STEP / self._ticks)
                self._connection.tick(commands)
                commands = []
            self._update_scene()

    def replace(self, world: int, slot: int, start: np.void) -> None:
        with self._guard("replacing a car"):
            self._actors.replace(slot, start)

    def set_scripted(self, scripted: ScriptedBodies) -> None:
        scripted.check_shape(1, self._actor_counts.scripted)
        self._scripted = scripted

    def set_vehicle_parameters(self, worlds: np.ndarray, parameters: np.ndarray) -> None:
        """Does nothing: a server's car has its own dynamics."""

    def set_weather(self, weather: EpisodeWeather) -> None:
        from carla_rl.sim.carla.weather import preset_parameters

        self._weather = preset_parameters(weather)

    def set_weather_parameters(self, values: Mapping[str, float]) -> None:
        from carla_rl.sim.carla.weather import parameters_from

        self._weather = parameters_from(values)
        if self._connection.world is not None:  # otherwise the next `place` sets it, once it has reconnected
            with self._connection.guard("setting the weather"):
                self._connection.set_weather(self._weather)

    def state(self) -> list[np.ndarray] | None:
        return None

    def close(self) -> None:
        self._finaliser()

    def _guard(self, activity: str) -> contextlib.AbstractContextManager[None]:
        """`Connection.guard`, for calls that cannot reconnect."""
        if self._connection.world is None:
            raise SimulatorError(f"the connection to the server {self._server} is closed. Reset to connect again.")
        return self._connection.guard(activity)

    def _set_lights(self, lights: np.ndarray, force: bool = False) -> None:
        if self._light_controller is None:
            from carla_rl.sim.carla.lights import LightController

            self._light_controller = LightController(self._connection)
        self._light_controller.set_states(lights[0], force)

    def _update_scripted_actors(self, seconds_early: float = 0.0) -> None:
        if self._actor_counts.scripted:
            self._scripted_actors.update(self._scripted, seconds_early)

    def _ignored_ids(self) -> set[int]:
        """Those of our actors that the reader is not to take for another client's."""
        return {*self._actors.destroyed_ids, *self._scripted_actors.ids}

    def _scripted_hit(self, ego: np.ndarray) -> int:
        """What an overlap of this BODY (1,) with a scripted one is reported as."""
        if not self._actor_counts.scripted:
            return BodyKind.NONE
        bodies = np.concatenate([ego, self._scripted.bodies[0]])
        slot = contact.first_overlap(bodies[None], 0)[0]
        return HIT_AS[bodies["kind"][slot]] if slot >= 0 else BodyKind.NONE

    def _update_scene(self) -> None:
        """Reads the last tick and our sensors into the scene, and destroys those of our actors that were lost."""
        scene = self.scene
        actors = self._actors
        reader = self._connection.reader
        snapshot = self._connection.world.get_snapshot()
        counts = self._actor_counts
        lost_slots = reader.read_bodies(scene, snapshot, actors.ids + [0] * counts.scripted, self._ignored_ids())
        if lost_slots:
            actors.destroy(lost_slots)
        if counts.scripted:  # from the arrays, since an actor without physics reports no velocity
            scene.bodies[:, counts.size : counts.size + counts.scripted] = self._scripted.bodies
            self._scripted_actors.drop_lost(snapshot)
        self._sensors.read(scene, snapshot.frame)
        ego_ids = actors.ids[: counts.learners]
        hits = actors.collision_sensors.pop_collisions(ego_ids, self._scripted_actors.debris_ids)
        scripted_slot = self._scripted_actors.slot_hit(int(hits.actor_ids[0]), scene.ego[0])
        scene.sensed_slot = -1 if scripted_slot is None else counts.size + scripted_slot
        scene.ego_collisions = hits.kinds
        if scene.ego_collisions[0] == BodyKind.NONE:  # a teleport raises no event
            scene.ego_collisions[0] = self._scripted_hit(scene.ego)
        scene.collided[0] = scene.ego_collisions[0]
        if self._light_controller is not None:  # otherwise the task has no lights, and they stay off in the scene
            reader.read_lights(scene)
