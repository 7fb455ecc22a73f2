"""The lite server's clock and episodes: when to tick, and what to send on which stream."""

from __future__ import annotations

import heapq
import itertools
import logging
import random
import time
from collections.abc import Callable
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog
from carla_rl.server import wire
from carla_rl.server.actor import NOWHERE
from carla_rl.server.world import World
from carla_rl.sim.carla.address import GENERATED
from carla_rl.sim.perspective import Air, perspective_of
from carla_rl.sim.settings import CameraConfig, VehicleConfig

IDLE_TICK = 0.05  # the period of the server's own clock, when no client holds it
LATE_SHARE, LATE_SECONDS = 0.25, 0.003  # sensor data that arrives after `tick` has returned
DEFAULT_SETTINGS: tuple[Any, ...] = (False, False, [False], True, 0.01, 10, 0.0, True, 3000.0, 2000.0, True)

log = logging.getLogger("carla_rl.server")


class Engine:
    def __init__(
        self, town: str, port: int, dialect: wire.Dialect, tick_seconds: float = 0.0, car: VehicleConfig | None = None
    ) -> None:
        """`tick_seconds` makes each tick take that long, as Unreal's do."""
        self.dialect = dialect
        self.stream_port = port + 1
        self._tick_seconds = tick_seconds
        self.send: Callable[[int, bytes], None] = lambda stream, message: None
        self.is_heard: Callable[[int], bool] = lambda stream: True
        self._car = car or VehicleConfig()
        self.settings: list[Any] = list(DEFAULT_SETTINGS)
        self.weather: list[float] = [5.0, 0.0, 0.0, 10.0, -1.0, 45.0, 2.0, 0.75, 0.1, 0.0, 1.0, 0.03, 0.0331, 0.0]
        self.frame = 0
        self.cues = 0
        self.episode = random.getrandbits(48)
        self.actor_ids = itertools.count(wire.EPISODE_STREAM + 1)
        self.managers: dict[int, str] = {}  # the host of each Traffic Manager that has registered, by its port
        self.sent_text: str | None = None  # the last OpenDRIVE that a client sent
        self._late: list[tuple[float, int, int, bytes]] = []
        self._random = random.Random(0)
        self._ticked = time.monotonic()

        # Unreal lists CARLA's towns and not ours, so a client has to send ours.
        first = catalog.find(town)
        self.maps = {name: path for name, path in catalog.known_towns().items() if path.parent != catalog.own_folder()}
        self.maps[first.stem] = first
        self.load(first.stem)
        world = self.world  # the camera's kernels are compiled now, too
        perspective_of(world.town).from_ego(CameraConfig(), world.bodies.bodies, world.lights.by_stop_line())

    def load(self, name: str) -> None:
        if name == GENERATED and self.sent_text is not None:
            text = self.sent_text
            source = "that the client sent"
        elif path := self.maps.get(name) or self.maps.get(
            name.removesuffix("_Opt")
        ):  # a layered town has the same roads
            text = catalog.read(path)
            source = str(path)
        else:
            raise CarlaRLError("map not found")
        town = catalog.from_text(text, name, source)
        self.world = World(name, text, town, self.actor_ids, self._car)
        self.last_state = b""  # for new subscribers
        self.episode = self.episode + 1
        self._flags = wire.MAP_CHANGED
        self._ticked = time.monotonic()
        log.info("loaded %s", name)

    def has_stream(self, stream: int) -> bool:
        return stream == wire.EPISODE_STREAM or bool(stream in self.world.actors and self.world.actors[stream].token)

    def advance(self) -> float:
        """Does whatever is due, and returns how long nothing more will be."""
        now = time.monotonic()
        while self._late and self._late[0][0] <= now:
            self.send(*heapq.heappop(self._late)[2:])
        synchronous = self.settings[0]
        if self.cues or (not synchronous and now >= self._ticked + IDLE_TICK):
            self.cues = max(self.cues - 1, 0)
            self._tick()
        waits = [self._late[0][0] - now] if self._late else []
        waits.append(0.0 if self.cues else 1.0 if synchronous else self._ticked + IDLE_TICK - now)
        return max(min(waits), 0.0)

    def _tick(self) -> None:
        if self._tick_seconds:
            time.sleep(self._tick_seconds)
        now = time.monotonic()
        world = self.world
        fixed = self.settings[2]
        step = fixed[1] if fixed[0] and fixed[1] > 0 else min(max(now - self._ticked, 1e-3), 0.1)
        self.frame = self.frame + 1
        self._ticked = now
        states, events = world.tick(step)
        payload = wire.episode_state(self.episode, now, step, self._flags, states)
        self._flags = 0
        self.last_state = wire.sensor_message(self.dialect.episode_sensor, self.frame, world.seconds, NOWHERE, payload)
        self.send(wire.EPISODE_STREAM, self.last_state)
        air = None if self.settings[1] else Air(self.weather[0], self.weather[5], self.weather[6])
        for sensor, kind, data in (*events, *world.measure(step, air, self.is_heard)):
            message = wire.sensor_message(kind, self.frame, world.seconds, world.pose(sensor), data)
            due = now + LATE_SECONDS * (self._random.random() < LATE_SHARE)
            in_order = max([due, *(entry[0] for entry in self._late)])
            heapq.heappush(self._late, (in_order, self.frame, sensor.id, message))
