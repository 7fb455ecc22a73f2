"""Which drives an evaluation has. All that can be checked without driving is checked here."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.env import plugins
from carla_rl.env.tasks.drive import sources
from carla_rl.env.tasks.drive.config import DriveConfig
from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard import planner
from carla_rl.roads.leaderboard.route_file import RouteSpec
from carla_rl.scenarios.program import check_parameters, describe_route

SEEDS = 2**32  # that follow a first seed
GENERATED_METRES = 200.0  # about what a generated route has for each scenario


class Planned(NamedTuple):
    number: int  # of the episode
    town: int  # its place among the task's
    metres: float  # roughly
    route: int | None = None  # None for the next of the task's test routes, with that episode's usual seed
    seed: int = 0
    repetition: int = 0


def plan_test_routes(task: DriveConfig, episodes: int) -> list[Planned]:
    metres = GENERATED_METRES * task.drive.count
    if task.drive.routes_file:
        metres = max(map(_metres, sources.routes_of(task.drive)))
    return [Planned(number, number % len(task.towns), metres) for number in range(episodes)]


def plan_every_route(
    task: DriveConfig, repetitions: int, first_seed: int, warn: Callable[[str], None]
) -> list[Planned]:
    """Those of the task's file, in its order. The repetitions of a route are together, as on the Leaderboard."""
    specs = sources.routes_of(task.drive)
    plugins.load(task)  # they may register scenario types
    for town in task.towns:
        if not any(sources.is_in(spec, town) for spec in specs):
            raise CarlaRLError(
                f"{task.drive.routes_file} has no route in {town}. Its towns are "
                f"{', '.join(sources.towns_of(specs))}: choose among those, or leave out --town."
            )
    plan: list[Planned] = []
    elsewhere = []
    for route, spec in enumerate(specs):
        place = next((place for place, town in enumerate(task.towns) if sources.is_in(spec, town)), None)
        if place is None:
            elsewhere.append(spec)
            continue
        check_parameters(spec)
        own_seed = int(_digest([spec.id, spec.keypoints.round(2).tolist()]), 16)
        for repetition in range(repetitions):
            seed = first_seed + (own_seed + repetition) % SEEDS
            plan.append(Planned(len(plan), place, _metres(spec), route, seed, repetition))
    if elsewhere:
        towns = ", ".join(sources.towns_of(elsewhere))
        warn(f"left out {len(elsewhere)} of the {len(specs)} routes, which are in other towns: {towns}.")
    return plan


def check_lanes(task: DriveConfig) -> list[str]:
    """Raises for a route that its town has no lanes for. Returns the digest of each town."""
    for name in task.towns:
        catalog.find(name)
    digests = []
    for name in task.towns:
        town = catalog.load(name)
        digests.append(town.digest)
        for spec in (spec for spec in sources.routes_of(task.drive) if sources.is_in(spec, name)):
            try:
                planner.plan(town, spec.keypoints)
            except CarlaRLError as error:
                raise CarlaRLError(f"{describe_route(spec)}: {error}") from None
    return digests


def routes_digest(task: DriveConfig, plan: Sequence[Planned]) -> str:
    """Equal for the same routes in the same order, wherever their files are."""
    specs = sources.routes_of(task.drive)
    described = []
    for spec in (specs[each.route] for each in plan if each.route is not None and not each.repetition):
        scenarios = [vars(scenario) for scenario in spec.scenarios]
        described.append(_digest([spec.id, spec.keypoints.tolist(), scenarios, spec.weathers]))
    return _digest(described)


def file_digest(task: DriveConfig) -> str | None:
    """Of all the routes that a task takes from a file, if it has one."""
    if not task.drive.routes_file:
        return None
    return routes_digest(task, [Planned(route, 0, 0.0, route) for route in range(len(sources.routes_of(task.drive)))])


def _metres(spec: RouteSpec) -> float:
    return max(float(np.linalg.norm(np.diff(spec.keypoints, axis=0), axis=1).sum()), 1.0)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
