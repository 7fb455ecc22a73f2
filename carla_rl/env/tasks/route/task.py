"""The rules of route driving. Its settings, `routes` and `listed_routes`, are in every task file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from carla_rl.env import termination
from carla_rl.env.route_set import RouteSet, route_set_for
from carla_rl.env.state import EnvState
from carla_rl.env.tasks import pace
from carla_rl.env.tasks.base import TaskKind
from carla_rl.env.tasks.route import expert
from carla_rl.env.tasks.route.termination import update_endings
from carla_rl.errors import CarlaRLError
from carla_rl.roads.town import Town
from carla_rl.sim.scene import STEP

if TYPE_CHECKING:
    from carla_rl.rendering.town import Camera

SHORTEST_DRIVE = 5.0  # even in training, no episode starts closer to its goal, m
START_DRAWS = 5  # the route, the distance along it, the offset, the heading and the speed


class RouteTask(TaskKind):
    has_driving_score: ClassVar[bool] = True

    def make_routes(self, town: Town) -> RouteSet:
        return route_set_for(self.task, town)

    def draw_starts(
        self, state: EnvState, worlds: np.ndarray, generators: Sequence[np.random.Generator], evaluating: bool
    ) -> np.ndarray:
        draws = np.array([generator.random(START_DRAWS) for generator in generators])
        state.frenet[worlds], starts = self.starts_from(state.route_set, draws, evaluating)
        return starts

    def start_routes(self, state: EnvState, worlds: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
        count = len(state.route_set.lengths)
        if self.num_agents > 1:
            return super().start_routes(state, worlds, numbers)
        if max(numbers) >= count:
            raise CarlaRLError(f"there is no route number {max(numbers)}: in this town they go to {count - 1}.")
        centred_at_rest = np.tile([0.5, 0.5, 0.0], (len(worlds), 1))
        distances = np.zeros(len(worlds))
        state.frenet[worlds], starts = state.route_set.starts_at(np.array(numbers), distances, centred_at_rest)
        return starts

    def starts_from(self, route_set: RouteSet, draws: np.ndarray, evaluating: bool) -> tuple[np.ndarray, np.ndarray]:
        """Turns uniform draws, (episodes, START_DRAWS), into a FRENET_STATE and a START for each episode."""
        task = self.task
        shortest_drive = SHORTEST_DRIVE
        furthest_start = np.inf
        if evaluating:
            shortest_drive = min(task.max_steps * STEP * task.target_speed, task.routes.min_length)
            if task.spawn.within is not None:
                furthest_start = task.spawn.within
        route = route_set.draw_route(draws[:, 0])
        distance = draws[:, 1] * np.clip(route_set.lengths[route] - shortest_drive, 0, furthest_start)
        return route_set.starts_at(route, distance, draws[:, 2:])

    def update_endings(self, state: EnvState) -> None:
        update_endings(state)

    def finished(self, state: EnvState) -> np.ndarray:
        finished = state.ending == termination.GOAL
        if not self.task.endings.must_arrive:
            finished |= state.ending == termination.TIME_LIMIT
        return finished

    def succeeded(self, state: EnvState) -> np.ndarray:
        covered = state.frenet["s"] - state.frenet["start"]
        covered_enough = covered >= self.task.endings.min_coverage * state.target_distance
        return self.finished(state) & covered_enough & ~pace.too_slow(state) & ~pace.too_fast(state)

    def expert_actions(self, state: EnvState, yields: bool) -> np.ndarray:
        return expert.follow_route(state, yields)

    def draw_background(
        self, town: Town, state: EnvState, row: int, size: tuple[int, int]
    ) -> tuple[np.ndarray, Camera]:
        from carla_rl.env.tasks.route.drawing import draw_route

        return draw_route(town, state, row, size)
