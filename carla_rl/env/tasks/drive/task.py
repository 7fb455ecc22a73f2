"""The rules of Drive."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from carla_rl.env import plugins
from carla_rl.env.config.files import path_in
from carla_rl.env.state import EnvState
from carla_rl.env.tasks import pace
from carla_rl.env.tasks.drive import observation, sources, termination
from carla_rl.env.tasks.drive.config import DriveConfig, ScenariosConfig
from carla_rl.env.tasks.drive.player import ScenarioPlayer
from carla_rl.env.tasks.drive.routes import DriveRoutes
from carla_rl.env.tasks.drive.starts import start_in
from carla_rl.env.tasks.route.expert import follow_route
from carla_rl.env.tasks.route.task import RouteTask
from carla_rl.roads.leaderboard.route_file import RouteSpec
from carla_rl.roads.town import Town
from carla_rl.scenarios.runtime.criteria import Offence
from carla_rl.scenarios.runtime.engine import SCRIPTED_SLOTS
from carla_rl.sim.scene import START, ActorCounts
from carla_rl.sim.traffic.config import TrafficConfig

REASONS = {
    Offence.SCENARIO_TIME_OUT: "scenario_time_out",
    Offence.NOT_YIELDING: "not_yielding",
    Offence.OUTSIDE_LANES: "off_route",
    Offence.STOP_SIGN: "stop_sign",
    Offence.RED_LIGHT: "red_light",
}
"""Why a drive that arrived was no success, from the lightest to the gravest but for a collision."""


class DriveTask(RouteTask):
    task: DriveConfig

    Config = DriveConfig
    unsupported_settings = ("listed_routes",)
    vector_features = (observation.CORRIDOR,)

    @classmethod
    def with_files(cls, folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
        table = ScenariosConfig.parse(values["drive"], partial=True)
        if not table.routes_file:
            return dict(values)
        path = str(path_in(folder, table.routes_file).resolve())
        towns = sources.towns_of(sources.routes_of(table.model_copy(update={"routes_file": path})))
        return {"towns": towns, **values, "drive": {**values["drive"], "routes_file": path}}

    def check(self) -> None:
        traffic = self.task.traffic
        if traffic != TrafficConfig(signals=True, green_seconds=traffic.green_seconds):
            raise ValueError(
                "a task with [drive] has the Leaderboard's traffic, so its [traffic] has only signals = true and "
                "green_seconds; drive.background = false empties the road"
            )

    def seconds_held_up(self, state: EnvState) -> np.ndarray:
        if not len(state.criteria):  # a stored episode keeps none
            return super().seconds_held_up(state)
        return state.criteria["held_up"].copy()

    def actor_counts(self) -> ActorCounts:
        return ActorCounts(scripted=SCRIPTED_SLOTS)

    @functools.cached_property
    def file_routes(self) -> list[RouteSpec]:
        """Empty if its routes are generated."""
        return sources.routes_of(self.task.drive) if self.task.drive.routes_file else []

    def town_for(self, route: int | None, generator: np.random.Generator) -> str | None:
        towns = self.task.towns
        if len(towns) == 1 or not self.file_routes:
            return None
        if route is None:
            return towns[generator.integers(len(towns))]
        spec = sources.route_numbered(self.task.drive, self.file_routes, route)
        return next((town for town in towns if sources.is_in(spec, town)), None)

    def make_routes(self, town: Town) -> DriveRoutes:
        plugins.load(self.task)  # they may register scenario types
        source = sources.FileRoutes if self.task.drive.routes_file else sources.GeneratedRoutes
        return DriveRoutes(self.task, town, source(self.task.drive, town))

    def make_scenarios(self, state: EnvState) -> ScenarioPlayer:
        return ScenarioPlayer(state, self.task.drive.background, self.task.drive.traffic_goes_by_signs)

    def draw_starts(
        self, state: EnvState, worlds: np.ndarray, generators: Sequence[np.random.Generator], evaluating: bool
    ) -> np.ndarray:
        routes = cast(DriveRoutes, state.route_set)
        numbers = [routes.failure_replay.draw(generator) for generator in generators]
        if evaluating:
            return self.start_routes(state, worlds, numbers)
        routes.load(state.frenet, worlds.tolist(), numbers)
        starts = [start_in(routes, state.frenet, *each) for each in zip(worlds.tolist(), generators, strict=True)]
        return np.array(starts, START)

    def start_routes(self, state: EnvState, worlds: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
        routes = cast(DriveRoutes, state.route_set)
        routes.load(state.frenet, worlds.tolist(), numbers)
        return np.array([start_in(routes, state.frenet, world) for world in worlds.tolist()], START)

    def may_wait(self, state: EnvState) -> np.ndarray:
        return state.is_yielding | state.in_scenario | (state.clearance <= termination.WAITING_DISTANCE)

    def update_endings(self, state: EnvState) -> None:
        was_running = state.ending == 0
        if self.task.drive.leaderboard:
            termination.end_as_leaderboard(state, self.task.drive.leaderboard)
        else:
            termination.end_at_infractions(state)
        just_ended = was_running & (state.ending > 0)
        if self.task.drive.replay_failures and just_ended.any():
            routes = cast(DriveRoutes, state.route_set)
            for world in np.flatnonzero(just_ended & ~self.succeeded(state)).tolist():
                routes.failure_replay.add_failure(routes.numbers[world])

    def is_off_corridor(self, state: EnvState) -> np.ndarray:
        """As `end_at_infractions` judges `off_route`, also where the Leaderboard's rules let the car drive on."""
        assert state.route_set.corridor is not None
        corridor = state.route_set.corridor
        index = state.frenet["index"]
        lateral = state.frenet["lateral"]
        margin = self.task.endings.max_offset + termination.JUNCTION_ROOM * (corridor["junction"][index] >= 0)
        is_left = lateral < corridor["road_left"][index] - margin
        is_right = lateral > corridor["road_right"][index] + margin
        return is_left | is_right | (state.criteria["is_outside"] != 0)

    def succeeded(self, state: EnvState) -> np.ndarray:
        is_clean = (state.criteria["contacts"] == 0) & ~state.criteria["counts"].any(1)
        return self.finished(state) & is_clean & ~pace.too_slow(state) & ~pace.too_fast(state)

    def failure_reasons(self, state: EnvState) -> np.ndarray:
        reasons = super().failure_reasons(state)
        finished = self.finished(state)
        for offence, reason in REASONS.items():
            reasons[finished & (state.criteria["counts"][:, offence] > 0)] = reason
        reasons[finished & (state.criteria["contacts"] > 0)] = "collision"
        return reasons

    def expert_actions(self, state: EnvState, yields: bool) -> np.ndarray:
        if not yields:
            return follow_route(state, yields=False)
        from carla_rl.env.tasks.drive.expert.planner import plan_actions  # actors never need its kernels

        return plan_actions(state)
