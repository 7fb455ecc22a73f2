"""Cross-sections: the lanes that lie side by side on a road, and their markings."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from scenariogeneration import xodr

from town_building.builder import MARK_WIDTH

DRIVING = xodr.LaneType.driving
BIKING = xodr.LaneType.biking
PARKING = xodr.LaneType.parking
SHOULDER = xodr.LaneType.shoulder
SIDEWALK = xodr.LaneType.sidewalk
MEDIAN = xodr.LaneType.median
SOLID = xodr.RoadMarkType.solid
BROKEN = xodr.RoadMarkType.broken
GUTTER_WIDTH = 0.5  # between the kerb and a lane that is not for parking, m


class Strip(NamedTuple):
    """One lane of a cross-section."""

    type: xodr.LaneType
    width: float


@dataclasses.dataclass(frozen=True)
class Profile:
    """One side of a road; a two-way road has its mirror image on the other. Widths are in metres, and 0 for none."""

    limit: int  # km/h
    width: float  # of each driving lane
    lanes: int = 1
    median: float = 0.0
    bike: float = 0.0
    parking: float = 0.0
    shoulder: float = GUTTER_WIDTH
    sidewalk: float = 2.0
    one_way: bool = False

    @property
    def strips(self) -> list[Strip]:
        """From the centre line outwards."""
        strips = [
            Strip(MEDIAN, self.median),
            *[Strip(DRIVING, self.width)] * self.lanes,
            Strip(BIKING, self.bike),
            Strip(PARKING, self.parking) if self.parking else Strip(SHOULDER, self.shoulder),
            Strip(SIDEWALK, self.sidewalk),
        ]
        return [strip for strip in strips if strip.width]

    @property
    def half_width(self) -> float:
        return sum(strip.width for strip in self.strips)

    @property
    def verge(self) -> float:
        """The paved width beyond the driving lanes."""
        return self.bike + (self.parking or self.shoulder)

    def left_edge(self, lane: int) -> float:
        """The distance from the centre line to a driving lane. Here and below, the innermost is lane 0."""
        return self.median + lane * self.width

    def lane_number(self, lane: int) -> int:
        """The OpenDRIVE id of a driving lane, without its sign. The bike lane follows the last."""
        return lane + (2 if self.median else 1)

    def section(self) -> xodr.LaneSection:
        centre = xodr.Lane(xodr.LaneType.none)
        if self.one_way:
            centre.add_roadmark(mark(SOLID))
        elif not self.median:
            centre.add_roadmark(mark(BROKEN if self.lanes == 1 else xodr.RoadMarkType.solid_solid, is_yellow=True))
        section = xodr.LaneSection(0, centre)
        sides = [section.add_right_lane] if self.one_way else [section.add_right_lane, section.add_left_lane]
        for add_lane in sides:
            for number, strip in enumerate(self.strips, 1):
                lane = xodr.Lane(strip.type, a=strip.width)
                if strip.type == DRIVING:
                    lane.add_roadmark(mark(SOLID if number == self.lane_number(self.lanes - 1) else BROKEN))
                elif strip.type in (MEDIAN, BIKING):
                    lane.add_roadmark(mark(SOLID, is_yellow=strip.type == MEDIAN))
                add_lane(lane)
        return section


def mark(kind: xodr.RoadMarkType, is_yellow: bool = False) -> xodr.RoadMark:
    """As in CARLA's towns, `laneChange` allows crossing only a broken white line."""
    rule = xodr.LaneChange.both if kind == BROKEN and not is_yellow else xodr.LaneChange.none
    colour = xodr.RoadMarkColor.yellow if is_yellow else xodr.RoadMarkColor.white
    return xodr.RoadMark(kind, MARK_WIDTH, laneChange=rule, color=colour)
