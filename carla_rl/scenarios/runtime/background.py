"""The Leaderboard's background traffic: a bubble of cars that moves with the ego.

This file decides which cars exist and how fast they want to go, and moves them along their lanes. The traffic model's
kernels choose their turns, and slow them for other bodies, signals and the right of way.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner

CARS_AHEAD = 2  # in each lane of the ego's direction
CARS_BEHIND = 2
NEAR_RADIUS = 30.0  # cars ahead slow to rest between these distances from the ego, m,
FAR_RADIUS = 45.0
RADIUS_SECONDS = 1.7  # which both grow by this much of its speed
TOP_SPEED = 90 / 3.6
ONCOMING_DISTANCE = 80.0  # of their source
JUNCTION_DISTANCE = 30.0  # from which the next junction's sources run,
JUNCTION_SECONDS = 1.5  # and this much of the ego's speed more
ENTRY_CHANCE = 0.8  # that an entry has a source
CARS_PER_ENTRY = 6
ENTRY_SPACING = 15.0
FREE_RADIUS = 20.0  # no source this near the ego spawns
EXIT_DISTANCE = 30.0  # beyond a road that a scenario has cleared, at which its cars wait
HELD_DISTANCE = 15.0  # that the cars behind keep from the ego's centre when they hold back
ONCOMING_ROOM = 8.0  # from a junction to the oncoming cars' source
END_ROOM = 10.0  # that a new car leaves when it stops before the end of its link
LEAVING_DISTANCE = 65.0  # beyond which a car that has nothing more to do with the ego is removed

# Of every driver.
MIN_GAP = 5.5
TIME_HEADWAY = 0.9
START_UP = 2.0  # for which a new car stands in CARLA, until it is in gear, s
ACCELERATION = 3.0
DECELERATION = 4.5
BRAKING = 8.0  # the most

UPDATE_STEPS = 5  # between decisions on which cars exist
KNOCKED_SECONDS = 2.0  # after which a car that has touched the ego is out of its way
IDLE_SECONDS = 90.0  # after which the Traffic Manager removes a car that stands
TURN_SECONDS = 2.0  # for which it stops a car at a junction without lights
JOIN_REACH = 100.0  # along the route, within which a car that turns onto it is noticed, m
JOIN_STRIDE = 8  # points
JOIN_DISTANCE = 8.0
JOIN_ALIGNMENT = 0.95
SAME_LANE = 1.75  # cars whose offsets from the route differ by less are in one lane, m
MAX_ROAD_OFFSET = 20.0
MIN_ROAD_ALIGNMENT = 0.7
MAX_LANES = 8  # to one side
CROSSING_SPEED = 3.0  # a scenario's walker or cyclist that is slower may be crossing the road
LIGHT_PROP = 0.3  # the half length of a prop that no car brakes for, m
EGO_HORIZON = 120.0  # for how far the others are told the ego's way, m

_DRIVING = 0  # as in LaneType; a kernel uses no constant from another file
_WALKER = 2  # as in BodyKind
_STATIC = 3
_BICYCLE = 4
_DEBRIS = 7
_RNG_MULTIPLIER = 48271  # MINSTD
_RNG_MODULUS = 2**31 - 1


class Role(enum.IntEnum):
    ROAD = 0  # it drives the ego's way
    ONCOMING = 1
    JUNCTION = 2
    LEAVING = 3  # it was on the ego's road, and has turned off


MEMBER = np.dtype(
    [(name, "i4") for name in ("role", "entry", "point")]
    + [(name, "f8") for name in ("ahead", "lateral", "speed", "idle")]
)
"""A car of the bubble. On the ego's road it has the nearest point of the route, counted from the route's first, and
its metres ahead of the ego and to the right of the route."""

ENTRY = np.dtype([("enter", "f8"), ("leave", "f8"), ("s", "f8"), ("link", "i8")])
"""A source `s` metres into a link, for the junction that the route enters and leaves at those distances."""


class _Roads(NamedTuple):
    links: np.ndarray
    waypoints: np.ndarray
    predecessors: np.ndarray
    link_of_lane: np.ndarray
    lane_offsets: np.ndarray
    lanes: np.ndarray
    layout: np.ndarray
    models: np.ndarray
    car_models: np.ndarray
    spacing: float  # of a route's points


class _Cars(NamedTuple):
    """Each has a row for each world, or is one such row."""

    bodies: np.ndarray
    models: np.ndarray
    serials: np.ndarray
    actors: np.ndarray  # for `ready` and `touched`
    cars: np.ndarray
    paths: np.ndarray
    members: np.ndarray
    closed_links: np.ndarray
    entries: np.ndarray  # those past the last have a link of -1
    entry_draws: np.ndarray


class _Route(NamedTuple):
    points: np.ndarray
    corridor: np.ndarray
    ego_index: int
    s: float
    speed: float  # the ego's
    limit: float  # the speed that the bubble aims at
    to_exit: float  # of a junction that the ego is near, or 0


@inner
def _row(every: _Cars, world: int) -> _Cars:
    return _Cars(
        every.bodies[world],
        every.models[world],
        every.serials[world],
        every.actors[world],
        every.cars[world],
        every.paths[world],
        every.members[world],
        every.closed_links[world],
        every.entries[world],
        every.entry_draws[world],
    )


@inner
def follow_ego(
    worlds: np.ndarray,
    frenets: np.ndarray,
    points: np.ndarray,
    corridor: np.ndarray,
    road_fields: Fields,
    cars: np.ndarray,
    paths: np.ndarray,
) -> None:
    """Gives each ego's CAR the links of its route up to the next lane change, so that the others know its way."""
    roads = _Roads(*road_fields)
    for world in worlds:
        frenet = frenets[world]
        car = cars[world, 0]
        path = paths[world, 0]
        lane = points[frenet.index].lane
        link = roads.link_of_lane[lane]
        car.active = link >= 0
        if link < 0:
            car.link_count = 0
            car.limit = np.inf
            car.clearance = np.inf
            continue
        car.desired_speed = corridor[frenet.index].limit
        car.s = roads.lane_offsets[lane] + corridor[frenet.index].lane_s
        count = 1
        if car.link_count > 1 and path[1] == link and path[0] != link:
            car.s += roads.links[path[0]].length
            count = 2
        elif car.link_count == 0 or path[0] != link:
            path[0] = link
            car.reserved_links = 0
        for index in range(frenet.index, min(frenet.index + int(EGO_HORIZON / roads.spacing), frenet.end)):
            if points[index].lane == lane:
                continue
            lane = points[index].lane
            link = roads.link_of_lane[lane]
            if link != path[count - 1]:
                if count == len(path) or link < 0 or not _follows(roads, path[count - 1], link):
                    break
                path[count] = link
                count += 1
        car.link_count = count
        car.reserved_links = min(car.reserved_links, count)


@inner
def _follows(roads: _Roads, earlier: int, later: int) -> bool:
    link = roads.links[later]
    found = False
    for predecessor in roads.predecessors[link.predecessor_first : link.predecessor_end]:
        found |= predecessor == earlier
    return found


@inner
def mark_crossers(worlds: np.ndarray, bodies: np.ndarray, crossing: np.ndarray, first_slot: int) -> None:
    """Marks those for whose way ahead the cars brake, and not only for where they are."""
    for world in worlds:
        for slot in range(first_slot, bodies.shape[1]):
            body = bodies[world, slot]
            is_slow = 0 < abs(body.vx) + abs(body.vy) < CROSSING_SPEED
            crossing[world, slot] = is_slow and body.kind in (_WALKER, _BICYCLE)


@inner
def leave_out_cones(worlds: np.ndarray, bodies: np.ndarray, heeded: np.ndarray) -> None:
    """Copies the bodies that cars brake for. In a bend, road works reach into the oncoming lane, and would close it."""
    for world in worlds:
        for slot, body in enumerate(bodies[world]):
            if body.kind == 0 or (body.kind == _STATIC and body.half_length < LIGHT_PROP):
                heeded[world, slot].kind = 0
            else:
                heeded[world, slot] = body


@inner
def advance(
    worlds: np.ndarray,
    statuses: np.ndarray,
    frenets: np.ndarray,
    route_fields: Fields,
    road_fields: Fields,
    car_fields: Fields,
    seconds: float,
) -> None:
    """Moves the cars to where they are after `seconds`. With 0 seconds, it fills a new bubble.

    They aim at the limit of the ego's place or, `by_signs`, at that of the last sign that it has passed.
    """
    roads = _Roads(*road_fields)
    every = _Cars(*car_fields)
    points, corridor, criteria, by_signs = route_fields
    for world in worlds:
        status = statuses[world]
        frenet = frenets[world]
        own = _row(every, world)
        ego = own.bodies[0]
        index = frenet.index - frenet.first
        route = _Route(
            points[frenet.first : frenet.end],
            corridor[frenet.first : frenet.end],
            index,
            index * roads.spacing,
            math.hypot(ego.vx, ego.vy),
            min(criteria[world].limit if by_signs else corridor[frenet.index].limit, TOP_SPEED),
            _to_exit(own.entries, index * roads.spacing),
        )
        if seconds == 0:
            _fill_road(own, route, roads, status)
            continue
        for slot in range(1, len(own.cars)):
            if own.bodies[slot].kind != 0:
                _advance_car(slot, own, route, roads, status, seconds)
        if round(status.clock / seconds) % UPDATE_STEPS == 0:
            _join_road(own, route, roads)
            _refill_road(own, route, roads, status)
            if not _awaits_turn(own):
                _send_oncoming(own, route, roads, status)
                _feed_junction(own, route, roads, status)


@inner
def _awaits_turn(own: _Cars) -> bool:
    """Whether the ego, or a car on its road, has waited to cross a junction.

    Under the Traffic Manager, cars take turns there. Ours give way by priority, so the sources pause instead.
    """
    for slot, car in enumerate(own.cars):
        is_on_road = slot == 0 or (own.bodies[slot].kind != 0 and own.members[slot].role == Role.ROAD)
        if is_on_road and car.wait_time > TURN_SECONDS:
            return True
    return False


@inner
def _to_exit(entries: np.ndarray, s: float) -> float:
    """The cars ahead wait well beyond a junction, so that they leave room for those that turn out of it."""
    metres = 0.0
    for entry in entries:
        if entry.enter - s > FAR_RADIUS:
            break
        metres = max(metres, entry.leave - s)
    return metres


@inner
def _radii(route: _Route, status: np.record) -> tuple[float, float]:
    growth = max(RADIUS_SECONDS * route.speed, route.to_exit) + status.extra_space
    return NEAR_RADIUS + growth, FAR_RADIUS + growth


@inner
def _advance_car(slot: int, own: _Cars, route: _Route, roads: _Roads, status: np.record, seconds: float) -> None:
    car = own.cars[slot]
    body = own.bodies[slot]
    member = own.members[slot]
    if member.role == Role.ROAD:
        _locate(member, body, route, roads.spacing)
    link, s = _place_on_path(own.paths[slot], car.link_count, roads.links, car.s)
    if _must_go(slot, link, own, route, roads, status):
        body.kind = 0
        return

    car.desired_speed = max(min(_wanted_speed(member, route, status), status.speed_cap, TOP_SPEED), 0.0)
    target = min(car.desired_speed, car.curve_speed, car.limit)
    braking = BRAKING if car.limit < member.speed else DECELERATION
    member.speed = min(max(target, member.speed - braking * seconds), member.speed + ACCELERATION * seconds)
    if own.actors[slot].touched < np.inf or status.clock < own.actors[slot].ready:
        member.speed = 0.0
    if member.speed > 0 or body.vx != 0 or body.vy != 0:
        link, s = _place_on_path(own.paths[slot], car.link_count, roads.links, car.s + member.speed * seconds)
        _put(body, roads.links[link], roads.waypoints, s, member.speed)
    car.stuck_time = 0.0  # it may well stand with a free road ahead
    member.idle = member.idle + seconds if member.speed == 0 else 0.0


@inner
def _locate(member: np.record, body: np.record, route: _Route, spacing: float) -> None:
    """Follows a car along the route, until it turns off."""
    point = route.points[member.point]
    along = (body.x - point.x) * math.cos(point.yaw) + (body.y - point.y) * math.sin(point.yaw)
    moved = min(max(member.point + round(along / spacing), 0), len(route.points) - 1)
    along -= (moved - member.point) * spacing
    member.point = moved
    point = route.points[moved]
    member.ahead = moved * spacing + along - route.s
    if moved == 0 and along < 0:  # the route does not tell where the road was before its start
        return
    member.lateral = (body.y - point.y) * math.cos(point.yaw) - (body.x - point.x) * math.sin(point.yaw)
    if abs(member.lateral) > MAX_ROAD_OFFSET or math.cos(body.yaw - point.yaw) < MIN_ROAD_ALIGNMENT:
        member.role = Role.LEAVING.value


@inner
def _place_on_path(path: np.ndarray, count: int, links: np.ndarray, s: float) -> tuple[int, float]:
    i = 0
    while i < count - 1 and s > links[path[i]].length:
        s -= links[path[i]].length
        i += 1
    return path[i], s


@inner
def _put(body: np.record, link: np.record, waypoints: np.ndarray, s: float, speed: float) -> None:
    position = min(max(s, 0.0), link.length) / link.spacing
    index = min(int(position), link.last_waypoint - link.first_waypoint - 1)
    fraction = position - index
    a = waypoints[link.first_waypoint + index]
    b = waypoints[link.first_waypoint + index + 1]
    cos = a.cos + fraction * (b.cos - a.cos)
    sin = a.sin + fraction * (b.sin - a.sin)
    body.x = a.x + fraction * (b.x - a.x)
    body.y = a.y + fraction * (b.y - a.y)
    body.z = a.z + fraction * (b.z - a.z)
    body.yaw = math.atan2(sin, cos)
    body.slope = a.slope
    body.vx = speed * cos
    body.vy = speed * sin
    body.yaw_rate = speed * a.curvature


@inner
def _is_closed(link: int, own: _Cars, status: np.record) -> bool:
    found = False
    for closed in own.closed_links[: status.num_closed]:
        found |= closed == link
    return found


@inner
def _is_cleared(ahead: float, lateral: float, route: _Route, status: np.record) -> bool:
    until = max(status.clear_until[1], status.clear_until[0] if abs(lateral) < SAME_LANE else -np.inf)
    return ahead > 0 and route.s + ahead < until


@inner
def _beyond_cleared(number: int, route: _Route, status: np.record) -> float:
    """How far ahead of the ego the cars of that lane wait while a scenario keeps it clear, or minus infinity."""
    own_lane = status.clear_until[0] + 1 if number == 0 else -np.inf
    return max(own_lane, status.clear_until[1] + EXIT_DISTANCE) - route.s


@inner
def _must_go(slot: int, link: int, own: _Cars, route: _Route, roads: _Roads, status: np.record) -> bool:
    member = own.members[slot]
    if own.cars[slot].finished or status.clock - own.actors[slot].touched > KNOCKED_SECONDS:
        return True
    if member.idle > IDLE_SECONDS:
        return True
    if _is_closed(link, own, status) or (roads.links[link].junction == status.empty_junction >= 0):
        return True
    near, far = _radii(route, status)
    if member.role == Role.ROAD:
        furthest = max(far, _beyond_cleared(0, route, status)) + near
        return not -far - near < member.ahead < furthest or _is_cleared(member.ahead, member.lateral, route, status)
    ego = own.bodies[0]
    body = own.bodies[slot]
    dx = body.x - ego.x
    dy = body.y - ego.y
    point = route.points[route.ego_index]
    is_left_behind = member.role == Role.JUNCTION and route.s > own.entries[member.entry].leave
    if dx * dx + dy * dy < LEAVING_DISTANCE**2 and not is_left_behind:
        return False
    is_behind = dx * math.cos(point.yaw) + dy * math.sin(point.yaw) < 0
    if is_left_behind:  # all but those that are on the road ahead
        return is_behind or abs(math.cos(body.yaw - point.yaw)) < MIN_ROAD_ALIGNMENT
    return is_behind or dx * math.cos(body.yaw) + dy * math.sin(body.yaw) > 0


@inner
def _wanted_speed(member: np.record, route: _Route, status: np.record) -> float:
    if member.role != Role.ROAD:
        return 0.0 if status.stop_entries and member.role == Role.JUNCTION else route.limit
    near, far = _radii(route, status)
    if member.ahead > 0:
        return 0.0 if status.stop_front else route.limit * min((far - member.ahead) / (far - near), 1.0)
    if status.stop_back:
        return 0.0
    if status.hold_back:
        return min(route.speed + route.limit * (-member.ahead - HELD_DISTANCE) / (far - near), route.limit)
    return route.limit * min(1 - member.ahead / (far - near), 2.0)


@inner
def _lane_at(route: _Route, roads: _Roads, index: int, number: int) -> tuple[int, float, bool]:
    """The driving lane that many to the right of a route's point: its link, how far into that the point is, and whether
    it is oncoming. The link is -1 if there is none."""
    lane = route.points[index].lane
    fraction = route.corridor[index].lane_s / max(roads.lanes[lane].length, 1e-6)
    is_oncoming = False
    for _ in range(abs(number)):
        layout = roads.layout[lane]
        to_right = (number > 0) != is_oncoming
        lane = layout.right if to_right else layout.left
        is_oncoming ^= layout.right_is_oncoming if to_right else layout.left_is_oncoming
        if lane < 0:
            return -1, 0.0, False
    if roads.layout[lane].type != _DRIVING:
        return -1, 0.0, False
    s = roads.lane_offsets[lane] + roads.lanes[lane].length * (1 - fraction if is_oncoming else fraction)
    return roads.link_of_lane[lane], s, is_oncoming


@inner
def _waypoint_at(roads: _Roads, link: int, s: float) -> np.record:
    own = roads.links[link]
    return roads.waypoints[min(own.first_waypoint + int(max(s, 0.0) / own.spacing + 0.5), own.last_waypoint)]


@inner
def _lateral_of(waypoint: np.record, point: np.record) -> float:
    return (waypoint.y - point.y) * math.cos(point.yaw) - (waypoint.x - point.x) * math.sin(point.yaw)


@inner
def _fill_road(own: _Cars, route: _Route, roads: _Roads, status: np.record) -> None:
    for number in range(-MAX_LANES, MAX_LANES + 1):
        for place in range(-CARS_BEHIND, CARS_AHEAD + 1):
            if place != 0:
                _spawn_on_road(number, place * status.road_spacing, own, route, roads, status)


@inner
def _join_road(own: _Cars, route: _Route, roads: _Roads) -> None:
    """A car that has come out of a junction onto the route, ahead of the ego, is one of the road's from now on."""
    last = min(route.ego_index + int(JOIN_REACH / roads.spacing), len(route.points))
    for slot in range(1, len(own.cars)):
        member = own.members[slot]
        body = own.bodies[slot]
        if body.kind == 0 or member.role != Role.JUNCTION:
            continue
        if own.paths[slot, 0] == own.entries[member.entry].link:
            continue
        for index in range(route.ego_index, last, JOIN_STRIDE):
            point = route.points[index]
            is_near = (body.x - point.x) ** 2 + (body.y - point.y) ** 2 < JOIN_DISTANCE**2
            if is_near and route.corridor[index].junction < 0 and math.cos(body.yaw - point.yaw) > JOIN_ALIGNMENT:
                member.role = Role.ROAD.value
                member.point = index
                _locate(member, body, route, roads.spacing)
                break


@inner
def _refill_road(own: _Cars, route: _Route, roads: _Roads, status: np.record) -> None:
    """Removes the first car of a lane when another has passed the ego, and replaces those that are missing."""
    for slot in range(1, len(own.cars)):
        member = own.members[slot]
        if own.bodies[slot].kind != 0 and member.role == Role.ROAD and member.ahead > 0:
            between = _count_in_lane(own, member.lateral, 0.0, member.ahead)
            if between >= CARS_AHEAD:
                own.bodies[slot].kind = 0
    near, _ = _radii(route, status)
    behind = -CARS_BEHIND * status.road_spacing - route.speed
    for number in range(-MAX_LANES, MAX_LANES + 1):
        first = max(near, _beyond_cleared(number, route, status))
        _spawn_on_road(number, first, own, route, roads, status)
        _spawn_on_road(number, first + status.road_spacing, own, route, roads, status)
        if not status.hold_back:
            _spawn_on_road(number, behind, own, route, roads, status)


@inner
def _count_in_lane(own: _Cars, lateral: float, low: float, high: float) -> int:
    count = 0
    for slot in range(1, len(own.cars)):
        member = own.members[slot]
        if own.bodies[slot].kind != 0 and member.role == Role.ROAD:
            count += low < member.ahead < high and abs(member.lateral - lateral) < SAME_LANE
    return count


@inner
def _spawn_on_road(number: int, ahead: float, own: _Cars, route: _Route, roads: _Roads, status: np.record) -> None:
    """Adds a car `ahead` metres along the route from the ego, in that lane, if the lane lacks one and there is room."""
    wanted = route.ego_index + round(ahead / roads.spacing)
    if wanted >= len(route.points):
        return
    index = max(wanted, 0)
    link, s, is_oncoming = _lane_at(route, roads, index, number)
    if link < 0 or is_oncoming:
        return
    lateral = _lateral_of(_waypoint_at(roads, link, s), route.points[index])
    s += (wanted - index) * roads.spacing
    if s < 0 or _is_cleared(ahead, lateral, route, status):
        return
    if ahead > 0 and _count_in_lane(own, lateral, 0.0, np.inf) >= CARS_AHEAD:
        return
    if ahead < 0 and _count_in_lane(own, lateral, -np.inf, np.inf) >= CARS_AHEAD + CARS_BEHIND:
        return
    waits = ahead > _radii(route, status)[1] + 1 or (status.stop_front and ahead > 0)
    speed = 0.0 if waits else route.speed
    slot = _spawn(link, s, speed, status.road_spacing - 1, own, roads, status)
    if slot > 0:
        member = own.members[slot]
        member.role = Role.ROAD.value
        member.point = index
        member.ahead = ahead
        member.lateral = lateral


@inner
def _send_oncoming(own: _Cars, route: _Route, roads: _Roads, status: np.record) -> None:
    if status.oncoming_spacing == np.inf:
        return
    distance = max(ONCOMING_DISTANCE, 2 * status.oncoming_spacing)
    for entry in own.entries:  # the source stays before the next junction, whose own sources then take over
        if entry.link < 0 or entry.leave >= route.s:
            if entry.enter - route.s < _junction_reach(route):
                return
            distance = min(distance, entry.enter - route.s - ONCOMING_ROOM)
            break
    index = min(route.ego_index + int(distance / roads.spacing), len(route.points) - 1)
    for number in range(-MAX_LANES, MAX_LANES + 1):
        link, s, is_oncoming = _lane_at(route, roads, index, number)
        if link >= 0 and is_oncoming and not _is_near_ego(_waypoint_at(roads, link, s), own.bodies[0]):
            slot = _spawn(link, s, 0.0, status.oncoming_spacing, own, roads, status)
            if slot > 0:
                own.actors[slot].ready += START_UP
                own.members[slot].role = Role.ONCOMING.value


@inner
def _junction_reach(route: _Route) -> float:
    return JUNCTION_DISTANCE + JUNCTION_SECONDS * route.speed


@inner
def _is_near_ego(waypoint: np.record, ego: np.record) -> bool:
    return math.hypot(waypoint.x - ego.x, waypoint.y - ego.y) < FREE_RADIUS


@inner
def _feed_junction(own: _Cars, route: _Route, roads: _Roads, status: np.record) -> None:
    reach = _junction_reach(route)
    for number, entry in enumerate(own.entries):
        if entry.link < 0 or entry.enter - route.s > reach:
            break
        if route.s > entry.leave or own.entry_draws[number % len(own.entry_draws)] > ENTRY_CHANCE:
            continue
        count = 0
        for slot in range(1, len(own.cars)):
            member = own.members[slot]
            count += own.bodies[slot].kind != 0 and member.role == Role.JUNCTION and member.entry == number
        if count < CARS_PER_ENTRY and not _is_near_ego(_waypoint_at(roads, entry.link, entry.s), own.bodies[0]):
            slot = _spawn(entry.link, entry.s, 0.0, ENTRY_SPACING, own, roads, status)
            if slot > 0:
                own.actors[slot].ready += START_UP
                own.members[slot].role = Role.JUNCTION.value
                own.members[slot].entry = number


@inner
def _spawn(link: int, s: float, speed: float, spacing: float, own: _Cars, roads: _Roads, status: np.record) -> int:
    """Returns the new car's slot, or -1 if its lane has another body within `spacing` metres, or takes no car."""
    waypoint = _waypoint_at(roads, link, s)
    if not waypoint.is_spawn_point or _is_closed(link, own, status):
        return -1
    for other in own.bodies:
        if other.kind == 0 or other.kind == _DEBRIS:
            continue
        dx = other.x - waypoint.x
        dy = other.y - waypoint.y
        along = dx * waypoint.cos + dy * waypoint.sin
        aside = dy * waypoint.cos - dx * waypoint.sin - waypoint.curvature * along * along / 2
        if abs(along) < spacing and abs(aside) < other.half_width + 1.2:
            other_speed = max(other.vx * waypoint.cos + other.vy * waypoint.sin, 0.0)
            if abs(along) < ENTRY_SPACING or other_speed > 0 or along > 0:
                return -1
    slot = 1
    while slot < len(own.cars) and own.bodies[slot].kind != 0:
        slot += 1
    if slot == len(own.cars):
        return -1

    # It must be able to stop for whatever is at the end of its link.
    speed = min(speed, math.sqrt(2 * DECELERATION * max(roads.links[link].length - s - END_ROOM, 0.0)))
    status.rng_state = status.rng_state * _RNG_MULTIPLIER % _RNG_MODULUS
    number = roads.car_models[status.rng_state % len(roads.car_models)]
    body = own.bodies[slot]
    _put(body, roads.links[link], roads.waypoints, s, speed)
    body.half_length = roads.models[number].half_length
    body.half_width = roads.models[number].half_width
    body.kind = roads.models[number].kind
    own.models[slot] = number
    own.serials[slot] += 1
    own.actors[slot].ready = status.clock
    own.actors[slot].touched = np.inf
    own.members[slot].speed = speed
    own.members[slot].idle = 0.0
    own.paths[slot, 0] = link
    _start_driver(own.cars[slot], s, speed, status.rng_state * 7 % _RNG_MODULUS)
    return slot


@inner
def _start_driver(car: np.record, s: float, speed: float, rng_state: int) -> None:
    car.desired_speed = speed
    car.time_headway = TIME_HEADWAY
    car.min_gap = MIN_GAP
    car.acceleration = ACCELERATION
    car.deceleration = DECELERATION
    car.s = s
    car.free_distance = 0.0
    car.wait_time = 0.0
    car.stuck_time = 0.0
    car.active = True
    car.link_count = 1
    car.reserved_links = 0
    car.itinerary_index = -1
    car.rng_state = rng_state
    car.obeyed_sign = -1
    car.yellow_line = -1
    car.finished = False
