"""The rules of the road: lights, stop signs, and who goes first at a junction.

A car enters a link that has conflicts only with a claim on it. It gets one when no conflicting link is claimed, no
car with the right of way is about to come, and it is sure of room beyond. So a car with a claim waits for no car
without one, and junctions cannot lock. The ego's claim sets its target speed, and others heed it only while
it is about to use it. When it drives in without one, it takes one by force, and the others give up theirs if they can
still stop.
"""

from __future__ import annotations

import math

import numpy as np

from carla_rl.jit import inner, kernel

LINE_GAP, HOLD_GAP = 1.0, 0.6  # how far short of a stop line, and of a link's `hold`, a car aims to stop
STOP_LAG = 0.7  # seconds; eases a car into a stop
FIRM = 4.0  # m/s² that a car brakes with for a yellow light, or to give up a claim
HALTED, SIGN_ZONE = 0.1, 5.0  # a stop sign is obeyed below this speed, within this many metres of its line
PATIENCE = 20.0  # seconds of waiting after which a car is let in
REPLAN = 3.0  # seconds of waiting for room after which a car picks another way
GIVE_UP = 60.0  # seconds of waiting after which a car edges past those that stand still
SOON = 4.0  # seconds from a junction, beyond which the ego's claim counts for nothing
WRECKED, ASTRAY = (
    15.0,
    3.0,
)  # a car is taken away after this many seconds of not getting going, or this far off its path
RED_LIGHT, STOP_SIGN = 1, 2  # what a car ran
SIDEWAYS = 2.5  # m/s², for guessing how fast a car gets through a link

_ENTRY = np.dtype([("at", "f8"), ("slot", "i4"), ("index", "i4"), ("next", "i4"), ("room", "i2"), ("eager", "i2")])
"""A car that is `at` metres into link `index` of its path (negative before it). `next` is the link's next entry."""


@kernel
def obey(
    worlds: np.ndarray,
    bodies: np.ndarray,
    lights: np.ndarray,
    cars: np.ndarray,
    paths: np.ndarray,
    links: np.ndarray,
    conflicts: np.ndarray,
    lines: np.ndarray,
    signs_count: bool,
    entry: float,
    seconds: float,
) -> None:
    """Lowers each car's `limit` and `clearance` for signals and junctions, and sets its `free`.

    `entry` is where a car waits for room, before a link. `seconds` have passed since the last call.
    """
    heads = np.full(len(links), -1, np.int32)
    firsts = np.empty(cars.shape[1] + 1, np.int32)
    entries = np.empty(cars.shape[1] * paths.shape[2], _ENTRY)
    stops = np.empty(cars.shape[1])
    for world in worlds:
        count = 0
        fleet = cars[world]
        for slot in range(len(fleet)):
            car = fleet[slot]
            path = paths[world, slot]
            firsts[slot] = count
            if not car.active or bodies[world, slot].kind == 0:
                continue
            nose = car.s + bodies[world, slot].half_length
            stops[slot] = _signal_stop(fleet, slot, nose, path, links, lines, lights[world], signs_count)
            car.assured, at = min(car.assured, stops[slot]), car.s
            for i in range(car.links):
                link = links[path[i]]
                if at < link.clear:
                    new = entries[count]
                    new.at = at
                    new.slot = slot
                    new.index = i
                    new.next = heads[path[i]]
                    new.room = car.assured > (link.hold + 1 if link.circulating else link.clear) - at
                    new.eager = new.room or (car.speed > 2 and stops[slot] > link.clear - at)
                    car.claimed = max(car.claimed, i + 1) if at > link.hold else car.claimed
                    heads[path[i]] = count
                    count = count + 1
                at -= link.length
        firsts[len(fleet)] = count

        for slot in range(len(fleet)):
            car = fleet[slot]
            if not car.active or bodies[world, slot].kind == 0:
                continue
            stop = stops[slot]
            waited = 0.0
            for k in range(firsts[slot], firsts[slot + 1]):
                own = entries[k]
                link = links[paths[world, slot, entries[k].index]]
                to_hold = link.hold - own.at
                speed = max(car.speed, 0.0)
                if own.index < car.claimed and to_hold < speed * speed / (2 * FIRM) + 0.2 * speed:
                    continue
                pace = max(speed, car.desired)
                room = own.room or car.waited > GIVE_UP
                near = to_hold < pace * pace / (2 * car.braking) + pace * (STOP_LAG + 0.3) + 3
                if near and room and _may_enter(entries, k, heads, fleet, paths[world], links, conflicts):
                    car.claimed = max(car.claimed, own.index + 1)
                    continue
                car.claimed = min(car.claimed, own.index)
                outside = not room and entry - own.at > speed * speed / (2 * FIRM)
                to_stop = (min(link.hold, entry) if outside else link.hold) - own.at - HOLD_GAP
                waited = car.waited if speed < 0.5 else 0.0
                if speed < 0.5 and to_stop < 3 and stop > link.clear - own.at:
                    waited += seconds
                    if outside and own.index and car.script < 0 and waited > REPLAN and waited % 1 < seconds:
                        car.links = own.index
                stop = min(stop, to_stop)
                break
            car.waited, car.free = waited, min(car.assured, stop)
            lag = car.braking * STOP_LAG
            car.limit = min(car.limit, math.sqrt(lag * lag + 2 * car.braking * max(stop, 0.0)) - lag)
            car.clearance = min(car.clearance, stop)
            stuck = (car.speed < HALTED and car.limit > 2) or abs(car.lateral) > ASTRAY
            car.stuck = car.stuck + seconds if stuck and slot else 0.0
            if car.stuck > WRECKED:
                car.finished = 1
                car.stuck = 0.0
        for k in range(count):
            heads[paths[world, entries[k].slot, entries[k].index]] = -1


@inner
def _signal_stop(
    fleet: np.ndarray,
    slot: int,
    nose: float,
    path: np.ndarray,
    links: np.ndarray,
    lines: np.ndarray,
    lights: np.ndarray,
    signs_count: bool,
) -> float:
    """How far the car may go before a signal stops it. Also notes what it has just run."""
    car = fleet[slot]
    car.ran = 0
    for i in range(car.links):
        link = links[path[i]]
        for k in range(link.line_first, link.line_end):
            line = lines[k]
            distance = line.s - nose
            crossed = -car.moved < distance <= 0
            if line.sign >= 0:
                if signs_count and 0 < distance < SIGN_ZONE and abs(car.speed) < HALTED:
                    car.halted_at = line.sign
                stops = signs_count and car.halted_at != line.sign
                if crossed:
                    car.ran = STOP_SIGN * stops
                    car.halted_at = -1
            else:
                red = lights[line.stop_line] == 0
                yellow = lights[line.stop_line] == 1
                stops = red or (yellow and (car.stopping_for == k or car.speed**2 < 2 * FIRM * (distance - 0.3)))
                if yellow and stops:
                    car.stopping_for = k
                elif car.stopping_for == k:
                    car.stopping_for = -1
                if crossed and red:
                    car.ran = RED_LIGHT
            if stops and distance > 0:
                return distance - LINE_GAP
        nose -= link.length
    return np.inf


@inner
def _may_enter(
    entries: np.ndarray,
    k: int,
    heads: np.ndarray,
    fleet: np.ndarray,
    paths: np.ndarray,
    links: np.ndarray,
    conflicts: np.ndarray,
) -> bool:
    own = entries[k]
    car = fleet[own.slot]
    link = links[paths[own.slot, own.index]]
    pace = max(min(car.desired, math.sqrt(SIDEWAYS * link.radius)), 1.0)
    delay = max(pace - car.speed, 0.0) ** 2 / (2 * min(car.acceleration, 2.0) * pace)
    seniority = car.waited if car.waited > PATIENCE else 0.0
    for c in range(link.conflict_first, link.conflict_end):
        conflict = conflicts[c]
        theirs = links[conflict.other]
        following = heads[conflict.other]
        while following >= 0 and own.at < conflict.own_end:
            entry = entries[following]
            other = fleet[entry.slot]
            following = entry.next
            if entry.slot == own.slot or entry.at > conflict.other_end:
                continue
            lingers = entry.slot == 0 and theirs.hold - entry.at > 2 + SOON * other.speed
            if entry.index < other.claimed and not lingers:
                if car.waited < GIVE_UP or other.speed > 0.1:
                    return False
            elif entry.eager and own.index >= car.claimed:
                their_seniority = other.waited if other.waited > PATIENCE else 0.0
                if (their_seniority, theirs.rank) > (seniority, link.rank):
                    needed = (conflict.own_end - own.at) / pace + delay + car.headway
                    if (theirs.hold - entry.at) / max(other.speed, 2.0) < needed:
                        return False
    return True
