"""How the branches of ManUtdMoon/Gym-Carla start, pay for and end an episode."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from carla_rl.env import rewards, termination
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.core import EnvCore
from carla_rl.env.route_set import SHORTEST_DRIVE
from carla_rl.env.state import EnvState
from carla_rl.sim.scene import Simulator

LEEWAY = {"Straight": 30.0, "Curve": 45.0, "Long": 60.0, "Lane": 60.0}  # how far on a training episode may start
GOAL_RADIUS = 2.0


class Rules(NamedTuple):
    branch: str
    testing: bool

    @property
    def is_late(self) -> bool:
        """The two later branches have the action of change, and the reward of the preset `manutdmoon`."""
        return self.branch in ("image", "vectorized_state")

    def speeds(self, desired: float) -> tuple[float, float]:
        """An episode fails outside these."""
        return (4.0, 1.5 * desired) if self.is_late else (3.0, 13.0) if self.branch == "master" else (0.0, np.inf)


class MoonDriving(EnvCore):
    def __init__(self, rules: Rules, task: TaskConfig, simulator: Simulator) -> None:
        super().__init__(task, simulator, evaluating=False)
        self._rules = rules
        self.tests = 0
        self.too_fast = False
        if not rules.is_late:
            self._pay = functools.partial(_early_reward, rules.branch == "master")

    def _start(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        draws = draws.copy()
        lengths = self.route_set.lengths
        name = self.task.name
        if self._rules.testing and name != "Curve":
            draws[:, 0] = (self.tests * (name != "Straight") % len(lengths) + 0.5) / len(lengths)
        room = lengths[(draws[:, 0] * len(lengths)).astype(int)] - SHORTEST_DRIVE
        leeway = 0.0 if self._rules.testing else LEEWAY[name] if self._rules.is_late else np.inf
        draws[:, 1] *= np.minimum(leeway / np.maximum(room, 1e-9), 1)
        frenet, starts = self.route_set.draw_starts(draws, evaluating=False)
        starts["speed"] = self.task.target_speed
        return frenet, starts

    def _decide(self) -> None:
        super()._decide()
        state = self.state
        rules = self._rules
        place = state.frenet[0]
        speed = np.hypot(*state.velocity[0])
        slowest, fastest = rules.speeds(self.task.target_speed)
        self.too_fast = False
        if termination.failed(state)[0]:
            return
        room = state.route_set.points["width"][place["index"]] / 2 - state.scene.ego["half_width"][0]
        if rules.branch == "master" and abs(place["lateral"]) > room:
            state.ending[0] = termination.OFF_ROUTE
        elif not slowest <= speed <= fastest:
            state.ending[0] = termination.BLOCKED
            self.too_fast = speed > fastest
        elif not rules.is_late and place["goal"] - place["s"] < GOAL_RADIUS:
            state.ending[0] = termination.GOAL


def _early_reward(counts_control: bool, state: EnvState) -> rewards.Terms:
    return {
        "alive": np.ones(len(state.frenet)),
        "speed": -np.square(np.hypot(*state.velocity.T) - state.route_set.task.target_speed) / 25,
        "heading": -10 * np.square(state.frenet["heading"]),
        "control": -np.square(state.control).sum(1) * counts_control,
        "ending": 300.0 * (state.ending == termination.GOAL) - 300.0 * termination.failed(state),
    }
