"""How well a car has kept to its target speed over an episode, which decides whether it was too slow or too fast."""

from __future__ import annotations

import numpy as np

from carla_rl.env.state import EnvState
from carla_rl.jit import inner
from carla_rl.sim.scene import STEP

CATCHING_UP = 2.0  # m/s² at which a car is expected to regain its target: two thirds of full throttle at 15 m/s


def begin(state: EnvState, worlds: np.ndarray) -> None:
    state.pace[worlds] = 0
    state.pace["expected"][worlds] = state.frenet["speed"][worlds]


def update(state: EnvState, may_wait: np.ndarray) -> None:
    """Adds the last step. Where a car `may_wait`, no speed is too low."""
    _update(state.pace, state.frenet, state.route_speed, may_wait, STEP)


def root_mean_square(state: EnvState, error: str) -> np.ndarray:
    """Of the `shortfall` or the `excess` over the episode so far, m/s. Time spent waiting does not dilute it."""
    return np.sqrt(state.pace[error] / np.maximum(state.pace["steps"], 1))


def too_slow(state: EnvState) -> np.ndarray:
    return root_mean_square(state, "shortfall") > (state.task.endings.max_shortfall or np.inf)


def too_fast(state: EnvState) -> np.ndarray:
    return root_mean_square(state, "excess") > (state.task.endings.max_excess or np.inf)


@inner
def _update(
    paces: np.ndarray, frenets: np.ndarray, route_speed: np.ndarray, may_wait: np.ndarray, seconds: float
) -> None:
    for world, pace in enumerate(paces):
        frenet = frenets[world]
        # It follows the car down only while that may wait, so slowing down for nothing is never forgiven.
        pace.expected = min(pace.expected + CATCHING_UP * seconds, frenet.target)
        if may_wait[world]:
            pace.expected = min(pace.expected, max(frenet.speed, 0.0))
        pace.shortfall += max(pace.expected - frenet.speed, 0.0) ** 2
        pace.excess += max(frenet.speed - route_speed[world], 0.0) ** 2
        pace.steps += min(max(frenet.speed, 0.0) / route_speed[world], 1.0) if may_wait[world] else 1.0
