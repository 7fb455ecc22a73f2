"""Poses a task on the simulator that was asked for."""

from __future__ import annotations

import os
from typing import Any

from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import Task
from carla_rl.env.core import Driving
from carla_rl.env.tasks.intersection import Gathering
from carla_rl.env.tasks.parking import Parking
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.roads import catalog
from carla_rl.roads.town import Town
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.carla.address import Server
from carla_rl.sim.multi_ego import SharedRoad
from carla_rl.sim.scene import Cast, Simulator
from carla_rl.sim.settings import Weather

MODES = ("train", "eval")


def kind_of(task: Task) -> type[Driving]:
    return Gathering if task.meeting else Parking if task.lot else Driving


def open_driving(
    worlds: int,
    task: Task | str | os.PathLike[str] = "Straight",
    town: Town | str | os.PathLike[str] | None = None,
    server: Server | str | None = None,
    mode: str = "train",
    **changes: Any,
) -> Driving:
    """Poses a task on the built-in simulator or on a server. `changes` are task settings, such as `obs="vector"`."""
    if mode not in MODES:
        raise CarlaRLError(unknown("mode", mode, MODES))
    task = load_task(task, changes)
    if worlds % task.seats:
        raise CarlaRLError(
            f"{task.name} has several learning cars. Use carla_rl.parallel_env, or gym.make_vec with a multiple of "
            f"{task.seats} as num_envs."
        )
    simulator = open_simulator(worlds // task.seats, task, town, server, evaluating=mode == "eval")
    try:
        return kind_of(task)(task, SharedRoad(simulator, task.seats) if task.meeting else simulator, mode == "eval")
    except BaseException:
        simulator.close()
        raise


def open_simulator(
    worlds: int, task: Task, town: Town | str | os.PathLike[str] | None, server: Server | str | None, evaluating: bool
) -> Simulator:
    name = task.towns[0] if town is None else town.name if isinstance(town, Town) else os.fspath(town)
    cast = Cast(task.seats, learners=task.seats) if task.meeting else task.traffic.cast
    if server is None:
        if task.obs == "camera" and task.weather != Weather():
            raise CarlaRLError(
                "the built-in simulator has no weather. Use a server, or leave out the weather settings."
            )
        roads = town if isinstance(town, Town) else catalog.load(name)
        return BuiltinSimulator(roads, worlds, task.spawn.blueprint, cast, ticks=task.ticks)
    if worlds > 1:
        raise CarlaRLError(f"a server holds one world, not {worlds}. Make one environment for each server.")
    from carla_rl.fleet.selection import check_renders
    from carla_rl.sim.carla.simulator import CarlaSimulator

    server = server if isinstance(server, Server) else Server.parse(str(server))
    if cameras := task.cameras(evaluating):
        check_renders(server)
    preferred = task.carla_town if town is None else ""
    return CarlaSimulator(server, name, preferred, task.spawn.blueprint, cast, task.ticks, cameras)
