"""When an episode of Drive ends: at the first serious infraction, or by the Leaderboard's rules."""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np

from carla_rl.env.state import EnvState
from carla_rl.env.tasks.drive.routes import DriveRoutes
from carla_rl.env.termination import (
    BLOCKED,
    COLLISION,
    GOAL,
    NOT_YIELDING,
    OFF_ROUTE,
    RED_LIGHT,
    SCENARIO_TIME_OUT,
    SPEEDING,
    TIME_LIMIT,
)
from carla_rl.jit import Fields, inner
from carla_rl.scenarios.runtime.criteria import BLOCKED_SECONDS, Offence
from carla_rl.sim.scene import STEP

STANDING_SPEED = 0.5  # m/s
WAITING_DISTANCE = 20.0  # a car that stands this close to something that it must stop for is waiting, m
PULLING_OUT_DISTANCE = 10.0  # within which an ego that starts outside the lanes must have come into one, m
ROUNDING = 0.01  # m
JUNCTION_ROOM = 3.5  # a lane in a junction has no neighbours, so this much beside it counts as road, m
FIRST_VERSION_SECONDS = (5.0, 0.8)  # that Leaderboard 1.0 allows: for a route, and for each metre


class _Rules(NamedTuple):
    max_steps: int
    seconds_per_metre: float
    spare_seconds: float
    blocked_seconds: float
    max_offset: float
    max_speeding: float
    signals_end: bool
    collisions_end: bool
    not_yielding: int  # its bit in a CRITERIA's `new`
    scenario_time_out: int
    step_seconds: float


class _Egos(NamedTuple):
    frenet: np.ndarray
    criteria: np.ndarray
    velocity: np.ndarray
    clearance: np.ndarray
    in_scenario: np.ndarray
    allowance: np.ndarray
    signal_violation: np.ndarray
    collided: np.ndarray
    steps: np.ndarray


def end_at_infractions(state: EnvState) -> None:
    """Sets `state.ending` and `state.blocked_steps` after a step."""
    routes = cast(DriveRoutes, state.route_set)
    config = state.task.endings
    rules = (
        state.task.max_steps,
        config.seconds_per_metre,
        config.spare_seconds if config.must_arrive else np.inf,
        config.blocked_seconds,
        config.max_offset,
        config.max_speeding or np.inf,
        config.red_light,
        config.collision,
        1 << Offence.NOT_YIELDING,
        1 << Offence.SCENARIO_TIME_OUT,
        STEP,
    )
    egos = (
        state.frenet,
        state.criteria,
        state.velocity,
        state.clearance,
        state.in_scenario,
        state.speed_allowance,
        state.signal_violation,
        state.scene.collided,
        state.steps,
    )
    _update(egos, rules, routes.corridor, routes.limits, state.blocked_steps, state.ending)


def end_as_leaderboard(state: EnvState, version: str) -> None:
    criteria = state.criteria
    allowed = criteria["allowed"]
    if version == "1.0":
        allowed = FIRST_VERSION_SECONDS[0] + FIRST_VERSION_SECONDS[1] * state.frenet["goal"]
    ending = state.ending
    ending[:] = 0
    ending[(state.steps * STEP >= allowed) | (state.steps >= state.task.max_steps)] = TIME_LIMIT
    ending[criteria["standing"] >= BLOCKED_SECONDS] = BLOCKED
    ending[criteria["has_deviated"] > 0] = OFF_ROUTE
    ending[criteria["has_arrived"] > 0] = GOAL


@inner
def _update(
    ego_fields: Fields,
    rule_fields: Fields,
    corridor: np.ndarray,
    limits: np.ndarray,
    blocked_steps: np.ndarray,
    ending: np.ndarray,
) -> None:
    """The endings' numbers are safe to compile in, since stored episodes fix them."""
    egos = _Egos(*ego_fields)
    rules = _Rules(*rule_fields)
    for world, frenet in enumerate(egos.frenet):
        criteria = egos.criteria[world]
        speed = egos.velocity[world, 0]
        is_waiting = egos.in_scenario[world] or egos.clearance[world] <= WAITING_DISTANCE
        blocked_steps[world] = blocked_steps[world] + 1 if speed < STANDING_SPEED and not is_waiting else 0
        road = corridor[frenet.index]
        margin = rules.max_offset + (JUNCTION_ROOM if road.junction >= 0 else 0.0)
        is_on_road = road.road_left - margin <= frenet.lateral <= road.road_right + margin
        # Published routes of ParkingExit may start on a shoulder, which is no lane.
        is_pulling_out = criteria.furthest < min(criteria.outside + ROUNDING, PULLING_OUT_DISTANCE)
        is_off_route = (criteria.is_outside or not is_on_road) and not is_pulling_out
        deadline = (frenet.goal - frenet.start) * rules.seconds_per_metre + rules.spare_seconds

        if rules.collisions_end and egos.collided[world]:
            ending[world] = COLLISION
        elif rules.signals_end and egos.signal_violation[world]:
            ending[world] = RED_LIGHT
        elif is_off_route:
            ending[world] = OFF_ROUTE
        elif criteria.new & rules.not_yielding:
            ending[world] = NOT_YIELDING
        elif criteria.new & rules.scenario_time_out:
            ending[world] = SCENARIO_TIME_OUT
        elif speed > (1 + rules.max_speeding) * max(limits[frenet.index], egos.allowance[world]):
            ending[world] = SPEEDING
        elif blocked_steps[world] >= rules.blocked_seconds / rules.step_seconds - 1e-9:
            ending[world] = BLOCKED
        elif frenet.s >= frenet.goal:
            ending[world] = GOAL
        elif egos.steps[world] * rules.step_seconds >= deadline or egos.steps[world] >= rules.max_steps:
            ending[world] = TIME_LIMIT
        else:
            ending[world] = 0
