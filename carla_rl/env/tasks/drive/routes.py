"""The routes that Drive's worlds are on now. There are too many to hold them all, so each world has a row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.route_set import RouteSet, speed_limits, target_speeds
from carla_rl.env.route_split import RouteSplit
from carla_rl.env.tasks.drive.config import DriveConfig, ScenariosConfig
from carla_rl.env.tasks.drive.failure_replay import FailureReplay
from carla_rl.env.tasks.drive.sources import RouteSource
from carla_rl.roads.graph import ROUTE_POINT
from carla_rl.roads.routes import CORRIDOR, Route
from carla_rl.roads.town import Town
from carla_rl.scenarios.program import Program
from carla_rl.scenarios.runtime.engine import copy_rows

MIN_ROW = 1024  # points
SPARE_ROOM = 1.25
_ARRAYS = ("points", "corridor", "limits", "targets")


class DriveRoutes(RouteSet):
    """`bounds` and `lengths` are by world. A route's points fill the start of its world's row."""

    corridor: np.ndarray

    def __init__(self, task: TaskConfig, town: Town, source: RouteSource) -> None:
        self.task = task
        self.town = town
        self.source = source
        self.programs: dict[int, Program] = {}  # by world
        self.numbers: dict[int, int] = {}  # of those routes
        self.points = np.zeros(0, ROUTE_POINT)
        self.corridor = np.zeros(0, CORRIDOR)
        self.limits = np.zeros(0)
        self.targets = np.zeros(0)
        self.bounds = np.zeros(1, int)
        self.lengths = np.zeros(0)
        self._split = None
        self.drawn_from: Sequence[int] = ()
        self.failure_replay = FailureReplay(self.drawn_from, 0.0, source.program)

    @property
    def config(self) -> ScenariosConfig:
        """The task's [drive] table."""
        assert isinstance(self.task, DriveConfig)
        return self.task.drive

    def _make_split(self, town: Town) -> RouteSplit:
        return self.source.split()

    def _all_in_one_split(self) -> RouteSplit:
        return RouteSplit.shared_among(self.source.numbers)

    def for_split(self, split: str, town: Town) -> DriveRoutes:
        self.drawn_from = self.split(town).routes[split]
        replays = split == "train" and isinstance(self.task, DriveConfig)  # a PolicyAgent's task may be any
        share = self.config.replay_failures if replays else 0.0
        self.failure_replay = FailureReplay(self.drawn_from, share, self.source.program)
        return self

    def load(self, frenet: np.ndarray, worlds: Sequence[int], numbers: Sequence[int]) -> None:
        """Puts these routes in these worlds' rows. Every FRENET_STATE is left as far along its row as it was."""
        programs = [self.failure_replay.program(number) for number in numbers]
        self._make_room(len(frenet), worlds, [len(program.route.points) for program in programs])
        for world, number, program in zip(worlds, numbers, programs, strict=True):
            route = program.route
            assert route.corridor is not None
            first = self.bounds[world]
            limits = self._speed_limits(route)
            rows = route.points, route.corridor, limits, target_speeds(route, self.task, limits)
            for name, own in zip(_ARRAYS, rows, strict=True):
                copy_rows(getattr(self, name)[first:], own)
            self.lengths[world] = route.length
            self.programs[world] = program
            self.numbers[world] = number
        shift = self.bounds[:-1] - frenet["first"]
        for field in ("first", "end", "index"):
            frenet[field] += shift

    def _speed_limits(self, route: Route) -> np.ndarray:
        return speed_limits(route, self.task)

    def _make_room(self, num_worlds: int, worlds: Sequence[int], counts: Sequence[int]) -> None:
        old_bounds = self.bounds
        if len(old_bounds) == 1:
            old_bounds = np.zeros(num_worlds + 1, int)
            self.lengths = np.zeros(num_worlds)
        sizes = np.diff(old_bounds)
        if (sizes[worlds] >= counts).all():
            return
        sizes[worlds] = np.maximum(sizes[worlds], SPARE_ROOM * np.array(counts))
        self.bounds = np.append(0, np.maximum(sizes, MIN_ROW).cumsum())
        for name in _ARRAYS:
            old = getattr(self, name)
            new = np.zeros(self.bounds[-1], old.dtype)
            for world in range(num_worlds):
                copy_rows(new[self.bounds[world] :], old[old_bounds[world] : old_bounds[world + 1]])
            setattr(self, name, new)
