"""A town as a plan of named nodes and the streets between them. It works out how much room each junction needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection

from town_building import arms, junctions
from town_building.arms import Arm
from town_building.builder import TownBuilder
from town_building.geometry import Bend, Point, ahead, bearing, rounded
from town_building.profiles import Profile

CORNER_RADIUS = 2.5  # the least, behind the sidewalk, m
RURAL_CORNER_RADIUS = 8.0  # where neither road has one
MAX_CORNER_ANGLE = math.radians(145)


@dataclasses.dataclass
class _Street:
    first: str
    last: str
    profile: Profile
    bends: list[Bend]


class Plan:
    """A node where streets meet becomes a crossing. One with a single street is a loose end, for the caller to join."""

    def __init__(self, town: TownBuilder, nodes: dict[str, Point]) -> None:
        self.town = town
        self.nodes = dict(nodes)
        self.arms: dict[str, dict[str, Arm]] = {}  # by node, and by the node that each leads to
        self._streets: list[_Street] = []

    def street(self, first: str, last: str, profile: Profile, *bends: Bend) -> None:
        self._streets.append(_Street(first, last, profile, list(bends)))

    def build_streets(self) -> None:
        """Writes the roads, and fills `arms`."""
        for street in self._streets:
            start, end = (
                ahead((*self.nodes[node], self._heading(street, node)), self._setback(street, node))
                for node in (street.first, street.last)
            )
            first, last = arms.add_road(self.town, start, rounded(start[:2], street.bends, end[:2]), street.profile)
            self.arms.setdefault(street.first, {})[street.last] = first
            self.arms.setdefault(street.last, {})[street.first] = last

    def loose_end(self, node: str) -> Arm:
        (arm,) = self.arms[node].values()
        return arm

    def crossing(self, node: str, lights: bool = False, stops: Collection[str] = ()) -> None:
        """`stops` names the nodes from which traffic meets a stop sign."""
        here = list(self.arms[node].values())
        junction = junctions.add_junction(self.town, here, junctions.ways_between(here))
        for origin in stops:
            arms.add_stop_sign(self.town, self.arms[node][origin])
        for arm in here:
            if lights and arm.arrives:
                arms.add_light(self.town, arm, junction)

    def _heading(self, street: _Street, node: str) -> float:
        """That in which a street leaves one of its nodes."""
        points = [self.nodes[street.first], *(bend[:2] for bend in street.bends), self.nodes[street.last]]
        return bearing(self.nodes[node], points[1] if node == street.first else points[-2])

    def _setback(self, street: _Street, node: str) -> float:
        """How far from a node a street must begin, to leave room for a rounded corner with each of the others."""
        own = street.profile
        setback = 0.0
        for other in self._streets:
            if other is street or node not in (other.first, other.last):
                continue
            angle = abs(math.remainder(self._heading(other, node) - self._heading(street, node), math.tau))
            if angle < MAX_CORNER_ANGLE:
                theirs = other.profile
                radius = CORNER_RADIUS if own.sidewalk or theirs.sidewalk else RURAL_CORNER_RADIUS
                radius += abs(own.verge + own.sidewalk - theirs.verge - theirs.sidewalk)
                corner = (theirs.half_width + own.half_width * math.cos(angle)) / math.sin(angle)
                setback = max(setback, corner + radius / math.tan(angle / 2))
        return setback
