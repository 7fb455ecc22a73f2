"""The driving score of the CARLA Leaderboard, and the endings under which a task without scenarios takes it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.env.state import EnvState, Infraction
from carla_rl.runs.episode import LeaderboardResult
from carla_rl.scenarios.runtime.criteria import Offence
from carla_rl.sim.scene import STEP, BodyKind


class Penalty(NamedTuple):
    factor: float  # multiplies the score in 1.0 and 2.0
    weight: float  # is added to the score's divisor in 2.1


PENALTIES: dict[int, Penalty] = {  # an Infraction has the number of its Offence
    Offence.WALKER: Penalty(0.5, 1.0),
    Offence.VEHICLE: Penalty(0.6, 0.7),
    Offence.STATIC: Penalty(0.65, 0.6),
    Offence.RED_LIGHT: Penalty(0.7, 0.4),
    Offence.STOP_SIGN: Penalty(0.8, 0.25),
    Offence.NOT_YIELDING: Penalty(0.7, 0.4),
    Offence.SCENARIO_TIME_OUT: Penalty(0.7, 0.4),
}
MIN_SPEED_PENALTY = Penalty(0.7, 0.4)  # for standing still; in proportion for less

MAX_ROUTE_DEVIATION = 30.0  # m
BLOCKED_SPEED = 0.1  # m/s
BLOCKED_SECONDS = 180.0
ROUTE_PARTS = 4  # over each, the ego's speed is compared with that of the cars nearby
TRAFFIC_RANGE = 100.0  # m


def time_limit(version: str, metres: np.ndarray) -> np.ndarray:
    """From 2.0 on, it is 300 s and the time at a tenth of the speed limit, here taken to be 30 km/h."""
    return 5 + 0.8 * metres if version == "1.0" else 300 + 1.2 * metres


def route_score(
    version: str, completion: float, counts: Mapping[int, int], slow: Sequence[float] = (), outside: float = 0.0
) -> float:
    """0 to 100. `completion`, `outside` (its lane) and each of `slow` (of the traffic's speed) are fractions."""
    if version == "1.0":
        slow = ()
    if version == "2.1":
        weights = sum(PENALTIES[kind].weight * count for kind, count in counts.items())
        slow_weights = sum(MIN_SPEED_PENALTY.weight * (1 - fraction) for fraction in slow)
        penalty = 1 / (1 + weights + slow_weights)
    else:
        penalty = math.prod(PENALTIES[kind].factor ** count for kind, count in counts.items())
        penalty *= math.prod(1 - (1 - MIN_SPEED_PENALTY.factor) * (1 - fraction) for fraction in slow)
    return 100 * completion * penalty * (1 - outside)


class LeaderboardScorer:
    """Follows a batch of episodes from their reset, past the task's own endings, to the Leaderboard's."""

    def __init__(self, version: str, worlds: int) -> None:
        self.running = np.ones(worlds, bool)
        self._version = version
        self._endings = np.full(worlds, "", object)
        self._completion = np.zeros(worlds)
        self._outside = np.zeros(worlds)
        self._blocked_steps = np.zeros(worlds)
        self._counts = np.zeros((worlds, max(Infraction) + 1), int)
        self._speed_sums = np.zeros((worlds, ROUTE_PARTS, 2))  # the ego's, and the traffic's

    def update(self, state: EnvState) -> None:
        """Call after each step."""
        frenet = state.frenet
        live = np.flatnonzero(self.running)
        gain = np.maximum(state.progress - self._completion, 0) * self.running
        lane_width = state.route_set.points["width"][frenet["index"]]
        self._completion += gain
        self._outside += gain * (np.abs(frenet["lateral"]) > lane_width / 2)
        self._counts[live, state.new_collision[live]] += 1
        self._counts[live, state.signal_violation[live]] += 1

        speed = np.hypot(*state.velocity.T)
        part = np.minimum(self._completion * ROUTE_PARTS, ROUTE_PARTS - 1).astype(int)
        self._speed_sums[live, part[live]] += _speeds_to_compare(state, speed)[live]
        self._blocked_steps = np.where(speed < BLOCKED_SPEED, self._blocked_steps + 1, 0)

        endings = {
            "goal": self._completion >= 1 - 1e-9,
            "off_route": np.abs(frenet["lateral"]) > MAX_ROUTE_DEVIATION,
            "blocked": self._blocked_steps >= round(BLOCKED_SECONDS / STEP),
            "time_limit": state.steps * STEP >= time_limit(self._version, frenet["goal"] - frenet["start"]),
        }
        for name, ended in endings.items():
            self._endings[ended & self.running] = name
            self.running &= ~ended

    def result(self, world: int) -> LeaderboardResult:
        counts: dict[int, int] = {kind: int(self._counts[world, kind]) for kind in Infraction}
        slow = [own / traffic for own, traffic in self._speed_sums[world].tolist() if own < traffic]
        completion = round(float(self._completion[world]), 9)
        outside = float(self._outside[world])
        return LeaderboardResult(
            version=self._version,
            score=route_score(self._version, completion, counts, slow, outside),
            completion=completion,
            ending=self._endings[world],
            counts=counts,
            slowness=len(slow) - sum(slow),
            outside=outside,
        )


def _speeds_to_compare(state: EnvState, speed: np.ndarray) -> np.ndarray:
    """(worlds, 2): the ego's and the traffic's, or 0. Waiting for others, or slowing for a bend, is not too slow."""
    ego = state.scene.bodies[:, :1]
    others = state.scene.bodies[:, 1:]
    distances = np.hypot(others["x"] - ego["x"], others["y"] - ego["y"])
    near = (others["kind"] == BodyKind.VEHICLE) & (distances < TRAFFIC_RANGE)
    traffic_speed = (np.hypot(others["vx"], others["vy"]) * near).sum(1) / np.maximum(near.sum(1), 1)
    counts = near.any(1) & ~state.is_yielding
    return np.stack([speed, np.minimum(traffic_speed, state.frenet["target"])], 1) * counts[:, None]
