"""A task of one given route, among road users that others move. It pays no reward, and nothing ends it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np

from carla_rl.env import rewards
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.route_split import RouteSplit
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.drive.player import ScenarioPlayer
from carla_rl.env.tasks.drive.routes import DriveRoutes
from carla_rl.env.tasks.drive.task import DriveTask
from carla_rl.roads.graph import SPACING
from carla_rl.roads.routes import Route
from carla_rl.roads.town import Town
from carla_rl.scenarios.program import Program
from carla_rl.sim.scene import START


class GivenRoute:
    """A RouteSource whose only route can be replaced."""

    numbers = (0,)
    max_scenarios = 1
    current: Program
    start_index = 0  # of the point at which the vehicle is

    def program(self, number: int) -> Program:
        return self.current

    def split(self) -> RouteSplit:
        return RouteSplit.shared_among(self.numbers)


class _Routes(DriveRoutes):
    def _speed_limits(self, route: Route) -> np.ndarray:
        """Only Drive's policies have learnt to follow speed limits. The others hold their task's speed."""
        follows_limits = isinstance(self.task.kind, DriveTask)
        return super()._speed_limits(route if follows_limits else dataclasses.replace(route, corridor=None))


class PlannedTask(DriveTask):
    """It follows its route as Drive does. The observation is that of `task`, which may be any with routes."""

    def __init__(self, task: TaskConfig) -> None:
        super().__init__(task)
        self.route = GivenRoute()

    def make_routes(self, town: Town) -> DriveRoutes:
        return _Routes(self.task, town, self.route)

    def make_scenarios(self, state: EnvState) -> ScenarioPlayer:
        return ScenarioPlayer(state, has_background=False)

    def draw_starts(
        self, state: EnvState, worlds: np.ndarray, generators: Sequence[np.random.Generator], evaluating: bool
    ) -> np.ndarray:
        cast(DriveRoutes, state.route_set).load(state.frenet, [0], [0])
        route = self.route.current.route
        index = self.route.start_index
        s = index * SPACING
        state.frenet[0] = 0, len(route.points), index, s, route.length, s, 0, 0, 0, 0
        start = np.zeros(1, START)
        for field in ("x", "y", "z", "yaw", "slope", "kind"):
            start[field] = state.scene.ego[field]
        return start

    def update_endings(self, state: EnvState) -> None:
        """Whoever owns the world decides when the drive is over."""

    def reward_fn(self) -> rewards.RewardFn:
        return lambda state: {}
