"""The towns that each have one kind of road."""

from __future__ import annotations

import itertools
import math
import random

from scenariogeneration import xodr

from town_building.builder import MARK_WIDTH, SIDEWALK_WIDTH, RoadEnd, TownBuilder
from town_building.geometry import Piece, advance, fillet


def grid() -> TownBuilder:
    """Four streets by three, with lights at every junction and a bend at each corner."""
    town = TownBuilder("Grid")
    setback = 11.0
    corner_setback = 18.0
    columns = {0: 3.5, 120: 3.0, 230: 4.0, 360: 3.75}  # x: lane width
    rows = {0: 4.0, 130: 3.5, 250: 3.25}  # y: lane width
    nodes: dict[tuple[int, int], list[RoadEnd]] = {node: [] for node in itertools.product(columns, rows)}
    corners = set(itertools.product((0, 360), (0, 250)))
    streets = []
    for y, width in rows.items():
        for x0, x1 in itertools.pairwise(columns):
            streets.append(((x0, y), (x1, y), 0.0, width))
    for x, width in columns.items():
        for y0, y1 in itertools.pairwise(rows):
            streets.append(((x, y0), (x, y1), math.pi / 2, width))
    for first, last, heading, width in streets:
        gaps = [corner_setback if node in corners else setback for node in (first, last)]
        start = advance((*first, heading), [(gaps[0], 0.0)])
        street = town.street(start, [(math.dist(first, last) - sum(gaps), 0.0)], width)
        nodes[first].append(street[0])
        nodes[last].append(street[1])
    for node, ends in nodes.items():
        if node in corners:
            _corner(town, *ends)
        else:
            town.junction(ends, lights=True)
    return town


def village() -> TownBuilder:
    """Five crooked streets by four. Junctions are tight or wide, with lights, stop signs or neither."""
    town = TownBuilder("Village", 1001)
    rng = random.Random(3)
    cells = list(itertools.product(range(5), range(4)))
    positions = {(i, j): (95 * i + rng.uniform(-13, 13), 85 * j + rng.uniform(-13, 13)) for i, j in cells}
    setbacks = {cell: rng.choice((8.0, 8.0, 9.0, 10.0, 12.0, 16.0)) for cell in cells}
    setbacks |= dict.fromkeys(itertools.product((0, 4), (0, 3)), 16.0)  # two cars could not pass in a tighter corner
    nodes: dict[tuple[int, int], list[RoadEnd]] = {cell: [] for cell in cells}
    neighbours = [pair for pair in itertools.combinations(cells, 2) if math.dist(*pair) == 1]
    for first, last in neighbours:
        x0, y0 = positions[first]
        x1, y1 = positions[last]
        start = advance((x0, y0, math.atan2(y1 - y0, x1 - x0)), [(setbacks[first], 0.0)])
        length = math.dist(positions[first], positions[last]) - setbacks[first] - setbacks[last]
        s_bend = []
        if rng.random() < 0.3:
            radius = rng.uniform(20, 35)
            side = rng.choice((-1, 1))
            s_bend = [(0.3 * radius, side / radius), (0.6 * radius, -side / radius), (0.3 * radius, side / radius)]
        straight = ((length - advance((0, 0, 0), s_bend)[0]) / 2, 0.0)
        street = town.street(start, [straight, *s_bend, straight], rng.choice((3.25, 3.5, 4.0)))
        nodes[first].append(street[0])
        nodes[last].append(street[1])
    kinds = itertools.cycle(("lights", "signs", "lights", "lights", "", "lights", "signs"))
    for ends in nodes.values():
        if len(ends) == 2:
            _corner(town, *ends)
        else:
            kind = next(kinds)
            town.junction(ends, lights=kind == "lights", signs=kind == "signs")
    return town


def _corner(town: TownBuilder, a: RoadEnd, b: RoadEnd) -> None:
    """An ordinary two-way road that bends from one street into another, easing between their widths."""
    pieces = fillet(a.inwards, b.outwards)
    first, last = town.street(a.inwards, pieces, a.width)
    section = first.road.lanes.lanesections[0]
    change = b.width - a.width
    for lane in (section.leftlanes[0], section.rightlanes[0]):
        lane.widths[0].c = 3 * change / first.length**2
        lane.widths[0].d = -2 * change / first.length**3
    town.join(a, first)
    town.join(last, b)


def ring() -> TownBuilder:
    """A ring road of two lanes a side: two long straights, four curves and an S-bend."""
    town = TownBuilder("Ring")
    quarter = math.pi / 2

    def arc(radius: float, angle: float) -> Piece:
        return radius * abs(angle), math.copysign(1 / radius, angle)

    s_bend = [arc(90, 0.5), arc(90, -1.0), arc(90, 0.5)]
    s_bend_length = advance((0, 0, 0), s_bend)[0]
    sides = [
        [(500.0, 0.0), arc(120, quarter)],
        [(100.0, 0.0), arc(45, quarter)],
        [(300.0, 0.0), *s_bend, (500 + 120 - 45 + 60 - 80 - 300 - s_bend_length, 0.0), arc(80, quarter)],
        [(120 + 100 + 45 - 80 - 60.0, 0.0), arc(60, quarter)],
    ]
    pose = (0.0, 0.0, 0.0)
    roads = []
    for pieces in sides:
        roads.append(town.street(pose, pieces, 3.5, lanes=2))
        pose = advance(pose, pieces)
    for (_, end), (start, _) in zip(roads, roads[1:] + roads[:1], strict=True):
        town.join(end, start)
    return town


def roundabout() -> TownBuilder:
    """A one-lane roundabout whose four arms join in two loops, so that no road is a dead end."""
    town = TownBuilder("Roundabout")
    radius = 18.0
    mouth = math.radians(36)  # half of the angle that each arm's junction takes up
    arm_start = 33.0
    arm_length = 97.0
    loop_radius = 40.0
    arcs = []
    arms: list[RoadEnd] = []
    for i in range(4):
        angle = i * math.pi / 2 + mouth
        start = (radius * math.cos(angle), radius * math.sin(angle), angle + math.pi / 2)
        arcs.append(town.street(start, [(radius * (math.pi / 2 - 2 * mouth), 1 / radius)], 4.0, one_way=True))
    for i, width in ((0, 3.5), (2, 3.0)):
        bend = (loop_radius * math.pi / 2, 1 / loop_radius)
        side = (arm_start + arm_length - loop_radius, 0.0)
        reach = (arm_length, 0.0)
        start = advance((0.0, 0.0, i * math.pi / 2), [(arm_start, 0.0)])
        arms += town.street(start, [reach, bend, side, bend, side, bend, reach], width)
    for i, arm in enumerate(arms):
        assert math.isclose(math.hypot(*arm.inwards[:2]), arm_start), arm.inwards
        town.junction([arcs[i - 1][1], arm, arcs[i][0]])
    return town


def lot() -> TownBuilder:
    """A car park: an aisle 10 m wide between two strips 6 m deep."""
    town = TownBuilder("Lot")
    section = xodr.LaneSection(0, xodr.Lane(xodr.LaneType.none))
    for add_lane in (section.add_right_lane, section.add_left_lane):
        add_lane(xodr.Lane(a=5.0))
        add_lane(
            xodr.Lane(xodr.LaneType.parking, a=6.0).add_roadmark(xodr.RoadMark(xodr.RoadMarkType.solid, MARK_WIDTH))
        )
        add_lane(xodr.Lane(xodr.LaneType.sidewalk, a=SIDEWALK_WIDTH))
    town.road((-24.0, 0.0, 0.0), [(48.0, 0.0)], section)
    return town
