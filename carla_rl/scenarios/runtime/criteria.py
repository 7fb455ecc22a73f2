"""The Leaderboard's criteria, as it detects them: completion, infractions, slowness, blocking and the time allowed."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

ARRIVAL_FRACTION = 0.99  # of the route; the ego has arrived when it is past this,
ARRIVAL_DISTANCE = 10.0  # and within this many metres of the end
STANDING_SPEED = 0.1  # m/s
SAME_ACTOR_SECONDS = 5.0  # within which touching the same actor is no new collision,
SAME_PLACE = 5.0  # nor is touching any within this many metres of the last
OUTSIDE_MARGIN = 0.5  # that the ego's centre may be outside its lane, m
WRONG_WAY_COSINE = -0.5  # after a junction, a lane at more than 120 degrees to the ego is oncoming
REVERSAL_COSINE = -0.866  # elsewhere, a change to a lane at more than 150 degrees crosses the centre line
LINE_REACH = 0.6  # of a light's line to either side of a lane's centre, in lane widths
TAIL = (0.8, 1.0)  # from that many half lengths behind the ego's centre, to that many metres behind its rear
STOP_ZONE = (5.5, 0.3)  # before and after a stop sign's line: from 4 m before its trigger box's centre to its end
BLOCKED_SECONDS = 180.0
MAX_DEVIATION = 30.0  # m
FAR_DISTANCE = 15.0  # from the route, at which at most
MAX_FAR_FRACTION = 0.3  # of its length may be driven
BASE_SECONDS = 300.0  # allowed from 2.0 on, with each metre at
LIMIT_FRACTION = 0.1  # of the vehicle's speed limit,
FIRST_LIMIT = 30 / 3.6  # which is this until it has passed a sign, m/s
ROUTE_PARTS = 4  # over each, the ego's speed is compared with the background's
LEVEL_GAP = 3.0
HELD_UP_FRACTION = 0.4  # of the speed limit
FREE_FRACTION = 0.7  # above which `held_up` falls
HELD_UP_RECOVERY = 4.0  # how many times faster `held_up` falls than it rises
MAX_HELD_UP = 40.0

_RED = 0  # as in Light; a kernel uses no constant from another file
_DRIVING = 0  # as in LaneType
_PARKING = 2


class Offence(enum.IntEnum):
    """The first five are numbered as in `Infraction`."""

    VEHICLE = 1
    WALKER = 2
    STATIC = 3
    RED_LIGHT = 4
    STOP_SIGN = 5
    OUTSIDE_LANES = 6  # counts each time that the ego leaves them
    NOT_YIELDING = 7
    SCENARIO_TIME_OUT = 8


SIGNAL = np.dtype([("s", "f8"), ("crossing", "f8"), ("line", "i4"), ("sign", "i4")])
"""A stop line on the route, and where its junction begins. `sign` is as in the traffic's network: -1 for a light.
Those past the last have a line of -1."""

SPEED_SIGN = np.dtype([("s", "f8"), ("limit", "f8")])
"""One that the route passes. Those past the last have an infinite `s`."""

CRITERIA = np.dtype(
    [
        ("counts", "i4", len(Offence) + 1),  # of each Offence
        ("new", "i4"),  # a bit for each Offence of the last step
        ("contacts", "i4"),  # steps in which the ego touched something, counted as a collision or not
        ("has_arrived", "i4"),
        ("has_deviated", "i4"),
        ("furthest", "f8"),  # metres along the route
        ("furthest_point", "i4"),  # counted from the route's first
        ("outside", "f8"),  # of those, how many were gained outside the legal lanes
        ("far", "f8"),  # and far from the route
        ("is_outside", "i4"),
        ("is_off_road", "i4"),
        ("is_oncoming", "i4"),  # whether or not a scenario allows it
        ("is_off_line", "i4"),  # too far from a driving lane's centre to cross a light's line
        ("lane_yaw", "f8"),  # of the nearest driving lane; NaN in a junction, and far from any
        ("standing", "f8"),  # seconds, apart from those in which a scenario's time-out runs
        ("held_up", "f8"),  # rises by the second while the ego is far below the speed limit, and falls near it
        ("allowed", "f8"),  # seconds, from 2.0 on
        ("limit", "f8"),  # of the last speed sign
        ("next_speed_sign", "i4"),
        ("speed_sums", "f8", (ROUTE_PARTS, 2)),  # the ego's, and the background's mean
        ("speed", "f8"),  # before the last step
        ("earlier_speed", "f8"),  # and before the one before it
        ("next_signal", "i4"),
        ("evades_signal", "i4"),  # the ego came to it in no lane that it governs
        ("stopped_at", "i4"),  # the signal at which the ego has stopped, or -1
        ("hit_serial", "i8"),  # of the last collision
        ("hit_time", "f8"),
        ("hit_x", "f8"),
        ("hit_y", "f8"),
    ]
)
"""Of one drive so far."""


class _Scene(NamedTuple):
    """Each has a row for each world."""

    bodies: np.ndarray
    lights: np.ndarray
    collided: np.ndarray
    hit_serials: np.ndarray  # tells apart the actors that were hit; -1 for scenery
    nearby: np.ndarray  # (worlds, 2): the range of `pieces` around the ego
    num_background: int  # the slots after the ego's


class _Ground(NamedTuple):
    pieces: np.ndarray
    points: np.ndarray
    lane_of_point: np.ndarray
    lanes: np.ndarray
    layout: np.ndarray


class _Routes(NamedTuple):
    points: np.ndarray
    corridor: np.ndarray
    signals: np.ndarray  # (worlds, n)
    speed_signs: np.ndarray


def begin(criteria: np.ndarray, worlds: np.ndarray) -> None:
    criteria[worlds] = 0
    criteria["allowed"][worlds] = BASE_SECONDS
    criteria["limit"][worlds] = FIRST_LIMIT
    criteria["lane_yaw"][worlds] = np.nan
    criteria["stopped_at"][worlds] = -1
    criteria["hit_time"][worlds] = -np.inf
    criteria["hit_x"][worlds] = np.inf


@inner
def update(
    criteria: np.ndarray,
    statuses: np.ndarray,
    frenets: np.ndarray,
    scene_fields: Fields,
    ground_fields: Fields,
    route_fields: Fields,
    seconds: float,
) -> None:
    """Call after each step."""
    scene = _Scene(*scene_fields)
    ground = _Ground(*ground_fields)
    routes = _Routes(*route_fields)
    for world, own in enumerate(criteria):
        status = statuses[world]
        frenet = frenets[world]
        ego = scene.bodies[world, 0]
        speed = math.hypot(ego.vx, ego.vy)
        limit = routes.corridor[frenet.index].limit
        was_over = _is_over(own, status.clock - seconds)
        own.new = 0
        _check_collision(own, scene.collided[world], scene.hit_serials[world], ego, status.clock, status.recounting)
        _find_lane(own, ego, ground.pieces[scene.nearby[world, 0] : scene.nearby[world, 1]], ground)
        _check_signals(own, routes.signals[world], scene.lights[world], frenet.s, speed, ego.half_length)
        _read_speed_signs(own, routes.speed_signs[world], frenet.s + ego.half_length)

        gained = _check_progress(own, frenet, routes.points, ego)
        own.allowed += gained / (LIMIT_FRACTION * own.limit)
        if gained > 0:
            is_outside = own.is_off_road != 0 or (own.is_oncoming != 0 and not status.oncoming_allowed)
            own.outside += gained * is_outside
            _record(own, Offence.OUTSIDE_LANES.value, is_outside and not own.is_outside)
            own.is_outside = is_outside
        own.standing = own.standing + seconds if speed < STANDING_SPEED and not status.timed else 0.0

        # An emergency vehicle that is still behind when the route ends, in whatever way, has not been let past.
        has_just_ended = _is_over(own, status.clock) and not was_over
        _record(own, Offence.NOT_YIELDING.value, status.not_yielded + (status.blocking if has_just_ended else 0))
        _record(own, Offence.SCENARIO_TIME_OUT.value, status.timed_out)
        change = seconds * ((speed < HELD_UP_FRACTION * limit) - HELD_UP_RECOVERY * (speed > FREE_FRACTION * limit))
        own.held_up = min(max(own.held_up + change, 0.0), MAX_HELD_UP)
        _compare_speeds(own, scene.bodies[world, 1 : 1 + scene.num_background], speed, frenet.goal)
        own.earlier_speed = own.speed
        own.speed = speed


@inner
def _record(own: np.record, offence: int, count: int) -> None:
    if count:
        own.counts[offence] += count
        own.new |= 1 << offence


@inner
def _is_over(own: np.record, clock: float) -> bool:
    return own.has_arrived != 0 or own.has_deviated != 0 or own.standing >= BLOCKED_SECONDS or clock >= own.allowed


@inner
def _check_progress(own: np.record, frenet: np.record, points: np.ndarray, ego: np.record) -> float:
    """Returns the metres gained. Deviation is from the furthest point reached, so driving back is deviating too."""
    gained = max(min(frenet.s, frenet.goal) - own.furthest, 0.0) * (abs(frenet.lateral) <= MAX_DEVIATION)
    own.furthest += gained
    if frenet.s <= frenet.goal or gained > 0:
        own.furthest_point = max(own.furthest_point, frenet.index - frenet.first)
    point = points[frenet.first + own.furthest_point]
    distance = math.hypot(ego.x - point.x, ego.y - point.y)
    own.far += gained * (distance > FAR_DISTANCE)
    own.has_deviated = distance > MAX_DEVIATION or own.far > MAX_FAR_FRACTION * frenet.goal
    is_near_end = math.hypot(frenet.goal - frenet.s, frenet.lateral) < ARRIVAL_DISTANCE
    own.has_arrived |= own.furthest > ARRIVAL_FRACTION * frenet.goal and is_near_end
    return gained


@inner
def _read_speed_signs(own: np.record, signs: np.ndarray, nose_s: float) -> None:
    while signs[own.next_speed_sign].s <= nose_s:
        own.limit = signs[own.next_speed_sign].limit
        own.next_speed_sign += 1


@inner
def _check_collision(own: np.record, hit: int, serial: int, ego: np.record, now: float, recounts: int) -> None:
    if math.hypot(ego.x - own.hit_x, ego.y - own.hit_y) > SAME_PLACE:
        own.hit_x = np.inf
    if hit == 0:
        return
    own.contacts += 1
    is_same_actor = serial >= 0 and serial == own.hit_serial and now - own.hit_time <= SAME_ACTOR_SECONDS + 1e-6
    was_standing = max(own.speed, own.earlier_speed) < STANDING_SPEED  # a server may report the hit a step late
    if is_same_actor or own.hit_x < np.inf or was_standing:
        return
    _record(own, hit, 1 + recounts)
    if serial >= 0:
        own.hit_serial = serial
    own.hit_time = now
    own.hit_x = ego.x
    own.hit_y = ego.y


@inner
def _check_signals(
    own: np.record, signals: np.ndarray, lights: np.ndarray, s: float, speed: float, half_length: float
) -> None:
    """A signal is dealt with once it has been run, or the ego is clear of it."""
    signal = signals[own.next_signal]
    if signal.line < 0:
        return
    is_sign = signal.sign >= 0
    if s < (signal.s if is_sign else signal.crossing):
        own.evades_signal = own.is_oncoming != 0 or (own.is_off_line != 0 and not is_sign)
    sign = own.next_signal + (not is_sign)  # a stop sign may stand just behind a light
    if signals[sign].sign >= 0 and signals[sign].s - STOP_ZONE[0] < s and speed < STANDING_SPEED:
        own.stopped_at = sign
    if is_sign:
        if s > signal.s + STOP_ZONE[1]:
            _record(own, Offence.STOP_SIGN.value, own.stopped_at != own.next_signal and not own.evades_signal)
            own.next_signal += 1
    elif s - TAIL[0] * half_length >= signal.crossing:
        is_run = lights[signal.line] == _RED and not own.evades_signal
        _record(own, Offence.RED_LIGHT.value, is_run)
        own.next_signal += is_run or s - half_length - TAIL[1] > signal.crossing


@inner
def _find_lane(own: np.record, ego: np.record, pieces: np.ndarray, ground: _Ground) -> None:
    """Places the ego's centre among the driving and parking lanes. A central turning lane is neither."""
    nearest = np.inf
    nearest_driving = np.inf
    driving_piece = -1
    own.is_off_road = True
    own.is_off_line = True
    for piece in pieces:
        lane_type = ground.layout[ground.lane_of_point[piece]].type
        a = ground.points[piece]
        b = ground.points[piece + 1]
        if lane_type not in (_DRIVING, _PARKING) or abs(a.z - ego.z) > LEVEL_GAP + abs(b.z - a.z):
            continue
        dx = b.x - a.x
        dy = b.y - a.y
        fraction = min(max(((ego.x - a.x) * dx + (ego.y - a.y) * dy) / (dx * dx + dy * dy + 1e-9), 0.0), 1.0)
        distance = math.hypot(a.x + fraction * dx - ego.x, a.y + fraction * dy - ego.y)
        width = a.width + fraction * (b.width - a.width)
        if distance < nearest:
            nearest = distance
            own.is_off_road = distance > width / 2 + OUTSIDE_MARGIN
        if distance < nearest_driving and lane_type == _DRIVING:
            nearest_driving = distance
            driving_piece = piece
            own.is_off_line = distance > LINE_REACH * width
    if driving_piece < 0:
        own.lane_yaw = np.nan
    else:
        in_junction = ground.lanes[ground.lane_of_point[driving_piece]].junction >= 0
        _check_direction(own, ground.points[driving_piece].yaw, in_junction, ego.yaw)


@inner
def _check_direction(own: np.record, lane_yaw: float, in_junction: bool, ego_yaw: float) -> None:
    """The lane by which the ego leaves a junction is judged by its heading. Each crossing of the centre line counts."""
    if in_junction:
        own.is_oncoming = False
    elif math.isnan(own.lane_yaw):
        own.is_oncoming = math.cos(lane_yaw - ego_yaw) < WRONG_WAY_COSINE
    elif math.cos(lane_yaw - own.lane_yaw) < REVERSAL_COSINE:
        own.is_oncoming = not own.is_oncoming
    own.lane_yaw = np.nan if in_junction else lane_yaw


@inner
def _compare_speeds(own: np.record, background: np.ndarray, speed: float, length: float) -> None:
    total = 0.0
    count = 0
    for car in background:
        if car.kind != 0:
            total += math.sqrt(car.vx * car.vx + car.vy * car.vy)
            count += 1
    if count:
        part = min(int(own.furthest / part_length(length)), ROUTE_PARTS - 1)
        own.speed_sums[part, 0] += speed
        own.speed_sums[part, 1] += total / count


@inner
def part_length(length: float) -> float:
    """A part ends at the first point more than a quarter of the route on, and their route's points are 1 m apart."""
    return math.floor(length / ROUTE_PARTS) + 1.0
