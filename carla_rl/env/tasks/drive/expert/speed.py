"""How fast to drive along a path: tries ways of driving against the s-t graph, and takes the cheapest.

Costs are in metres of progress. `s` is in metres from the first point of the path.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

STEP = 0.1  # of the s-t graph, s
RESPONSE = 0.2  # seconds in which the ego closes a speed error

# For a calm driver and for one in a hurry.
ACCELERATION = (3.0, 10.0)
CHOSEN_BRAKING = (3.5, 6.0)
HEADWAY = (0.6, 0.15)
STANDSTILL_GAP = (2.5, 0.8)
BEND_ACCELERATION = (4.0, 8.2)

ENGINE_SHARE = 0.98  # of the car's measured acceleration and braking that a plan counts on
STOP_HEADWAY = 0.25
EASING = 2.5  # m/s² at which the ego lets a gap come to it
EASING_SECONDS = (0.5, 1.0, 1.6, 2.4)
HOLDING_SECONDS = (0.6, 1.2, 2.0, 3.0)
CROSSING_RUN_UP = 3.5  # from where the ego waits to the traffic that it is to cross, m
MAX_RUN_UP = 18.0  # to traffic that it is to join
PASSING_SPEED = 4.5  # above the limit, at which it may pass against the traffic, m/s
PASSING_RANGE = 70.0  # m
ALONG = 0.7  # the cosine of a heading that counts as the ego's way

# A car behind.
FOLLOWER_BRAKING = 6.0  # one that would need more is not going to brake
FOLLOWER_GAP = 4.0
YIELDING_BRAKING = 4.0  # that the ego may ask of one that it moves in front of
SPEEDER_EXCESS = 3.0  # m/s
YIELDING_GAP = 1.5
YIELDING_SECONDS = 0.5

CRASH = 2000.0
LATE_DISCOUNT = 15.0  # off a crash, for each step until it
CRASH_SPEED = 20.0  # on it, for each m/s of the ego
CRASH_DEPTH = 10.0  # and for each metre of overlap in each later step
CLOSE_CALL = 120.0  # passing within a step of somebody; less for up to
CLOSE_STEPS = 5
UNLIKELY_CRASH = 200.0
GRAZE = 0.8  # an ego that waits no further than this into somebody's way is mostly missed, m
WAITING_SPEED = 1.0  # below which it can stop where it is, m/s
UNFINISHED_PASS = 1200.0  # for a plan that waits first, and ends in the way of oncoming traffic
HELD_STEPS = 35  # to be run into while stopping later than this is unlikely too,
HELD_DISTANCE = 25.0  # if it is also this far off, m
PATIENCE = 15.0  # seconds of being held up after which close calls and unlikely crashes cost only
IMPATIENT_SHARE = 0.05
HURRY = (0.0, 6.0, 12.0)  # of each Style
COMMITTED_ACCELERATION = 3.3  # an ego that speeds up by more is under way, m/s²

_EMERGENCY = 5  # as in BodyKind; a kernel uses no constant from another file


class Style(enum.IntEnum):
    CALM = 0
    HURRIED = 1
    MATCHING = 2  # in a hurry, and above the speed limit to join faster traffic or to pass


class _Watch(enum.IntEnum):
    """What a zone's track is to the plan at hand."""

    WATCHED = 0
    MAY_YIELD = 1  # it would brake for an ego that moves in front of it
    IGNORED = 2
    HIT = 3
    SPEEDER = 4  # far above the limit: it is hoped to brake once the ego has settled in its lane
    GRAZED = 5


class _Ego(NamedTuple):
    s: float
    speed: float
    acceleration: float
    half_length: float
    held_up: float
    stop: float  # the s at which it must wait
    top_speed: float
    pass_end: float  # the s at which it is back in its lane after passing against the traffic
    is_pulling_out: bool  # whether it is too far out to wait there
    crosses_centre: bool  # whether that pass takes it over the centre line
    settled: float  # the s at which it has been in its lane for a while after the junction that it is at


class _Graph(NamedTuple):
    tracks: np.ndarray
    places: np.ndarray
    blocks: np.ndarray
    zones: np.ndarray
    watch: np.ndarray  # (2, zones): at first, and during a rollout
    caps: np.ndarray  # (Style, points): the greatest speed
    engine: np.ndarray  # (2, speeds 1 m/s apart): the acceleration at full brake and full throttle
    spacing: float


class _Plan(NamedTuple):
    style: int  # after `seconds` of either
    seconds: float
    hold: float  # driving up to this s, or of
    easing: float  # slowing down by this much


class _Outcome(NamedTuple):
    cost: float
    acceleration: float  # of the first step
    target: float
    conflict: int  # the zone that costs most, or -1
    end: float  # s


@inner
def choose(
    path: np.ndarray, targets: np.ndarray, limits: np.ndarray, ego_fields: Fields, graph_fields: Fields
) -> tuple[float, float, float, bool]:
    """The cost of the best plan, its acceleration and target speed for now, and whether it simply drives on."""
    ego = _Ego(*ego_fields)
    graph = _Graph(*graph_fields)
    _sort_out(ego, graph, limits[_index(graph, ego.s)])
    _fill_caps(path, targets, limits, ego, graph, Style.CALM.value, 0.0)
    calm = _roll_out(_Plan(Style.CALM.value, 0.0, np.inf, 0.0), ego, graph, np.inf)
    is_passing = ego.crosses_centre and ego.s < ego.pass_end < ego.s + PASSING_RANGE
    passing_speed = limits[_index(graph, ego.s)] + PASSING_SPEED
    if calm.conflict < 0:
        if is_passing and ego.stop > ego.pass_end:  # it cannot know what is coming, so it does not dawdle
            _fill_caps(path, targets, limits, ego, graph, Style.MATCHING.value, passing_speed)
            brisk = _roll_out(_Plan(Style.MATCHING.value, 0.0, np.inf, 0.0), ego, graph, calm.end)
            calm = brisk if brisk.conflict < 0 else calm
        return calm.cost, calm.acceleration, calm.target, True

    zone = graph.zones[calm.conflict]
    flow_speed = passing_speed if is_passing else _merging_speed(graph, calm.conflict)
    _fill_caps(path, targets, limits, ego, graph, Style.HURRIED.value, 0.0)
    num_styles = 2
    if flow_speed > limits[_index(graph, zone.low)]:
        _fill_caps(path, targets, limits, ego, graph, Style.MATCHING.value, flow_speed + 0.5)
        num_styles = 3
    hold = _hold_line(ego, graph, calm.conflict, _merging_speed(graph, calm.conflict))

    best = calm
    for style in range(1, num_styles):
        best = _better(best, _roll_out(_Plan(style, 0.0, np.inf, 0.0), ego, graph, calm.end))
    cost_of_going = best.cost
    best = _better(best, _roll_out(_Plan(Style.CALM.value, np.inf, hold, 0.0), ego, graph, calm.end))
    best = _better(best, _roll_out(_Plan(Style.CALM.value, np.inf, ego.s, 0.0), ego, graph, calm.end))
    style = num_styles - 1
    for seconds in HOLDING_SECONDS:
        best = _better(best, _roll_out(_Plan(style, seconds, hold, 0.0), ego, graph, calm.end))
    if ego.speed > EASING:
        for seconds in EASING_SECONDS:
            best = _better(best, _roll_out(_Plan(style, seconds, np.inf, EASING), ego, graph, calm.end))
        for seconds in EASING_SECONDS[:2]:
            best = _better(best, _roll_out(_Plan(style, seconds, ego.s, 0.0), ego, graph, calm.end))
    return best.cost, best.acceleration, best.target, best.cost == cost_of_going


@inner
def _better(one: _Outcome, other: _Outcome) -> _Outcome:
    return other if other.cost < one.cost else one


@inner
def _index(graph: _Graph, s: float) -> int:
    return min(max(int(s / graph.spacing), 0), graph.caps.shape[1] - 1)


@inner
def _least_speed(block: np.record, s: float) -> float:
    """At which the ego is safe from a car behind it that could still brake."""
    return math.sqrt(max(block.speed**2 - 2 * FOLLOWER_BRAKING * (s - block.high - FOLLOWER_GAP), 0.0))


@inner
def _sort_out(ego: _Ego, graph: _Graph, limit: float) -> None:
    """A car that holds its speed exactly may heed nobody, unlike one that changes it or keeps to the limit."""
    for number, zone in enumerate(graph.zones):
        track = graph.tracks[zone.track]
        now = graph.blocks[number, 0]
        watch = _Watch.WATCHED.value
        if now.low < np.inf and now.cos > ALONG and now.low + now.high < 2 * ego.s:
            if not track.is_moving or not track.is_steady or _least_speed(now, ego.s) < ego.speed:
                watch = _Watch.IGNORED.value
        elif zone.merges and (not track.is_steady or abs(track.speed - limit) < 0.1):
            watch = _Watch.MAY_YIELD.value
        if watch == _Watch.WATCHED and zone.merges and track.speed > limit + SPEEDER_EXCESS:
            watch = _Watch.SPEEDER.value
        graph.watch[0, number] = watch


@inner
def _merging_speed(graph: _Graph, number: int) -> float:
    speed = 0.0
    track = graph.tracks[graph.zones[number].track]
    if graph.zones[number].merges and track.is_steady and track.kind != _EMERGENCY:
        for block in graph.blocks[number]:
            if block.low < np.inf:
                speed = max(speed, block.speed)
    return speed


@inner
def _fill_caps(
    path: np.ndarray, targets: np.ndarray, limits: np.ndarray, ego: _Ego, graph: _Graph, style: int, flow_speed: float
) -> None:
    manner = min(style, 1)
    caps = graph.caps[style]
    following = np.inf
    for index in range(len(path) - 1, _index(graph, ego.s) - 1, -1):
        limit = min(targets[index], ego.top_speed) if style == Style.CALM else max(limits[index], flow_speed)
        if style != Style.CALM and ego.crosses_centre and ego.s < ego.pass_end < index * graph.spacing:
            limit = limits[index] + PASSING_SPEED / 2
        in_bend = BEND_ACCELERATION[manner] / max(abs(path[index].curvature), 1e-6)
        following = min(limit * limit, in_bend, following + 2 * CHOSEN_BRAKING[manner] * graph.spacing)
        caps[index] = math.sqrt(following)


@inner
def _hold_line(ego: _Ego, graph: _Graph, conflict: int, flow_speed: float) -> float:
    """Where to wait for that zone's track: in nobody's way, and with a run-up if there is room for one."""
    line = graph.zones[conflict].low
    for _ in range(3):
        for number, zone in enumerate(graph.zones):
            is_watched = graph.watch[0, number] != _Watch.IGNORED and graph.tracks[zone.track].is_moving
            if is_watched and ego.s < zone.low < line < zone.high + 1 and graph.blocks[number, 0].low == np.inf:
                line = zone.low
    run_up = min(max(flow_speed * flow_speed / 12, CROSSING_RUN_UP), MAX_RUN_UP)
    if graph.blocks[conflict, 0].low < np.inf and graph.blocks[conflict, 0].cos > ALONG:
        run_up = CROSSING_RUN_UP
    soonest = ego.s + ego.speed * (STOP_HEADWAY + ego.speed / (2 * CHOSEN_BRAKING[0]))
    return min(max(line - run_up, soonest - 0.3), line - 0.5)


@inner
def _safe_speed(gap: float, speed_ahead: float, braking: float, headway: float) -> float:
    reaction = braking * headway
    return max(math.sqrt(max(reaction * reaction + speed_ahead * speed_ahead + 2 * braking * gap, 0.0)) - reaction, 0.0)


@inner
def _roll_out(plan: _Plan, ego: _Ego, graph: _Graph, furthest: float) -> _Outcome:
    """Drives a plan to the end of the graph. Progress beyond `furthest` does not count."""
    is_under_way = ego.acceleration > COMMITTED_ACCELERATION
    caution = IMPATIENT_SHARE if is_under_way else max(1 - ego.held_up / PATIENCE, IMPATIENT_SHARE)
    watch = graph.watch[1]
    for number in range(len(graph.zones)):
        watch[number] = graph.watch[0, number]
    s = ego.s
    speed = ego.speed
    first_acceleration = 0.0
    first_target = 0.0
    crashes = 0.0
    worst = 0.0
    close_call = 0.0
    conflict = -1
    is_held = False  # by a signal or a car ahead
    for step in range(graph.blocks.shape[1]):
        is_waiting = step * STEP < plan.seconds - 1e-6
        style = Style.CALM.value if is_waiting else plan.style
        manner = min(style, 1)
        target = graph.caps[style, _index(graph, s + speed * RESPONSE)]
        stop = min(ego.stop, plan.hold) if is_waiting else ego.stop
        safe = _safe_speed(stop - s - 0.1, 0.0, CHOSEN_BRAKING[0], STOP_HEADWAY) if stop < np.inf else np.inf
        for number, zone in enumerate(graph.zones):
            block = graph.blocks[number, step]
            if watch[number] == _Watch.SPEEDER and s > ego.settled and not block.high > s:
                watch[number] = _Watch.IGNORED.value
            if watch[number] == _Watch.IGNORED:
                continue
            track = graph.tracks[zone.track]
            is_within = zone.low - 1 <= s <= zone.high + 1
            if watch[number] == _Watch.MAY_YIELD and is_within and _yields(graph, zone, step, s, speed, ego):
                watch[number] = _Watch.IGNORED.value
                continue
            cost = 0.0
            if block.low <= s <= block.high:
                is_run_into = is_held and step > HELD_STEPS and block.cos > ALONG and block.speed > speed
                if step >= track.unlikely_from or is_run_into:
                    cost = UNLIKELY_CRASH * caution
                    watch[number] = _Watch.IGNORED.value
                elif ego.speed < WAITING_SPEED and speed < WAITING_SPEED and s < zone.low + GRAZE and track.is_moving:
                    cost = UNLIKELY_CRASH * (1 + s - zone.low) if watch[number] != _Watch.GRAZED else 0.0
                    watch[number] = _Watch.GRAZED.value
                elif watch[number] == _Watch.HIT:  # within the margins, there is still a way out
                    cost = CRASH_DEPTH * min(s - block.low, block.high - s)
                else:
                    cost = CRASH - LATE_DISCOUNT * step + CRASH_SPEED * abs(speed - block.speed)
                    watch[number] = _Watch.HIT.value
                crashes += cost
            elif is_within and track.is_moving and step < track.unlikely_from:
                cost = caution * _closeness(graph.blocks[number], step, s)
                close_call = max(close_call, cost)
            if cost > worst:
                worst = cost
                conflict = number
            if block.low == np.inf:
                continue
            if block.low + block.high > 2 * s and (block.cos > ALONG or not track.is_moving):
                gap = block.low - s - STANDSTILL_GAP[manner]
                safe = min(safe, _safe_speed(gap, max(block.speed, 0.0), CHOSEN_BRAKING[manner], HEADWAY[manner]))
            elif block.high < s and block.cos > ALONG and track.is_steady and graph.blocks[number, 0].low < np.inf:
                target = max(target, min(_least_speed(block, s), block.speed))
        is_held = safe < target and not is_waiting and s > ego.s + HELD_DISTANCE
        target = min(target, safe)
        acceleration = (target - speed) / RESPONSE
        if is_waiting and plan.easing:
            acceleration = min(acceleration, -plan.easing)
        column = min(int(speed), graph.engine.shape[1] - 1)
        most = min(ACCELERATION[manner], ENGINE_SHARE * graph.engine[1, column])
        if step == 0:
            first_acceleration = min(acceleration, ACCELERATION[manner])
            first_target = target
        acceleration = min(max(acceleration, ENGINE_SHARE * graph.engine[0, column], -speed / STEP), most)
        s += (speed + acceleration * STEP / 2) * STEP
        speed += acceleration * STEP
    # A pass that waits for a crash never ends, since the ego cannot reverse.
    is_stuck = ego.is_pulling_out and ego.s < ego.pass_end and worst > 2 * UNLIKELY_CRASH
    if plan.seconds > 0 and (is_stuck or (s < ego.pass_end and (speed > EASING or ego.is_pulling_out))):
        crashes += UNFINISHED_PASS
    cost = crashes + close_call + HURRY[plan.style] - (min(s, furthest) - ego.s)
    return _Outcome(cost, first_acceleration, first_target, conflict, s)


@inner
def _yields(graph: _Graph, zone: np.record, step: int, s: float, speed: float, ego: _Ego) -> bool:
    """Whether a car behind the ego can slow down for it in good time."""
    track = graph.tracks[zone.track]
    place = graph.places[zone.track, step if track.is_moving else 0]
    if math.isnan(place.s) or place.cos < ALONG:
        return False
    closing = max(place.speed - speed, 0.0)
    gap = s - place.s - ego.half_length - track.half_length - YIELDING_GAP - YIELDING_SECONDS * closing
    return gap > 0 and closing * closing < 2 * YIELDING_BRAKING * gap


@inner
def _closeness(blocks: np.ndarray, step: int, s: float) -> float:
    """The cost of being where somebody is a few steps earlier or later. Following at a distance is no close call."""
    for apart in range(1, CLOSE_STEPS + 1):
        for other in (step - apart, step + apart):
            if 0 <= other < len(blocks):
                block = blocks[other]
                if block.low <= s <= block.high and (block.cos < ALONG or apart <= 2):
                    return CLOSE_CALL * (CLOSE_STEPS + 1 - apart) / CLOSE_STEPS
    return 0.0
