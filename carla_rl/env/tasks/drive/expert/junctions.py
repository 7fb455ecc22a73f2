"""What the junctions ahead ask of the ego. `s` is in metres from the first of the points given."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

LINE_GAP = 1.0  # from the ego's nose to a stop line, m
SIGNAL_BRAKING = 4.0
YELLOW_CLEARING = 2.0  # the ego passes a yellow light if its tail is past in this many seconds
CLEARING_FROM_REST = 6.0  # the metres that it gains in that time once its nose is over the line
JUNCTION_REACH = 25.0  # a light's junction begins within this of its stop line, m
LOOK_BACK = 30.0
SETTLING_DISTANCE = 11.0  # after a junction, m
JUNCTION_RANGE = 40.0
MIN_TURN = 0.8  # radians

_RED = 0  # as in Light; a kernel uses no constant from another file
_YELLOW = 1


class _Ego(NamedTuple):
    s: float
    speed: float
    acceleration: float
    half_length: float


@inner
def stop_for_signal(
    points: np.ndarray,
    corridor: np.ndarray,
    lights: np.ndarray,
    is_sign: np.ndarray,
    spacing: float,
    ego_fields: Fields,
) -> float:
    """The s at which the ego must stop, or infinity. A stop sign shows as red until it has stopped there."""
    ego = _Ego(*ego_fields)
    for index in range(max(int((ego.s - LOOK_BACK) / spacing), 0), len(points)):
        point = points[index]
        is_last = index + 1 == len(points) or points[index + 1].light != point.light
        if not is_last or point.light < 0 or point.to_light > 2 * spacing or lights[point.light] > _YELLOW:
            continue
        line = index * spacing + point.to_light
        wanted = line - ego.half_length - LINE_GAP
        if is_sign[point.light]:
            if ego.s < line:
                return wanted
            continue
        edge = _junction_edge(corridor, index, spacing, line)
        last_chance = edge + 0.8 * ego.half_length - ego.s  # a light is run when the tail crosses that edge
        if last_chance < 0:
            continue
        is_easy = ego.speed**2 < 2 * SIGNAL_BRAKING * (wanted - ego.s) or ego.acceleration < -2
        is_pulling_away = wanted < ego.s - 1 and ego.acceleration > 1
        clears = last_chance + 1.5 < YELLOW_CLEARING * ego.speed + is_pulling_away * CLEARING_FROM_REST
        if lights[point.light] == _RED or is_easy or not clears:
            return wanted
    return np.inf


@inner
def _junction_edge(corridor: np.ndarray, index: int, spacing: float, line: float) -> float:
    for ahead in range(max(index - 6, 1), min(index + int(JUNCTION_REACH / spacing), len(corridor))):
        if corridor[ahead].junction >= 0 > corridor[ahead - 1].junction:
            return ahead * spacing
    return line


@inner
def settled_after_turn(points: np.ndarray, corridor: np.ndarray, spacing: float, s: float) -> float:
    """The s at which the ego has been in its lane for a while after the turn that it is at, or infinity."""
    entry = -1
    for index in range(max(int((s - 2 * JUNCTION_RANGE) / spacing), 0), len(corridor)):
        if corridor[index].junction >= 0:
            entry = index if entry < 0 else entry
        elif entry >= 0:
            settled = index * spacing + SETTLING_DISTANCE
            if settled > s and abs(points[index].yaw - points[entry].yaw) > MIN_TURN:
                return settled
            entry = -1
        elif index * spacing > s + JUNCTION_RANGE:
            break
    return np.inf
