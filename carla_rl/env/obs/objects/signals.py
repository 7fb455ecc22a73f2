"""What governs the ego further along its route: the next light, stop sign and junction, and the speed limit."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from carla_rl.env.obs.features import BOUND, DISTANCE_SCALE, SPEED_SCALE
from carla_rl.env.state import EnvState
from carla_rl.jit import Fields, inner
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Signal, Town

NAMES = (
    "red", "yellow", "green", "to_light", "to_light_junction",
    "stop_sign", "stop_sign_served", "to_stop_sign",
    "junction", "to_junction",
    "limit", "limit_40", "limit_80", "held_up",
    "speed_margin", "braking_for_light", "braking_for_sign",
)  # fmt: skip
"""Distances are along the route, from the ego's centre."""

RANGE = 100.0  # m
LIMIT_LOOKAHEAD = (0.0, 40.0, 80.0)  # m
HELD_UP_SCALE = 10.0  # s
JUNCTION_WINDOW = (3.0, 25.0)  # a light's junction begins within this much before and after its stop line, m
CLEAR_DISTANCE = 1.0  # a light counts until the ego's rear is this far into that junction, m
LOOK_BACK = 30.0  # so a light may count whose line is this far behind, m
MARGIN_SCALE = 2.0  # m/s; the margin m is given as m / (|m| + MARGIN_SCALE)
BRAKING_SCALE = 4.0  # m/s²; likewise
MIN_BRAKING_DISTANCE = 0.5  # m
SIGN_OVERRUN = 0.3  # the ego's centre may stop this far past a sign's line, m

_TO_LIGHT = NAMES.index("to_light")
_STOP_SIGN = NAMES.index("stop_sign")
_JUNCTION = NAMES.index("junction")
_LIMIT = NAMES.index("limit")
_HELD_UP = NAMES.index("held_up")
_MARGIN = NAMES.index("speed_margin")
_BRAKING = NAMES.index("braking_for_light")

_GREEN = 2  # as in Light; a kernel uses no constant from another file
_OFF = 3


class _Road(NamedTuple):
    points: np.ndarray
    corridor: np.ndarray
    limits: np.ndarray
    targets: np.ndarray
    is_sign: np.ndarray  # of each stop line
    spacing: float


_SCALES = DISTANCE_SCALE, SPEED_SCALE, BOUND


class SignalReader:
    def __init__(self, town: Town) -> None:
        self._is_sign = town.stop_lines["kind"] == Signal.STOP_SIGN

    def read(self, state: EnvState, corridor: np.ndarray, held_up: np.ndarray) -> np.ndarray:
        """float32 (worlds, NAMES). A light or sign that is off, or out of RANGE, leaves its numbers at 0."""
        numbers = np.zeros((len(state.frenet), len(NAMES)), np.float32)
        routes = state.route_set
        road = routes.points, corridor, routes.limits, routes.targets, self._is_sign, SPACING
        _fill(numbers, state.frenet, state.scene.bodies, state.scene.lights, held_up, road, _SCALES)
        return numbers


@inner
def _fill(
    numbers: np.ndarray,
    frenets: np.ndarray,
    bodies: np.ndarray,
    lights: np.ndarray,
    held_up: np.ndarray,
    road_fields: Fields,
    scales: tuple[float, float, float],
) -> None:
    road = _Road(*road_fields)
    distance_scale, speed_scale, bound = scales
    for world, row in enumerate(numbers):
        frenet = frenets[world]
        _read_stop_lines(row, frenet, bodies[world, 0].half_length, lights[world], road, distance_scale)
        entry = _junction_entry(frenet, road, frenet.s, frenet.s + RANGE)
        if entry < np.inf:
            row[_JUNCTION] = 1
            row[_JUNCTION + 1] = (entry - frenet.s) / distance_scale
        for number, metres in enumerate(LIMIT_LOOKAHEAD):
            index = min(frenet.index + int(metres / road.spacing), frenet.end - 1)
            row[_LIMIT + number] = road.limits[index] / speed_scale
        row[_HELD_UP] = held_up[world] / HELD_UP_SCALE
        margin = road.targets[frenet.index] - frenet.speed
        row[_MARGIN] = margin / (abs(margin) + MARGIN_SCALE)
        for i in range(len(row)):
            row[i] = min(max(row[i], -bound), bound)


@inner
def _read_stop_lines(
    row: np.ndarray, frenet: np.record, half_length: float, lights: np.ndarray, road: _Road, distance_scale: float
) -> None:
    """The first light and the first stop sign that the ego can still run. One may stand just behind the other."""
    has_light = False
    has_sign = False
    index = max(frenet.index - int(LOOK_BACK / road.spacing), frenet.first)
    while index < frenet.end and road.points[index].light >= 0:
        point = road.points[index]
        line = (index - frenet.first) * road.spacing + point.to_light
        if line > frenet.s + RANGE:
            break
        index += max(int(point.to_light / road.spacing), 0) + 1
        colour = lights[point.light]
        if colour == _OFF:
            continue
        if road.is_sign[point.light]:
            if not has_sign and frenet.s <= line + SIGN_OVERRUN:
                has_sign = True
                row[_STOP_SIGN + (colour == _GREEN)] = 1  # the scene shows it green once the ego has stopped there
                row[_STOP_SIGN + 2] = (line - frenet.s) / distance_scale
                if colour != _GREEN:
                    row[_BRAKING + 1] = _braking(frenet.speed, line - frenet.s - half_length)
        elif not has_light:
            edge = _junction_entry(frenet, road, line - JUNCTION_WINDOW[0], line + JUNCTION_WINDOW[1])
            edge = edge if edge < np.inf else line
            if frenet.s - half_length - CLEAR_DISTANCE <= edge:
                has_light = True
                row[colour] = 1
                row[_TO_LIGHT] = (line - frenet.s) / distance_scale
                row[_TO_LIGHT + 1] = (edge - frenet.s) / distance_scale
                if colour != _GREEN:
                    row[_BRAKING] = _braking(frenet.speed, line - frenet.s - half_length)


@inner
def _braking(speed: float, distance: float) -> float:
    """The deceleration that stops a car within that distance."""
    deceleration = speed**2 / (2 * max(distance, MIN_BRAKING_DISTANCE))
    return deceleration / (deceleration + BRAKING_SCALE)


@inner
def _junction_entry(frenet: np.record, road: _Road, start: float, end: float) -> float:
    """The first s between these two at which the route enters a junction, or infinity."""
    first = frenet.first + max(int(start / road.spacing), 0) + 1
    last = min(frenet.first + int(end / road.spacing), frenet.end - 1)
    for index in range(first, last + 1):
        if road.corridor[index].junction >= 0 > road.corridor[index - 1].junction:
            return (index - frenet.first) * road.spacing
    return np.inf
