"""Where Drive's routes come from: the generator, or a user's files. Either gives a Program for a route's number."""

from __future__ import annotations

import functools
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from carla_rl.env.route_split import SPLITS, STRETCH_LENGTH, RouteSplit
from carla_rl.env.tasks.drive.config import ScenariosConfig
from carla_rl.errors import CarlaRLError
from carla_rl.files import expand_path
from carla_rl.roads.leaderboard.route_file import RouteSpec, read_routes, town_name
from carla_rl.roads.town import Town
from carla_rl.scenarios.generator import generate
from carla_rl.scenarios.program import Program, check_parameters, compile_route, describe_route

GENERATED = {"test": range(10**6), "validation": range(10**6, 2 * 10**6), "train": range(2 * 10**6, 10**9)}
"""The numbers of each split's generated routes."""

HELD_OUT_EVERY = 20  # one in this many of a file's paths is for validation, and one for test
KEPT_PROGRAMS = 64


class SkippedScenarioWarning(UserWarning):
    """A route is driven without one of its scenarios."""


class RouteSource(Protocol):
    @property
    def numbers(self) -> Sequence[int]: ...

    @property
    def max_scenarios(self) -> int:
        """On one route."""

    @property
    def program(self) -> Callable[[int], Program]: ...

    def split(self) -> RouteSplit: ...


class GeneratedRoutes:
    def __init__(self, config: ScenariosConfig, town: Town) -> None:
        self._config = config
        self._town = town
        self.numbers = range(GENERATED["train"].stop)
        self.max_scenarios = config.count
        self.program(0)  # so that a town with no place for these types is an error now

    def split(self) -> RouteSplit:
        """The routes differ, but on the same roads."""
        return RouteSplit(GENERATED, is_apart=True, shared_road=1.0, is_generated=True)

    def program(self, number: int) -> Program:
        config = self._config
        return generate(self._town, number, config.types, config.count, config.parked)


class FileRoutes:
    """Those of one town. A route's number is its place among all the routes that were read, from 0."""

    def __init__(self, config: ScenariosConfig, town: Town) -> None:
        self._config = config
        self._town = town
        self._specs = routes_of(config)
        self.numbers = [number for number, spec in enumerate(self._specs) if is_in(spec, town.name)]
        if not self.numbers:
            raise CarlaRLError(
                f"{config.routes_file} has no route in {town.name}. Its towns are {', '.join(towns_of(self._specs))}: "
                "choose among those, or name no town."
            )
        for number in self.numbers:
            check_parameters(self._specs[number])
        self.max_scenarios = 1
        for spec in (self._specs[number] for number in self.numbers):
            self.max_scenarios = max(self.max_scenarios, self._count_scenarios(spec))
        self._warned: set[int] = set()
        self.program = functools.lru_cache(KEPT_PROGRAMS)(self._compile)

    def _count_scenarios(self, spec: RouteSpec) -> int:
        """A route of Leaderboard 1.0 lists the whole town's."""
        return len(compile_route(self._town, spec).placed if spec.optional_scenarios else spec.scenarios)

    def split(self) -> RouteSplit:
        """By their keypoints, so a path that is listed with several weathers is in one split."""
        paths = {number: zlib.crc32(self._specs[number].keypoints.round().tobytes()) for number in self.numbers}
        rank = {path: place for place, path in enumerate(sorted(set(paths.values())))}
        if len(rank) < HELD_OUT_EVERY:
            return RouteSplit.shared_among(self.numbers)
        routes: dict[str, list[int]] = {split: [] for split in SPLITS}
        for number, path in paths.items():
            routes[{0: "test", 1: "validation"}.get(rank[path] % HELD_OUT_EVERY, "train")].append(number)
        trained = set(self._cells(routes["train"]))
        shared_road = float(np.mean([cell in trained for cell in self._cells(routes["test"])]))
        return RouteSplit(routes, is_apart=True, shared_road=shared_road)

    def _cells(self, numbers: Sequence[int]) -> list[tuple[float, ...]]:
        keypoints = np.concatenate([self._specs[number].keypoints[:, :2] for number in numbers])
        return list(map(tuple, (keypoints // STRETCH_LENGTH).tolist()))

    def _compile(self, number: int) -> Program:
        spec = route_numbered(self._config, self._specs, number)
        if not is_in(spec, self._town.name):
            raise CarlaRLError(
                f"route number {number} is in {spec.town}, and these worlds are in {self._town.name}. "
                f"Make the environment with town='{spec.town}'."
            )
        program = compile_route(self._town, spec, self._config.parked, by_signs=self._config.traffic_goes_by_signs)
        if number not in self._warned:
            self._warned.add(number)
            for name, scenario_type, reason in program.skipped:
                message = f"{describe_route(spec)}: skipped the scenario {name} ({scenario_type}), since {reason}."
                warnings.warn(message, SkippedScenarioWarning, stacklevel=2)
        return program


def routes_of(config: ScenariosConfig) -> list[RouteSpec]:
    """Those that the settings select. They are read again only when a file has changed."""
    path = expand_path(config.routes_file)
    files = [*path.rglob("*"), path] if path.exists() else []
    version = hash(tuple((file, file.lstat().st_mtime_ns) for file in files))
    return _read(path, config.route_ids, version)


@functools.lru_cache(maxsize=2)
def _read(path: Path, ids: str, version: int) -> list[RouteSpec]:
    return read_routes(path, ids or None)


def route_numbered(config: ScenariosConfig, specs: Sequence[RouteSpec], number: int) -> RouteSpec:
    if number >= len(specs):
        raise CarlaRLError(f"there is no route number {number}: those of {config.routes_file} go to {len(specs) - 1}.")
    return specs[number]


def towns_of(specs: Sequence[RouteSpec]) -> list[str]:
    """As `catalog.load` takes them, in the order of their first routes."""
    return list(dict.fromkeys(town_name(spec) for spec in specs))


def is_in(spec: RouteSpec, town: str) -> bool:
    """`town` is a name or a path."""
    return _plain(spec.town) == _plain(town)


@functools.cache
def _plain(town: str) -> str:
    return Path(town).name.lower().removesuffix(".xodr").removesuffix("_opt")
