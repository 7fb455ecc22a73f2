"""Sites at junctions."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.leaderboard.smooth import MIN_SQUEEZE
from carla_rl.roads.town import LaneType, Signal, Town
from carla_rl.scenarios.generator.recipes import Recipe
from carla_rl.scenarios.generator.road_sites import MAX_STREET_LIMIT
from carla_rl.scenarios.generator.roads import SIDES, STEP, Beside, Piece, Place, Roads, roads_of
from carla_rl.scenarios.generator.site import Layout, Site, Spot, point_of
from carla_rl.scenarios.junctions import Arm, arm_of
from carla_rl.scenarios.waypoints import CannotPlace, Waypoint

MAX_STRAIGHT = math.radians(30)
TURNS = (math.radians(50), math.radians(130))
MIN_APPROACH_SHARE = 0.6  # of a recipe's least approach, where the road is short
TAPER = 40.0  # in which a turning lane opens, m
POCKET_APPROACH = 50.0  # the least, where the ego must change to a turning lane, m
MAX_STEPS_TO_CHANGE = 40
MIN_EXIT = 15.0  # of road beyond the junction, m
MIN_FLOW_ROAD = 25.0  # before the junction, m
MIN_RURAL_ROAD = 70.0
FLOW_SECONDS = 3.0  # for which a flow's car is in sight before the junction
MAX_JOINED_SPEED = 1.4  # of a flow that the ego joins, as a share of its limit
STRAIGHT_WEIGHT = 4.0  # most emergency vehicles cross an ego that goes straight on


class Move(NamedTuple):
    """A way through a junction, with the tracks before and after it."""

    entry: int
    way: int
    exit: int
    heading: float  # at the entry
    direction: str  # left, right, straight, or "" for what is none of them
    signal: Signal | None


class Meeting(NamedTuple):
    ego: Move
    other: Move | None = None  # of what the scenario sends


Rule = Callable[[Roads, Move, list[Move]], Iterable[Move | None]]
"""Given the ego's move and all of its junction's, yields something for each way in which it suits."""


@per_town
def moves_of(town: Town) -> list[list[Move]]:
    """By junction."""
    roads = roads_of(town)
    return [[_move(roads, way) for way in ways] for ways in roads.ways_by_junction.values()]


def _move(roads: Roads, way: int) -> Move:
    track = roads.tracks[way]
    direction = "straight" if abs(track.turn) < MAX_STRAIGHT else ""
    if TURNS[0] < abs(track.turn) < TURNS[1]:
        direction = "right" if track.turn > 0 else "left"
    entry = track.predecessors[0]
    return Move(entry, way, track.successors[0], roads.tracks[entry].heading, direction, track.signal)


def spot_before(roads: Roads, recipe: Recipe, meeting: Meeting, weight: float = 1.0) -> Iterator[Spot]:
    """That of a trigger on the ego's entry, or on the lane from which it opens, if the roads are long enough."""
    track, end = roads.end_of(meeting.ego.entry)
    least, most = recipe.approach
    if roads.opens(track) and end < most + TAPER:
        neighbours = (roads.neighbour(track, end - 1, side) for side in SIDES)
        track, end = next((each for each in neighbours if each and not roads.opens(each.track)), (track, 0.0))
        least = max(least, POCKET_APPROACH)
        most = max(most, least + 20)
    if end - STEP >= MIN_APPROACH_SHARE * least and roads.tracks[meeting.ego.exit].length >= MIN_EXIT:
        yield Spot(track, max(end - most, STEP), max(end - least, STEP), meeting, weight)


def pieces_through(roads: Roads, move: Move, start: Place, beyond: float = 0.0) -> list[Piece]:
    """From a place on its entry or beside it, to `beyond` metres along its exit."""
    *before, entry = change_onto(roads, start, move.entry)
    end = roads.tracks[move.entry].length
    return [*before, entry._replace(end=end), roads.whole(move.way), Piece(move.exit, 0.0, beyond)]


def change_onto(roads: Roads, start: Place, track: int) -> list[Piece]:
    """As soon as it can be done, unless the place is on that track already. The last piece is empty."""
    if start.track == track:
        return [Piece(*start, start.u)]
    for steps in range(1, MAX_STEPS_TO_CHANGE):
        u = start.u + steps * STEP
        for side in SIDES:
            if (other := roads.change(start.track, u, side, MIN_SQUEEZE)) and other.track == track:
                return [Piece(*start, u), Piece(*other, other.u)]
    raise CannotPlace("there is no room to change lanes")


def _from(roads: Roads, ego: Move, moves: list[Move], arm: Arm, direction: str = "straight") -> list[Move]:
    """Those with enough road for a flow."""
    return [
        move
        for move in moves
        if move.direction == direction
        and arm_of(move.heading, ego.heading) == arm
        and roads.tracks[move.entry].length >= MIN_FLOW_ROAD
    ]


def _count_arms(roads: Roads, ego: Move, moves: list[Move]) -> int:
    entries = {arm_of(move.heading, ego.heading) for move in moves}
    return len(entries | {arm_of(roads.tracks[move.way].heading + math.pi, ego.heading) for move in moves})


def _limit_after(roads: Roads, move: Move) -> float:
    return roads.limit(move.exit, min(2 * MIN_EXIT, roads.tracks[move.exit].length))


def _is_rural(roads: Roads, move: Move) -> bool:
    """Whether it follows a fast road that has the right of way."""
    is_long = min(roads.tracks[move.entry].length, roads.tracks[move.exit].length) >= MIN_RURAL_ROAD
    return is_long and move.signal is None and roads.limit(*roads.end_of(move.entry)) > MAX_STREET_LIMIT


def _any_move(roads: Roads, ego: Move, moves: list[Move]) -> Iterator[None]:
    yield None


def _street_corner(roads: Roads, ego: Move, moves: list[Move]) -> Iterator[None]:
    end = roads.end_of(ego.entry)
    is_street = roads.has(*end, "right", Beside.KERB) and roads.limit(*end) < MAX_STREET_LIMIT
    has_sidewalk = roads.waypoint(end[0], max(end[1] - 1, 0.0)).has_sidewalk("right")
    if is_street and has_sidewalk and any(move.direction in ("left", "right") for move in moves):
        yield None


def _three_arms(roads: Roads, ego: Move, moves: list[Move]) -> Iterator[None]:
    if _count_arms(roads, ego, moves) == 3:
        yield None


def _across_oncoming(roads: Roads, ego: Move, moves: list[Move]) -> list[Move]:
    return _from(roads, ego, moves, "opposite")[:1]


def _with_oncoming(roads: Roads, ego: Move, moves: list[Move]) -> list[Move]:
    return [move for move in _from(roads, ego, moves, "opposite", "right") if move.exit == ego.exit][:1]


def _with_cross_traffic(roads: Roads, ego: Move, moves: list[Move]) -> list[Move]:
    return [move for move in _from(roads, ego, moves, "left") if move.exit == ego.exit][:1]


def _crossed(roads: Roads, ego: Move, moves: list[Move]) -> Iterator[Move]:
    arms: dict[str, tuple[Arm, ...]] = {"straight": ("left", "right"), "left": ("left", "right", "opposite")}
    for arm in arms.get(ego.direction, ("left",)):
        yield from _from(roads, ego, moves, arm)[:1]


def _off_rural_road(roads: Roads, ego: Move, moves: list[Move]) -> list[Move]:
    return [move for move in _from(roads, ego, moves, "opposite") if _is_rural(roads, move)][:1]


def _onto_rural_road(roads: Roads, ego: Move, moves: list[Move]) -> list[Move]:
    if not any(_is_rural(roads, move) for move in _from(roads, ego, moves, "right")):
        return []
    return [move for move in _from(roads, ego, moves, "left") if _is_rural(roads, move)][:1]


def _bike_lane_beside(roads: Roads, track: int) -> Waypoint | None:
    """Where one ends beside the end of a track."""
    if not roads.has_bike_lanes:
        return None
    for lane in roads.waypoint(*roads.end_of(track)).across("right"):
        if lane.waypoint.lane_type == LaneType.DRIVING:
            break
        if lane.waypoint.lane_type == LaneType.BIKING and not lane.is_oncoming:
            return lane.waypoint
    return None


def _across_bike_lane(roads: Roads, ego: Move, moves: list[Move]) -> list[Move]:
    beside = _from(roads, ego, moves, "ego" if ego.direction == "right" else "opposite")
    return [move for move in beside if _bike_lane_beside(roads, move.entry)][:1]


def _find(
    roads: Roads, recipe: Recipe, *, rule: Rule, directions: tuple[str, ...], signals: tuple[Signal | None, ...]
) -> Iterator[Spot]:
    for moves in moves_of(roads.town):
        for ego in moves:
            if ego.direction in directions and ego.signal in signals:
                for other in rule(roads, ego, moves):
                    weight = STRAIGHT_WEIGHT if other and ego.direction == "straight" else 1.0
                    yield from spot_before(roads, recipe, Meeting(ego, other), weight)


def _lay_out(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    ego, other = spot.details
    parameters: dict[str, Any] = {}
    if recipe.flow:
        top_speed = roads.tracks[other.entry].length / FLOW_SECONDS
        if other.exit == ego.exit:
            top_speed = min(top_speed, MAX_JOINED_SPEED * _limit_after(roads, ego))
        parameters = recipe.flow.draw(rng, top_speed)
    return Layout(pieces_through(roads, ego, Place(spot.track, u)), parameters)


def _lay_out_crossing(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    ego, other = spot.details
    return Layout(pieces_through(roads, ego, Place(spot.track, u)), {"direction": arm_of(other.heading, ego.heading)})


def flow_points(roads: Roads, move: Move, before: float, after: float) -> dict[str, Any]:
    """The ends of a flow through a junction, at those distances from it or as far as its roads go."""
    start = roads.waypoint(move.entry, max(roads.tracks[move.entry].length - before, STEP))
    end = roads.waypoint(move.exit, min(after, roads.tracks[move.exit].length - STEP))
    return {"start_actor_flow": point_of(start), "end_actor_flow": point_of(end)}


def _lay_out_turn_off(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    layout = _lay_out(roads, recipe, spot, u, rng)
    layout.parameters.update(flow_points(roads, spot.details.other, rng.uniform(100, 125), rng.uniform(70, 115)))
    return layout


def _lay_out_turn_onto(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    """It ends where the near flow begins. The ego may turn into a lane of its own, which soon closes."""
    ego, other = spot.details
    pieces, parameters = _lay_out(roads, recipe, spot, u, rng)
    if roads.closes(ego.exit) and (through := roads.neighbour(ego.exit, STEP, "right")):
        pieces += change_onto(roads, Place(ego.exit, 0.0), through.track)
    before = min(rng.uniform(90, 115), roads.tracks[pieces[-1].track].length - STEP)
    pieces[-1] = pieces[-1]._replace(end=max(before, pieces[-1].end))
    return Layout(pieces, parameters | flow_points(roads, other, before, rng.uniform(100, 125)))


def _lay_out_bicycles(roads: Roads, recipe: Recipe, spot: Spot, u: float, rng: random.Random) -> Layout:
    other = spot.details.other
    edge = _bike_lane_beside(roads, other.entry)
    assert edge is not None
    layout = _lay_out(roads, recipe, spot, u, rng)
    layout.parameters["start_actor_flow"] = point_of(edge.behind(rng.uniform(35, 70), before_junction=True))
    return layout


_TURN = ("left", "right")
_ANY_WAY = (*_TURN, "straight")
_LIGHT = (Signal.LIGHT,)
_NO_LIGHT = (None, Signal.STOP_SIGN)


def _site(
    needs: str,
    directions: tuple[str, ...],
    signals: tuple[Signal | None, ...] = (*_LIGHT, *_NO_LIGHT),
    rule: Rule = _any_move,
    lay_out: Callable[..., Layout] = _lay_out,
) -> Site:
    return Site(needs, functools.partial(_find, rule=rule, directions=directions, signals=signals), lay_out)


def _with_and_without_lights(
    name: str, needs: str, directions: tuple[str, ...], rule: Rule, lay_out: Callable[..., Layout] = _lay_out
) -> dict[str, Site]:
    return {
        f"signalized_{name}": _site(f"a junction with lights and {needs}", directions, _LIGHT, rule, lay_out),
        f"unsignalized_{name}": _site(f"a junction with no lights and {needs}", directions, _NO_LIGHT, rule, lay_out),
    }


_RURAL = "a road with a limit above 60 km/h, at a junction with no lights"

SITES = {
    "junction": _site(
        "a junction of streets with a pavement and a limit of up to 60 km/h", _ANY_WAY, rule=_street_corner
    ),
    "turn": _site("a turn at a junction", _TURN),
    "signalized": _site("a junction with lights", _ANY_WAY, _LIGHT),
    "signalized_turn": _site("a turn at a junction with lights", _TURN, _LIGHT),
    "unsignalized_turn": _site("a turn at a junction with no light or stop sign", _TURN, (None,)),
    "stop_sign_turn": _site("a turn at a stop sign", _TURN, (Signal.STOP_SIGN,)),
    "t_junction": _site("a junction of three roads", _TURN, rule=_three_arms),
    **_with_and_without_lights("left", "a left turn across oncoming traffic", ("left",), _across_oncoming),
    **_with_and_without_lights(
        "left_into_flow", "a left turn into the lane that oncoming traffic turns into", ("left",), _with_oncoming
    ),
    **_with_and_without_lights("right", "a right turn into traffic from the left", ("right",), _with_cross_traffic),
    **_with_and_without_lights("crossing", "a road that goes straight across", _ANY_WAY, _crossed, _lay_out_crossing),
    "turn_off": _site(f"a left turn off {_RURAL}", ("left",), _NO_LIGHT, _off_rural_road, _lay_out_turn_off),
    "turn_onto": _site(f"a left turn onto {_RURAL}", ("left",), _NO_LIGHT, _onto_rural_road, _lay_out_turn_onto),
    "bike_lane": _site("a turn across a bike lane", _TURN, rule=_across_bike_lane, lay_out=_lay_out_bicycles),
}
