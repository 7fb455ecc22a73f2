"""How the branches of ManUtdMoon/Gym-Carla start, reward and end an episode."""

from __future__ import annotations

import numpy as np

from carla_rl.env import rewards, termination
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.route_set import RouteSet
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.route.task import SHORTEST_DRIVE, RouteTask

LATER_BRANCHES = ("image", "vectorized_state")
"""Their action is a change of control, and their reward is the preset `manutdmoon`."""

FURTHEST_START = {"Straight": 30.0, "Curve": 45.0, "Long": 60.0, "Lane": 60.0}  # of a training episode, m
GOAL_RADIUS = 2.0  # m


def speed_range(branch: str, desired_speed: float) -> tuple[float, float]:
    """An episode fails outside it."""
    if branch in LATER_BRANCHES:
        return 4.0, 1.5 * desired_speed
    if branch == "master":
        return 3.0, 13.0
    return 0.0, np.inf


class ManUtdMoonTask(RouteTask):
    """For a single environment, whose count of episodes and reason for failing it also keeps."""

    def __init__(self, task: TaskConfig, branch: str, testing: bool) -> None:
        super().__init__(task)
        self._branch = branch
        self._testing = testing
        self.episodes = 0  # since the last seeded reset; testing takes the routes in turn
        self.too_fast = False

    def starts_from(self, route_set: RouteSet, draws: np.ndarray, evaluating: bool) -> tuple[np.ndarray, np.ndarray]:
        draws = draws.copy()
        routes = len(route_set.lengths)
        if self._testing and self.task.name != "Curve":
            route = 0 if self.task.name == "Straight" else self.episodes % routes
            draws[:, 0] = (route + 0.5) / routes
        room = route_set.lengths[(draws[:, 0] * routes).astype(int)] - SHORTEST_DRIVE
        draws[:, 1] *= np.minimum(self._furthest_start() / np.maximum(room, 1e-9), 1)
        frenet, starts = super().starts_from(route_set, draws, evaluating=False)
        starts["speed"] = self.task.target_speed
        return frenet, starts

    def _furthest_start(self) -> float:
        if self._testing:
            return 0.0
        return FURTHEST_START[self.task.name] if self._branch in LATER_BRANCHES else np.inf

    def update_endings(self, state: EnvState) -> None:
        super().update_endings(state)
        self.too_fast = False
        if termination.failed(state)[0]:
            return
        frenet = state.frenet[0]
        speed = np.hypot(*state.velocity[0])
        slowest, fastest = speed_range(self._branch, self.task.target_speed)
        room_in_lane = state.route_set.points["width"][frenet["index"]] / 2 - state.scene.ego["half_width"][0]
        if self._branch == "master" and abs(frenet["lateral"]) > room_in_lane:
            state.ending[0] = termination.OFF_ROUTE
        elif not slowest <= speed <= fastest:
            state.ending[0] = termination.BLOCKED
            self.too_fast = speed > fastest
        elif self._branch not in LATER_BRANCHES and frenet["goal"] - frenet["s"] < GOAL_RADIUS:
            state.ending[0] = termination.GOAL

    def reward_fn(self) -> rewards.RewardFn:
        return super().reward_fn() if self._branch in LATER_BRANCHES else self._earlier_reward

    def _earlier_reward(self, state: EnvState) -> rewards.Terms:
        control_weight = 1.0 if self._branch == "master" else 0.0
        return {
            "alive": np.ones(len(state.frenet)),
            "speed": -np.square(np.hypot(*state.velocity.T) - self.task.target_speed) / 25,
            "heading": -10 * np.square(state.frenet["heading"]),
            "control": -np.square(state.control).sum(1) * control_weight,
            "ending": 300.0 * (state.ending == termination.GOAL) - 300.0 * termination.failed(state),
        }
