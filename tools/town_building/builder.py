"""Roads, simple junctions and signals, written as OpenDRIVE."""

from __future__ import annotations

import dataclasses
import itertools
import math
import xml.etree.ElementTree as ET

from scenariogeneration import xodr

from town_building.geometry import Piece, Pose, advance, fillet, reversed_pose, total_length, turn_between

SIDEWALK_WIDTH = 2.5
MARK_WIDTH = 0.15
START = xodr.ContactPoint.start
END = xodr.ContactPoint.end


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
