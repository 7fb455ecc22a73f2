"""The parts of a route before, between and after its scenarios, and the keypoints of the whole."""

from __future__ import annotations

import heapq
import itertools
import math
import random
from collections.abc import Iterator

import numpy as np

from carla_rl.roads.leaderboard.nearest import nearest_lanes
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.town import Town
from carla_rl.scenarios.generator.roads import SIDES, STEP, Piece, Place, Roads
from carla_rl.scenarios.generator.site import point_of
from carla_rl.scenarios.registry import Point
from carla_rl.scenarios.waypoints import Waypoint

MIN_LEAD_IN = 8.0  # to which one is cut short rather than begin before a junction, m
START_CLEARANCE = (6.0, 20.0)  # of the start, from the junctions behind and ahead, m
GOAL_CLEARANCE = 12.0  # from the junction behind, m
MAX_TRACKS = 40  # of a lead-in or a run-out
SHORT_LEAD_IN_CHANCE = 0.6
CHANGE_CHANCE = 0.35  # that a lead-in or a run-out changes lanes, where it can
CHANGE_COST = 30.0  # m
KEYPOINT_SPACING = 40.0  # the most, m
MIN_KEYPOINT_SPAN = 2.0  # m
KEYPOINT_CLEARANCE = 0.5  # in a junction, from every other lane's centre, m


def lead_in(roads: Roads, trigger: Place, metres: float, rng: random.Random) -> list[Piece] | None:
    """About that long, from a place where a car may stand."""
    behind, ahead = START_CLEARANCE
    if rng.random() < CHANGE_CHANCE and (pieces := _from_next_lane(roads, trigger, metres, rng)):
        return pieces
    if trigger.u - behind >= max(metres / 2, MIN_LEAD_IN) and rng.random() < SHORT_LEAD_IN_CHANCE:
        metres = min(metres, trigger.u - behind)
    track, end = trigger
    pieces = []
    for _ in range(MAX_TRACKS):
        each = roads.tracks[track]
        start = min(end - metres, each.length - ahead)
        if not each.predecessors:
            start = max(start, behind)
        if each.junction < 0 and behind <= start < end:
            return [Piece(track, start, end), *pieces]
        if not each.predecessors:
            break
        pieces.insert(0, Piece(track, 0.0, end))
        metres -= end
        track, end = roads.end_of(rng.choice(each.predecessors))
    return None


def _from_next_lane(roads: Roads, trigger: Place, metres: float, rng: random.Random) -> list[Piece] | None:
    change_u = trigger.u - roads.change_length(*trigger) - rng.uniform(STEP, 15)
    side, back = rng.choice([SIDES, SIDES[::-1]])
    other = roads.neighbour(trigger.track, change_u, side) if change_u > 0 else None
    if other is None or roads.change(*other, back) is None:
        return None
    start = other.u - max(metres - (trigger.u - change_u), 15)
    if start < START_CLEARANCE[0]:
        return None
    return [Piece(other.track, start, other.u), Piece(trigger.track, change_u, trigger.u)]


def drive_on(roads: Roads, place: Place, metres: float, rng: random.Random) -> list[Piece] | None:
    """At least that far, without a lane change, and clear of any junction. None if the lane ends."""
    track, start = place
    pieces: list[Piece] = []
    for _ in range(MAX_TRACKS):
        each = roads.tracks[track]
        end = max(start + metres, GOAL_CLEARANCE)
        if each.junction < 0 and end < each.length - 1:
            return [*pieces, Piece(track, start, end)]
        if not each.successors:
            break
        pieces.append(Piece(track, start, each.length))
        metres = max(metres - (each.length - start), 0.0)
        track = rng.choice(each.successors)
        start = 0.0
    return None


def run_out(roads: Roads, place: Place, metres: float, rng: random.Random) -> list[Piece] | None:
    if rng.random() < CHANGE_CHANCE:
        change_u = place.u + rng.uniform(STEP, 15)
        if other := roads.change(place.track, change_u, rng.choice(SIDES)):
            rest = drive_on(roads, other, max(metres - STEP, roads.change_length(*other) + STEP), rng)
            return rest and [Piece(*place, change_u), *rest]
    return drive_on(roads, place, metres, rng)


def reachable(roads: Roads, place: Place) -> Iterator[tuple[float, list[Piece]]]:
    """Each track by its distance, with the pieces that lead onto it. The last piece ends where a trigger may first lie.

    The place's own track may come a second time, from its start.
    """
    order = itertools.count()
    queue = [(0.0, next(order), [Piece(*place, place.u)])]
    earliest: dict[int, float] = {}
    while queue:
        distance, _, pieces = heapq.heappop(queue)
        *before, (track, start, u) = pieces
        if u >= earliest.get(track, math.inf):
            continue
        earliest[track] = u
        yield distance, pieces
        length = roads.tracks[track].length
        for successor in roads.tracks[track].successors:
            longer = [*before, Piece(track, start, length), Piece(successor, 0.0, 0.0)]
            heapq.heappush(queue, (distance + length - u, next(order), longer))
        for side in SIDES:
            if other := roads.change(track, u + 2 * STEP, side):
                room = roads.change_length(*other)
                longer = [*before, Piece(track, start, u + 2 * STEP), Piece(*other, other.u + room)]
                heapq.heappush(queue, (distance + room + CHANGE_COST, next(order), longer))


def joined(pieces: list[Piece]) -> list[Piece]:
    """With one piece for those that continue each other."""
    result = pieces[:1]
    for piece in pieces[1:]:
        if (piece.track, piece.start) == (result[-1].track, result[-1].end):
            result[-1] = result[-1]._replace(end=piece.end)
        else:
            result.append(piece)
    return result


def keypoints_of(roads: Roads, pieces: list[Piece]) -> np.ndarray:
    """On every lane, so that a planner has no choice. It changes lanes at the last keypoint before the new lane."""
    town = roads.town
    points = [point_of(roads.waypoint(pieces[0].track, pieces[0].start))]
    for piece in pieces:
        track = roads.tracks[piece.track]
        if track.junction >= 0:
            points += _keypoints_through(roads, piece.track)
            continue
        for lane, start, end in roads.spans(piece):
            count = math.ceil((end - start) / KEYPOINT_SPACING) if end - start >= MIN_KEYPOINT_SPAN else 0
            points += [point_of(Waypoint(town, lane, start + (end - start) * (i + 0.5) / count)) for i in range(count)]
        if piece.end < track.length:
            points.append(point_of(roads.waypoint(piece.track, piece.end)))
    return np.array(points)


@per_town
def _junction_keypoints(town: Town) -> dict[int, list[Point]]:
    return {}


def _keypoints_through(roads: Roads, way: int) -> list[Point]:
    """One on each of its lanes, where that has a place which is on no other way through the junction."""
    known = _junction_keypoints(roads.town)
    if way not in known:
        found = []
        for lane, _, length in roads.spans(roads.whole(way)):
            points = [point_of(Waypoint(roads.town, lane, share * length)) for share in (0.5, 0.35, 0.65, 0.2, 0.8)]
            nearest = nearest_lanes(roads.town, np.array(points), tie=KEYPOINT_CLEARANCE)
            found += [point for point, lanes in zip(points, nearest, strict=True) if len(lanes) == 1][:1]
        known[way] = found
    return known[way]
