"""The driving score of the CARLA Leaderboard, and the endings under which it is taken."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from carla_rl.env.state import EnvState, Infraction
from carla_rl.runs.episode import LeaderboardResult
from carla_rl.sim.scene import STEP, Kind

# For each event, a factor in 1.0 and 2.0, and a weight in 2.1.
PENALTIES = {
    Infraction.WALKER: (0.5, 1.0),
    Infraction.VEHICLE: (0.6, 0.7),
    Infraction.STATIC: (0.65, 0.6),
    Infraction.RED_LIGHT: (0.7, 0.4),
    Infraction.STOP_SIGN: (0.8, 0.25),
}
TOO_SLOW = (0.7, 0.4)  # for standing still; in proportion for less

OFF_ROUTE = 30.0
STANDING_SPEED = 0.1
STANDING_SECONDS = 180.0
CHECKPOINTS, NEARBY = 4, 100.0  # the ego's speed is compared with that of the cars nearby, over each part of the route


def time_limit(version: str, metres: np.ndarray) -> np.ndarray:
    """From 2.0 on, it is 300 s and the time at a tenth of the speed limit, here taken to be 30 km/h."""
    return 5 + 0.8 * metres if version == "1.0" else 300 + 1.2 * metres


def route_score(
    version: str, completion: float, counts: Mapping[Infraction, int], slow: Sequence[float] = (), outside: float = 0.0
) -> float:
    """0 to 100. `completion`, `outside` (its lane) and each of `slow` (the traffic's speed) are shares of 1."""
    slow = () if version == "1.0" else slow
    if version == "2.1":
        weights = sum(PENALTIES[kind][1] * count for kind, count in counts.items())
        penalty = 1 / (1 + weights + sum(TOO_SLOW[1] * (1 - share) for share in slow))
    else:
        penalty = math.prod(PENALTIES[kind][0] ** count for kind, count in counts.items())
        penalty *= math.prod(1 - (1 - TOO_SLOW[0]) * (1 - share) for share in slow)
    return 100 * completion * penalty * (1 - outside)


class LeaderboardScorer:
    """Follows a batch of episodes from their reset, past the task's own endings, to the Leaderboard's."""

    def __init__(self, version: str, worlds: int) -> None:
        self._version = version
        self.running = np.ones(worlds, bool)
        self._endings = np.full(worlds, "", object)
        self._completion, self._outside, self._standing = np.zeros((3, worlds))
        self._counts = np.zeros((worlds, max(Infraction) + 1), int)
        self._speeds = np.zeros((worlds, CHECKPOINTS, 2))  # sums of the ego's, and of the traffic's

    def watch(self, state: EnvState) -> None:
        """Call after each step."""
        live = np.flatnonzero(self.running)
        frenet = state.frenet
        gain = np.maximum(state.progress - self._completion, 0) * self.running
        self._completion += gain
        self._outside += gain * (np.abs(frenet["lateral"]) > state.route_set.points["width"][frenet["index"]] / 2)
        for kinds in (state.hit, state.ran):
            self._counts[live, kinds[live]] += 1

        ego = state.scene.bodies[:, :1]
        others = state.scene.bodies[:, 1:]
        speed = np.hypot(*state.velocity.T)
        near = (others["kind"] == Kind.VEHICLE) & (np.hypot(others["x"] - ego["x"], others["y"] - ego["y"]) < NEARBY)
        traffic = (np.hypot(others["vx"], others["vy"]) * near).sum(1) / np.maximum(near.sum(1), 1)
        part = np.minimum(self._completion * CHECKPOINTS, CHECKPOINTS - 1).astype(int)
        # Waiting for others, or slowing for a bend, is not dawdling.
        compared = np.stack([speed, np.minimum(traffic, frenet["target"])], 1) * (near.any(1) & ~state.held)[:, None]
        self._speeds[live, part[live]] += compared[live]

        self._standing = (self._standing + 1) * (speed < STANDING_SPEED)
        for name, ended in (
            ("goal", self._completion >= 1 - 1e-9),
            ("off_route", np.abs(frenet["lateral"]) > OFF_ROUTE),
            ("blocked", self._standing >= round(STANDING_SECONDS / STEP)),
            ("time_limit", state.steps * STEP >= time_limit(self._version, frenet["goal"] - frenet["start"])),
        ):
            self._endings[ended & self.running] = name
            self.running &= ~ended

    def result(self, world: int) -> LeaderboardResult:
        counts = {kind: int(self._counts[world, kind]) for kind in Infraction}
        slow = [own / theirs for own, theirs in self._speeds[world].tolist() if own < theirs]
        completion = round(float(self._completion[world]), 9)
        score = route_score(self._version, completion, counts, slow, outside := float(self._outside[world]))
        return LeaderboardResult(
            self._version, score, completion, self._endings[world], counts, len(slow) - sum(slow), outside
        )
