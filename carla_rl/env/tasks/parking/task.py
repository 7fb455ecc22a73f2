"""The rules of parking: its starts, reverse gear, reward and endings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from carla_rl.env import rewards, termination
from carla_rl.env.route_set import FRENET_STATE, RouteSet
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.base import TaskKind
from carla_rl.env.tasks.parking import expert, goals
from carla_rl.env.tasks.parking.config import ParkingConfig
from carla_rl.env.tasks.parking.lot import APPROACH, BayRoutes, frame, target_bay
from carla_rl.roads.town import Town
from carla_rl.sim.scene import CAR_EXTENTS, START, BodyKind

if TYPE_CHECKING:
    from carla_rl.rendering.town import Camera

ROLLING_SPEED = 0.1  # below this the pedal picks the gear, m/s


class ParkingTask(TaskKind):
    task: ParkingConfig

    Config = ParkingConfig
    reserved_values: ClassVar[Mapping[str, str]] = {"obs": "goal", "reward.preset": "sparse"}
    example_task = "Park"
    unsupported_settings = ("traffic", "routes", "listed_routes")

    has_reverse_gear = True
    has_goals = True
    tracks_route = False
    goal_name = "bay"
    ending_captions: ClassVar[Mapping[str, str]] = {"goal": "parked", "off_route": "left the lot"}

    def check(self) -> None:
        if self.task.endings.judges_pace:
            raise ValueError("a [lot] has no speed to keep; leave out endings.max_shortfall and endings.max_excess")

    def fixed_settings(self) -> dict[str, Any]:
        """The goals in replay, and their rewards, are in the lot's terms."""
        return {"lot": self.task.lot.as_dict()}

    def make_routes(self, town: Town) -> RouteSet:
        return BayRoutes(self.task, town)

    def draw_starts(
        self, state: EnvState, worlds: np.ndarray, generators: Sequence[np.random.Generator], evaluating: bool
    ) -> np.ndarray:
        """At rest anywhere in the aisle, facing any way."""
        lot = self.task.lot
        route_set = state.route_set
        draws = np.array([generator.random(5) for generator in generators])

        bays = route_set.in_use[route_set.in_use < 2 * lot.bays]
        bay = bays[(draws[:, 0] * len(bays)).astype(int)]
        tail_first = draws[:, 4] < lot.backwards
        route = bay + 2 * lot.bays * tail_first
        frenet = np.zeros(len(worlds), FRENET_STATE)
        frenet["first"] = route_set.bounds[route]
        frenet["end"] = route_set.bounds[route + 1]
        frenet["index"] = frenet["first"]
        frenet["goal"] = APPROACH
        state.frenet[worlds] = frenet

        origin, axis = frame(lot)
        free_area = np.array([lot.bays * lot.bay_width, lot.aisle - 2 * CAR_EXTENTS[0]])
        position = origin + axis * ((draws[:, 1:3] - 0.5) * free_area @ (1, 1j))
        starts = np.zeros(len(worlds), START)
        starts["x"] = position.real
        starts["y"] = position.imag
        starts["z"] = route_set.points["z"][0]
        starts["yaw"] = (2 * draws[:, 3] - 1) * math.pi
        starts["kind"] = BodyKind.VEHICLE
        return starts

    def adapt_controls(self, state: EnvState, controls: np.ndarray) -> None:
        """The pedal's sign is the way to go. Against the car's motion it brakes, and from rest it picks the gear."""
        speed = state.velocity[:, 0]
        pedal = controls[:, 0] - controls[:, 2]
        braking = (pedal * speed < 0) & (np.abs(speed) > ROLLING_SPEED)
        controls[:, 0] = np.where(braking, 0.0, pedal)
        controls[:, 2] = np.where(braking, np.abs(pedal), 0.0)

    def update_endings(self, state: EnvState) -> None:
        """Each rule overrides those before it."""
        lot = self.task.lot
        achieved = goals.achieved(lot, state)
        state.ending[:] = np.where(state.steps >= self.task.max_steps, termination.TIME_LIMIT, 0)
        state.ending[goals.is_parked(lot, achieved, goals.desired(lot, state))] = termination.GOAL
        state.ending[goals.is_outside(lot, achieved)] = termination.OFF_ROUTE
        state.ending[self._is_speeding(achieved)] = termination.SPEEDING
        if self.task.endings.collision:
            state.ending[state.scene.collided > 0] = termination.COLLISION

    def reward_fn(self) -> rewards.RewardFn:
        return rewards.with_extra_terms(sparse_reward, self.task)

    def is_off_corridor(self, state: EnvState) -> np.ndarray:
        return goals.is_outside(self.task.lot, goals.achieved(self.task.lot, state))

    def terminated(self, state: EnvState) -> np.ndarray:
        """Unlike on a route, the goal terminates: it is paid once."""
        return termination.failed(state) | self.succeeded(state)

    def succeeded(self, state: EnvState) -> np.ndarray:
        return state.ending == termination.GOAL

    def judge_goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parked = goals.is_parked(self.task.lot, achieved, desired)
        failed = goals.is_outside(self.task.lot, achieved) | self._is_speeding(achieved)
        parked &= ~failed
        return parked.astype(np.float32), parked | failed

    def _is_speeding(self, achieved: np.ndarray) -> np.ndarray:
        return goals.SCALE * np.abs(achieved[..., goals.SPEED]) > self.task.speed_limit

    def expert_actions(self, state: EnvState, yields: bool) -> np.ndarray:
        return expert.park(self.task.lot, state)

    def draw_background(
        self, town: Town, state: EnvState, row: int, size: tuple[int, int]
    ) -> tuple[np.ndarray, Camera]:
        from carla_rl.env.tasks.parking.drawing import draw_lot

        return draw_lot(town, self.task.lot, target_bay(state)[[row]], size)


def sparse_reward(state: EnvState) -> rewards.Terms:
    return {"parked": 1.0 * (state.ending == termination.GOAL)}
