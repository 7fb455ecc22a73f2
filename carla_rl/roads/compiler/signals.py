"""Reads a map's lights, signs and painted stops, and finds the lanes that each governs."""

from __future__ import annotations

import dataclasses
import math
import re
import xml.etree.ElementTree as ET
from typing import NamedTuple

from carla_rl.roads.compiler.locator import LaneLocator
from carla_rl.roads.compiler.network import Lane, Pose, Road, number
from carla_rl.roads.map_warnings import MapWarnings, name_of
from carla_rl.roads.town import Signal

# The types that CARLA treats as traffic lights.
MAIN_LIGHT = "1000001"
VEHICLE_LIGHTS = (MAIN_LIGHT, "1000008", "1000009", "1000010", "1000011", "1000012", "1000020")
OTHER_LIGHTS = ("1000002", "1000007", *map(str, range(1000013, 1000020)), "F", "W", "A")  # walkers, bicycles, trams

STOP_TYPE = "206"
YIELD_TYPE = "205"
SPEED_TYPE = "274"
KINDS = {
    **dict.fromkeys((*VEHICLE_LIGHTS, *OTHER_LIGHTS), Signal.LIGHT),
    STOP_TYPE: Signal.STOP_SIGN,
    YIELD_TYPE: Signal.YIELD_SIGN,
    SPEED_TYPE: Signal.SPEED_SIGN,
}
SPEED_UNITS = {"m/s": 1.0, "km/h": 1 / 3.6, "mph": 0.44704}

MAX_PAINT_OFFSET = 1.5  # from a painted word to the centre of its lane, m

_NO_TYPES = ("", "-1", "none", "roadMark")
_PAINTED_STOP = "Stencil_STOP"
_SPEED_OBJECT = re.compile(r"sp[ep]ed_?(?:limit|static)?_?([0-9]+)", re.IGNORECASE)  # Town06 has "SppedLimit40"
_SIGN_LIKE_OBJECT = re.compile(r"stop_?sign|yield|give_?way|speed_?limit", re.IGNORECASE)


class LanePlace(NamedTuple):
    lane: int
    s: float


@dataclasses.dataclass(eq=False)
class MapSignal:
    """A SIGNAL while the map is compiled."""

    id: str
    name: str  # for warnings
    type: str
    pose: Pose
    is_painted: bool = False
    limit: float = math.nan
    places: list[LanePlace] = dataclasses.field(default_factory=list)  # where it governs a driving lane

    @property
    def kind(self) -> Signal:
        return KINDS[self.type]


def read_signals(roads: list[Road], lanes: list[Lane], locator: LaneLocator, warnings: MapWarnings) -> list[MapSignal]:
    signals: dict[str, MapSignal] = {}
    for road in roads:
        for element in road.element.iterfind("signals/signal"):
            signal = _read_signal(road, element, warnings)
            if signal is not None:
                signals[signal.id] = signal
    for road in roads:
        for element in road.element.iterfind("signals/*"):  # signals, and references to them
            signal = signals.get(element.get("id", ""))
            if signal is not None and _has_place(element, warnings):
                signal.places += _governed_places(road, element, signal, warnings)
    for road in roads:
        for element in road.element.iterfind("objects/object"):
            signal = _read_object(road, element, warnings)
            if signal is not None:
                signal.places = _places_of_object(road, element, signal, lanes, locator)
                if signal.id in signals:  # objects are numbered apart from signals, and often not at all
                    signal.id = f"object {len(signals)}"
                signals[signal.id] = signal
    for signal in signals.values():
        if not signal.places:
            what = "lights" if signal.kind == Signal.LIGHT else "signs"
            warnings.add(f"Found no driving lane for these {what} to govern", signal.name)
    return list(signals.values())


def _has_place(element: ET.Element, warnings: MapWarnings) -> bool:
    if math.isnan(number(element, "s", math.nan) + number(element, "t")):
        warnings.add("Skipped signals whose s or t is not a number", name_of(element))
        return False
    return True


def _read_signal(road: Road, element: ET.Element, warnings: MapWarnings) -> MapSignal | None:
    signal_type = element.get("type", "")
    if signal_type not in KINDS:
        label = element.get("name", "") if signal_type in _NO_TYPES else ""
        warnings.add(
            "Skipped signals that are no light and no stop, yield or speed sign", label or f"type {signal_type}"
        )
        return None
    if not _has_place(element, warnings):
        return None
    pose = road.pose(number(element, "s"), number(element, "t"))
    signal = MapSignal(element.attrib["id"], name_of(element), signal_type, pose)
    if signal.kind == Signal.SPEED_SIGN:
        signal.limit = number(element, "value") * SPEED_UNITS.get(element.get("unit") or "km/h", math.nan)
        if not signal.limit > 0:
            warnings.add("Skipped speed signs without a value in km/h, mph or m/s", signal.name)
            return None
    return signal


def _governed_places(road: Road, element: ET.Element, signal: MapSignal, warnings: MapWarnings) -> list[LanePlace]:
    """The lanes that a signal or a reference to it names. If it names none, those whose traffic it faces."""
    s = number(element, "s")
    lanes = [lane for lane in road.section_at(s).lanes.values() if lane.is_driven]
    ranges = [sorted((number(each, "fromLane"), number(each, "toLane"))) for each in element.findall("validity")]
    orientation = element.get("orientation")
    if ranges:
        lanes = [lane for lane in lanes if any(low <= lane.id <= high for low, high in ranges)]
    elif signal.type in OTHER_LIGHTS:
        lanes = []
    elif orientation in ("+", "-"):
        faced = [lane for lane in lanes if lane.runs_forward == (orientation == "+")]
        if faced:
            lanes = faced
        elif lanes:  # CARLA reads an orientation the other way round, and its own converter writes it so
            warnings.add("Turned round signals that face away from the only traffic on their road", signal.name)
    return [LanePlace(lane.index, lane.lane_s(s)) for lane in lanes]


def _read_object(road: Road, element: ET.Element, warnings: MapWarnings) -> MapSignal | None:
    """CARLA's towns give painted stops and speed signs as objects, which its server knows by their names."""
    name = element.get("name", "")
    speed = _SPEED_OBJECT.match(name)
    if not speed and _PAINTED_STOP not in name:
        if _SIGN_LIKE_OBJECT.search(name):
            warnings.add("Skipped objects that look like signs, which are scenery to CARLA", name.partition(" (")[0])
        return None
    if not _has_place(element, warnings):
        return None
    pose = road.pose(number(element, "s"), number(element, "t"))
    heading = number(element, "hdg")
    if not math.isnan(heading):
        pose = pose._replace(yaw=pose.yaw - heading)
    object_id = element.get("id", "").encode("ascii", "replace")[:31].decode()
    if speed:
        return MapSignal(object_id, name_of(element), SPEED_TYPE, pose, limit=int(speed[1]) * SPEED_UNITS["km/h"])
    return MapSignal(object_id, name_of(element), STOP_TYPE, pose, is_painted=True)


def _places_of_object(
    road: Road, element: ET.Element, signal: MapSignal, lanes: list[Lane], locator: LaneLocator
) -> list[LanePlace]:
    """Paint governs the lane under it, and a sign the lanes on its side of the road.

    An object's `orientation` means one thing in Town12 and the opposite in Town15, so it is not read. An object that
    does not fit the road that lists it belongs to a road nearby.
    """
    s = number(element, "s")
    t = number(element, "t")
    section = road.section_at(s)
    borders = section.lane_borders(s)
    driven = [lane for lane in section.lanes.values() if lane.is_driven]
    nearest = min(driven, key=lambda lane: abs(sum(borders[lane.id]) / 2 - t), default=None)
    if nearest is not None and road.junction < 0:
        low, high = borders[nearest.id]
        if signal.is_painted and low <= t <= high:
            return [LanePlace(nearest.index, nearest.lane_s(s))]
        heading = number(element, "hdg")
        runs_forward = math.cos(heading) > 0 if heading else nearest.runs_forward  # 0 is also a writer's default
        faced = [lane for lane in driven if lane.runs_forward == runs_forward]
        if faced and not signal.is_painted:
            return [LanePlace(lane.index, lane.lane_s(s)) for lane in faced]

    nearby = locator.heading_like(signal.pose)
    if signal.is_painted:
        return [LanePlace(found.lane, found.s) for found in nearby if found.distance < MAX_PAINT_OFFSET]
    if not nearby:
        return []
    closest = min(nearby, key=lambda found: (lanes[found.lane].section.road.junction >= 0, found.distance))
    lane = lanes[closest.lane]
    fraction = closest.s / max(lane.distances[-1], 1e-6)
    alongside = [each for each in lane.section.lanes.values() if each.is_driven and each.id * lane.id > 0]
    return [LanePlace(each.index, fraction * each.distances[-1]) for each in alongside]
