"""How an episode ends, and whether it succeeded."""

from __future__ import annotations

import numpy as np

from carla_rl.env.state import EnvState
from carla_rl.jit import inner
from carla_rl.sim.scene import STEP

NAMES = ("", "goal", "time_limit", "blocked", "off_route", "red_light", "collision", "halted")
"""Failures terminate. Reaching the goal truncates, as the time limit does: the reward is paid by
the step, so a policy that learnt the goal was terminal would avoid it. Only parking, which is paid once, terminates.
`halted` is for a car of a meeting in which another has failed. Stored episodes hold the numbers, so only append."""

GOAL, TIME_LIMIT, BLOCKED, OFF_ROUTE, RED_LIGHT, COLLISION, HALTED = range(1, 8)
_FAILS = np.isin(range(len(NAMES)), (BLOCKED, OFF_ROUTE, RED_LIGHT, COLLISION))
STANDING_SPEED = 0.5
WAITING_DISTANCE = 10.0  # a car that stands this close to something that it must stop for is waiting, not blocked


def decide(state: EnvState) -> None:
    """Updates `standing` and `ending` after a step."""
    task = state.route_set.task
    rules = state.route_set.task.endings
    seconds = (rules.seconds_per_metre, rules.spare_seconds if rules.must_arrive else np.inf, rules.blocked_seconds)
    _decide(
        state.frenet, state.velocity, state.clearance, state.ran, state.scene.collided, state.steps, state.standing, state.ending,
        task.max_steps, *seconds, rules.max_offset, rules.red_light, rules.collision, STEP,
    )  # fmt: skip


@inner
def _decide(
    frenet: np.ndarray,
    velocity: np.ndarray,
    clearance: np.ndarray,
    ran: np.ndarray,
    collided: np.ndarray,
    steps: np.ndarray,
    standing: np.ndarray,
    ending: np.ndarray,
    max_steps: int,
    seconds_per_metre: float,
    spare_seconds: float,
    blocked_seconds: float,
    max_offset: float,
    signals_end: bool,
    collisions_end: bool,
    step: float,
) -> None:
    for world, place in enumerate(frenet):
        idle = abs(velocity[world, 0]) < STANDING_SPEED and clearance[world] > WAITING_DISTANCE
        standing[world] = standing[world] + 1 if idle else 0
        late = steps[world] * step >= (place.goal - place.start) * seconds_per_metre + spare_seconds
        if collisions_end and collided[world]:
            ending[world] = COLLISION
        elif signals_end and ran[world]:
            ending[world] = RED_LIGHT
        elif abs(place.lateral) > max_offset:
            ending[world] = OFF_ROUTE
        elif standing[world] >= blocked_seconds / step - 1e-9:
            ending[world] = BLOCKED
        elif place.s >= place.goal:
            ending[world] = GOAL
        else:
            ending[world] = TIME_LIMIT if late or steps[world] >= max_steps else 0


def failed(state: EnvState) -> np.ndarray:
    return _FAILS[state.ending]


def terminated(state: EnvState) -> np.ndarray:
    return failed(state) | (state.ending == GOAL) if state.route_set.task.lot else failed(state)


def truncated(state: EnvState) -> np.ndarray:
    return (state.ending > 0) & ~terminated(state)


def succeeded(state: EnvState) -> np.ndarray:
    if state.route_set.task.lot:
        return state.ending == GOAL
    rules = state.route_set.task.endings
    covered = state.frenet["s"] - state.frenet["start"]
    finished = (state.ending == GOAL) | ((state.ending == TIME_LIMIT) & (not rules.must_arrive))
    return finished & (covered >= rules.min_coverage * state.allowed)
