"""When a drive along a route ends."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from carla_rl.env.state import EnvState
from carla_rl.env.termination import BLOCKED, COLLISION, GOAL, OFF_ROUTE, RED_LIGHT, RIGHT_OF_WAY, SPEEDING, TIME_LIMIT
from carla_rl.jit import Fields, inner
from carla_rl.sim.scene import STEP

STANDING_SPEED = 0.5  # m/s
WAITING_DISTANCE = 10.0  # a car that stands this close to something that it must stop for is waiting, not blocked, m


class _Rules(NamedTuple):
    max_steps: int
    shortest_drive: float
    seconds_per_metre: float
    spare_seconds: float
    blocked_seconds: float
    max_offset: float
    speed_limit: float
    min_gap: float
    signals_end: bool
    collisions_end: bool
    step_seconds: float


class _Egos(NamedTuple):
    frenet: np.ndarray
    velocity: np.ndarray
    clearance: np.ndarray
    signal_violation: np.ndarray
    accepted_gap: np.ndarray
    collided: np.ndarray
    steps: np.ndarray


def update_endings(state: EnvState) -> None:
    """Sets `state.ending` and `state.blocked_steps` after a step."""
    task = state.task
    config = task.endings
    # A start near the goal, as in training, gets the time of a whole route: a red light may last longer than its own.
    shortest_drive = task.routes.min_length if task.spawn.winnable else 0.0
    rules = (
        task.max_steps,
        shortest_drive,
        config.seconds_per_metre,
        config.spare_seconds if config.must_arrive else np.inf,
        config.blocked_seconds,
        config.max_offset,
        task.speed_limit,
        config.min_gap or 0.0,
        config.red_light,
        config.collision,
        STEP,
    )
    egos = (
        state.frenet,
        state.velocity,
        state.clearance,
        state.signal_violation,
        state.accepted_gap,
        state.scene.collided,
        state.steps,
    )
    _update(egos, rules, state.blocked_steps, state.ending)


@inner
def _update(ego_fields: Fields, rule_fields: Fields, blocked_steps: np.ndarray, ending: np.ndarray) -> None:
    """The endings' numbers are safe to compile in, since stored episodes fix them."""
    egos = _Egos(*ego_fields)
    rules = _Rules(*rule_fields)
    for world, frenet in enumerate(egos.frenet):
        standing = abs(egos.velocity[world, 0]) < STANDING_SPEED
        if standing and egos.clearance[world] > WAITING_DISTANCE:
            blocked_steps[world] += 1
        else:
            blocked_steps[world] = 0
        drive = max(frenet.goal - frenet.start, min(rules.shortest_drive, frenet.goal))
        deadline = drive * rules.seconds_per_metre + rules.spare_seconds

        if rules.collisions_end and egos.collided[world]:
            ending[world] = COLLISION
        elif rules.signals_end and egos.signal_violation[world]:
            ending[world] = RED_LIGHT
        elif egos.accepted_gap[world] < rules.min_gap:
            ending[world] = RIGHT_OF_WAY
        elif abs(frenet.lateral) > rules.max_offset:
            ending[world] = OFF_ROUTE
        elif egos.velocity[world, 0] > rules.speed_limit:
            ending[world] = SPEEDING
        elif blocked_steps[world] >= rules.blocked_seconds / rules.step_seconds - 1e-9:
            ending[world] = BLOCKED
        elif frenet.s >= frenet.goal:
            ending[world] = GOAL
        elif egos.steps[world] * rules.step_seconds >= deadline or egos.steps[world] >= rules.max_steps:
            ending[world] = TIME_LIMIT
        else:
            ending[world] = 0
