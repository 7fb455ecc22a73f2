"""Runs each scenario's timeline: fires its cues, starts and ends it, and gathers the effects that are in force."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

NEVER = -1  # in place of a cue
BUILT = 0  # the first two cues of every scenario: its scenery may appear,
STARTED = 1  # and the ego is at its trigger
MAX_CUES = 32  # of one scenario
MAX_CLOSED_LINKS = 96  # of one world at a time
TIME_OUT = 240.0  # s
ONCOMING_SPACING = 40.0  # of the background's cars, m
ROAD_SPACING = 15.0


class Condition(enum.IntEnum):
    """What a cue waits for. `value` is in metres."""

    NOTHING = 0
    EITHER = 1  # the cue `after` or the cue `other`
    PROGRESS = 2  # the ego is `value` along its route
    NEAR_POINT = 3  # it is within `value` of (x, y), or within `seconds` at its present speed
    NEAR_ACTOR = 4  # the same for the actor of the source `other`
    EGO_DROVE = 5  # since the cue was armed
    ACTOR_DROVE = 6
    EGO_AHEAD = 7  # of that actor
    ACTOR_AHEAD = 8  # of the ego


class Effect(enum.IntEnum):
    """What a scenario does beside moving actors. All but the last three edit the background."""

    CLOSE_LINK = 0  # `index` is a link of the traffic's network
    CLEAR_AHEAD = 1  # up to `value` metres along the route: in the ego's lane or, if `index` is 1, in every lane
    EMPTY_JUNCTION = 2  # `index` is its id
    STOP_ENTRIES = 3
    HOLD_BACK = 4
    STOP_FRONT = 5
    STOP_BACK = 6
    CAP_SPEED = 7
    SPACE_ONCOMING = 8
    SPACE_ROAD = 9
    EXTRA_SPACE = 10
    ALLOW_ONCOMING = 11
    HOLD_LIGHT = 12  # `index` is a stop line, and `value` its Light
    NOISE = 13  # `value` and `other` are the means for throttle and steer


class Phase(enum.IntEnum):
    WAITING = 0
    BUILT = 1
    RUNNING = 2
    ENDED = 3


SCENARIO = np.dtype(
    [
        ("trigger", "f8"),  # metres along the route
        ("built", "f8"),
        *((f"{table}_{bound}", "i4") for table in ("cue", "source", "effect") for bound in ("first", "count")),
        ("end", "i4"),  # a cue; those of a scenario are numbered from 0, as its sources are
        ("times_out", "i4"),
        ("must_pass", "i4"),  # the source of an emergency vehicle to yield to, or -1
        ("recounts", "i4"),  # whether a collision counts twice while it runs
    ]
)

CUE = np.dtype(
    [(name, "i4") for name in ("condition", "after", "other")]
    + [(name, "f8") for name in ("delay", "value", "seconds", "x", "y")]
)
"""It is armed when the cue `after` fires, and fires `delay` seconds after its condition first holds."""

EFFECT = np.dtype([(name, "i4") for name in ("kind", "start", "stop", "index")] + [("value", "f8"), ("other", "f8")])

CUE_STATE = np.dtype([("time", "f8"), ("mark", "f8")])
"""When it fires, infinite until that is known; and the odometer when it was armed, or NaN."""

STATUS = np.dtype(
    [
        ("clock", "f8"),
        ("odometer", "f8"),
        ("rng_state", "i8"),
        ("num_scenarios", "i8"),
        # What happened in the last step.
        ("timed_out", "i8"),  # how many scenarios
        ("not_yielded", "i8"),
        # What is in force.
        ("running", "i8"),  # how many scenarios
        ("timed", "i8"),  # how many of those have a time-out
        ("blocking", "i8"),  # how many emergency vehicles have yet to get past
        ("recounting", "i8"),  # how many scenarios count a collision again
        ("flow_speed", "f8"),  # of the fastest flow that brakes for nothing
        ("num_closed", "i8"),
        ("clear_until", "f8", 2),  # metres along the route: in the ego's lane, and in every lane
        ("empty_junction", "i8"),
        ("stop_entries", "i8"),
        ("hold_back", "i8"),
        ("stop_front", "i8"),
        ("stop_back", "i8"),
        ("speed_cap", "f8"),
        ("oncoming_spacing", "f8"),
        ("road_spacing", "f8"),
        ("extra_space", "f8"),
        ("oncoming_allowed", "i8"),
        ("throttle_noise", "f8"),
        ("steer_noise", "f8"),
    ]
)
"""Of one world."""


class _Scripts(NamedTuple):
    """Each has a row for each world."""

    scenarios: np.ndarray
    cues: np.ndarray
    effects: np.ndarray


class _Timelines(NamedTuple):
    phases: np.ndarray  # (worlds, scenarios)
    cues: np.ndarray  # CUE_STATE (worlds, scenarios, MAX_CUES)
    sources: np.ndarray  # SOURCE_STATE (worlds, scenarios, MAX_SOURCES)
    closed_links: np.ndarray  # (worlds, MAX_CLOSED_LINKS)
    lights: np.ndarray  # (worlds, stop lines): the normal cycle, which held lights overwrite


@inner
def update(
    worlds: np.ndarray,
    statuses: np.ndarray,
    bodies: np.ndarray,
    frenets: np.ndarray,
    script_fields: Fields,
    timeline_fields: Fields,
    seconds: float,
) -> None:
    """Call when the egos have driven for `seconds`."""
    scripts = _Scripts(*script_fields)
    timelines = _Timelines(*timeline_fields)
    for world in worlds:
        status = statuses[world]
        ego = bodies[world, 0]
        status.clock += seconds
        status.odometer += seconds * math.hypot(ego.vx, ego.vy)
        _clear(status)
        phases = timelines.phases[world]
        for number in range(status.num_scenarios):
            scenario = scripts.scenarios[world, number]
            if phases[number] == Phase.ENDED or (phases[number] == Phase.WAITING and frenets[world].s < scenario.built):
                continue
            states = timelines.cues[world, number]
            sources = timelines.sources[world, number]
            cues = scripts.cues[world, scenario.cue_first : scenario.cue_first + scenario.cue_count]
            _fire(cues, states, sources, status, ego, frenets[world].s)
            phases[number] = _next_phase(phases[number], scenario, states, sources, status, ego)
            if phases[number] == Phase.ENDED:
                continue
            for effect in scripts.effects[world, scenario.effect_first : scenario.effect_first + scenario.effect_count]:
                if _has_fired(states, effect.start, status) and not _has_fired(states, effect.stop, status):
                    _apply(effect, status, timelines.closed_links[world], timelines.lights[world])


@inner
def _has_fired(states: np.ndarray, cue: int, status: np.record) -> bool:
    return cue >= 0 and states[cue].time <= status.clock + 1e-6


@inner
def _clear(status: np.record) -> None:
    status.timed_out = 0
    status.not_yielded = 0
    status.running = 0
    status.timed = 0
    status.blocking = 0
    status.recounting = 0
    status.num_closed = 0
    status.clear_until[0] = -np.inf
    status.clear_until[1] = -np.inf
    status.empty_junction = -1
    status.stop_entries = 0
    status.hold_back = 0
    status.stop_front = 0
    status.stop_back = 0
    status.speed_cap = np.inf
    status.oncoming_spacing = ONCOMING_SPACING
    status.road_spacing = ROAD_SPACING
    status.extra_space = 0.0
    status.oncoming_allowed = 0
    status.throttle_noise = 0.0
    status.steer_noise = 0.0


@inner
def _fire(
    cues: np.ndarray, states: np.ndarray, sources: np.ndarray, status: np.record, ego: np.record, s: float
) -> None:
    """A cue follows only earlier ones, so a whole chain can fire in one pass."""
    for number, cue in enumerate(cues):
        state = states[number]
        if state.time < np.inf:
            continue
        is_armed = number == BUILT or _has_fired(states, cue.after, status)
        if cue.condition == Condition.EITHER:
            holds = is_armed or _has_fired(states, cue.other, status)
        else:
            holds = is_armed and _holds(cue, state, sources[max(cue.other, 0)], status, ego, s)
        if holds:
            state.time = status.clock + cue.delay


@inner
def _holds(cue: np.record, state: np.record, actor: np.record, status: np.record, ego: np.record, s: float) -> bool:
    condition = cue.condition
    if condition == Condition.NOTHING:
        return True
    if condition == Condition.PROGRESS:
        return s >= cue.value
    reach = max(cue.value, cue.seconds * math.hypot(ego.vx, ego.vy))
    if condition == Condition.NEAR_POINT:
        return math.hypot(cue.x - ego.x, cue.y - ego.y) < reach
    if condition == Condition.EGO_DROVE:
        return _has_driven(state, status.odometer, cue.value)
    if actor.spawned == 0:
        return False
    if condition == Condition.NEAR_ACTOR:
        return math.hypot(actor.x - ego.x, actor.y - ego.y) < reach
    if condition == Condition.ACTOR_DROVE:
        return actor.has_arrived or _has_driven(state, actor.s, cue.value)
    if condition == Condition.EGO_AHEAD:
        return _lead_of(actor, ego) < 0
    return _lead_of(actor, ego) > 0


@inner
def _has_driven(state: np.record, odometer: float, metres: float) -> bool:
    if math.isnan(state.mark):
        state.mark = odometer
    return odometer - state.mark >= metres


@inner
def _lead_of(actor: np.record, ego: np.record) -> float:
    return (actor.x - ego.x) * math.cos(ego.yaw) + (actor.y - ego.y) * math.sin(ego.yaw)


@inner
def _next_phase(
    phase: int, scenario: np.record, states: np.ndarray, sources: np.ndarray, status: np.record, ego: np.record
) -> int:
    if not _has_fired(states, STARTED, status):
        return Phase.BUILT.value
    is_blocking = False
    if scenario.must_pass >= 0:
        actor = sources[scenario.must_pass]
        is_blocking = actor.spawned > 0 and not actor.has_arrived and _lead_of(actor, ego) < 0
    if _has_fired(states, scenario.end, status):
        status.not_yielded += is_blocking
        return Phase.ENDED.value
    if scenario.times_out and status.clock - states[STARTED].time >= TIME_OUT - 1e-6:
        status.timed_out += 1
        return Phase.ENDED.value
    status.running += 1
    status.timed += scenario.times_out
    status.blocking += is_blocking
    status.recounting += scenario.recounts
    return Phase.RUNNING.value


@inner
def _apply(effect: np.record, status: np.record, closed_links: np.ndarray, lights: np.ndarray) -> None:
    kind = effect.kind
    if kind == Effect.CLOSE_LINK:
        if status.num_closed < len(closed_links):
            closed_links[status.num_closed] = effect.index
            status.num_closed += 1
    elif kind == Effect.HOLD_LIGHT:
        lights[effect.index] = int(effect.value)
    elif kind == Effect.CLEAR_AHEAD:
        status.clear_until[effect.index] = max(status.clear_until[effect.index], effect.value)
    elif kind == Effect.EMPTY_JUNCTION:
        status.empty_junction = effect.index
    elif kind == Effect.STOP_ENTRIES:
        status.stop_entries = 1
    elif kind == Effect.HOLD_BACK:
        status.hold_back = 1
    elif kind == Effect.STOP_FRONT:
        status.stop_front = 1
    elif kind == Effect.STOP_BACK:
        status.stop_back = 1
    elif kind == Effect.CAP_SPEED:
        status.speed_cap = min(status.speed_cap, effect.value)
    elif kind == Effect.SPACE_ONCOMING:
        status.oncoming_spacing = effect.value
    elif kind == Effect.SPACE_ROAD:
        status.road_spacing = effect.value
    elif kind == Effect.EXTRA_SPACE:
        status.extra_space = max(status.extra_space, effect.value)
    elif kind == Effect.ALLOW_ONCOMING:
        status.oncoming_allowed = 1
    elif kind == Effect.NOISE:
        status.throttle_noise = effect.value
        status.steer_noise = effect.other
