"""Builds the shipped towns and compiles them: `python tools/make_towns.py` rewrites envs/towns.

Coordinates here are OpenDRIVE's: right-handed, with headings in radians and traffic on the right.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
import xml.etree.ElementTree as ET

from scenariogeneration import xodr

from carla_rl.roads import catalog

Pose = tuple[float, float, float]  # x, y, heading
Piece = tuple[float, float]  # length, curvature
SIDEWALK_WIDTH = 2.5
MARK_WIDTH = 0.15
START = xodr.ContactPoint.start
END = xodr.ContactPoint.end


def advance(pose: Pose, pieces: list[Piece]) -> Pose:
    """The pose at the end of these pieces."""
    x, y, heading = pose
    for length, curvature in pieces:
        chord = 2 * math.sin(length * curvature / 2) / curvature if curvature else length
        middle = heading + length * curvature / 2
        x = x + chord * math.cos(middle)
        y = y + chord * math.sin(middle)
        heading = heading + length * curvature
    return x, y, heading


def total_length(pieces: list[Piece]) -> float:
    return sum(length for length, _ in pieces)


def reversed_pose(pose: Pose) -> Pose:
    x, y, heading = pose
    return x, y, heading + math.pi


def turn_between(start: Pose, end: Pose) -> float:
    return math.remainder(end[2] - start[2], math.tau)


def fillet(start: Pose, end: Pose) -> list[Piece]:
    """The widest arc that joins two poses, with the straight that is left over."""
    dx = end[0] - start[0]
    dy = end[1] - start[1]
    turn = turn_between(start, end)
    if abs(turn) < 1e-6:
        return [(math.hypot(dx, dy), 0.0)]
    before = (dx * math.sin(end[2]) - dy * math.cos(end[2])) / math.sin(turn)
    after = (dy * math.cos(start[2]) - dx * math.sin(start[2])) / math.sin(turn)
    tangent = min(before, after)
    assert tangent > 0, (start, end)
    radius = tangent / math.tan(turn / 2)
    pieces = [(before - tangent, 0.0), (radius * turn, 1 / radius), (after - tangent, 0.0)]
    return [(length, curvature) for length, curvature in pieces if length > 1e-6]


@dataclasses.dataclass
class RoadEnd:
    """One end of a road, as the junction or road next to it sees it."""

    road: xodr.Road
    contact: xodr.ContactPoint
    inwards: Pose  # of the centre line, facing away from the road
    length: float
    width: float
    arrives: bool  # whether traffic leaves the road here
    departs: bool

    @property
    def outwards(self) -> Pose:
        return reversed_pose(self.inwards)

    @property
    def arriving_lane(self) -> int:
        return -1 if self.contact == END else 1

    def link(self, kind: xodr.ElementType, other: int, contact: xodr.ContactPoint | None = None) -> None:
        if self.contact == END:
            self.road.add_successor(kind, other, contact)
        else:
            self.road.add_predecessor(kind, other, contact)


class TownBuilder:
    """Collects roads, junctions and signals, and writes them as OpenDRIVE."""

    def __init__(self, name: str, first_id: int = 1) -> None:
        """Towns with signals need different `first_id`s: scenariogeneration renumbers any signal id seen before."""
        self.name = name
        self.opendrive = xodr.OpenDrive(name, revMinor="4", geo_reference="+lat_0=0 +lon_0=0")
        self.ids = itertools.count(first_id)
        self.controllers: list[tuple[int, int, list[int]]] = []  # junction, controller, signals

    def road(self, start: Pose, pieces: list[Piece], section: xodr.LaneSection, junction: int = -1) -> xodr.Road:
        plan = xodr.PlanView()
        for i, (length, curvature) in enumerate(pieces):
            shape = xodr.Arc(curvature, length=length) if curvature else xodr.Line(length)
            plan.add_fixed_geometry(shape, *advance(start, pieces[:i]))
        road = xodr.Road(next(self.ids), plan, xodr.Lanes().add_lanesection(section), road_type=junction)
        road.add_elevation(0, 0, 0, 0, 0)
        self.opendrive.add_road(road)
        return road

    def street(
        self, start: Pose, pieces: list[Piece], width: float, lanes: int = 1, one_way: bool = False
    ) -> tuple[RoadEnd, RoadEnd]:
        """A marked road with this many lanes each way. Returns its start and its end."""
        solid = xodr.RoadMarkType.solid
        broken = xodr.RoadMarkType.broken
        centre = xodr.Lane(xodr.LaneType.none)
        if one_way:
            centre.add_roadmark(xodr.RoadMark(solid, MARK_WIDTH))
        else:
            kind = broken if lanes == 1 else xodr.RoadMarkType.solid_solid
            centre.add_roadmark(xodr.RoadMark(kind, MARK_WIDTH, color=xodr.RoadMarkColor.yellow))
        section = xodr.LaneSection(0, centre)
        sides = [section.add_right_lane] if one_way else [section.add_right_lane, section.add_left_lane]
        for add_lane in sides:
            for i in range(lanes):
                add_lane(
                    xodr.Lane(a=width).add_roadmark(xodr.RoadMark(solid if i == lanes - 1 else broken, MARK_WIDTH))
                )
            add_lane(xodr.Lane(xodr.LaneType.sidewalk if lanes == 1 else xodr.LaneType.shoulder, a=SIDEWALK_WIDTH))
        road = self.road(start, pieces, section)
        length = total_length(pieces)
        return (
            RoadEnd(road, START, reversed_pose(start), length, width, arrives=not one_way, departs=True),
            RoadEnd(road, END, advance(start, pieces), length, width, arrives=True, departs=not one_way),
        )

    @staticmethod
    def join(end: RoadEnd, start: RoadEnd) -> None:
        """Continues one road into the next, lane by lane."""
        assert math.dist(end.inwards[:2], start.inwards[:2]) < 1e-6
        for this, other in ((end, start), (start, end)):
            this.link(xodr.ElementType.road, other.road.id, other.contact)
            section = this.road.lanes.lanesections[0]
            for lane in section.leftlanes + section.rightlanes:
                other_id = -lane.lane_id if this.contact == other.contact else lane.lane_id
                lane.add_link("successor" if this.contact == END else "predecessor", other_id)

    def junction(self, ends: list[RoadEnd], lights: bool = False, signs: bool = False) -> None:
        """Connects every arriving lane to every departing lane of another road."""
        junction = xodr.Junction("junction", next(self.ids))
        for end in ends:
            end.link(xodr.ElementType.junction, junction.id)
        for source in (end for end in ends if end.arrives):
            targets = [end for end in ends if end.departs and end is not source]
            targets.sort(key=lambda target: turn_between(source.inwards, target.outwards))
            for target in targets:
                self._connect(junction, source, target, is_outermost=target is targets[0])
            if lights or signs:
                self._signal(junction, source, lights)
        self.opendrive.add_junction(junction)

    def _connect(self, junction: xodr.Junction, source: RoadEnd, target: RoadEnd, is_outermost: bool) -> None:
        pieces = fillet(source.inwards, target.outwards)
        length = total_length(pieces)
        change = target.width - source.width
        lane = xodr.Lane(a=source.width, c=3 * change / length**2, d=-2 * change / length**3)
        lane.add_link("predecessor", source.arriving_lane).add_link("successor", -target.arriving_lane)
        section = xodr.LaneSection(0, xodr.Lane(xodr.LaneType.none)).add_right_lane(lane)
        if is_outermost:
            lane.add_roadmark(xodr.RoadMark(xodr.RoadMarkType.solid, MARK_WIDTH))
            section.add_right_lane(xodr.Lane(xodr.LaneType.sidewalk, a=SIDEWALK_WIDTH))
        road = self.road(source.inwards, pieces, section, junction.id)
        road.add_predecessor(xodr.ElementType.road, source.road.id, source.contact)
        road.add_successor(xodr.ElementType.road, target.road.id, target.contact)
        junction.add_connection(xodr.Connection(source.road.id, road.id, START).add_lanelink(source.arriving_lane, -1))

    def _signal(self, junction: xodr.Junction, end: RoadEnd, is_light: bool) -> None:
        """For one approach: a light of its own phase, as in CARLA's towns, or a stop sign."""
        signal = next(self.ids)
        at_end = end.contact == END
        light = xodr.Signal(
            s=end.length - 1 if at_end else 1,
            t=end.arriving_lane * (end.width + 1),
            country="OpenDRIVE",
            Type="1000001" if is_light else "206",
            id=str(signal),
            name="Signal_3Light_Post01" if is_light else "Sign_Stop",
            dynamic=xodr.Dynamic.yes if is_light else xodr.Dynamic.no,
            zOffset=0,
            orientation=xodr.Orientation.positive if at_end else xodr.Orientation.negative,
        )
        end.road.add_signal(light.add_validity(end.arriving_lane, end.arriving_lane))
        if is_light:
            self.controllers.append((junction.id, next(self.ids), [signal]))

    def text(self) -> str:
        root = self.opendrive.get_element()
        del root.find("header").attrib["date"]  # so that the same town gives the same bytes
        for junction_id, controller_id, signals in self.controllers:  # scenariogeneration has no controllers
            controller = ET.Element("controller", id=str(controller_id), name=f"phase{controller_id}", sequence="0")
            for signal in signals:
                ET.SubElement(controller, "control", signalId=str(signal), type="")
            root.insert(list(root).index(root.find("junction")), controller)
            junction = root.find(f"junction[@id='{junction_id}']")
            sequence = len(junction.findall("controller"))
            ET.SubElement(junction, "controller", id=str(controller_id), type="0", sequence=str(sequence))
        ET.indent(root, " ")
        return f'<?xml version="1.0" encoding="UTF-8"?>\n{ET.tostring(root, encoding="unicode")}\n'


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
        ends = town.street(start, [(math.dist(first, last) - sum(gaps), 0.0)], width)
        nodes[first].append(ends[0])
        nodes[last].append(ends[1])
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
        ends = town.street(start, [straight, *s_bend, straight], rng.choice((3.25, 3.5, 4.0)))
        nodes[first].append(ends[0])
        nodes[last].append(ends[1])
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
    arms = []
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


TOWNS = (grid, village, ring, roundabout, lot)

if __name__ == "__main__":
    for build in TOWNS:
        town = build()
        path = catalog.shipped_folder() / f"{town.name}.xodr"
        path.write_text(town.text())
        catalog.compile_to(path.with_suffix(".npz"), path.read_text(), str(path))
        print(f"wrote {path} and its compiled form")
