"""A connection to a server: its settings, its ticks, and restoring the world afterwards."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from carla_rl.errors import SimulatorError
from carla_rl.files import can_create_in, expand_path, home
from carla_rl.roads.town import Town
from carla_rl.sim.carla.address import ServerAddress, simulator_name
from carla_rl.sim.carla.reading.scene_reader import SceneReader
from carla_rl.sim.carla.versions import check_version, require_client

ROLE_NAME = "carla_rl"  # the role_name of our actors, by which those of a crashed run are recognised
MAX_SUBSTEP_SECONDS = 0.01
MAX_SUBSTEPS = 10

SLOW_TICK_SECONDS = 0.005  # a tick that takes longer is waited for by sleeping
SLEEP_FRACTION = 0.9  # of the expected tick time; after that the frame is polled
POLL_SECONDS = 0.0005
TICK_TIME_GROWTH = 1.2  # limits how fast the expected tick time rises

# The client warns of any difference in the version strings, whose releases we have compared, and of unused map data.
HARMLESS_WARNINGS = re.compile(rb"Version mismatch detected|API version +=|cannot parse georeference")
STDERR = 2  # the file descriptor


class Connection:
    """Holds every object of the `carla` client.

    They must all be dropped when a server fails: one that outlives a restart of the server on the same port aborts
    this process. Other classes therefore keep actor ids, and reach client objects only through this one.
    """

    def __init__(self, server: ServerAddress) -> None:
        require_client()
        version = server.wait()
        check_version(server, version)
        self.server = server
        self.simulator = simulator_name(version)
        self.client: Any = None
        self.world: Any = None
        self.traffic_manager: Any = None
        self.actors: list[Any] = []  # the ego, then our sensors
        self.spawned_ids: set[int] = set()  # of our other actors
        self.frozen_lights: list[Any] = []
        self._listening_sensors: list[Any] = []
        self._reader: SceneReader | None = None
        self._original_settings: Any = None
        self._original_weather: Any = None
        self._expected_tick_time = 0.0  # about the least that a tick has taken lately

    @contextlib.contextmanager
    def guard(self, activity: str) -> Iterator[None]:
        """Turns the client's errors into SimulatorError, and drops the client. `activity` follows "while" there."""
        try:
            yield
        except RuntimeError as error:
            traceback.clear_frames(error.__traceback__)  # their variables may be client objects
            self._drop_client()
            reason = "did not answer in time" if str(error).startswith("time-out") else f"failed ({error})"
            raise SimulatorError(f"the server {self.server} {reason} while {activity}.") from None

    def open(self) -> None:
        import carla

        with self.guard("connecting"):
            # By default the client starts a thread for every core.
            self.client = carla.Client(self.server.host, self.server.port, worker_threads=1)
            if not can_create_in(expand_path("~/carlaCache")):  # where the client keeps the maps that Unreal sends
                self.client.set_files_base_folder(str(home() / "carlaCache"))
            self.client.set_timeout(self.server.timeouts.load)
            with filter_client_warnings():
                self.world = self.client.get_world()

    def take_over(self) -> None:
        """Lets the world run until its state has reached us, and removes what a crashed run of ours left in it."""
        import carla

        with self.guard("connecting"):
            self._original_settings = self.world.get_settings()
            # In synchronous mode nothing would arrive, and a tick could outrun our subscription.
            if self._original_settings.synchronous_mode:
                self.world.apply_settings(carla.WorldSettings())
            self.world.wait_for_tick(self.server.timeouts.load)
            leftover_ids = [
                actor.id for actor in self.world.get_actors() if actor.attributes.get("role_name") == ROLE_NAME
            ]
            if leftover_ids:
                self._destroy_actors(sorted(leftover_ids, reverse=True))
                # The settings that we found are the crashed run's too, so the defaults are restored instead.
                self._original_settings.synchronous_mode = False
                self._original_settings.fixed_delta_seconds = 0.0
                self._original_settings.no_rendering_mode = False
                self.world.freeze_all_traffic_lights(False)

    def set_synchronous(self, tick_seconds: float, rendering: bool) -> None:
        with self.guard("changing to synchronous mode"):
            settings = self.world.get_settings()
            settings.synchronous_mode = True
            settings.fixed_delta_seconds = tick_seconds
            settings.substepping = True
            settings.max_substep_delta_time = MAX_SUBSTEP_SECONDS
            settings.max_substeps = MAX_SUBSTEPS
            settings.no_rendering_mode = not rendering  # the renderer is most of a tick's cost
            self.world.apply_settings(settings)
            self.client.set_timeout(self.server.timeouts.tick)

    def create_reader(self, town: Town) -> None:
        """Makes `reader`, once the town is loaded. It is kept here because it holds client objects."""
        self._reader = SceneReader(self.world, town)

    @property
    def reader(self) -> SceneReader:
        assert self._reader is not None
        return self._reader

    def tick(self, commands: Sequence[Any] = ()) -> None:
        """Applies the commands, advances the world by one tick, and waits for its frame. Commands may fail unnoticed.

        One message carries both, so the tick cannot overtake them, and no answer is waited for. That is not possible
        with a Traffic Manager, which only the client's own `tick` steps.
        """
        if self.traffic_manager is not None:
            self.apply_batch(optional=commands)
            self.world.tick()
            return
        start_time = time.monotonic()
        previous_frame = self.world.get_snapshot().frame
        self.client.apply_batch(commands, True)
        self._wait_for_frame(previous_frame, deadline=start_time + self.server.timeouts.tick)
        upper_bound = TICK_TIME_GROWTH * self._expected_tick_time + SLOW_TICK_SECONDS / 10
        self._expected_tick_time = min(time.monotonic() - start_time, upper_bound)

    def _wait_for_frame(self, previous_frame: int, deadline: float) -> None:
        """Spins while a fast server works, as the client's own `tick` always does, and sleeps for a slow one."""
        spin_until = time.monotonic() + SLOW_TICK_SECONDS
        if self._expected_tick_time >= SLOW_TICK_SECONDS:
            time.sleep(SLEEP_FRACTION * self._expected_tick_time)
        while self.world.get_snapshot().frame == previous_frame:
            now = time.monotonic()
            if now > deadline:
                raise RuntimeError("time-out of a tick")
            if now < spin_until:
                os.sched_yield()
            else:
                time.sleep(POLL_SECONDS)

    def set_weather(self, weather: Any) -> None:
        if self._original_weather is None:
            self._original_weather = self.world.get_weather()
        self.world.set_weather(weather)
        self.world.get_weather()  # the call above is not waited for, and a tick could overtake it

    def apply_batch(self, required: Sequence[Any] = (), optional: Sequence[Any] = ()) -> list[int]:
        """Sends commands and waits for the server to take them; sent singly, they can be lost or overtaken by the tick.

        Raises if a required one fails. Returns the actor id of each optional one, or 0 if it failed.
        """
        commands = [*required, *optional]
        if not commands:
            return []
        responses = self.client.apply_batch_sync(commands, False)
        for response in responses[: len(required)]:
            if response.error:
                raise RuntimeError(response.error)
        return [0 if response.error else response.actor_id for response in responses[len(required) :]]

    def spawn_sensor(self, blueprint: Any, transform: Any, parent: Any, callback: Callable[[Any], None]) -> int:
        """Attaches a sensor to `parent`, starts listening to it, and returns its id."""
        sensor = self.world.spawn_actor(blueprint, transform, parent)
        self.actors.append(sensor)
        sensor.listen(callback)
        self._listening_sensors.append(sensor)
        return sensor.id

    def destroy_sensor(self, sensor_id: int) -> None:
        import carla

        for sensor in list(self._listening_sensors):
            if sensor.id == sensor_id:
                sensor.stop()
                self._listening_sensors.remove(sensor)
                self.actors.remove(sensor)
                self.apply_batch(optional=[carla.command.DestroyActor(sensor_id)])

    def close(self) -> None:
        """Restores the world if the server still answers. Each call to a dead one would wait out the time-out."""
        taken_over = self.world is not None and self._original_settings is not None
        if taken_over and self.server.version() is not None:
            with contextlib.suppress(RuntimeError):
                self._restore_world()
        self._drop_client()

    def _restore_world(self) -> None:
        """Destroys our actors, and puts the lights, the weather and the settings back."""
        self.client.set_timeout(self.server.timeouts.tick)
        self._stop_sensors()
        if self.traffic_manager is not None:
            self.traffic_manager.shut_down()
        if self.frozen_lights:
            self.world.freeze_all_traffic_lights(False)
            self.world.reset_all_traffic_lights()
        if self._original_weather is not None:
            self.world.set_weather(self._original_weather)
        sensor_and_ego_ids = [actor.id for actor in reversed(self.actors)]
        self._destroy_actors(list(self.spawned_ids) + sensor_and_ego_ids)
        if self.world.get_settings().synchronous_mode:
            self.world.tick()  # other clients see the actors go even if the world was found synchronous
        self.world.apply_settings(self._original_settings)

    def _destroy_actors(self, actor_ids: Sequence[int]) -> None:
        import carla

        self.client.apply_batch_sync([carla.command.DestroyActor(actor_id) for actor_id in actor_ids])

    def _stop_sensors(self) -> None:
        while self._listening_sensors:
            self._listening_sensors.pop().stop()

    def _drop_client(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._stop_sensors()
        self.actors = []
        self._listening_sensors = []
        self.frozen_lights = []
        self.spawned_ids = set()
        self._reader = None
        self.traffic_manager = None
        self.world = None
        self.client = None


@contextlib.contextmanager
def filter_client_warnings() -> Iterator[None]:
    """Captures standard error, and afterwards passes on all but HARMLESS_WARNINGS."""
    with tempfile.TemporaryFile() as captured:
        original_stderr = os.dup(STDERR)
        os.dup2(captured.fileno(), STDERR)
        try:
            yield
        finally:
            os.dup2(original_stderr, STDERR)
            os.close(original_stderr)
            captured.seek(0)
            kept_lines = [line for line in captured if not HARMLESS_WARNINGS.search(line)]
            os.write(STDERR, b"".join(kept_lines))
