"""The `Simulator` that owns one world on a CARLA or lite server.

The modules that import `carla` are imported only after `Connection` has checked that the client is installed.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from carla_rl.errors import SimulatorError
from carla_rl.roads.town import Town
from carla_rl.sim import contact
from carla_rl.sim.carla import towns
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.sim.carla.connection import Connection
from carla_rl.sim.config import CameraConfig
from carla_rl.sim.scene import STEP, TICKS, ActorCounts, BodyKind, EpisodeWeather, Light, Scene, bodies_at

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
        cameras: Mapping[str, CameraConfig] | None = None,
    ) -> None:
        self._town_name = town
        self._preferred_town = preferred_town
        self._blueprint = blueprint
        self._actor_counts = actor_counts
        self._ticks = ticks
        self._camera_configs = cameras or {}
        self._weather: EpisodeWeather | None = None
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
        from carla_rl.sim.carla.cameras import Cameras
        from carla_rl.sim.carla.traffic_manager import TrafficManager

        connection = self._connection
        tick_seconds = STEP / self._ticks
        connection.open()
        connection.take_over()
        town = towns.load(connection, self._town_name, self._preferred_town)
        connection.set_synchronous(tick_seconds, rendering=bool(self._camera_configs))
        connection.create_reader(town)
        self._cameras = Cameras(connection, self._camera_configs)
        with connection.guard("listing its blueprints"):
            self._actors = Actors(connection, self._blueprint, self._actor_counts, tick_seconds, self._cameras)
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
        from carla_rl.sim.carla.weather import weather_parameters

        starts = self._without_occupied(starts)
        if starts["kind"][0] == BodyKind.NONE:
            return False
        traffic_manager = self._traffic_manager
        managed_slots = self._actor_counts.managed_slots
        if traffic_manager is not None:
            traffic_manager.set_autopilot(self._actors.ids[managed_slots], enabled=False)
            traffic_manager.seed(starts)
            if lights is None:  # the Traffic Manager would obey lights that the ego cannot see
                lights = np.full_like(self.scene.lights, Light.OFF)
        if self._weather is not None:
            self._connection.set_weather(weather_parameters(self._weather))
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
        external = self._connection.reader.external_bodies(snapshot, self._actors.ids, self._actors.destroyed_ids)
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
            self._actors.apply_controls(controls[0])
            for _ in range(self._ticks):
                self._connection.tick()
            self._update_scene()

    def replace(self, world: int, slot: int, start: np.void) -> None:
        with self._guard("replacing a car"):
            self._actors.replace(slot, start)

    def set_vehicle_parameters(self, worlds: np.ndarray, parameters: np.ndarray) -> None:
        """Does nothing: a server's car has its own dynamics."""

    def set_weather(self, weather: EpisodeWeather) -> None:
        self._weather = weather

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

    def _update_scene(self) -> None:
        """Reads the last tick and our sensors into the scene, and destroys those of our actors that were lost."""
        scene = self.scene
        actors = self._actors
        reader = self._connection.reader
        snapshot = self._connection.world.get_snapshot()
        lost_slots = reader.read_bodies(scene, snapshot, actors.ids, actors.destroyed_ids)
        if lost_slots:
            actors.destroy(lost_slots)
        scene.images = self._cameras.images(snapshot.frame)
        ego_ids = actors.ids[: self._actor_counts.learners]
        scene.ego_collisions = actors.collision_sensors.pop_collisions(ego_ids)
        scene.collided[0] = scene.ego_collisions[0]
        if self._light_controller is not None:  # otherwise the task has no lights, and they stay off in the scene
            reader.read_lights(scene)
