"""Sites on highways and their ramps. A ramp may share a lane with the highway, or have one of its own beside it."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

from carla_rl.roads.leaderboard.smooth import MIN_SQUEEZE
from carla_rl.scenarios.generator.junction_sites import (
    Meeting,
    Move,
    change_onto,
    flow_points,
    moves_of,
    pieces_through,
    spot_before,
)
from carla_rl.scenarios.generator.recipes import Recipe
from carla_rl.scenarios.generator.road_sites import MAX_STREET_LIMIT
from carla_rl.scenarios.generator.roads import SIDES, STEP, Beside, Piece, Place, Roads
from carla_rl.scenarios.generator.site import Layout, Site, Spot, point_of
from carla_rl.scenarios.types.in_lane import TOP_TRAFFIC_SPEED

MAX_RAMP_ANGLE = math.radians(75)
MAX_THROUGH_ANGLE = math.radians(20)
MIN_HIGHWAY = 35.0  # before and after a ramp's junction, m
MIN_RAMP_SEPARATION = 3.0  # from the highway's outer lane, at the junction's edge, m
CUT_IN_SECONDS = 4.5  # of a car from a ramp, after the junction and at the traffic's speed
EMERGENCY_ROAD = 120.0  # behind the trigger, m
MAX_TRACKS = 30  # that are looked at along a highway


def _is_through(roads: Roads, move: Move) -> bool:
    """Whether it follows a highway."""
    is_long = min(roads.tracks[move.entry].length, roads.tracks[move.exit].length) >= MIN_HIGHWAY
    if not (is_long and move.signal is None and abs(roads.tracks[move.way].turn) < MAX_THROUGH_ANGLE):
        return False
    return roads.has(*roads.end_of(move.entry), "left", Beside.LANE)


def _is_ramp(roads: Roads, move: Move, place: Place, beside: Place) -> bool:
    """Whether it is a one-way road at that place, to the right of the highway's place `beside` it."""
    if move.signal is not None or abs(roads.tracks[move.way].turn) > MAX_RAMP_ANGLE:
        return False
    if roads.has(*place, "left", Beside.LANE | Beside.ONCOMING):
        return False
    return roads.waypoint(*beside).pose.offset_of(roads.waypoint(*place).pose) > MIN_RAMP_SEPARATION


def _left_of(roads: Roads, track: int, u: float) -> int:
    """The track there, or -1."""
    neighbour = roads.neighbour(track, u, "left")
    return neighbour.track if neighbour else -1


def _on_ramps(roads: Roads) -> Iterator[tuple[Move, Move, list[Move]]]:
    """Each with the highway's outer lane, and all of the highway's."""
    for moves in moves_of(roads.town):
        through = [move for move in moves if _is_through(roads, move)]
        for outer in through:
            end = roads.end_of(outer.entry)
            if roads.has(*end, "right", Beside.LANE):
                continue
            for ramp in moves:
                joins = ramp.entry != outer.entry and outer.exit in (ramp.exit, _left_of(roads, ramp.exit, 1.0))
                if joins and _is_ramp(roads, ramp, roads.end_of(ramp.entry), end):
                    yield ramp, outer, through


def _find_merges(roads: Roads, recipe: Recipe) -> Iterator[Spot]:
    for ramp, outer, _ in _on_ramps(roads):
        if ramp.exit == outer.exit or roads.change(ramp.exit, STEP, "left", MIN_SQUEEZE):
            yield from spot_before(roads, recipe, Meeting(ramp, outer))


def _lay_out_merge(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    ramp, outer = spot.details
    length = roads.tracks[outer.exit].length
    if ramp.exit == outer.exit:
        sink = min(rng.uniform(30, 120), length - STEP)
        pieces = pieces_through(roads, ramp, Place(spot.track, u), sink)
    else:
        pieces = pieces_through(roads, ramp, Place(spot.track, u), rng.uniform(0, 25))
        own_lane, (_, joined, _) = change_onto(roads, Place(ramp.exit, pieces[-1].end), outer.exit)
        sink = min(joined + roads.change_length(outer.exit, joined) + rng.uniform(15, 80), length - STEP)
        pieces += [own_lane, Piece(outer.exit, joined, sink)]
    parameters = flow_points(roads, outer, rng.uniform(40, 100), sink)
    if recipe.flow:
        parameters |= recipe.flow.draw(rng, roads.limit(outer.exit, sink))
    return Layout(pieces, parameters)


def _find_cut_ins(roads: Roads, recipe: Recipe) -> Iterator[Spot]:
    for ramp, _, through in _on_ramps(roads):
        for ego in through:
            is_beside = ego.exit == _left_of(roads, ramp.exit, 1.0) and roads.change(ramp.exit, 3 * STEP, "left")
            if is_beside and roads.tracks[ramp.entry].length >= MIN_HIGHWAY:
                yield from spot_before(roads, recipe, Meeting(ego, ramp))


def _lay_out_cut_in(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    """The other car has less far to go than the ego."""
    ego, ramp = spot.details
    approach = roads.tracks[ego.entry].length - u
    start = roads.waypoint(ramp.entry, max(roads.tracks[ramp.entry].length - approach * rng.uniform(0.3, 0.6), STEP))
    beyond = 10 + CUT_IN_SECONDS * min(roads.limit(ego.entry, u), TOP_TRAFFIC_SPEED)
    pieces = pieces_through(roads, ego, Place(spot.track, u), min(beyond, roads.tracks[ego.exit].length))
    return Layout(pieces, {"other_actor_location": point_of(start)})


def _find_exits(roads: Roads, recipe: Recipe) -> Iterator[Spot]:
    """The ego starts to the left of the highway's outer lane."""
    least, most = recipe.approach
    for moves in moves_of(roads.town):
        for outer in moves:
            if not _is_through(roads, outer) or roads.has(outer.exit, 0.0, "right", Beside.LANE):
                continue
            inner = roads.neighbour(outer.entry, roads.tracks[outer.entry].length - 1, "left")
            if inner is None or min(inner.u, roads.tracks[outer.entry].length) < least + 2 * STEP:
                continue
            for ramp in moves:
                before = _left_of(roads, ramp.entry, roads.tracks[ramp.entry].length - 1)
                leaves = ramp.exit != outer.exit and outer.entry in (ramp.entry, before)
                if leaves and _is_ramp(roads, ramp, Place(ramp.exit, 0.0), Place(outer.exit, 0.0)):
                    first = max(inner.u - min(most, roads.tracks[outer.entry].length - STEP), STEP)
                    yield Spot(inner.track, first, inner.u - least, Meeting(ramp, outer))


def _lay_out_exit(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    ramp, outer = spot.details
    approach = spot.last + recipe.approach[0] - u
    changes = 1 if ramp.entry == outer.entry else 2
    wait = max(approach - changes * rng.uniform(60, 85), 0.0)
    (_, _, change_u), (_, joined, _) = change_onto(roads, Place(spot.track, u + wait), outer.entry)
    settled = min(joined + roads.change_length(outer.entry, joined), roads.tracks[outer.entry].length)
    pieces = [Piece(spot.track, u, change_u), Piece(outer.entry, joined, settled)]
    parameters = flow_points(roads, outer, approach + rng.uniform(0, 30), rng.uniform(15, 40))
    if recipe.flow:
        parameters |= recipe.flow.draw(rng, roads.limit(spot.track, u))
    return Layout([*pieces, *pieces_through(roads, ramp, Place(outer.entry, settled))], parameters)


def _along_highway(roads: Roads, track: int, forwards: bool) -> Iterator[int]:
    """The tracks after or before this one, for as long as there is a lane to move to and nothing to stop for."""
    for _ in range(MAX_TRACKS):
        options = roads.tracks[track].successors if forwards else roads.tracks[track].predecessors
        if not options:
            return
        track = min(options, key=lambda option: abs(roads.tracks[option].turn))
        each = roads.tracks[track]
        if each.signal is not None and each.junction >= 0:
            return
        if abs(each.turn) > MAX_THROUGH_ANGLE or (each.junction < 0 and not _has_two_lanes(roads, track)):
            return
        yield track


def _has_two_lanes(roads: Roads, track: int) -> bool:
    length = roads.tracks[track].length
    return all(any(roads.has(track, u, side, Beside.LANE) for side in SIDES) for u in (0.0, length / 2, length))


def _highway_length(recipe: Recipe, limit: float) -> float:
    """The ego starts at rest, so it does not get to the highest limits."""
    return max(recipe.seconds * min(limit, TOP_TRAFFIC_SPEED), recipe.extent + sum(map(max, recipe.lengths.values())))


def _find_highways(roads: Roads, recipe: Recipe) -> Iterator[Spot]:
    for number, track in enumerate(roads.tracks):
        if track.junction >= 0 or track.length < MIN_HIGHWAY or not _has_two_lanes(roads, number):
            continue
        limit = roads.limit(number, track.length / 2)
        if limit > MAX_STREET_LIMIT:
            behind, ahead = (
                sum(roads.tracks[each].length for each in _along_highway(roads, number, forwards))
                for forwards in (False, True)
            )
            first = max(EMERGENCY_ROAD - behind, STEP)
            last = track.length - max(_highway_length(recipe, limit) + MIN_HIGHWAY - ahead, STEP)
            if first <= last:
                yield Spot(number, first, last, limit)


def _lay_out_highway(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    left = _highway_length(recipe, spot.details)
    pieces = []
    for track in (spot.track, *_along_highway(roads, spot.track, forwards=True)):
        pieces.append(Piece(track, u, min(u + left, roads.tracks[track].length)))
        left -= roads.tracks[track].length - u
        u = 0.0
        if left <= 0:
            break
    return Layout(pieces, {})


SITES = {
    "merge": Site("a ramp onto a road with two lanes or more", _find_merges, _lay_out_merge),
    "beside_ramp": Site("a ramp onto a road with two lanes or more", _find_cut_ins, _lay_out_cut_in),
    "highway_exit": Site("a ramp off a long road with two lanes or more", _find_exits, _lay_out_exit),
    "highway": Site(
        "about 500 m of road with two lanes in one direction, a limit above 60 km/h and no lights",
        _find_highways,
        _lay_out_highway,
    ),
}
