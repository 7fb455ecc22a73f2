"""Spawns and moves the actors of scenarios. Each follows a path from a source, with no dynamics of its own.

A placed thing, a mover and a flow are all sources: of one actor that stands, of one that moves, and of many.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

MAX_SOURCES = 64  # of one scenario
ANY_CAR = -1  # in place of a model
ANY_BICYCLE = -2

BRAKING = 8.0  # the most, m/s²
CHOSEN_BRAKING = 5.0
REACTION_SECONDS = 0.3
STANDSTILL_GAP = 3.0  # m
SIDE_MARGIN = 0.1  # that an actor keeps to what it passes, m
SPAWN_MARGIN = 1.0  # free ahead of and behind a flow's new actor, m
EGO_SPAWN_MARGIN = 4.0
KNOCKED_SECONDS = 2.0  # after which an actor that has touched the ego is out of its way
LIGHT_PROP = 0.3  # the half length of a prop that is knocked away too, and that nobody brakes for, m
MAX_SPEED = 50.0
MIN_PACED_SPEED = 3.0
NOISE_DEVIATIONS = (0.01, 0.015)  # of the throttle and of the steer
LEVEL_GAP = 3.0

_ENDED = 3  # as in Phase; a kernel uses no constant from another file
_STATIC = 3  # as in BodyKind
_DEBRIS = 7
_RNG_MULTIPLIER = 48271  # MINSTD
_RNG_MODULUS = 2**31 - 1


class Pace(enum.IntEnum):
    """What sets an actor's speed, up to `paced_until` metres along its path. After that it aims at `speed`."""

    FIXED = 0
    MATCH = 1  # `pace_factor` times the ego's speed, plus `pace_extra`
    KEEP = 2  # the same, but of the speed that the ego had at first
    ARRIVE = 3  # it is `meet_s` along its path as the ego is `meet_ego_s` along its route; after that, as KEEP


PATH_POINT = np.dtype([(name, "f8") for name in ("x", "y", "z", "yaw")])
"""Those of a path are evenly spaced, and their yaw is unwrapped."""

SOURCE = np.dtype(
    [
        *((name, "i4") for name in ("path_first", "path_count", "model", "pace")),
        *((name, "i4") for name in ("appear", "go", "stop")),  # cues; its actors vanish at the last
        *((name, "i4") for name in ("is_filled", "brakes", "vanishes")),  # the last: at the end of its path
        *((name, "f8") for name in ("spacing", "speed", "start_speed", "acceleration", "min_gap", "max_gap")),
        ("start_up", "f8"),  # seconds for which a new actor stands
        ("brakes_within", "f8"),  # it brakes only for what has its centre this near its path
        *((name, "f8") for name in ("paced_until", "pace_factor", "pace_extra", "meet_s", "meet_ego_s")),
    ]
)
"""A flow has a `max_gap` above 0."""

SOURCE_STATE = np.dtype(
    [(name, "i4") for name in ("spawned", "slot", "has_arrived", "has_collided")]
    + [(name, "f8") for name in ("gap", "s", "x", "y", "kept_speed")]
)
"""How many actors it has made, and the slot and place of the newest. `gap` is what the next one waits for."""

ACTOR = np.dtype([("scenario", "i4"), ("source", "i4")] + [(name, "f8") for name in ("s", "speed", "ready", "touched")])
"""Of one slot. `ready` is when it can first move, and `touched` when it first touched the ego, or infinite."""

MODEL = np.dtype([("half_length", "f8"), ("half_width", "f8"), ("kind", "i8")])


class _Scripts(NamedTuple):
    """Each has a row for each world."""

    scenarios: np.ndarray
    sources: np.ndarray
    paths: np.ndarray
    phases: np.ndarray
    cue_states: np.ndarray
    source_states: np.ndarray


class _Slots(NamedTuple):
    """Each is (worlds, the scene's slots), or one row of that."""

    bodies: np.ndarray
    models: np.ndarray
    serials: np.ndarray
    actors: np.ndarray


class _Catalogue(NamedTuple):
    models: np.ndarray  # MODEL
    cars: np.ndarray  # the numbers of ordinary cars
    bicycles: np.ndarray
    first_slot: int  # of scenarios' actors
    end_slot: int


@inner
def advance(
    worlds: np.ndarray,
    statuses: np.ndarray,
    frenets: np.ndarray,
    script_fields: Fields,
    slot_fields: Fields,
    catalogue_fields: Fields,
    seconds: float,
) -> None:
    """Moves the actors to where they are after `seconds`, and spawns those that are due."""
    scripts = _Scripts(*script_fields)
    every = _Slots(*slot_fields)
    catalogue = _Catalogue(*catalogue_fields)
    for world in worlds:
        status = statuses[world]
        slots = _Slots(every.bodies[world], every.models[world], every.serials[world], every.actors[world])
        for slot in range(catalogue.first_slot, catalogue.end_slot):
            if slots.bodies[slot].kind != 0:
                _advance_actor(world, slot, scripts, slots, status, frenets[world].s, seconds)
        status.flow_speed = 0.0
        for number in range(status.num_scenarios):
            if 0 < scripts.phases[world, number] < _ENDED:
                _run_sources(world, number, scripts, slots, catalogue, status)


@inner
def _has_fired(states: np.ndarray, cue: int, status: np.record) -> bool:
    return cue >= 0 and states[cue].time <= status.clock + 1e-6


@inner
def _uniform(status: np.record) -> float:
    status.rng_state = status.rng_state * _RNG_MULTIPLIER % _RNG_MODULUS
    return status.rng_state / _RNG_MODULUS


@inner
def add_noise(statuses: np.ndarray, controls: np.ndarray) -> None:
    """Disturbs the throttle and steer of the egos whose scenarios say so. `controls` is (worlds, slots, 3)."""
    for world, status in enumerate(statuses):
        if status.throttle_noise == 0 and status.steer_noise == 0:
            continue
        radius = math.sqrt(-2 * math.log(_uniform(status)))  # Box and Muller's two normal numbers
        angle = 2 * math.pi * _uniform(status)
        ego = controls[world, 0]
        ego[0] = min(max(ego[0] + status.throttle_noise + NOISE_DEVIATIONS[0] * radius * math.cos(angle), 0.0), 1.0)
        ego[1] = min(max(ego[1] + status.steer_noise + NOISE_DEVIATIONS[1] * radius * math.sin(angle), -1.0), 1.0)


@inner
def _advance_actor(
    world: int, slot: int, scripts: _Scripts, slots: _Slots, status: np.record, ego_s: float, seconds: float
) -> None:
    actor = slots.actors[slot]
    body = slots.bodies[slot]
    source = scripts.sources[world, scripts.scenarios[world, actor.scenario].source_first + actor.source]
    state = scripts.source_states[world, actor.scenario, actor.source]
    cues = scripts.cue_states[world, actor.scenario]
    is_light = source.speed > 0 or body.half_length < LIGHT_PROP
    is_knocked_away = is_light and status.clock - actor.touched > KNOCKED_SECONDS
    if is_knocked_away or scripts.phases[world, actor.scenario] == _ENDED or _has_fired(cues, source.stop, status):
        _remove(body, state, slot)
        return
    if source.speed == 0 or status.clock < actor.ready or not _has_fired(cues, source.go, status):
        return

    path = scripts.paths[world, source.path_first : source.path_first + source.path_count]
    length = source.spacing * (len(path) - 1)
    target = _target_speed(actor, source, state, slots.bodies[0], ego_s)
    if source.brakes or state.has_collided:
        target = min(target, _safe_speed(slot, actor, slots.bodies, path, source))
    actor.speed = min(max(target, actor.speed - BRAKING * seconds), actor.speed + source.acceleration * seconds)
    if actor.touched < np.inf:
        state.has_collided = True
        actor.speed = 0.0
    actor.s += actor.speed * seconds
    if actor.s >= length:
        if source.vanishes:
            _remove(body, state, slot)
            return
        actor.s = length
        actor.speed = 0.0
        state.has_arrived = True
    _put(body, path, source.spacing, actor.s, actor.speed)
    if state.slot == slot:
        _report(state, actor, body)


@inner
def _remove(body: np.record, state: np.record, slot: int) -> None:
    body.kind = 0
    if state.slot == slot:
        state.has_arrived = True


@inner
def _report(state: np.record, actor: np.record, body: np.record) -> None:
    state.s = actor.s
    state.x = body.x
    state.y = body.y


@inner
def _target_speed(actor: np.record, source: np.record, state: np.record, ego: np.record, ego_s: float) -> float:
    if source.pace == Pace.FIXED or actor.s >= source.paced_until:
        return source.speed
    ego_speed = math.hypot(ego.vx, ego.vy)
    if source.pace == Pace.ARRIVE and ego_s < source.meet_ego_s:
        return min(max(source.meet_s - actor.s, 0.0) * ego_speed / (source.meet_ego_s - ego_s), MAX_SPEED)
    if source.pace == Pace.MATCH or state.kept_speed == 0:
        state.kept_speed = max(source.pace_factor * ego_speed + source.pace_extra, MIN_PACED_SPEED)
    return state.kept_speed


@inner
def _safe_speed(slot: int, actor: np.record, bodies: np.ndarray, path: np.ndarray, source: np.record) -> float:
    """The speed from which the actor can stop behind whatever is on its path."""
    own = bodies[slot]
    spacing = source.spacing
    reach = actor.speed * (actor.speed / (2 * CHOSEN_BRAKING) + 1.0) + 4 * STANDSTILL_GAP
    cos = math.cos(own.yaw)
    sin = math.sin(own.yaw)
    safe = np.inf
    for other in bodies:
        if other.kind == 0 or other.kind == _DEBRIS or (other.kind == _STATIC and other.half_length < LIGHT_PROP):
            continue
        dx = other.x - own.x
        dy = other.y - own.y
        if dx * cos + dy * sin <= 0 or dx * dx + dy * dy > reach * reach:
            continue
        index = min(int((actor.s + math.sqrt(dx * dx + dy * dy)) / spacing + 0.5), len(path) - 1)
        point = path[index]
        path_cos = math.cos(point.yaw)
        path_sin = math.sin(point.yaw)
        along = abs(math.cos(other.yaw - point.yaw))
        across = abs(math.sin(other.yaw - point.yaw))
        aside = abs((other.y - point.y) * path_cos - (other.x - point.x) * path_sin)
        width = own.half_width + other.half_length * across + other.half_width * along + SIDE_MARGIN
        if aside > min(width, source.brakes_within) or abs(other.z - point.z) > LEVEL_GAP:
            continue
        ahead = index * spacing - actor.s + (other.x - point.x) * path_cos + (other.y - point.y) * path_sin
        gap = ahead - own.half_length - other.half_length * along - other.half_width * across - STANDSTILL_GAP
        speed = max(other.vx * path_cos + other.vy * path_sin, 0.0)
        reaction = CHOSEN_BRAKING * REACTION_SECONDS
        squared = reaction * reaction + speed * speed + 2 * CHOSEN_BRAKING * gap
        safe = min(safe, max(math.sqrt(max(squared, 0.0)) - reaction, 0.0))
    return safe


@inner
def _put(body: np.record, path: np.ndarray, spacing: float, s: float, speed: float) -> None:
    index = min(int(s / spacing), max(len(path) - 2, 0))
    a = path[index]
    b = path[min(index + 1, len(path) - 1)]
    fraction = s / spacing - index
    yaw = a.yaw + fraction * (b.yaw - a.yaw)
    body.x = a.x + fraction * (b.x - a.x)
    body.y = a.y + fraction * (b.y - a.y)
    body.z = a.z + fraction * (b.z - a.z)
    body.yaw = (yaw + math.pi) % (2 * math.pi) - math.pi
    body.slope = (b.z - a.z) / spacing
    body.vx = speed * math.cos(yaw)
    body.vy = speed * math.sin(yaw)
    body.yaw_rate = speed * (b.yaw - a.yaw) / spacing


@inner
def _run_sources(
    world: int, number: int, scripts: _Scripts, slots: _Slots, catalogue: _Catalogue, status: np.record
) -> None:
    scenario = scripts.scenarios[world, number]
    cues = scripts.cue_states[world, number]
    for index in range(scenario.source_count):
        source = scripts.sources[world, scenario.source_first + index]
        state = scripts.source_states[world, number, index]
        is_flow = source.max_gap > 0
        if state.spawned and not is_flow:
            continue
        if not _has_fired(cues, source.appear, status) or _has_fired(cues, source.stop, status):
            continue
        if is_flow and not source.brakes:
            status.flow_speed = max(status.flow_speed, source.speed)
        if state.spawned and not state.has_arrived and state.s < state.gap:
            continue

        path = scripts.paths[world, source.path_first : source.path_first + source.path_count]
        s = 0.0
        if source.is_filled and not state.spawned:
            s = max(source.spacing * (len(path) - 1) - _uniform(status) * source.max_gap, 0.0)
        while s >= 0:  # from the front of a filled flow backwards
            slot = _spawn(source, path, s, slots, catalogue, status)
            gap = source.min_gap + _uniform(status) * (source.max_gap - source.min_gap)
            if slot >= 0:
                actor = slots.actors[slot]
                actor.scenario = number
                actor.source = index
                state.spawned += 1
                state.slot = slot
                state.has_arrived = False
                state.gap = gap
                _report(state, actor, slots.bodies[slot])
            s -= max(gap, 1.0)


@inner
def _spawn(
    source: np.record, path: np.ndarray, s: float, slots: _Slots, catalogue: _Catalogue, status: np.record
) -> int:
    """Returns the new actor's slot, or -1 if there is no room for it now."""
    slot = catalogue.first_slot
    while slot < catalogue.end_slot and slots.bodies[slot].kind != 0:
        slot += 1
    if slot == catalogue.end_slot:
        return -1
    number = source.model
    if number < 0:
        choices = catalogue.cars if number == ANY_CAR else catalogue.bicycles
        number = choices[int(_uniform(status) * len(choices))]
    model = catalogue.models[number]
    body = slots.bodies[slot]
    _put(body, path, source.spacing, s, source.start_speed)
    body.half_length = model.half_length
    body.half_width = model.half_width
    if source.max_gap > 0 and _is_taken(body, slots.bodies):
        return -1
    body.kind = model.kind
    slots.models[slot] = number
    slots.serials[slot] += 1
    actor = slots.actors[slot]
    actor.s = s
    actor.speed = source.start_speed
    actor.ready = status.clock + source.start_up
    actor.touched = np.inf
    return slot


@inner
def _is_taken(body: np.record, bodies: np.ndarray) -> bool:
    cos = math.cos(body.yaw)
    sin = math.sin(body.yaw)
    for slot, other in enumerate(bodies):
        if other.kind == 0 or other.kind == _DEBRIS or abs(other.z - body.z) > LEVEL_GAP:
            continue
        dx = other.x - body.x
        dy = other.y - body.y
        length = body.half_length + other.half_length + (EGO_SPAWN_MARGIN if slot == 0 else SPAWN_MARGIN)
        if abs(dx * cos + dy * sin) < length and abs(dy * cos - dx * sin) < body.half_width + other.half_width:
            return True
    return False
