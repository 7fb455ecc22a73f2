"""A batch of environments on a simulator of their own. The Gymnasium classes are thin shells around it."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.core import EnvCore
from carla_rl.env.simulation.randomization import EpisodeRandomizer
from carla_rl.env.tasks.base import TaskKind
from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog
from carla_rl.roads.town import Town
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.sim.config import WeatherConfig
from carla_rl.sim.multi_ego import MultiEgoSimulator
from carla_rl.sim.scene import Simulator

TownChoice = Town | str | os.PathLike[str] | None
"""A town, its name or its file. None is the task's first, or its `carla_town` on a server that lists that."""


class SimulatedEnvCore(EnvCore):
    """Owns the tick between the two halves of a step."""

    def __init__(self, kind: TaskKind, simulator: Simulator, mode: str) -> None:
        """`mode` is one of the splits. All but training are evaluations."""
        super().__init__(kind, simulator.town, simulator.scene, mode)
        self.simulator = simulator
        self._evaluating = mode != "train"
        self._randomizer = EpisodeRandomizer(kind.task, self._evaluating)
        self._follows_routes_weather = simulator.state() is None and kind.task.weather == WeatherConfig()
        self._weather: dict[str, float] = {}
        if self.scenarios:
            simulator.set_scripted(self.scenarios.engine.scripted)

    def reset(
        self, worlds: np.ndarray, generators: Sequence[np.random.Generator], routes: np.ndarray | None = None
    ) -> None:
        """Starts new episodes in these worlds. The arguments are as in `draw_starts`."""
        randomizer = self._randomizer
        if randomizer.has_weather:
            self._weather = {}
            for world in worlds:
                self.simulator.set_weather(randomizer.draw_weather(generators[world]))
        self._spawn(worlds, generators, routes)
        if randomizer.has_own_car:
            self.simulator.set_vehicle_parameters(worlds, randomizer.draw_cars([generators[world] for world in worlds]))
        self.begin_episodes(worlds)

    def _follow_weather(self) -> None:
        """On a server, sets the weather that the route has where the ego is."""
        if self.scenarios and self._follows_routes_weather:
            weather = self.scenarios.weather(0)
            if weather and weather != self._weather:
                self.simulator.set_weather_parameters(weather)
                self._weather = weather

    def _spawn(self, worlds: np.ndarray, generators: Sequence[np.random.Generator], routes: np.ndarray | None) -> None:
        tries = self.task.spawn.max_tries
        for _ in range(tries):
            starts = self.draw_starts(worlds, generators, self._evaluating, routes)
            self._follow_weather()
            placed = self.simulator.place(worlds, starts, self.start_lights())
            worlds = worlds[~placed]
            if not len(worlds):
                return
        raise CarlaRLError(
            f"the ego could not be spawned in {self.town.name}: all {tries} starts tried were taken or refused. "
            "Clear other vehicles from the route, or raise spawn.max_tries."
        )

    def step(self, actions: np.ndarray) -> None:
        """Advances every world by one decision. If the simulator fails, `state` has not changed."""
        command = self.compute_controls(actions)
        for world, slot, start in command.respawns:
            self.simulator.replace(world, slot, start)
        self._follow_weather()
        self.simulator.step(command.controls, command.lights)
        self.process_scene(command)


def make_core(
    kind: TaskKind, rows: int, town: TownChoice, server: ServerAddress | str | None, mode: str
) -> SimulatedEnvCore:
    """On the built-in simulator, or on a server. Each agent of a world takes one of the `rows`."""
    if rows % kind.num_agents:
        raise CarlaRLError(
            f"{kind.task.name} has several learning cars. Use carla_rl.parallel_env, or gym.make_vec with a multiple "
            f"of {kind.num_agents} as num_envs."
        )
    simulator = make_simulator(rows // kind.num_agents, kind.task, town, server, evaluating=mode != "train")
    try:
        if kind.num_agents > 1:
            simulator = MultiEgoSimulator(simulator, kind.num_agents)
        return SimulatedEnvCore(kind, simulator, mode)
    except BaseException:
        simulator.close()
        raise


def make_simulator(
    worlds: int, task: TaskConfig, town: TownChoice, server: ServerAddress | str | None, evaluating: bool
) -> Simulator:
    actor_counts = task.kind.actor_counts()
    if server is None:
        if task.uses_camera and task.weather != WeatherConfig():
            raise CarlaRLError(
                "the built-in simulator has no weather. Use a server, or leave out the weather settings."
            )
        if not isinstance(town, Town):
            town = catalog.load(_town_name(task, town))
        return BuiltinSimulator(town, worlds, task.spawn.blueprint, actor_counts, ticks=task.ticks)

    if worlds > 1:
        raise CarlaRLError(f"a server holds one world, not {worlds}. Make one environment for each server.")
    from carla_rl.fleet.selection import check_renders
    from carla_rl.sim.carla.simulator import CarlaSimulator

    if not isinstance(server, ServerAddress):
        server = ServerAddress.parse(str(server))
    if task.cameras(evaluating):
        check_renders(server)
    preferred = task.carla_town if town is None else ""
    name = _town_name(task, town)
    sensors = task.sensors(evaluating)
    return CarlaSimulator(server, name, preferred, task.spawn.blueprint, actor_counts, task.ticks, sensors)


def _town_name(task: TaskConfig, town: TownChoice) -> str:
    if town is None:
        return task.towns[0]
    return town.name if isinstance(town, Town) else os.fspath(town)
