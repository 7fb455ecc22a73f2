"""The rules of the road: traffic lights, stop signs, and right of way at junctions.

A car enters a link's conflict zone only with a reservation. It gets one when no conflicting link is reserved, no car
with the right of way is about to arrive, and it is sure of room beyond. So a car with a reservation waits for no car
without one, and junctions cannot deadlock. The ego's reservation sets its target speed, and others respect it only
while the ego is about to use it. When the ego drives in without one, it takes one by force, and the others give up
theirs if they can still stop.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from carla_rl.jit import inner, kernel

# Values of a CAR's `ran`.
RED_LIGHT = 1
STOP_SIGN = 2

# Stopping.
STOP_LINE_GAP = 1.0  # how far short of a stop line a car aims to stop, m
ZONE_GAP = 0.6  # and short of a conflict zone
STOP_LAG = 0.7  # seconds; eases a car into a stop
FIRM_DECELERATION = 4.0  # m/s² that a car brakes with for a yellow light, or to give up a reservation
YELLOW_MARGIN = 0.3  # a car brakes for a yellow light if it can stop this far short of the line, m
STANDSTILL_SPEED = 0.1
STOP_SIGN_ZONE = 5.0  # a stop sign is obeyed by a standstill within this many metres of its line
SIGNAL_REACH = 3.0  # a signal that stops a car at most this far past where it gives way is the junction's own, m

# Reservations.
REQUEST_SECONDS = STOP_LAG + 0.3  # a car asks for one this long before it would have to brake,
REQUEST_MARGIN = 3.0  # and this many metres earlier still
RELEASE_SECONDS = 0.2  # the reaction time of a car that gives one up
ROUNDABOUT_ROOM = 1.0  # in a roundabout, a car needs room only for this far into the conflict zone, m
ROLLING_SPEED = 2.0  # a faster car is expected to arrive; a slower one's arrival is estimated at this speed
EGO_ARRIVAL_SECONDS = 4.0  # the ego's reservation is ignored while it is further than this from the zone,
EGO_ARRIVAL_MARGIN = 2.0  # plus this many metres

# For estimating how long a car takes to get through a conflict zone.
LATERAL_ACCELERATION = 2.5  # m/s²
MAX_START_ACCELERATION = 2.0
MIN_CROSSING_SPEED = 1.0

# Waiting at a junction.
WAITING_SPEED = 0.5  # a car waits if it is slower than this,
WAITING_DISTANCE = 3.0  # and this close to where it has to stop
REROUTE_SECONDS = 3.0  # of waiting for room, after which a car picks another way, once a second
PRIORITY_SECONDS = 20.0  # of waiting, after which a car is let in
FORCE_SECONDS = 60.0  # of waiting, after which a car edges past those that stand still

# A car is stuck while it stands although its limit is above STUCK_LIMIT, or is over MAX_LATERAL_ERROR off its path.
STUCK_LIMIT = 2.0
MAX_LATERAL_ERROR = 3.0
MAX_STUCK_SECONDS = 15.0  # after which it respawns

_RED, _YELLOW = range(2)  # as in Light; a kernel uses no constant from another file

_APPROACH = np.dtype(
    [
        ("s", "f8"),  # how far into the link the car is; negative before it
        ("slot", "i4"),
        ("path_index", "i4"),  # of the link in the car's path
        ("link", "i4"),
        ("next_on_link", "i4"),  # the link's next approach, or -1
        ("has_room", "?"),  # whether the car is sure to get through the conflict zone
        ("is_expected", "?"),  # whether others must expect it to enter
    ],
    align=True,
)
"""A car that has yet to clear the conflict zone of one link of its path."""


class RuleTables(NamedTuple):
    """The arrays of a `RoadNetwork` that the rules read."""

    links: np.ndarray
    conflicts: np.ndarray
    stop_lines: np.ndarray
    entry_s: float  # where a car waits for room, relative to the start of a link


class _Approaches(NamedTuple):
    """One world's approaches to conflict zones, listed by link and by car."""

    records: np.ndarray  # _APPROACH
    first_on_link: np.ndarray  # the head of each link's linked list: read it with `_first_on_link`
    first_of_car: np.ndarray  # a car has `records[first_of_car[slot] : first_of_car[slot + 1]]`, the nearest first
    signal_distances: np.ndarray  # how far each car may go before a signal stops it


@kernel
def obey(
    worlds: np.ndarray,
    bodies: np.ndarray,
    lights: np.ndarray,
    cars: np.ndarray,
    paths: np.ndarray,
    network: RuleTables,
    stop_signs_apply: bool,
    dt: float,
) -> None:
    """Lowers each car's `limit` and `clearance` for signals and junctions, and sets its `free_distance`.

    `dt` seconds have passed since the last call.
    """
    num_cars = cars.shape[1]
    approaches = _Approaches(
        records=np.empty(num_cars * paths.shape[2], _APPROACH),
        first_on_link=np.empty(len(network.links), np.int32),
        first_of_car=np.empty(num_cars + 1, np.int32),
        signal_distances=np.empty(num_cars),
    )
    for world in worlds:
        world_bodies = bodies[world]
        world_cars = cars[world]
        world_paths = paths[world]
        _list_approaches(approaches, world_bodies, lights[world], world_cars, world_paths, network, stop_signs_apply)
        _limit_speeds(approaches, world_bodies, world_cars, world_paths, network, dt)


@inner
def _first_on_link(approaches: _Approaches, link: int, count: int) -> int:
    """The head of a link's list among the first `count` records, or -1.

    Nothing clears the heads, which would take as long as the town is large. One counts if its record is of that link.
    """
    head = approaches.first_on_link[link]
    return head if 0 <= head < count and approaches.records[head].link == link else -1


@inner
def _list_approaches(
    approaches: _Approaches,
    bodies: np.ndarray,
    lights: np.ndarray,
    cars: np.ndarray,
    paths: np.ndarray,
    network: RuleTables,
    stop_signs_apply: bool,
) -> None:
    """Finds each car's next signal and the conflict zones ahead of it. A car inside a zone reserves it by force."""
    records, first_on_link, first_of_car, signal_distances = approaches
    links = network.links
    count = 0
    for slot in range(len(cars)):
        car = cars[slot]
        path = paths[slot]
        first_of_car[slot] = count
        if not car.active or bodies[slot].kind == 0:
            continue
        front_s = car.s + bodies[slot].half_length
        to_signal, is_sign = _next_signal(car, front_s, path, links, network.stop_lines, lights, stop_signs_apply)
        signal_distances[slot] = to_signal
        room_in_traffic = car.assured_distance
        car.assured_distance = min(car.assured_distance, to_signal)

        s = car.s
        for i in range(car.link_count):
            link = links[path[i]]
            if s < link.zone_end:
                needed_s = link.zone_start + ROUNDABOUT_ROOM if link.in_roundabout else link.zone_end
                is_rolling_in = car.speed > ROLLING_SPEED and to_signal > link.zone_end - s
                approach = records[count]
                approach.s = s
                approach.slot = slot
                approach.path_index = i
                # A stop sign in or just after the zone cannot be obeyed from outside, and holds a car only briefly.
                to_give_way = min(link.zone_start, network.entry_s) - s - ZONE_GAP
                is_later_sign = is_sign and to_signal > to_give_way + SIGNAL_REACH
                approach.has_room = (room_in_traffic if is_later_sign else car.assured_distance) > needed_s - s
                approach.is_expected = approach.has_room or is_rolling_in
                approach.link = path[i]
                approach.next_on_link = _first_on_link(approaches, path[i], count)
                first_on_link[path[i]] = count
                count += 1
                if s > link.zone_start:
                    car.reserved_links = max(car.reserved_links, i + 1)
            s -= link.length
    first_of_car[len(cars)] = count


@inner
def _next_signal(
    car: np.record,
    front_s: float,
    path: np.ndarray,
    links: np.ndarray,
    stop_lines: np.ndarray,
    lights: np.ndarray,
    stop_signs_apply: bool,
) -> tuple[float, bool]:
    """How far the car may go before a signal stops it, and whether that is a stop sign. Also sets its `ran`."""
    car.ran = 0
    for i in range(car.link_count):
        link = links[path[i]]
        for k in range(link.stop_line_first, link.stop_line_end):
            line = stop_lines[k]
            distance = line.s - front_s
            just_crossed = -car.step_distance < distance <= 0
            if line.sign >= 0:
                must_stop = _handle_stop_sign(car, line.sign, distance, just_crossed, stop_signs_apply)
            else:
                must_stop = _handle_light(car, k, lights[line.town_index], distance, just_crossed)
            if must_stop and distance > 0:
                return distance - STOP_LINE_GAP, line.sign >= 0
        front_s -= link.length
    return np.inf, False


@inner
def _handle_stop_sign(car: np.record, sign: int, distance: float, just_crossed: bool, applies: bool) -> bool:
    """Records whether the car has obeyed or run this sign. Returns whether it still has to stop."""
    if applies and 0 < distance < STOP_SIGN_ZONE and abs(car.speed) < STANDSTILL_SPEED:
        car.obeyed_sign = sign
    must_stop = applies and car.obeyed_sign != sign
    if just_crossed:
        car.ran = STOP_SIGN if must_stop else 0
        car.obeyed_sign = -1
    return must_stop


@inner
def _handle_light(car: np.record, line: int, light: int, distance: float, just_crossed: bool) -> bool:
    """Records whether the car has run this light. Returns whether it has to stop.

    A car that has begun to brake for a yellow light keeps to that decision.
    """
    if light == _YELLOW:
        can_stop = car.speed**2 < 2 * FIRM_DECELERATION * (distance - YELLOW_MARGIN)
        if can_stop:
            car.yellow_line = line
        return car.yellow_line == line
    if car.yellow_line == line:
        car.yellow_line = -1
    if just_crossed and light == _RED:
        car.ran = RED_LIGHT
    return light == _RED


@inner
def _limit_speeds(
    approaches: _Approaches, bodies: np.ndarray, cars: np.ndarray, paths: np.ndarray, network: RuleTables, dt: float
) -> None:
    """Slows each car for the nearer of its next signal and the first conflict zone that it cannot reserve."""
    for slot in range(len(cars)):
        car = cars[slot]
        if not car.active or bodies[slot].kind == 0:
            continue
        to_stop = approaches.signal_distances[slot]
        refused = _reserve(approaches, slot, cars, paths[slot], network)
        if refused >= 0:
            approach = approaches.records[refused]
            link = network.links[paths[slot, approach.path_index]]
            to_stop = min(to_stop, _give_way(car, approach, link, network.entry_s, to_stop, dt))
        else:
            car.wait_time = 0.0

        reaction = car.deceleration * STOP_LAG  # m/s
        safe_speed = math.sqrt(reaction * reaction + 2 * car.deceleration * max(to_stop, 0.0)) - reaction
        car.limit = min(car.limit, safe_speed)
        car.clearance = min(car.clearance, to_stop)
        car.free_distance = min(car.assured_distance, to_stop)
        if slot > 0:  # the ego never respawns
            _update_stuck_time(car, dt)


@inner
def _reserve(approaches: _Approaches, slot: int, cars: np.ndarray, path: np.ndarray, network: RuleTables) -> int:
    """Reserves the car's conflict zones in order. Returns its first approach that is left without one, or -1."""
    car = cars[slot]
    speed = max(car.speed, 0.0)
    committed_distance = speed * speed / (2 * FIRM_DECELERATION) + RELEASE_SECONDS * speed
    top_speed = max(speed, car.desired_speed)
    request_distance = top_speed * top_speed / (2 * car.deceleration) + top_speed * REQUEST_SECONDS + REQUEST_MARGIN
    for k in range(approaches.first_of_car[slot], approaches.first_of_car[slot + 1]):
        approach = approaches.records[k]
        link = network.links[path[approach.path_index]]
        to_zone = link.zone_start - approach.s
        if approach.path_index < car.reserved_links and to_zone < committed_distance:
            continue
        wants_to_enter = to_zone < request_distance and _has_room(car, approach)
        if wants_to_enter and _may_enter(approach, link, approaches, cars, network):
            car.reserved_links = max(car.reserved_links, approach.path_index + 1)
        else:
            car.reserved_links = min(car.reserved_links, approach.path_index)
            return k
    return -1


@inner
def _has_room(car: np.record, approach: np.record) -> bool:
    return approach.has_room or car.wait_time > FORCE_SECONDS


@inner
def _may_enter(own: np.record, link: np.record, approaches: _Approaches, cars: np.ndarray, network: RuleTables) -> bool:
    """Gap acceptance: whether no conflicting link is reserved, and no car with the right of way arrives too soon."""
    car = cars[own.slot]
    crossing_speed = max(min(car.desired_speed, math.sqrt(LATERAL_ACCELERATION * link.min_radius)), MIN_CROSSING_SPEED)
    acceleration = min(car.acceleration, MAX_START_ACCELERATION)
    start_delay = max(crossing_speed - car.speed, 0.0) ** 2 / (2 * acceleration * crossing_speed)
    for c in range(link.conflict_first, link.conflict_end):
        conflict = network.conflicts[c]
        other_link = network.links[conflict.other_link]
        next_approach = _first_on_link(approaches, conflict.other_link, approaches.first_of_car[len(cars)])
        while next_approach >= 0 and own.s < conflict.own_end:
            approach = approaches.records[next_approach]
            next_approach = approach.next_on_link
            if approach.slot == own.slot or approach.s > conflict.other_end:
                continue
            other = cars[approach.slot]
            other_to_zone = other_link.zone_start - approach.s
            is_distant_ego = (
                approach.slot == 0 and other_to_zone > EGO_ARRIVAL_MARGIN + EGO_ARRIVAL_SECONDS * other.speed
            )
            if approach.path_index < other.reserved_links and not is_distant_ego:
                if car.wait_time < FORCE_SECONDS or other.speed > STANDSTILL_SPEED:
                    return False
            elif approach.is_expected and own.path_index >= car.reserved_links:
                if _priority(other, other_link) <= _priority(car, link):
                    continue
                critical_gap = (conflict.own_end - own.s) / crossing_speed + start_delay + car.time_headway
                if other_to_zone / max(other.speed, ROLLING_SPEED) < critical_gap:
                    return False
    return True


@inner
def _priority(car: np.record, link: np.record) -> tuple[float, int]:
    """The greater has the right of way: a car that has waited too long, and otherwise the link of higher priority."""
    long_wait = car.wait_time if car.wait_time > PRIORITY_SECONDS else 0.0
    return long_wait, link.priority


@inner
def _give_way(
    car: np.record, approach: np.record, link: np.record, entry_s: float, to_signal: float, dt: float
) -> float:
    """Returns how far a car without a reservation may go. Counts its waiting time, and reroutes it if it lacks room."""
    speed = max(car.speed, 0.0)
    can_stop_outside = entry_s - approach.s > speed * speed / (2 * FIRM_DECELERATION)
    waits_outside = can_stop_outside and not _has_room(car, approach)
    stop_s = min(link.zone_start, entry_s) if waits_outside else link.zone_start
    to_stop = stop_s - approach.s - ZONE_GAP

    if speed >= WAITING_SPEED:
        car.wait_time = 0.0
    elif to_stop < WAITING_DISTANCE and to_signal > min(link.zone_end - approach.s, to_stop + SIGNAL_REACH + 1):
        car.wait_time += dt
        can_reroute = waits_outside and approach.path_index > 0 and car.itinerary_index < 0
        if can_reroute and car.wait_time > REROUTE_SECONDS and car.wait_time % 1 < dt:
            car.link_count = approach.path_index  # the next step extends the path again, at random
    return to_stop


@inner
def _update_stuck_time(car: np.record, dt: float) -> None:
    fails_to_start = car.speed < STANDSTILL_SPEED and car.limit > STUCK_LIMIT
    if fails_to_start or abs(car.lateral_error) > MAX_LATERAL_ERROR:
        car.stuck_time += dt
    else:
        car.stuck_time = 0.0
    if car.stuck_time > MAX_STUCK_SECONDS:
        car.finished = 1
        car.stuck_time = 0.0
