"""A connection to a server: its settings, its ticks, and putting things back afterwards."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import time
import traceback
from collections.abc import Iterator
from typing import Any

from carla_rl.errors import SimulatorError
from carla_rl.sim.carla.address import Server, simulator_name
from carla_rl.sim.carla.versions import check_version, require_client

ROLE = "carla_rl"  # the role_name of our actors, by which those of a crashed run are recognised
SLOW_TICK, POLL = 0.005, 0.0005  # s

# The client warns of any difference in the version strings, whose releases we have compared, and of unused map data.
IDLE_WARNINGS = re.compile(rb"Version mismatch detected|API version +=|cannot parse georeference")


class Connection:
    """Holds every client object. They must all be dropped when a server fails: one that outlives a restart of the
    server on the same port aborts this process."""

    def __init__(self, server: Server) -> None:
        require_client()
        version = server.wait()
        check_version(server, version)
        self.server = server
        self.simulator = simulator_name(version)
        self.client: Any = None
        self.world: Any = None
        self.actors: list[Any] = []  # the ego, then our sensors
        self.spawned: set[int] = set()  # the ids of our other actors
        self.lights: list[Any] = []  # once we have frozen them
        self.manager: Any = None
        self.listening: list[Any] = []  # those sensors among them whose callbacks run
        self._settings: Any = None  # to restore
        self._weather: Any = None  # too
        self._pace = 0.0  # about the least that a tick has taken lately

    @contextlib.contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        """Turns the client's errors into ours, and drops the client."""
        try:
            yield
        except RuntimeError as error:
            traceback.clear_frames(error.__traceback__)  # their variables may be client objects
            self.drop()
            reason = "did not answer in time" if str(error).startswith("time-out") else f"failed ({error})"
            raise SimulatorError(f"the server {self.server} {reason} while {doing}.") from None

    def open(self) -> None:
        import carla

        with self.guard("connecting"):
            # By default the client starts a thread for every core.
            self.client = carla.Client(self.server.host, self.server.port, worker_threads=1)
            self.client.set_timeout(self.server.timeouts.load)
            with without_idle_warnings():
                self.world = self.client.get_world()

    def take_over(self) -> None:
        """Lets the world run until its state has reached us, and removes what a crashed run of ours left in it."""
        import carla

        with self.guard("connecting"):
            self._settings = self.world.get_settings()
            if self._settings.synchronous_mode:  # nothing would arrive, and a tick could outrun our subscription
                self.world.apply_settings(carla.WorldSettings())
            self.world.wait_for_tick(self.server.timeouts.load)
            left = [actor.id for actor in self.world.get_actors() if actor.attributes.get("role_name") == ROLE]
            if left:
                self.client.apply_batch_sync(
                    [carla.command.DestroyActor(actor) for actor in sorted(left, reverse=True)]
                )
                self._settings.synchronous_mode = False
                self._settings.fixed_delta_seconds = 0.0
                self._settings.no_rendering_mode = False
                self.world.freeze_all_traffic_lights(False)

    def synchronise(self, tick: float, renders: bool) -> None:
        with self.guard("changing to synchronous mode"):
            settings = self.world.get_settings()
            settings.synchronous_mode = True
            settings.fixed_delta_seconds = tick
            settings.substepping = True
            settings.max_substep_delta_time = 0.01
            settings.max_substeps = 10
            settings.no_rendering_mode = not renders  # the renderer is most of a tick's cost
            self.world.apply_settings(settings)
            self.client.set_timeout(self.server.timeouts.tick)

    def tick(self) -> None:
        """The client's own `tick` spins on a core until the frame comes, so a slow server's is slept through. A
        Traffic Manager is stepped only by the client's own."""
        began = time.monotonic()
        if self._pace < SLOW_TICK or self.manager is not None:
            self.world.tick()
        else:
            last = self.world.get_snapshot().frame
            self.client.apply_batch([], True)
            time.sleep(0.9 * self._pace)
            while self.world.get_snapshot().frame == last:
                if time.monotonic() > began + self.server.timeouts.tick:
                    raise RuntimeError("time-out of a tick")
                time.sleep(POLL)
        self._pace = min(time.monotonic() - began, 1.2 * self._pace + SLOW_TICK / 10)

    def set_weather(self, weather: Any) -> None:
        self._weather = self._weather or self.world.get_weather()
        self.world.set_weather(weather)
        self.world.get_weather()  # the call above is not waited for, and a tick could overtake it

    def apply(self, needed: list[Any], optional: list[Any]) -> list[int]:
        """Waits for the server to take the commands; sent singly, they can be lost or overtaken by the tick.

        Returns the actor of each optional one, or 0 if it failed.
        """
        responses = self.client.apply_batch_sync(needed + optional, False) if needed or optional else []
        for response in responses[: len(needed)]:
            if response.error:
                raise RuntimeError(response.error)
        return [0 if response.error else response.actor_id for response in responses[len(needed) :]]

    def close(self) -> None:
        """Destroys our actors and restores the settings. Each call to a dead server would wait out the time-out."""
        import carla

        if self.world is not None and self._settings is not None and self.server.version() is not None:
            with contextlib.suppress(RuntimeError):
                self.client.set_timeout(self.server.timeouts.tick)
                self._stop_sensors()
                if self.manager is not None:
                    self.manager.shut_down()
                if self.lights:
                    self.world.freeze_all_traffic_lights(False)
                    self.world.reset_all_traffic_lights()
                if self._weather is not None:
                    self.world.set_weather(self._weather)
                ours = [*self.spawned, *(actor.id for actor in reversed(self.actors))]
                self.client.apply_batch_sync([carla.command.DestroyActor(actor) for actor in ours])
                if self.world.get_settings().synchronous_mode:
                    self.world.tick()  # other clients see the actors go even if the world was found synchronous
                self.world.apply_settings(self._settings)
        self.drop()

    def _stop_sensors(self) -> None:
        while self.listening:
            self.listening.pop().stop()

    def drop(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._stop_sensors()
        self.actors = []
        self.listening = []
        self.lights = []
        self.spawned = set()
        self.manager = self.world = self.client = None


@contextlib.contextmanager
def without_idle_warnings() -> Iterator[None]:
    """Holds back standard error, then passes on all but IDLE_WARNINGS."""
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            held.seek(0)
            os.write(2, b"".join(line for line in held if not IDLE_WARNINGS.search(line)))
