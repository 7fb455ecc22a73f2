"""Drives routes in a batch of worlds. A world whose route has ended takes the next, so none waits for the slowest."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from carla_rl.env import termination
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.env.route_set import RouteSet
from carla_rl.env.simulation.simulated_core import SimulatedEnvCore
from carla_rl.env.simulation.task_view import TaskView
from carla_rl.env.tasks.drive.routes import DriveRoutes
from carla_rl.env.tasks.drive.sources import routes_of
from carla_rl.evaluation.recorder import EpisodeRecorder
from carla_rl.evaluation.routes import events, scoring
from carla_rl.runs.episode import Episode
from carla_rl.runs.route_log import RouteLog
from carla_rl.runs.seeds import SeedSet

FULL_BRAKE = (-1.0, 0.0)
SEED_STRIDE = 10_007  # by which each --seed moves on among a split's routes


class Drive(NamedTuple):
    """One episode to be driven."""

    number: int
    seed: int
    route: int  # as the reset option takes it
    repetition: int = 0


def drives_in_split(env: DrivingVectorEnv, first_seed: int, numbers: Sequence[int]) -> list[Drive]:
    """These episodes of an evaluation whose towns take turns. A town's go through its scenario types in turn."""
    core = env.core
    routes = _routes(core)
    pool = routes.drawn_from
    if routes.config.routes_file:
        pool = _alternating_types(routes, pool)
    start = SeedSet.seed_of(first_seed) * SEED_STRIDE % len(pool)
    drives = []
    for number in numbers:
        turn = number // len(core.task.towns)
        drives.append(Drive(number, first_seed + number, pool[(start + turn) % len(pool)], turn // len(pool)))
    return drives


def _alternating_types(routes: DriveRoutes, numbers: Sequence[int]) -> list[int]:
    """Generated routes are in such an order already, and a folder's are mostly sorted by type."""
    specs = routes_of(routes.config)
    by_type = collections.defaultdict(list)
    for number in numbers:
        by_type[frozenset(scenario.type for scenario in specs[number].scenarios)].append(number)
    return [number for turn in itertools.zip_longest(*by_type.values()) for number in turn if number is not None]


def drive_routes(
    env: DrivingVectorEnv,
    driver: Callable[[Any], np.ndarray],
    drives: Iterator[Drive],
    heartbeat: Callable[[], None],
) -> Iterator[Episode]:
    """Gives each episode as it ends, and takes from `drives` only when a world is free.

    A driver's `reset` is given a mask of the worlds that begin, and its `seed_world` each of them with its seed.
    """
    core = env.core
    current: dict[int, Drive] = dict(enumerate(itertools.islice(drives, env.num_envs)))  # by world
    if not current:
        return
    observation = _start(env, driver, {world: current.get(world, current[0]) for world in range(env.num_envs)})
    recorder = EpisodeRecorder(core)
    while current:
        heartbeat()
        is_busy = np.isin(range(env.num_envs), list(current))
        core.state.ending[~is_busy] = termination.HALTED  # so the expert does not plan for them
        actions = act(env, driver, observation, core.state.ending == 0)
        recorder.add(is_busy, getattr(driver, "q_values", {}))

        ended = np.flatnonzero(is_busy & (core.state.ending > 0)).tolist()
        for world in ended:
            yield _finish(core, recorder, world, current.pop(world))
        if current:
            core.step(np.where(core.state.ending[:, None] == 0, actions, FULL_BRAKE))

        starting = dict(zip(ended, drives, strict=False))
        if starting:
            observation = _start(env, driver, starting)
            recorder.begin()
            current |= starting
        else:
            observation = core.observe()


def act(env: DrivingVectorEnv | TaskView, driver: Any, observation: Any, needed: np.ndarray) -> np.ndarray:
    """(worlds, 2): pedal and steer. A driver with `act_in` is told the mask of the worlds whose actions are used."""
    actions = driver.act_in(observation, needed) if hasattr(driver, "act_in") else driver(observation)
    return env.kind.action_set.decode(actions, (env.num_envs,))


def _start(env: DrivingVectorEnv, driver: Any, drives: dict[int, Drive]) -> Any:
    """Resets these worlds, and returns the observations of all."""
    worlds = range(env.num_envs)
    mask = np.isin(worlds, list(drives))
    seeds = [drives[world].seed if world in drives else None for world in worlds]
    routes = [drives[world].route if world in drives else 0 for world in worlds]
    observation, _ = env.reset(seed=seeds, options={"reset_mask": mask, "route": routes})
    if hasattr(driver, "reset"):
        driver.reset(None if mask.all() else mask)
    if hasattr(driver, "seed_world"):
        for world, drive in drives.items():
            driver.seed_world(world, drive.seed)
    return observation


def _finish(core: SimulatedEnvCore, recorder: EpisodeRecorder, world: int, drive: Drive) -> Episode:
    """The episode gets a route set of its own, since the world's row is about to hold another route."""
    routes = _routes(core)
    program = routes.programs[world]
    episode, recorded = recorder.take(world, drive.number, RouteSet(core.task, [program.route]))
    frenet = episode.states.frenet
    for field in ("end", "index", "first"):
        frenet[field] -= frenet["first"]

    log = RouteLog(
        number=drive.route,
        id=program.spec.id,
        source=program.spec.source,
        seed=drive.seed,
        repetition=drive.repetition,
        first_junction=program.junctions[0].enter if program.junctions else None,
        scenarios=program.placed,
        skipped=program.skipped,
        events=events.events_of(program, recorded),
    )
    result = None
    if version := routes.config.leaderboard:
        result = scoring.leaderboard_result(version, recorded["criteria"][-1], program.route.length, episode.ending)
    return dataclasses.replace(episode, route_log=log, leaderboard=result, route_split=routes.split(core.town))


def _routes(core: SimulatedEnvCore) -> DriveRoutes:
    assert core.scenarios is not None
    return core.scenarios.routes
