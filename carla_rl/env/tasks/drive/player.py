"""Plays the scenarios and the background traffic of Drive's worlds, and tells the environment what they saw."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import cast

import numpy as np

from carla_rl.env.state import EnvState, Infraction
from carla_rl.env.tasks.drive.routes import DriveRoutes
from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner
from carla_rl.roads.leaderboard.route_file import DEFAULT_WEATHER
from carla_rl.scenarios.runtime.engine import Engine
from carla_rl.sim.scene import STEP, bodies_at

ALLOWANCE_DECAY = 2.0  # m/s² at which an ego that has joined a fast flow must slow down after it
PASSING_ALLOWANCE = 20 / 3.6  # above the limit, while the ego has to pass something in the oncoming lane, m/s


class ScenarioPlayer:
    def __init__(self, state: EnvState, has_background: bool, by_signs: bool = False) -> None:
        routes = cast(DriveRoutes, state.route_set)
        green_seconds = routes.task.traffic.green_seconds
        self.routes = routes
        max_scenarios = routes.source.max_scenarios
        self.engine = Engine(routes.town, state.scene, max_scenarios, has_background, green_seconds, by_signs)
        self._state = state
        self._loaded = np.zeros((len(state.frenet), 2), int)  # each world's route: its number and its checksum
        state.criteria = self.engine.criteria

    @property
    def numbers(self) -> np.ndarray:
        """Of each world's route."""
        return self._loaded[:, 0]

    def live_arrays(self) -> list[np.ndarray]:
        own = [self._loaded, self._state.speed_allowance, self._state.in_scenario]
        return [*own, *self.engine.live_arrays(), *self.routes.failure_replay.live_arrays()]

    def reload(self) -> bool:
        """Call after `live_arrays` were overwritten. False if the routes of those numbers are others by now."""
        worlds = list(range(len(self._loaded)))
        try:
            self.routes.load(self._state.frenet, worlds, self.numbers.tolist())
        except CarlaRLError:  # a number has no route in this town any more
            return False
        for world in worlds:
            if self._checksum(world) != self._loaded[world, 1]:
                return False
            self.engine.load(world, self.routes.programs[world].tables._asdict())
        return True

    def _checksum(self, world: int) -> int:
        program = self.routes.programs[world]
        return zlib.crc32(f"{len(program.route.points)} {list(map(len, program.tables))}".encode())

    def reset(self, worlds: np.ndarray, generators: Sequence[np.random.Generator], starts: np.ndarray) -> None:
        """Sets up the first scene of these worlds, which have their routes, around each one's START."""
        routes = self.routes
        for world in worlds.tolist():
            self._loaded[world] = routes.numbers[world], self._checksum(world)
            self.engine.clear(world, generators[world])
            self.engine.load(world, routes.programs[world].tables._asdict())
        self._state.speed_allowance[worlds] = 0
        self.engine.populate(worlds, bodies_at(starts), self._state.frenet, routes.points, routes.corridor)

    def advance(self, controls: np.ndarray) -> None:
        """Before a step's ticks."""
        self.engine.advance(controls, self._state.frenet, self.routes.points, self.routes.corridor)

    def update(self, reset_worlds: np.ndarray | None) -> None:
        """After a step's ticks, or these worlds' reset, once the egos are located."""
        state = self._state
        engine = self.engine
        engine.update(state.frenet, self.routes.points, self.routes.corridor, reset_worlds)
        results = state.safe_speed, state.clearance, state.in_scenario, state.speed_allowance, state.signal_violation
        signals = int(Infraction.RED_LIGHT), int(Infraction.STOP_SIGN)
        decay = ALLOWANCE_DECAY * STEP if reset_worlds is None else 0.0
        limits = self.routes.limits[state.frenet["index"]]
        _report(engine.statuses, engine.criteria, engine.cars, limits, results, signals, decay)
        np.minimum(state.clearance, engine.to_red_light(state.frenet), out=state.clearance)

    def weather(self, world: int) -> dict[str, float]:
        """That of a world's route at the whole per cent that its ego has reached. Empty if the route has none."""
        program = self.routes.programs[world]
        weathers = program.spec.weathers
        if not weathers:
            return {}
        reached = int(100 * self.engine.criteria["furthest"][world] / program.route.length)
        places = [each["route_percentage"] for each in weathers]
        return {
            name: float(np.interp(reached, places, [each.get(name, default) for each in weathers]))
            for name, default in DEFAULT_WEATHER.items()
        }


@inner
def _report(
    statuses: np.ndarray,
    criteria: np.ndarray,
    cars: np.ndarray,
    limits: np.ndarray,
    results: tuple[np.ndarray, ...],
    signals: tuple[int, int],
    decay: float,
) -> None:
    safe_speed, clearance, in_scenario, allowance, signal_violation = results
    for world, status in enumerate(statuses):
        safe_speed[world] = cars[world, 0].limit
        clearance[world] = cars[world, 0].clearance
        in_scenario[world] = status.running > 0
        passing_speed = (limits[world] + PASSING_ALLOWANCE) * status.oncoming_allowed
        allowance[world] = max(status.flow_speed, passing_speed, allowance[world] - decay)
        signal_violation[world] = 0
        for signal in signals:
            if criteria[world].new >> signal & 1:
                signal_violation[world] = signal
