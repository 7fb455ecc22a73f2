"""Where across the road to drive: in which lane, and around what. Offsets are metres to the right of the route.

`s` is in metres from the first of the points given.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

SIDE_MARGIN = 0.35  # to what the ego passes, m
CYCLIST_MARGIN = 0.5
SWERVE_MARGIN = 0.4  # more, to something that the ego is still steering away from
LANE_SLACK = 0.15  # by which its side may be over the line of its lane, m
OFF_CENTRE = 0.45  # a car that drives further from its lane's centre is not keeping to it, m
PULLED_OVER = 0.7  # one that stands further from it is no part of the traffic
PARKED = 1.5  # and this far, it is beside the lane
DOOR_MARGIN = 1.25  # to a parked car, whose door may open unseen, m
LINE_MARGIN = 0.05  # that the ego keeps to its lane's line for that, m
MAX_CYCLIST_SPEED = 8.0
SAME_SITE = 25.0  # obstacles that are closer together are passed in one go, m
SITE_REACH = 15.0  # the road within this much of a site tells on which side to pass it
NUDGE_LENGTH = 15.0  # over which the ego moves aside within its lane, m
CHANGE_SECONDS = 1.6  # in which it changes lanes at the speed limit
CHANGE_LENGTHS = (18.0, 36.0)
PULL_OUT = (9.0, 2.2)  # over this much, and this much more for each metre, it moves into the oncoming lane
PULL_OUT_ROOM = 6.0  # that it leaves before an obstacle when it gives up a pass, m
WAIT_SECONDS = 5.0  # for which it must have been held up before it crosses the centre line
ONCOMING_MARGIN = 0.7  # that it keeps to oncoming cars which are off their lane, m
ONCOMING_RANGE = 90.0
SIREN_RANGE = 110.0  # m
SIREN_NEAR = 55.0  # from where the ego is slower than an emergency vehicle that has yet to pass,
SIREN_CLOSING = 8.0  # by this much, m/s
CRAWL = 1.5  # m/s
LANE_END_GAP = 20.0  # at which it waits before the end of a lane that the route has left, m
SAME_LANE = 1.2

# Of the steering controller; `vehicle.steer_to_follow` has the same.
MIN_LOOKAHEAD = 2.0
LOOKAHEAD_SECONDS = 0.5
HEADING_GAIN = 1.8
REAR_AXLE = 1.389
MAX_ERROR = 1.2  # the most of a lateral error that it acts on, m
SLOW_GAIN = 2.0  # on that error at rest, from where it falls to 1 at
BRISK_SPEED = 6.0  # m/s
MAX_CURVATURE = 0.6

_VEHICLE = 1  # as in BodyKind; a kernel uses no constant from another file
_WALKER = 2
_BICYCLE = 4
_EMERGENCY = 5
_DRIVING = 0  # as in LaneType
_PARKING = 2

PATH_POINT = np.dtype([(name, "f8") for name in ("offset", "slope", "curvature", "lateral", "x", "y", "cos", "sin")])
"""The plan at a point of the route, with its slope against the route and its whole curvature; and where the ego would
really be there, and its heading, as it steers towards the plan."""


class _Road(NamedTuple):
    points: np.ndarray
    corridor: np.ndarray
    headings: np.ndarray
    layout: np.ndarray
    spacing: float


class _Ego(NamedTuple):
    s: float
    lateral: float
    heading: float
    speed: float
    half_length: float
    half_width: float
    held_up: float


class _Site(NamedTuple):
    first: float
    last: float
    left: float  # the offset at which the ego passes it on that side
    right: float


@inner
def lanes_to_try(
    road_fields: Fields, ego_fields: Fields, tracks: np.ndarray, places: np.ndarray, options: np.ndarray
) -> int:
    """Fills `options` with lanes, the most wanted first, and returns how many.

    Each is its offset at the ego, or NaN for the route's own.
    """
    road = _Road(*road_fields)
    ego = _Ego(*ego_fields)
    here = road.corridor[_index(road, ego.s)]
    own = _nearest_lane(here, ego.lateral)
    siren = _siren_lane(ego, tracks, places)
    count = 0
    if not math.isnan(siren):
        for lane in (own, here.centre, here.right_lane, here.left_lane):
            is_listed = count > 0 and options[0] == lane
            is_legal = here.left < lane < here.right and not _is_parking(road, _index(road, ego.s), lane - here.centre)
            if is_legal and abs(lane - siren) > 2 * SAME_LANE and not is_listed:
                options[count] = lane
                count += 1
    options[count] = np.nan
    count += 1
    may_stay = here.left < own < here.right and not _is_parking(road, _index(road, ego.s), own - here.centre)
    if own != here.centre and may_stay and math.isnan(siren):
        options[count] = own
        count += 1
    return count


@inner
def _siren_lane(ego: _Ego, tracks: np.ndarray, places: np.ndarray) -> float:
    """The offset of an emergency vehicle that is coming up from behind, or NaN."""
    for number, track in enumerate(tracks):
        if track.kind == _EMERGENCY and track.is_first and track.off_centre < OFF_CENTRE:
            for step in range(0, places.shape[1] // 2 if track.is_moving else 1, 5):
                place = places[number, step]
                if not math.isnan(place.s):
                    if place.cos > 0.9 and ego.s - SIREN_RANGE < place.s < ego.s + ego.half_length:
                        return place.lateral
                    break
    return np.nan


@inner
def speed_to_be_passed(ego_fields: Fields, tracks: np.ndarray, places: np.ndarray) -> float:
    """The ego's greatest speed while the traffic holds up an emergency vehicle in another lane close behind."""
    ego = _Ego(*ego_fields)
    speed = np.inf
    for number, track in enumerate(tracks):
        place = places[number, 0]
        is_behind = place.cos > 0.9 and ego.s - SIREN_NEAR < place.s < ego.s + ego.half_length
        is_in_other_lane = abs(place.lateral - ego.lateral) > 2 * SAME_LANE
        if track.kind == _EMERGENCY and track.is_moving and is_behind and is_in_other_lane:
            speed = min(speed, max(place.speed - SIREN_CLOSING, CRAWL))
    return speed


@inner
def _index(road: _Road, s: float) -> int:
    return min(max(int(s / road.spacing), 0), len(road.points) - 1)


@inner
def _nearest_lane(across: np.record, offset: float) -> float:
    nearest = across.centre
    for lane in (across.left_lane, across.right_lane):
        if abs(lane - offset) < abs(nearest - offset):
            nearest = lane
    return nearest


@inner
def _is_parking(road: _Road, index: int, side: float) -> bool:
    """Whether the next lane for cars on that side is one to park in."""
    lane = road.points[index].lane
    while side != 0:
        layout = road.layout[lane]
        lane = layout.right if side > 0 else layout.left
        is_oncoming = layout.right_is_oncoming if side > 0 else layout.left_is_oncoming
        if lane < 0 or road.layout[lane].type == _DRIVING or is_oncoming:
            break
        if road.layout[lane].type == _PARKING:
            return True
    return False


@inner
def plan(
    lane: float,
    passes: bool,
    road_fields: Fields,
    ego_fields: Fields,
    tracks: np.ndarray,
    poses: np.ndarray,
    places: np.ndarray,
    path: np.ndarray,
) -> tuple[float, bool, float, bool]:
    """Fills the path along a lane of `lanes_to_try`, around whatever obstructs it if it `passes`, or else up to that.

    Returns the s at which the ego must wait for now; whether it has yet to pull out to pass against the traffic; the
    s at which it is back from that, or minus infinity; and whether its centre crosses the line to do so.
    """
    road = _Road(*road_fields)
    ego = _Ego(*ego_fields)
    stop = _follow_lane(lane, road, ego, path)
    may_abort = False
    pass_end = -np.inf
    pass_crosses = False
    passed = ego.s - 2 * SAME_SITE
    site = _next_site(passed, road, ego, tracks, poses, places, path)
    is_obstructed = site.first < np.inf
    while site.first < np.inf:
        following = _next_site(site.last, road, ego, tracks, poses, places, path)
        if not passes and site.first > ego.s + ego.half_length:
            stop = min(stop, site.first - ego.half_length - PULL_OUT_ROOM)
            break
        gate, back, crosses_centre = _pass(site, road, ego, path)
        if gate < np.inf and pass_end < ego.s:
            pass_end = back
            pass_crosses = crosses_centre
        if ego.s < gate + 0.5 < np.inf:
            may_abort = True
            if crosses_centre and ego.held_up < WAIT_SECONDS:
                stop = min(stop, gate)
        site = following
    if is_obstructed or not _keep_clear_of_oncoming(road, ego, tracks, places, path):
        _keep_clear_of_doors(road, ego, tracks, places, path)
    _differentiate(road, path)
    _steer_along(road, ego, path)
    return stop, may_abort, pass_end, pass_crosses


@inner
def _follow_lane(lane: float, road: _Road, ego: _Ego, path: np.ndarray) -> float:
    """Sets the offsets, and copies them into `lateral`. Returns where the ego must wait because that lane ends."""
    stop = np.inf
    first = _index(road, ego.s)
    offset = 0.0 if math.isnan(lane) else lane
    for index, point in enumerate(path):
        if index > first and not math.isnan(lane):
            nearest = _nearest_lane(road.corridor[index], offset)
            if abs(nearest - offset) < SAME_LANE:
                offset = nearest
            elif road.corridor[index].junction < 0 or abs(road.points[index].curvature) > 0.01:
                stop = min(stop, index * road.spacing - LANE_END_GAP)
        point.offset = offset
        point.lateral = offset
    return stop


@inner
def _is_obstacle(track: np.record, pose: np.record, place: np.record) -> bool:
    """Whether it is something to drive around, rather than to wait for."""
    if not track.is_first or math.isnan(place.s) or track.kind == _WALKER:
        return False
    if track.kind == _BICYCLE:
        return place.cos > 0.9 and pose.speed < MAX_CYCLIST_SPEED
    if track.kind in (_VEHICLE, _EMERGENCY):
        return not (track.is_moving or track.is_queuing) and place.cos > 0.9 and track.off_centre > PULLED_OVER
    return True


@inner
def _next_site(
    after: float, road: _Road, ego: _Ego, tracks: np.ndarray, poses: np.ndarray, places: np.ndarray, path: np.ndarray
) -> _Site:
    """The first group of obstacles in the lane's way beyond that s. Its `first` is infinite if there is none."""
    first = np.inf
    last = -np.inf
    left = np.inf
    right = -np.inf
    for sweep in range(4):  # the first finds where it begins, and each other may add more
        for number, track in enumerate(tracks):
            place = places[number, 0]
            pose = poses[number, 0]
            if not _is_obstacle(track, pose, place):
                continue
            index = _index(road, place.s)
            length = track.half_length * abs(place.cos) + track.half_width * abs(place.sin)
            width = track.half_length * abs(place.sin) + track.half_width * abs(place.cos) + ego.half_width
            width += CYCLIST_MARGIN if track.kind == _BICYCLE else SIDE_MARGIN
            if place.s - length <= after:
                continue
            beside = place.lateral - path[index].lateral
            if (ego.lateral - path[index].lateral) * beside > 0.2 * abs(beside) and place.s < ego.s + NUDGE_LENGTH:
                width += SWERVE_MARGIN
            if abs(beside) >= width:  # it matters only to a pass on its side
                if first - SITE_REACH < place.s < last + SITE_REACH and left > place.lateral - width and beside < 0:
                    left = place.lateral - width if left < place.lateral + width else left
                if first - SITE_REACH < place.s < last + SITE_REACH and right < place.lateral + width and beside > 0:
                    right = place.lateral + width if right > place.lateral - width else right
            elif sweep == 0:
                first = min(first, place.s - length)
            elif place.s - length < max(first, last) + SAME_SITE:
                width += ego.half_length**2 * abs(road.points[index].curvature)  # in a bend, its corners swing out
                closing = max(0.7 * road.corridor[index].limit - pose.speed, 2.0)
                ridden = pose.speed * min(max(place.s - ego.s + 2 * ego.half_length, 0.0) / closing, 8.0)
                last = max(last, place.s + length + ridden)
                left = min(left, place.lateral - width)
                right = max(right, place.lateral + width)
        if first == np.inf:
            break
    return _Site(first, last, left, right)


@inner
def _side_cost(site: _Site, offset: float, road: _Road, ego: _Ego, path: np.ndarray) -> tuple[float, float]:
    """Of passing at that offset: below 10 within the lane, 20 in one of the same direction, and 30 in an oncoming one.

    Also returns the offset to take, which in the second case is that lane's centre.
    """
    middle = _index(road, (site.first + site.last) / 2)
    shift = offset - path[middle].lateral
    if abs(shift) + ego.half_width <= road.points[middle].width / 2 + LANE_SLACK:
        return abs(shift), offset
    cost = 30.0
    for s in (site.first - SITE_REACH, site.last + SITE_REACH, (site.first + site.last) / 2):
        index = _index(road, s)
        across = road.corridor[index]
        lane = across.right_lane if shift > 0 else across.left_lane
        if path[index].lateral * shift < 0:  # back towards the route
            lane = across.centre
        if math.isnan(lane) or _is_parking(road, index, lane - across.centre):
            continue
        if across.left < lane < across.right:
            return 10 + abs(shift), max(offset, lane) if shift > 0 else min(offset, lane)
        cost = 20.0
    return cost + abs(shift), offset


@inner
def _pass(site: _Site, road: _Road, ego: _Ego, path: np.ndarray) -> tuple[float, float, bool]:
    """Bends the path around a site. Returns the s at which it pulls out, if that is against the traffic, or infinity;
    the s at which it is back; and whether the ego's centre crosses the line."""
    cost, offset = _side_cost(site, site.left, road, ego, path)
    right_cost, right_offset = _side_cost(site, site.right, road, ego, path)
    if right_cost < cost:
        cost = right_cost
        offset = right_offset
    middle = _index(road, (site.first + site.last) / 2)
    shift = offset - path[middle].lateral
    length = NUDGE_LENGTH
    if cost >= 20:
        length = PULL_OUT[0] + PULL_OUT[1] * abs(shift)
    elif cost >= 10:
        length = min(max(CHANGE_SECONDS * road.corridor[middle].limit, CHANGE_LENGTHS[0]), CHANGE_LENGTHS[1])
    gate = site.first - ego.half_length - length
    back = site.last + 0.7 * ego.half_length + length
    _bend(gate, back, length, shift, road, path)
    return gate if cost >= 20 else np.inf, back, abs(shift) > road.points[middle].width / 2 - 0.15


@inner
def _bend(start: float, end: float, length: float, shift: float, road: _Road, path: np.ndarray) -> None:
    """Moves the path aside over `length` metres from `start`, and back by `end`, where it is not further out."""
    for index in range(_index(road, start), _index(road, end) + 1):
        s = index * road.spacing
        fraction = min(max(min(s - start, end - s) / length, 0.0), 1.0)
        point = path[index]
        wanted = point.lateral + shift * fraction * fraction * (3 - 2 * fraction)
        if abs(wanted - point.lateral) > abs(point.offset - point.lateral):
            point.offset = wanted


@inner
def _keep_clear_of_oncoming(road: _Road, ego: _Ego, tracks: np.ndarray, places: np.ndarray, path: np.ndarray) -> bool:
    """Returns whether it has moved the path."""
    shift = 0.0
    for number, track in enumerate(tracks):
        place = places[number, 0]
        is_near = ego.s - ONCOMING_RANGE / 2 < place.s < ego.s + ONCOMING_RANGE  # after one, more may come
        if is_near and place.cos < -0.9 and OFF_CENTRE < track.off_centre < np.inf:
            index = _index(road, place.s)
            beside = place.lateral - path[index].lateral
            needed = track.half_width + ego.half_width + ONCOMING_MARGIN - abs(beside)
            needed = min(needed, road.points[index].width / 2)
            if needed > abs(shift):
                shift = -math.copysign(needed, beside)
    for point in path:
        point.offset += shift
    return shift != 0


@inner
def _keep_clear_of_doors(road: _Road, ego: _Ego, tracks: np.ndarray, places: np.ndarray, path: np.ndarray) -> None:
    """Gives parked cars a door's width, as far as the lane has room."""
    for number, track in enumerate(tracks):
        place = places[number, 0]
        is_parked = track.kind in (_VEHICLE, _EMERGENCY) and not track.is_moving and track.off_centre > PARKED
        if not is_parked or math.isnan(place.s) or abs(place.cos) < 0.9:
            continue
        index = _index(road, place.s)
        beside = place.lateral - path[index].lateral
        room = road.points[index].width / 2 - ego.half_width - LINE_MARGIN
        needed = min(track.half_width + ego.half_width + DOOR_MARGIN - abs(beside), room)
        if needed > 0:
            reach = track.half_length + ego.half_length + NUDGE_LENGTH
            _bend(place.s - reach, place.s + reach, NUDGE_LENGTH, -math.copysign(needed, beside), road, path)


@inner
def _differentiate(road: _Road, path: np.ndarray) -> None:
    reach = 3  # points; over fewer, the steps between lanes would show
    last = len(path) - 1
    for index, point in enumerate(path):
        before = path[max(index - reach, 0)].offset
        after = path[min(index + reach, last)].offset
        span = reach * road.spacing
        curvature = road.points[index].curvature
        stretch = max(1 - curvature * point.offset, 0.3)
        point.slope = (after - before) / (2 * span * stretch)
        point.curvature = curvature / stretch + (after - 2 * point.offset + before) / (span * span)


@inner
def steering(
    path: np.ndarray, spacing: float, ego_fields: Fields, preview_seconds: float
) -> tuple[float, float, float, float]:
    """The first four arguments of `vehicle.steer_to_follow`, for an ego that is to follow the plan."""
    ego = _Ego(*ego_fields)
    last = len(path) - 1
    index = min(max(round(ego.s / spacing), 0), last)
    axle = min(max(round((ego.s - REAR_AXLE) / spacing), 0), last)
    preview = min(max(round((ego.s - REAR_AXLE + ego.speed * preview_seconds) / spacing), 0), last)
    here = path[index]
    error = _error_to_steer_by(ego.lateral - here.offset - here.slope * (ego.s - index * spacing), ego.speed)
    return path[preview].curvature, path[axle].curvature, error, ego.heading - math.atan(here.slope)


@inner
def _error_to_steer_by(error: float, speed: float) -> float:
    """A slow car turns in sharply, as it must to leave a parking place. A fast one changes lanes gently."""
    gain = 1 + (SLOW_GAIN - 1) * max(1 - speed / BRISK_SPEED, 0.0)
    return gain * min(max(error, -MAX_ERROR), MAX_ERROR)


@inner
def _steer_along(road: _Road, ego: _Ego, path: np.ndarray) -> None:
    """Drives a model of the car and its steering controller along the plan. Behind the ego, the path is beside it."""
    first = _index(road, ego.s)
    lookahead = max(MIN_LOOKAHEAD, LOOKAHEAD_SECONDS * ego.speed)
    axle = round(REAR_AXLE / road.spacing)
    lateral = ego.lateral
    heading = ego.heading
    for index, point in enumerate(path):
        cos = road.headings[index, 0]
        sin = road.headings[index, 1]
        turn = heading if index >= first else 0.0
        turn_sin = turn * (1 - turn * turn / 6)  # series do, since it is below a radian
        turn_cos = 1 - turn * turn / 2
        point.lateral = lateral
        point.x = road.points[index].x - lateral * sin
        point.y = road.points[index].y + lateral * cos
        point.cos = cos * turn_cos - sin * turn_sin
        point.sin = sin * turn_cos + cos * turn_sin
        if index < first:
            continue
        wanted = path[max(index - axle, 0)].curvature
        error = _error_to_steer_by(lateral - point.offset, ego.speed)
        course_error = heading + REAR_AXLE * wanted - point.slope
        curvature = wanted - error / lookahead**2 - HEADING_GAIN * course_error / lookahead
        curvature = min(max(curvature, -MAX_CURVATURE), MAX_CURVATURE)
        route_curvature = road.points[index].curvature
        stretch = max(1 - route_curvature * lateral, 0.3)
        lateral += (heading + REAR_AXLE * curvature) * stretch * road.spacing
        heading = min(max(heading + (curvature * stretch - route_curvature) * road.spacing, -1.0), 1.0)
