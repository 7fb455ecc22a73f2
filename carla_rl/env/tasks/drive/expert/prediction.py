"""Where the others may be over the next seconds, judged by how they move now and by the lanes that they are on."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

STEPS = 90  # of a prediction, the first being now
STEP = 0.1  # s
MAX_TRACKS = 128
MAX_WAYS = 6  # of one vehicle
RANGE = 170.0  # m
GONE_DISTANCE = 45.0  # behind the ego
MOVING_SPEED = 0.05
STEADY_ACCELERATION = 0.7  # a cruising vehicle with less holds its speed, which in CARLA wavers that much, m/s²
CRUISING_SPEED = 4.0
CREEPING_ACCELERATION = 0.02  # the same for a slower one
MAX_ACCELERATION = 12.0  # more than that means that the slot had another body a moment ago
SPEEDING_UP_SECONDS = 2.0  # for which a vehicle that speeds up is taken to go on doing so
MIN_DRIFT = 0.25  # a vehicle that moves across its lane faster is changing lanes, m/s
CHANGING_DRIFT = 2.0  # and is taken to do so at least this fast
CORNER_CUTTING = 2.5  # in a bend, it may drift by this many metres times its rate of turn, and still keep its lane
BEND_REACH = 10.0  # within which a bend makes it do so, m
MAX_CUT = 0.9  # from its lane's centre, m
SETTLING_SECONDS = 1.0  # in which one that is off its way through a junction is back on it
QUEUE_SPACING = 13.0  # between the centres of cars that wait in line, m
IN_LINE = 0.45  # of a lane's centre, m
LANE_WIDTH = 3.5
CUT_IN_SPEED = 8.0  # a vehicle above this speed, that the ego gains on
CUT_IN_CLOSING = 1.5  # by more than this, might cut in, m/s
MIN_OFFSET = 0.03
MAX_LANE_DISTANCE = 3.0
MIN_ALIGNMENT = 0.75  # the cosine of the angle between a vehicle and its lane
HEADING_COST = 3.0  # metres of offset that a radian counts as, in choosing that lane
SAME_FIT = 0.4  # lanes that fit worse than the best by less are possible too
TURN_ACCELERATION = 7.0  # a way that takes more than this sideways, at the vehicle's speed, is unlikely
SAME_SPEED = 0.2
SAME_PLACE = 1.6
SIGNAL_BRAKING = 4.5  # a vehicle that can stop for a red light with this is taken to
ONCOMING = 0.9  # the cosine of the angle between such a car and the reverse of the ego
SLOW_BICYCLE = 2.2  # m/s
LEVEL_GAP = 3.0

_VEHICLE = 1  # as in BodyKind; a kernel uses no constant from another file
_WALKER = 2
_EMERGENCY = 5
_BICYCLE = 4
_DEBRIS = 7
_RED = 0  # as in Light
_DRIVING = 0  # as in LaneType
_BIKING = 3

TRACK = np.dtype(
    [
        *(
            (name, "i8")
            for name in ("slot", "kind", "is_moving", "is_steady", "is_first", "is_queuing", "unlikely_from")
        ),
        *((name, "f8") for name in ("half_length", "half_width", "speed", "off_centre")),
    ]
)
"""One way that a body may go; a vehicle near a fork has several. `off_centre` is its distance from its lane's centre.
From the step `unlikely_from`, it turns more sharply than its speed allows, or merely might change lanes."""

POSE = np.dtype([(name, "f8") for name in ("x", "y", "z", "cos", "sin", "speed")])
"""A track has one for each step, or only the first unless it `is_moving`."""

WAY = np.dtype([(name, "i8") for name in ("lane", "step", "track")] + [(name, "f8") for name in ("start", "offset")])
"""A lane still to follow, from that step on. It begins `start` metres ahead of the vehicle. Its earlier steps are those
of `track`."""

LINE = np.dtype([("s", "f8"), ("index", "i4"), ("is_light", "i4")])


class _Lanes(NamedTuple):
    pieces: np.ndarray
    points: np.ndarray
    lane_of_point: np.ndarray
    lanes: np.ndarray
    layout: np.ndarray
    first_successor: np.ndarray  # of each lane, and one more
    successors: np.ndarray
    first_line: np.ndarray
    lines: np.ndarray  # LINE


class _Work(NamedTuple):
    tracks: np.ndarray
    poses: np.ndarray  # (tracks, STEPS)
    pending: np.ndarray  # WAY
    motion: np.ndarray  # (2, STEPS): the distance and the speed of the body at hand


@inner
def predict(
    bodies: np.ndarray,
    past: np.ndarray,
    past_seconds: float,
    lights: np.ndarray,
    nearby: np.ndarray,
    lane_fields: Fields,
    work_fields: Fields,
) -> int:
    """Fills the tracks of one world, and returns how many there are. `nearby` has each body's range of `pieces`."""
    lanes = _Lanes(*lane_fields)
    work = _Work(*work_fields)
    ego = bodies[0]
    ego_cos = math.cos(ego.yaw)
    ego_sin = math.sin(ego.yaw)
    count = 0
    for slot in range(1, len(bodies)):
        body = bodies[slot]
        if body.kind in (0, _DEBRIS) or math.hypot(body.x - ego.x, body.y - ego.y) > RANGE:
            continue
        dx = body.x - ego.x
        dy = body.y - ego.y
        is_behind = dx * ego_cos + dy * ego_sin < -GONE_DISTANCE
        if is_behind and dx * math.cos(body.yaw) + dy * math.sin(body.yaw) > 0:  # and faces away
            continue
        if count + MAX_WAYS >= len(work.tracks):
            break
        speed = math.hypot(body.vx, body.vy)
        acceleration = _acceleration(body, past[slot], speed, past_seconds)
        track = work.tracks[count]
        track.slot = slot
        track.kind = body.kind
        track.is_moving = speed > MOVING_SPEED
        track.is_steady = acceleration == 0
        track.is_queuing = False
        track.unlikely_from = STEPS
        track.speed = speed
        track.is_first = True
        track.half_length = body.half_length
        track.half_width = body.half_width
        track.off_centre = np.inf
        is_crosser = body.kind == _WALKER or (body.kind == _BICYCLE and speed < SLOW_BICYCLE)
        # An oncoming car that brakes may be doing so for the ego, and would stop in its way.
        is_oncoming = body.vx * ego_cos + body.vy * ego_sin < -ONCOMING * speed
        _fill_motion(work.motion, speed, 0.0 if is_crosser or (is_oncoming and acceleration < 0) else acceleration)
        num_ways = 0
        if body.kind != _WALKER:
            num_ways = _match_lanes(body, lanes.pieces[nearby[slot, 0] : nearby[slot, 1]], lanes, work.pending)
        if num_ways:
            track.off_centre = abs(work.pending[0].offset)
        _put(work.poses[count, 0], body.x, body.y, body.z, math.cos(body.yaw), math.sin(body.yaw), speed)
        if track.is_moving and num_ways:
            first = count
            count = _follow_ways(first, num_ways, body, lights, lanes, work)
            side = _side_to_cut_in(body, ego)
            if side:
                _cut_in(first, count, side, work)
                count += 1
        else:
            if track.is_moving:
                _go_straight(work.poses[count], 1, work.motion)
            count += 1
    for number in range(count):
        _look_for_leader(work.tracks[number], work.poses[number], bodies)
        _look_for_queue(number, count, work)
    return count


@inner
def _look_for_queue(number: int, count: int, work: _Work) -> None:
    """A car that stands off its lane's centre is still traffic if it is close behind one that keeps to it."""
    track = work.tracks[number]
    if track.is_moving or track.kind != _VEHICLE or not IN_LINE < track.off_centre < LANE_WIDTH / 2:
        return
    own = work.poses[number, 0]
    for other in range(count):
        pose = work.poses[other, 0]
        ahead = (pose.x - own.x) * own.cos + (pose.y - own.y) * own.sin
        aside = (pose.y - own.y) * own.cos - (pose.x - own.x) * own.sin
        is_next = 0 < ahead < QUEUE_SPACING and abs(aside) < LANE_WIDTH / 2
        if is_next and work.tracks[other].kind == _VEHICLE and work.tracks[other].off_centre < IN_LINE:
            track.is_queuing = True


@inner
def _look_for_leader(track: np.record, poses: np.ndarray, bodies: np.ndarray) -> None:
    """A sharp turn is likely after all if another vehicle has just taken it at the same speed."""
    if not 0 < track.unlikely_from < STEPS:
        return
    for other in bodies[1:]:
        if other.kind == 0 or abs(math.sqrt(other.vx**2 + other.vy**2) - track.speed) > SAME_SPEED:
            continue
        for pose in poses[track.unlikely_from + 2 :]:
            is_there = (pose.x - other.x) ** 2 + (pose.y - other.y) ** 2 < SAME_PLACE**2
            if is_there and other.vx * pose.cos + other.vy * pose.sin > MIN_ALIGNMENT * track.speed:
                track.unlikely_from = STEPS
                return


@inner
def _acceleration(body: np.record, past: np.record, speed: float, seconds: float) -> float:
    past_speed = math.hypot(past.vx, past.vy)
    is_same = past.kind == body.kind and past.half_length == body.half_length
    is_same = is_same and math.hypot(past.x - body.x, past.y - body.y) < max(speed, past_speed) * seconds + 1
    acceleration = (speed - past_speed) / seconds
    least = STEADY_ACCELERATION if speed > CRUISING_SPEED else CREEPING_ACCELERATION
    return acceleration if is_same and least < abs(acceleration) < MAX_ACCELERATION else 0.0


@inner
def _fill_motion(motion: np.ndarray, speed: float, acceleration: float) -> None:
    distance = 0.0
    for step in range(STEPS):
        motion[0, step] = distance
        motion[1, step] = speed
        if acceleration < 0 or step * STEP < SPEEDING_UP_SECONDS:
            speed = max(speed + acceleration * STEP, 0.0)
        distance += speed * STEP


@inner
def _put(pose: np.record, x: float, y: float, z: float, cos: float, sin: float, speed: float) -> None:
    pose.x = x
    pose.y = y
    pose.z = z
    pose.cos = cos
    pose.sin = sin
    pose.speed = speed


@inner
def _go_straight(poses: np.ndarray, first: int, motion: np.ndarray) -> None:
    last = poses[first - 1]
    for step in range(first, STEPS):
        metres = motion[0, step] - motion[0, first - 1]
        x = last.x + metres * last.cos
        y = last.y + metres * last.sin
        _put(poses[step], x, y, last.z, last.cos, last.sin, motion[1, step])


@inner
def _fit(body: np.record, piece: int, lanes: _Lanes) -> tuple[float, float, float]:
    """How badly a piece of lane fits a body; and that body's s on the lane, and offset from it."""
    lane_type = lanes.layout[lanes.lane_of_point[piece]].type
    a = lanes.points[piece]
    b = lanes.points[piece + 1]
    is_usable = lane_type == _DRIVING or (lane_type == _BIKING and body.kind == _BICYCLE)
    if not is_usable or abs(a.z - body.z) > LEVEL_GAP + abs(b.z - a.z):
        return np.inf, 0.0, 0.0
    dx = b.x - a.x
    dy = b.y - a.y
    length = math.sqrt(dx * dx + dy * dy) + 1e-9
    fraction = min(max(((body.x - a.x) * dx + (body.y - a.y) * dy) / (length * length), 0.0), 1.0)
    distance = math.sqrt((a.x + fraction * dx - body.x) ** 2 + (a.y + fraction * dy - body.y) ** 2)
    if distance > MAX_LANE_DISTANCE:
        return np.inf, 0.0, 0.0
    alignment = math.cos(a.yaw + fraction * (b.yaw - a.yaw) - body.yaw)
    if alignment < MIN_ALIGNMENT:
        return np.inf, 0.0, 0.0
    offset = ((body.y - a.y) * dx - (body.x - a.x) * dy) / length
    return distance + HEADING_COST * math.acos(alignment), a.s + fraction * (b.s - a.s), offset


@inner
def _match_lanes(body: np.record, pieces: np.ndarray, lanes: _Lanes, pending: np.ndarray) -> int:
    """Makes a WAY for each lane that the body may be on, the best first. Returns how many."""
    best = np.inf
    best_piece = -1
    for piece in pieces:
        cost = _fit(body, piece, lanes)[0]
        if cost < best:
            best = cost
            best_piece = piece
    if best_piece < 0:
        return 0
    best_lane = lanes.lane_of_point[best_piece]
    _, s, offset = _fit(body, best_piece, lanes)
    _push(pending[0], best_lane, 1, -1, -s, offset)
    count = 1
    for piece in pieces:
        lane = lanes.lane_of_point[piece]
        is_new = lane != best_lane and pending[count - 1].lane != lane
        if is_new and count < MAX_WAYS and lanes.lanes[lane].junction >= 0:
            cost, s, offset = _fit(body, piece, lanes)
            if cost < best + SAME_FIT and 0 < s < lanes.lanes[lane].length:
                _push(pending[count], lane, 1, -1, -s, offset)
                count += 1
    return count


@inner
def _push(way: np.record, lane: int, step: int, track: int, start: float, offset: float) -> None:
    way.lane = lane
    way.step = step
    way.track = track
    way.start = start
    way.offset = offset


@inner
def _follow_ways(first: int, num_pending: int, body: np.record, lights: np.ndarray, lanes: _Lanes, work: _Work) -> int:
    """Makes a track for each way that a vehicle can take, from the track `first` on. Returns the next free one."""
    count = first
    drift = _drift(body, work.pending[0], lanes)
    is_in_junction = lanes.lanes[work.pending[0].lane].junction >= 0
    while count - first < min(num_pending, MAX_WAYS):  # the nearest forks come first
        way = work.pending[count - first]
        lane = way.lane
        step = way.step
        start = way.start
        offset = way.offset
        drift = -offset / SETTLING_SECONDS if is_in_junction else drift
        track = work.tracks[count]
        poses = work.poses[count]
        if count > first:
            work.tracks[count] = work.tracks[first]
            track.is_first = False
            track.unlikely_from = STEPS
            for earlier in range(step):
                poses[earlier] = work.poses[max(way.track, first), earlier]
        while step < STEPS:
            stop = _red_line(lane, start, body, track.is_steady, lights, lanes, work.motion[1, 0])
            step = _follow_lane(lane, step, (start, stop), (offset, drift), track, poses, lanes, work.motion)
            options = lanes.successors[lanes.first_successor[lane] : lanes.first_successor[lane + 1]]
            if step == STEPS or not len(options):
                break
            start += max(lanes.lanes[lane].length, 0.01)
            lane = options[0]
            for option in options[1:]:
                if num_pending < len(work.pending):
                    _push(work.pending[num_pending], option, step, count, start, offset)
                    num_pending += 1
        _go_straight(poses, step, work.motion)
        count += 1
    return count


@inner
def _side_to_cut_in(body: np.record, ego: np.record) -> float:
    """That of the ego, if a vehicle that it is overtaking at speed might move in front of it; or 0."""
    cos = math.cos(body.yaw)
    sin = math.sin(body.yaw)
    ahead = (body.x - ego.x) * cos + (body.y - ego.y) * sin
    aside = (ego.y - body.y) * cos - (ego.x - body.x) * sin
    ego_speed = ego.vx * cos + ego.vy * sin
    is_overtaken = ahead > 0 and CUT_IN_SPEED < math.hypot(body.vx, body.vy) < ego_speed - CUT_IN_CLOSING
    return math.copysign(1.0, aside) if is_overtaken and LANE_WIDTH / 2 < abs(aside) < 2.5 * LANE_WIDTH else 0.0


@inner
def _cut_in(first: int, number: int, side: float, work: _Work) -> None:
    """Makes a track that is the track `first`, but for a lane change to that side."""
    work.tracks[number] = work.tracks[first]
    work.tracks[number].is_first = False
    work.tracks[number].unlikely_from = 0
    for step, pose in enumerate(work.poses[first]):
        aside = side * min(CHANGING_DRIFT * step * STEP, LANE_WIDTH)
        x = pose.x - aside * pose.sin
        y = pose.y + aside * pose.cos
        _put(work.poses[number, step], x, y, pose.z, pose.cos, pose.sin, pose.speed)


@inner
def _drift(body: np.record, way: np.record, lanes: _Lanes) -> float:
    """Its speed to the right, across its lane. In a junction, that only tells of another way."""
    lane = lanes.lanes[way.lane]
    index = lane.first
    while index < lane.end - 2 and lanes.points[index + 1].s < -way.start:
        index += 1
    a = lanes.points[index]
    b = lanes.points[index + 1]
    yaw = a.yaw + (b.yaw - a.yaw) * (-way.start - a.s) / max(b.s - a.s, 1e-6)
    drift = body.vy * math.cos(yaw) - body.vx * math.sin(yaw)
    if lane.junction >= 0 or abs(drift) < MIN_DRIFT or abs(way.offset) < MIN_OFFSET:
        return 0.0
    turn_rate = math.hypot(body.vx, body.vy) * _sharpest_bend(lanes.points[lane.first : lane.end], -way.start)
    if abs(way.offset) < MAX_CUT and abs(drift) < MIN_DRIFT + CORNER_CUTTING * turn_rate:
        return 0.0
    is_leaving = drift * way.offset > 0 and abs(drift) > abs(way.offset) / 2  # unlike one that keeps beside the centre
    return math.copysign(max(abs(drift), CHANGING_DRIFT), drift) if is_leaving else drift


@inner
def _sharpest_bend(points: np.ndarray, s: float) -> float:
    """The greatest curvature of a lane near that s."""
    curvature = 0.0
    for index in range(len(points) - 1):
        a = points[index]
        b = points[index + 1]
        if a.s < s + BEND_REACH and b.s > s - BEND_REACH:
            curvature = max(curvature, abs(b.yaw - a.yaw) / max(b.s - a.s, 1e-6))
    return curvature


@inner
def _red_line(
    lane: int, start: float, body: np.record, is_steady: bool, lights: np.ndarray, lanes: _Lanes, speed: float
) -> float:
    """How far the vehicle goes until it stands at a red light on this lane, or at a stop sign that it slows for."""
    if body.kind != _EMERGENCY:
        for line in lanes.lines[lanes.first_line[lane] : lanes.first_line[lane + 1]]:
            room = start + line.s - body.half_length
            can_stop = room > 0 and speed * speed < 2 * SIGNAL_BRAKING * room
            if lights[line.index] == _RED and can_stop and (line.is_light or not is_steady):
                return room
    return np.inf


@inner
def _follow_lane(
    lane: int,
    step: int,
    reach: tuple[float, float],
    sideways: tuple[float, float],
    track: np.record,
    poses: np.ndarray,
    lanes: _Lanes,
    motion: np.ndarray,
) -> int:
    """Fills the poses that are on one lane, and returns the first step beyond it."""
    start, stop = reach
    offset, drift = sideways
    own = lanes.lanes[lane]
    index = own.first
    while step < STEPS:
        s = min(motion[0, step], stop) - start
        if s > own.length:
            break
        while index < own.end - 2 and lanes.points[index + 1].s < s:
            index += 1
        a = lanes.points[index]
        b = lanes.points[index + 1]
        length = max(b.s - a.s, 1e-6)
        fraction = (s - a.s) / length
        yaw = a.yaw + fraction * (b.yaw - a.yaw)
        cos = math.cos(yaw)
        sin = math.sin(yaw)
        aside = offset + drift * step * STEP
        if aside * offset < 0:  # it is coming back to the centre, and stays there
            aside = 0.0
        aside = min(max(aside, -a.width), a.width)
        speed = motion[1, step] if motion[0, step] < stop else 0.0
        x = a.x + fraction * (b.x - a.x) - aside * sin
        y = a.y + fraction * (b.y - a.y) + aside * cos
        _put(poses[step], x, y, a.z + fraction * (b.z - a.z), cos, sin, speed)
        if own.junction >= 0 and start > 0 and speed * speed * abs(b.yaw - a.yaw) > TURN_ACCELERATION * length:
            track.unlikely_from = min(track.unlikely_from, step)
        step += 1
    return step
