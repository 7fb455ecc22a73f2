"""City: a place for every scenario of the Leaderboard.

Its streets form a crooked grid, with columns A to D from the west and rows 0 to 3 from the south. A highway runs round
the south and the east, from the node West to the node East, and rural roads round the outside.
"""

from __future__ import annotations

import math

from town_building.arms import add_speed_sign
from town_building.builder import TownBuilder
from town_building.geometry import Point, ahead
from town_building.highway import Interchange
from town_building.plan import Plan
from town_building.profiles import Profile

HIGHWAY = Profile(90, 3.5, lanes=3, median=2.0, shoulder=2.5, sidewalk=0.0)
HIGHWAY_END_DISTANCE = 90.0  # from the sign that lowers the limit to the lights at each end, m
NODES: dict[str, Point] = {
    "C0": (690, 430),
    "A1": (135, 520),
    "B1": (400, 560),
    "C1": (675, 590),
    "D1": (965, 585),
    "A2": (115, 800),
    "B2": (385, 815),
    "C2": (690, 850),
    "D2": (970, 875),
    "A3": (140, 1075),
    "B3": (415, 1100),
    "C3": (680, 1120),
    "D3": (985, 1190),
    "Farm": (440, 1400),
    "Mill": (900, 1440),
}


def city() -> TownBuilder:
    town = TownBuilder("City", 2001)
    plan = Plan(town, NODES)
    interchanges = _highway(plan)
    _avenues(plan)
    _streets(plan)
    _rural_roads(plan)
    plan.build_streets()
    for interchange in interchanges:
        interchange.add_junctions(plan)
    for node, origin in (("West", "south.in"), ("East", "east.out")):
        add_speed_sign(town, plan.arms[node][origin], HIGHWAY_END_DISTANCE, 50)
    _crossings(plan)
    return town


def _highway(plan: Plan) -> list[Interchange]:
    west = (150.0, 230.0, 0.0)
    south = Interchange("south", ahead(west, 300), HIGHWAY, taper=80, angle=12, left="Inner", right="Outer")
    corner = ahead(south.end, 350)
    corner = (*corner[:2], math.radians(86))
    east = Interchange("east", ahead(corner, 290), HIGHWAY, taper=65, angle=15, left="Gate")
    plan.nodes["West"] = west[:2]
    plan.nodes["East"] = ahead(east.end, 300)[:2]
    south.add_streets(plan)
    east.add_streets(plan)
    plan.street("West", "south.in", HIGHWAY)
    plan.street("south.out", "east.in", HIGHWAY, (*corner[:2], 280))
    plan.street("east.out", "East", HIGHWAY)
    return [south, east]


def _avenues(plan: Plan) -> None:
    with_bikes = Profile(50, 3.25, lanes=2, bike=1.25)
    plan.street("West", "A1", with_bikes)
    plan.street("A1", "A2", with_bikes, (110, 660, 500))
    plan.street("A2", "B2", Profile(50, 3.25, lanes=2, parking=2.5, sidewalk=3.0))
    plan.street("B2", "C2", Profile(50, 3.25, lanes=3, sidewalk=3.0))
    plan.street("C2", "D2", Profile(50, 3.0, lanes=2, parking=2.5, sidewalk=3.0))
    plan.street("D3", "East", Profile(50, 3.5, lanes=2), (1170, 1258, 350))


def _streets(plan: Plan) -> None:
    plan.street("A1", "B1", Profile(50, 3.25, bike=1.5))
    plan.street("B1", "C1", Profile(50, 3.0, bike=1.25, parking=2.3))
    plan.street("C1", "D1", Profile(50, 3.5, bike=1.5), (820, 610, 300))
    plan.street("D2", "Gate", Profile(50, 3.5), (1085, 885, 80), (1135, 745, 60))
    plan.street("A3", "B3", Profile(30, 3.0, parking=2.5))
    plan.street("B3", "C3", Profile(50, 3.25), (510, 1095, 90), (590, 1130, 90))
    plan.street("C3", "D3", Profile(50, 3.5, parking=2.8))
    plan.street("A2", "A3", Profile(50, 3.25, parking=2.5))
    plan.street("B1", "B2", Profile(30, 3.25, parking=2.3))
    plan.street("B2", "B3", Profile(50, 3.75, sidewalk=2.5))
    plan.street("Inner", "C0", Profile(50, 3.5))
    plan.street("C0", "C1", Profile(30, 3.25, parking=2.5))
    plan.street("C1", "C2", Profile(50, 3.5, parking=2.5, sidewalk=3.0))
    plan.street("C2", "C3", Profile(50, 3.0), (715, 985, 320))
    plan.street("D1", "D2", Profile(50, 3.25, parking=2.5), (995, 730, 400))
    plan.street("D2", "D3", Profile(50, 3.5))
    plan.street("B1", "C0", Profile(30, 3.25), (430, 400, 45))
    plan.street("C0", "D1", Profile(30, 3.0, parking=2.3), (930, 415, 110))


def _rural_roads(plan: Plan) -> None:
    wide = Profile(80, 3.5, shoulder=2.0, sidewalk=0.0)
    narrow = Profile(80, 3.25, shoulder=1.0, sidewalk=0.0)
    slow = Profile(50, 3.25, shoulder=1.0, sidewalk=0.0)
    plan.street("A3", "Farm", wide, (160, 1365, 150))
    plan.street("Farm", "Mill", wide, (680, 1440, 700))
    plan.street("Mill", "East", wide, (1170, 1450, 900), (1500, 1475, 110), (1495, 1240, 110))
    plan.street("B3", "Farm", narrow, (460, 1250, 300))
    plan.street("D3", "Mill", narrow, (925, 1320, 300))
    plan.street("Outer", "West", slow, (670, 50, 60), (420, 90, 250), (165, 30, 70))


def _crossings(plan: Plan) -> None:
    for node in ("West", "East", "A2", "B2", "C2", "D2", "C1", "D1", "D3", "Gate"):
        plan.crossing(node, lights=True)
    for node in ("A3", "B3"):
        plan.crossing(node, stops=plan.arms[node])
    plan.crossing("A1", stops=["B1"])
    plan.crossing("B1", stops=["B2", "C0"])
    plan.crossing("Farm", stops=["B3"])
    plan.crossing("Inner", stops=["Inner.off"])
    for node in ("C0", "C3", "Mill", "Outer"):
        plan.crossing(node)
