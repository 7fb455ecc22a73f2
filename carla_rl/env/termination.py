"""The ways in which an episode can end. Each kind of task decides when.

Failures terminate. On a route, reaching the goal truncates, as the time limit does: the reward is paid on the way, and
no observation shows the goal. A policy that learned that its pay ends there would gain nothing by arriving.
"""

from __future__ import annotations

import numpy as np

from carla_rl.env.state import EnvState

NAMES = (
    "",
    "goal",
    "time_limit",
    "blocked",
    "off_route",
    "red_light",
    "collision",
    "halted",
    "speeding",
    "right_of_way",
    "not_yielding",
    "scenario_time_out",
)
"""`halted` is for an agent in whose world another has failed. Stored episodes hold the numbers, so only append."""

GOAL, TIME_LIMIT, BLOCKED, OFF_ROUTE, RED_LIGHT, COLLISION, HALTED, SPEEDING, RIGHT_OF_WAY = range(1, 10)
NOT_YIELDING, SCENARIO_TIME_OUT = range(10, 12)
_IS_FAILURE = ~np.isin(range(len(NAMES)), (0, GOAL, TIME_LIMIT, HALTED))


def failed(state: EnvState) -> np.ndarray:
    return _IS_FAILURE[state.ending]
