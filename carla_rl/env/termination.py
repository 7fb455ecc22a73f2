"""The ways in which an episode can end. Each kind of task decides when.

Failures terminate. On a route, reaching the goal truncates, as the time limit does: the reward is paid by the step, so
a policy that learned that the goal was terminal would avoid it.
"""

from __future__ import annotations

import numpy as np

from carla_rl.env.state import EnvState

NAMES = ("", "goal", "time_limit", "blocked", "off_route", "red_light", "collision", "halted")
"""`halted` is for an agent in whose world another has failed. Stored episodes hold the numbers, so only append."""

GOAL, TIME_LIMIT, BLOCKED, OFF_ROUTE, RED_LIGHT, COLLISION, HALTED = range(1, 8)
_IS_FAILURE = np.isin(range(len(NAMES)), (BLOCKED, OFF_ROUTE, RED_LIGHT, COLLISION))


def failed(state: EnvState) -> np.ndarray:
    return _IS_FAILURE[state.ending]
