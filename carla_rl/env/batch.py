"""Poses a task on the simulator that was asked for."""

from __future__ import annotations

import os
from typing import Any

from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.core import EnvCore
from carla_rl.env.tasks.intersection.task import Gathering
from carla_rl.env.tasks.parking.task import Parking
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.roads import catalog
from carla_rl.roads.town import Town
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.carla.address import Server
from carla_rl.sim.multi_ego import MultiEgoSimulator
from carla_rl.sim.scene import ActorCounts, Simulator
from carla_rl.sim.settings import WeatherConfig

MODES = ("train", "eval")


def kind_of(task: TaskConfig) -> type[EnvCore]:
    return Gathering if task.intersection else Parking if task.lot else EnvCore


def make_core(
    worlds: int,
    task: TaskConfig | str | os.PathLike[str] = "Straight",
    town: Town | str | os.PathLike[str] | None = None,
    server: Server | str | None = None,
    mode: str = "train",
    **changes: Any,
) -> EnvCore:
    """Poses a task on the built-in simulator or on a server. `changes` are task settings, such as `obs="vector"`."""
    if mode not in MODES:
        raise CarlaRLError(unknown("mode", mode, MODES))
    task = load_task(task, changes)
    if worlds % task.num_agents:
        raise CarlaRLError(
            f"{task.name} has several learning cars. Use carla_rl.parallel_env, or gym.make_vec with a multiple of "
            f"{task.num_agents} as num_envs."
        )
    simulator = make_simulator(worlds // task.num_agents, task, town, server, evaluating=mode == "eval")
    try:
        return kind_of(task)(
            task, MultiEgoSimulator(simulator, task.num_agents) if task.intersection else simulator, mode == "eval"
        )
    except BaseException:
        simulator.close()
        raise


def make_simulator(
    worlds: int,
    task: TaskConfig,
    town: Town | str | os.PathLike[str] | None,
    server: Server | str | None,
    evaluating: bool,
) -> Simulator:
    name = task.towns[0] if town is None else town.name if isinstance(town, Town) else os.fspath(town)
    actor_counts = (
        ActorCounts(task.num_agents, learners=task.num_agents) if task.intersection else task.traffic.actor_counts
    )
    if server is None:
        if task.obs == "camera" and task.weather != WeatherConfig():
            raise CarlaRLError(
                "the built-in simulator has no weather. Use a server, or leave out the weather settings."
            )
        roads = town if isinstance(town, Town) else catalog.load(name)
        return BuiltinSimulator(roads, worlds, task.spawn.blueprint, actor_counts, ticks=task.ticks)
    if worlds > 1:
        raise CarlaRLError(f"a server holds one world, not {worlds}. Make one environment for each server.")
    from carla_rl.fleet.selection import check_renders
    from carla_rl.sim.carla.simulator import CarlaSimulator

    server = server if isinstance(server, Server) else Server.parse(str(server))
    if cameras := task.cameras(evaluating):
        check_renders(server)
    preferred = task.carla_town if town is None else ""
    return CarlaSimulator(server, name, preferred, task.spawn.blueprint, actor_counts, task.ticks, cameras)
