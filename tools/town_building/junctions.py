"""Junctions between roads with any cross-section: which lane leads where, and the connecting roads."""

from __future__ import annotations

import dataclasses
import math

from scenariogeneration import xodr

from town_building.arms import Arm
from town_building.builder import START, TownBuilder
from town_building.geometry import biarc, fillet, total_length, turn_between
from town_building.profiles import BIKING, BROKEN, DRIVING, SHOULDER, SIDEWALK, SOLID, mark

MAX_STRAIGHT_TURN = math.radians(35)


@dataclasses.dataclass
class Way:
    """A connecting road: `lanes` driving lanes side by side, from `first_in` of one arm to `first_out` of another."""

    source: Arm
    target: Arm
    first_in: int = 0
    first_out: int = 0
    lanes: int = 1
    has_kerb: bool = False  # whether the edge of the junction runs along it
    is_marked: bool = False  # with lines between its lanes

    @property
    def turn(self) -> float:
        """Positive to the left."""
        return turn_between(self.source.inwards, self.target.outwards)

    @property
    def is_straight(self) -> bool:
        return abs(self.turn) < MAX_STRAIGHT_TURN

    @property
    def is_outermost(self) -> bool:
        """Whether it joins the rightmost lanes of its arms."""
        ends = ((self.first_in, self.source), (self.first_out, self.target))
        return all(first + self.lanes == arm.profile.lanes for first, arm in ends)


def ways_between(arms: list[Arm]) -> list[Way]:
    """The ways of a crossing. Turns keep to their own side, and every lane leads somewhere and is led into."""
    ways = []
    for source in (arm for arm in arms if arm.arrives):
        own = [_way(source, target) for target in arms if target.departs and target is not source]
        rightmost = min(own, key=lambda way: way.turn)
        if not rightmost.is_outermost:  # straight on, where the road gains or loses a lane
            rightmost = Way(source, rightmost.target, source.profile.lanes - 1, rightmost.target.profile.lanes - 1)
            own.append(rightmost)
        rightmost.has_kerb = rightmost.turn < MAX_STRAIGHT_TURN
        ways += own
    return ways


def _way(source: Arm, target: Arm) -> Way:
    way = Way(source, target)
    if way.is_straight or source.profile.median or target.profile.median:  # a highway's end has double turns
        way.lanes = min(source.profile.lanes, target.profile.lanes)
    if way.turn <= -MAX_STRAIGHT_TURN:
        way.first_in = source.profile.lanes - way.lanes
        way.first_out = target.profile.lanes - way.lanes
    return way


def add_junction(town: TownBuilder, arms: list[Arm], ways: list[Way]) -> xodr.Junction:
    junction = xodr.Junction("junction", next(town.ids))
    for arm in arms:
        arm.link(xodr.ElementType.junction, junction.id)
    for way in ways:
        _connect(town, junction, way)
    town.opendrive.add_junction(junction)
    return junction


def _connect(town: TownBuilder, junction: xodr.Junction, way: Way) -> None:
    before = way.source.profile
    after = way.target.profile
    start = way.source.arrival(way.first_in)
    end = way.target.departure(way.first_out)
    pieces = biarc(start, end) if way.is_straight else fillet(start, end)
    length = total_length(pieces)

    def eased(kind: xodr.LaneType, first_width: float, last_width: float) -> xodr.Lane:
        change = last_width - first_width
        return xodr.Lane(kind, a=first_width, c=3 * change / length**2, d=-2 * change / length**3)

    linked = [eased(DRIVING, before.width, after.width) for _ in range(way.lanes)]
    if way.is_marked:
        for lane in linked[:-1]:
            lane.add_roadmark(mark(BROKEN))
    verges = [before.verge, after.verge]
    if way.is_straight and way.is_outermost and before.bike and after.bike:
        linked.append(eased(BIKING, before.bike, after.bike))
        verges = [before.verge - before.bike, after.verge - after.bike]
    edge = []
    if way.has_kerb:
        linked[way.lanes - 1].add_roadmark(mark(SOLID))
        edge.append(eased(SHOULDER, *verges))
        if before.sidewalk or after.sidewalk:
            edge.append(eased(SIDEWALK, before.sidewalk or after.sidewalk, after.sidewalk or before.sidewalk))

    centre = xodr.Lane(xodr.LaneType.none)
    if way.is_marked:
        centre.add_roadmark(mark(SOLID, is_yellow=True))
    section = xodr.LaneSection(0, centre)
    for lane in linked + edge:
        section.add_right_lane(lane)
    road = town.road(start, pieces, section, junction.id)
    road.add_predecessor(xodr.ElementType.road, way.source.road.id, way.source.contact)
    road.add_successor(xodr.ElementType.road, way.target.road.id, way.target.contact)
    connection = xodr.Connection(way.source.road.id, road.id, START)
    for i, lane in enumerate(linked):
        lane.add_link("predecessor", way.source.arriving_id(way.first_in + i))
        lane.add_link("successor", way.target.departing_id(way.first_out + i))
        connection.add_lanelink(way.source.arriving_id(way.first_in + i), lane.lane_id)
    junction.add_connection(connection)
