"""The road users and props that matter most to the ego, as the rows of a padded set.

Each is described in the ego's axes and along the ego's route, from what a scene shows of any body. Debris cannot be
hit, and is left out.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.env.config.task import ObjectsConfig
from carla_rl.env.obs.features import ACCELERATION_SCALE, BOUND, DISTANCE_SCALE, SPEED_SCALE
from carla_rl.env.obs.objects import conflicts
from carla_rl.env.state import PAST_STEPS, EnvState
from carla_rl.jit import Fields, inner, kernel
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import LEVEL_GAP
from carla_rl.sim.scene import STEP

KINDS = ("vehicle", "walker", "prop", "bicycle", "emergency", "door")  # in the order of BodyKind, from 1
COLUMNS = (
    "ahead", "right", "cos", "sin", "velocity_ahead", "velocity_right",
    "speed", "acceleration", "yaw_rate", "length", "width",
    "route_ahead", "route_right", "route_cos", "route_sin",
    *KINDS,
    *conflicts.COLUMNS,
)  # fmt: skip
SIZE_SCALE = 5.0  # of lengths, widths and offsets from the route, m

MAX_ACCELERATION = 12.0  # more than this, m/s², or
MAX_STRAY = 1.0  # ending this far from where its velocities lead, m, means that the slot had another body
MAX_GRADE = 0.1  # by which the ground may rise away from the route
HEIGHT_WEIGHT = 4.0  # of height against distance, in telling apart the levels of a route that crosses itself
COARSE_STRIDE = 16  # points, in the first pass of the search along the route

# The ranking
HORIZON = 4.0  # s
LEAST_SHARE = 0.25  # of its distance, that counts for a body however fast it closes in
ROUTE_HALF_WIDTH = 2.0  # m
ASIDE_WEIGHT = 2.0
BEHIND_WEIGHT = 2.0

_FIRST_KIND = COLUMNS.index(KINDS[0])


class _Constants(NamedTuple):
    spacing: float = SPACING
    level_gap: float = LEVEL_GAP
    distance_scale: float = DISTANCE_SCALE
    speed_scale: float = SPEED_SCALE
    acceleration_scale: float = ACCELERATION_SCALE
    bound: float = BOUND
    step: float = STEP
    past_steps: int = PAST_STEPS


_CONSTANTS = tuple(_Constants())


class _Worlds(NamedTuple):
    bodies: np.ndarray
    past_bodies: np.ndarray
    steps: np.ndarray
    frenets: np.ndarray
    points: np.ndarray


class _Place(NamedTuple):
    """A body beside the route."""

    ahead: float  # of the ego, along the route, m
    right: float  # of the route
    yaw: float  # the route's
    height: float  # above the route
    distance: float  # from the route's nearest point


class Selection(NamedTuple):
    """The rows are in order of rank. The padding after them is all 0."""

    rows: np.ndarray  # float32 (worlds, count, COLUMNS)
    mask: np.ndarray  # float32 (worlds, count): 1 for a body, 0 for padding
    slots: np.ndarray  # (worlds, count): of each row's body in the scene


def select(state: EnvState, config: ObjectsConfig) -> Selection:
    shape = len(state.frenet), config.count
    selection = Selection(
        np.zeros((*shape, len(COLUMNS)), np.float32), np.zeros(shape, np.float32), np.zeros(shape, np.int16)
    )
    if state.scene.bodies.shape[1] > 1:
        worlds = state.scene.bodies, state.past_bodies, state.steps, state.frenet, state.route_set.points
        places = np.empty((*shape, 3))
        _fill(tuple(selection), places, worlds, config.range, _CONSTANTS)
        own_columns = selection.rows[:, :, -len(conflicts.COLUMNS) :]
        conflicts.fill((own_columns, selection.mask, selection.slots, places, state.scene.bodies, state.frenet))
    return selection


@kernel
def _fill(
    selection_fields: Fields, ranked_places: np.ndarray, world_fields: Fields, reach: float, constant_fields: Fields
) -> None:
    selection = Selection(*selection_fields)
    worlds = _Worlds(*world_fields)
    constants = _Constants(*constant_fields)
    costs = np.empty(selection.mask.shape[1])
    places = np.empty((worlds.bodies.shape[1], 3))
    for world in range(len(worlds.bodies)):
        bodies = worlds.bodies[world]
        past_bodies = worlds.past_bodies[world]
        slots = selection.slots[world]
        count = _rank(slots, costs, places, bodies, worlds.frenets[world], worlds.points, reach, constants)
        seconds = min(worlds.steps[world], constants.past_steps) * constants.step
        for rank in range(count):
            slot = slots[rank]
            has_past = seconds > 0 and slot < len(past_bodies)
            acceleration = _acceleration(bodies[slot], past_bodies[slot], seconds) if has_past else 0.0
            _describe(selection.rows[world, rank], bodies[0], bodies[slot], places[slot], acceleration, constants)
            selection.mask[world, rank] = 1
            for i in range(3):
                ranked_places[world, rank, i] = places[slot, i]


@inner
def _rank(
    slots: np.ndarray,
    costs: np.ndarray,
    places: np.ndarray,
    bodies: np.ndarray,
    frenet: np.record,
    points: np.ndarray,
    reach: float,
    constants: _Constants,
) -> int:
    """An insertion sort into `slots`, whose filled length it returns. `places` gets each one's ahead, right and yaw."""
    ego = bodies[0]
    count = 0
    for slot in range(1, len(bodies)):
        body = bodies[slot]
        if not 0 < body.kind <= len(KINDS) or (body.x - ego.x) ** 2 + (body.y - ego.y) ** 2 > reach**2:
            continue
        place = _locate(body, frenet, points, reach, constants.spacing)
        if abs(place.height) > constants.level_gap + MAX_GRADE * place.distance:
            continue
        places[slot, 0] = place.ahead
        places[slot, 1] = place.right
        places[slot, 2] = place.yaw

        cost = _cost(ego, body, place, frenet.lateral)
        rank = count
        count = min(count + 1, len(slots))
        while rank and cost < costs[rank - 1]:
            if rank < count:
                costs[rank] = costs[rank - 1]
                slots[rank] = slots[rank - 1]
            rank -= 1
        if rank < count:
            costs[rank] = cost
            slots[rank] = slot
    return count


@inner
def _locate(body: np.record, frenet: np.record, points: np.ndarray, reach: float, spacing: float) -> _Place:
    """By the nearest point of the route within `reach` of the ego. Beyond its ends, the route goes straight on."""
    first = max(frenet.index - int(reach / spacing), frenet.first)
    last = min(frenet.index + int(reach / spacing), frenet.end - 1)
    best = frenet.index
    least = np.inf
    start = frenet.index - (frenet.index - first) // COARSE_STRIDE * COARSE_STRIDE
    for index in range(start, last + 1, COARSE_STRIDE):
        squared = _squared_distance(body, points[index])
        if squared < least:
            least = squared
            best = index
    stride = COARSE_STRIDE
    while stride > 1:
        stride //= 2
        for index in (max(best - stride, first), min(best + stride, last)):
            squared = _squared_distance(body, points[index])
            if squared < least:
                least = squared
                best = index

    point = points[best]
    dx = body.x - point.x
    dy = body.y - point.y
    cos = math.cos(point.yaw)
    sin = math.sin(point.yaw)
    ahead = (best - frenet.first) * spacing + dx * cos + dy * sin - frenet.s
    return _Place(ahead, dy * cos - dx * sin, point.yaw, body.z - point.z, math.sqrt(dx * dx + dy * dy))


@inner
def _squared_distance(body: np.record, point: np.record) -> float:
    return (body.x - point.x) ** 2 + (body.y - point.y) ** 2 + (HEIGHT_WEIGHT * (body.z - point.z)) ** 2


@inner
def _cost(ego: np.record, body: np.record, place: _Place, ego_right: float) -> float:
    """In metres, and the least ranks first: how near the body will be to the ego and to its route after HORIZON."""
    dx = body.x - ego.x
    dy = body.y - ego.y
    distance = math.sqrt(dx * dx + dy * dy)
    closing = -(dx * (body.vx - ego.vx) + dy * (body.vy - ego.vy)) / max(distance, 1e-6)
    cost = max(distance - HORIZON * max(closing, 0.0), LEAST_SHARE * distance)
    if place.ahead < 0 and closing <= 0:
        cost *= BEHIND_WEIGHT

    rightwards = body.vy * math.cos(place.yaw) - body.vx * math.sin(place.yaw)
    towards_route = max(-rightwards if place.right > 0 else rightwards, 0.0)
    aside = min(abs(place.right), abs(place.right - ego_right))
    return cost + ASIDE_WEIGHT * max(aside - ROUTE_HALF_WIDTH - HORIZON * towards_route, 0.0)


@inner
def _acceleration(body: np.record, past: np.record, seconds: float) -> float:
    """The mean since `past`, or 0 if that was another body."""
    stray_x = body.x - past.x - seconds * (body.vx + past.vx) / 2
    stray_y = body.y - past.y - seconds * (body.vy + past.vy) / 2
    change = math.sqrt(body.vx**2 + body.vy**2) - math.sqrt(past.vx**2 + past.vy**2)
    if past.kind != body.kind or stray_x**2 + stray_y**2 > MAX_STRAY**2 or abs(change) > MAX_ACCELERATION * seconds:
        return 0.0
    return change / seconds


@inner
def _describe(
    row: np.ndarray, ego: np.record, body: np.record, place: np.ndarray, acceleration: float, constants: _Constants
) -> None:
    cos = math.cos(ego.yaw)
    sin = math.sin(ego.yaw)
    dx = body.x - ego.x
    dy = body.y - ego.y
    vx = body.vx - ego.vx
    vy = body.vy - ego.vy
    row[0] = (dx * cos + dy * sin) / constants.distance_scale
    row[1] = (dy * cos - dx * sin) / constants.distance_scale
    row[2] = math.cos(body.yaw - ego.yaw)
    row[3] = math.sin(body.yaw - ego.yaw)
    row[4] = (vx * cos + vy * sin) / constants.speed_scale
    row[5] = (vy * cos - vx * sin) / constants.speed_scale
    row[6] = math.sqrt(body.vx**2 + body.vy**2) / constants.speed_scale
    row[7] = acceleration / constants.acceleration_scale
    row[8] = body.yaw_rate
    row[9] = 2 * body.half_length / SIZE_SCALE
    row[10] = 2 * body.half_width / SIZE_SCALE
    row[11] = place[0] / constants.distance_scale
    row[12] = place[1] / SIZE_SCALE
    row[13] = math.cos(body.yaw - place[2])
    row[14] = math.sin(body.yaw - place[2])
    for i in range(_FIRST_KIND):
        row[i] = min(max(row[i], -constants.bound), constants.bound)
    row[_FIRST_KIND + body.kind - 1] = 1
