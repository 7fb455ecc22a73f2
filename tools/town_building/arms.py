"""Roads with any cross-section, as the arms of junctions, and the signals that stand by them."""

from __future__ import annotations

import dataclasses

from scenariogeneration import xodr

from town_building.builder import END, START, RoadEnd, TownBuilder
from town_building.geometry import Piece, Pose, advance, reversed_pose, shifted, total_length
from town_building.profiles import Profile

SPEED_SIGN_DISTANCE = 15.0  # after a junction, m
STOP_LINE_DISTANCE = 1.0  # before one


@dataclasses.dataclass
class Arm(RoadEnd):
    """The end of a road that has a profile. Its driving lanes count from 0, the innermost."""

    profile: Profile

    def arriving_id(self, lane: int) -> int:
        return self.arriving_lane * self.profile.lane_number(lane)

    def departing_id(self, lane: int) -> int:
        return -self.arriving_id(lane)

    def arrival(self, lane: int) -> Pose:
        """Where the left edge of an arriving lane ends."""
        return shifted(self.inwards, self.profile.left_edge(lane))

    def departure(self, lane: int) -> Pose:
        """Where the left edge of a departing lane starts."""
        return shifted(self.outwards, self.profile.left_edge(lane))


def add_road(town: TownBuilder, start: Pose, pieces: list[Piece], profile: Profile) -> tuple[Arm, Arm]:
    """A road with a speed sign where each direction enters it. Returns its start and its end."""
    road = town.road(start, pieces, profile.section())
    length = total_length(pieces)
    two_way = not profile.one_way
    first = Arm(road, START, reversed_pose(start), length, profile.width, two_way, True, profile)
    last = Arm(road, END, advance(start, pieces), length, profile.width, True, two_way, profile)
    for arm in (first, last):
        if arm.arrives:
            add_speed_sign(town, arm, length - SPEED_SIGN_DISTANCE, profile.limit)
    return first, last


def add_speed_sign(town: TownBuilder, arm: Arm, distance: float, limit: int) -> None:
    """`limit` is in km/h."""
    _add_signal(town, arm, distance, Type="274", subtype=str(limit), name=f"Speed_{limit}", value=limit, unit="km/h")


def add_stop_sign(town: TownBuilder, arm: Arm) -> None:
    _add_signal(town, arm, STOP_LINE_DISTANCE, Type="206", name="Sign_Stop")


def add_light(town: TownBuilder, arm: Arm, junction: xodr.Junction) -> None:
    """A light with a phase of its own, as in CARLA's towns."""
    signal = _add_signal(
        town, arm, STOP_LINE_DISTANCE, Type="1000001", name="Signal_3Light_Post01", dynamic=xodr.Dynamic.yes
    )
    town.controllers.append((junction.id, next(town.ids), [signal]))


def _add_signal(town: TownBuilder, arm: Arm, distance: float, **attributes: object) -> int:
    """A signal for the arriving lanes, this far before their end. Returns its id."""
    signal_id = next(town.ids)
    at_end = arm.contact == END
    profile = arm.profile
    signal = xodr.Signal(
        s=arm.length - distance if at_end else distance,
        t=arm.arriving_lane * (profile.half_width - profile.sidewalk + 0.5),
        country="OpenDRIVE",
        id=str(signal_id),
        zOffset=0,
        orientation=xodr.Orientation.positive if at_end else xodr.Orientation.negative,
        **attributes,
    )
    arm.road.add_signal(signal.add_validity(*sorted((arm.arriving_id(0), arm.arriving_id(profile.lanes - 1)))))
    return signal_id
