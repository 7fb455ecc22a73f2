"""A divided highway's interchanges: pairs of junctions in which ramps leave and join the rightmost lane."""

from __future__ import annotations

import dataclasses
import math

from town_building.geometry import Bend, Pose, advance, ahead, reversed_pose, shifted
from town_building.junctions import Way, add_junction
from town_building.plan import Plan
from town_building.profiles import Profile

OFF_RAMP = Profile(50, 3.5, shoulder=1.0, sidewalk=0.0, one_way=True)
ON_RAMP = dataclasses.replace(OFF_RAMP, limit=80)
SPAN = 300.0  # of highway between an interchange's two junctions, m
TERMINAL_OFFSET = 62.0  # from the highway's centre line to the crossing where the ramps end


@dataclasses.dataclass
class Interchange:
    """A straight stretch of highway with a junction at each end. The rest joins its nodes `name`.in and .out."""

    name: str
    start: Pose
    profile: Profile
    taper: float  # the length of each junction, m
    angle: float  # between a ramp and the highway at the junction's edge, degrees
    left: str | None = None  # the node at which the ramps on that side end
    right: str | None = None

    @property
    def end(self) -> Pose:
        return ahead(self.start, SPAN + 2 * self.taper)

    def add_streets(self, plan: Plan) -> None:
        distances = {"in": 0.0, "a": self.taper, "b": self.taper + SPAN, "out": SPAN + 2 * self.taper}
        for suffix, distance in distances.items():
            plan.nodes[f"{self.name}.{suffix}"] = ahead(self.start, distance)[:2]
        plan.street(f"{self.name}.a", f"{self.name}.b", self.profile)
        for terminal, entry in ((self.right, self.start), (self.left, reversed_pose(self.end))):
            if terminal is not None:
                self._add_ramps(plan, terminal, entry)

    def _add_ramps(self, plan: Plan, terminal: str, entry: Pose) -> None:
        """The off-ramp and its mirror image, the on-ramp, of the carriageway that enters at this pose."""
        middle = ahead(entry, self.taper + SPAN / 2)
        crossing = shifted(middle, TERMINAL_OFFSET)
        plan.nodes[terminal] = crossing[:2]
        turn = math.radians(self.angle)
        radius = self.taper / math.sin(turn)
        gore = advance(
            (-self.taper - SPAN / 2, self.profile.left_edge(self.profile.lanes - 1), 0.0), [(radius * turn, 1 / radius)]
        )

        def place(along: float, right: float) -> tuple[float, float]:
            return shifted(ahead(middle, along), right)[:2]

        def bends(side: int) -> list[Bend]:
            corners = [(*ahead(gore, 35.0)[:2], 130.0), (-50.0, TERMINAL_OFFSET, 70.0)]
            return [(*place(side * along, right), bend_radius) for along, right, bend_radius in corners]

        plan.nodes[f"{terminal}.off"] = place(gore[0], gore[1])
        plan.nodes[f"{terminal}.on"] = place(-gore[0], gore[1])
        plan.street(f"{terminal}.off", terminal, OFF_RAMP, *bends(1))
        plan.street(terminal, f"{terminal}.on", ON_RAMP, *reversed(bends(-1)))

    def add_junctions(self, plan: Plan) -> None:
        self._add_junction(plan, "in", "a", leaving=self.right, joining=self.left)
        self._add_junction(plan, "out", "b", leaving=self.left, joining=self.right)

    def _add_junction(
        self, plan: Plan, outer_end: str, inner_end: str, leaving: str | None, joining: str | None
    ) -> None:
        outer = plan.loose_end(f"{self.name}.{outer_end}")
        inner = plan.loose_end(f"{self.name}.{inner_end}")
        lanes = self.profile.lanes
        arms = [outer, inner]
        ways = [
            Way(outer, inner, lanes=lanes, has_kerb=leaving is None, is_marked=True),
            Way(inner, outer, lanes=lanes, has_kerb=joining is None, is_marked=True),
        ]
        if leaving is not None:
            arms.append(plan.loose_end(f"{leaving}.off"))
            ways.append(Way(outer, arms[-1], first_in=lanes - 1, has_kerb=True))
        if joining is not None:
            arms.append(plan.loose_end(f"{joining}.on"))
            ways.append(Way(arms[-1], outer, first_out=lanes - 1, has_kerb=True))
        add_junction(plan.town, arms, ways)
