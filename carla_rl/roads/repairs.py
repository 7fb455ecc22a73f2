"""Rewrites the parts of a valid OpenDRIVE map that CARLA's reader would get wrong or crash on."""

from __future__ import annotations

import collections
import itertools
import re
import xml.etree.ElementTree as ET
from collections.abc import Iterator

from carla_rl.roads.map_warnings import ORIGINAL_ID, MapWarnings, name_of

MAX_COORDINATE = 20_000.0  # CARLA keeps positions as 32-bit floats, which beyond this are coarser than 2 mm
MIN_CURVATURE = 1e-6  # per metre; 32-bit floats blur wider arcs
MIN_CURVATURE_CHANGE = 1e-9  # of a spiral

_DANGLING = "Removed references to what is not in the file"

_SMALL_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_SIGNAL_ID = re.compile(r"[ -~]{1,31}")  # what fits in a server's message about a light
_SPEED_OBJECT = re.compile(r"[Ss]peed_(?!(STATIC_)?[0-9])")  # CARLA reads a number after this prefix, or throws

# The path and name of every attribute that refers to a road or a junction.
_REFERENCES = {
    "road": [
        ("road/link/*[@elementType='road']", "elementId"),
        ("junction/connection", "incomingRoad"),
        ("junction/connection", "connectingRoad"),
    ],
    "junction": [
        ("road/link/*[@elementType='junction']", "elementId"),
        ("road", "junction"),
    ],
    "signal": [
        ("road/signals/signalReference", "id"),
        ("controller/control", "signalId"),
    ],
}

_LANE_IDS = [
    ("road/lanes/laneSection/left/lane", "id"),
    ("road/lanes/laneSection/left/lane/link/*", "id"),
    ("junction/connection/laneLink", "from"),
    ("junction/connection/laneLink", "to"),
    ("road/signals/*/validity", "fromLane"),
    ("road/signals/*/validity", "toLane"),
]


def repair(root: ET.Element, warnings: MapWarnings) -> tuple[float, float]:
    """Changes the map in place, with a warning for each change. Returns the x and y taken off every position."""
    _drop_direct_connections(root, warnings)
    _renumber_roads(root, warnings)
    _renumber_junctions(root, warnings)
    _leave_missing_junctions(root, warnings)
    _link_roads_to_junctions(root, warnings)
    _sort_lane_sections(root, warnings)
    _drop_repeated_lanes(root, warnings)
    _renumber_left_hand_lanes(root, warnings)
    _drop_dangling_references(root, warnings)
    _renumber_signals(root, warnings)
    _rename_speed_objects(root, warnings)
    for road in root.findall("road"):
        for shape in road.iterfind("planView/geometry/*"):
            _repair_curve(shape, road, warnings)
        for side in road.iterfind("lanes/laneSection/*"):
            _fill_lane_ids(side, road, warnings)
    return _move_near_origin(root, warnings)


def _drop_direct_connections(root: ET.Element, warnings: MapWarnings) -> None:
    for junction in root.findall("junction"):
        for connection in junction.findall("connection"):
            if connection.get("connectingRoad") is None:
                junction.remove(connection)
                warnings.add("Removed direct connections, which CARLA cannot read", name_of(junction))


def _free_ids(taken: set[str]) -> Iterator[str]:
    return (number for number in map(str, itertools.count(1)) if number not in taken)


def _replace_ids(root: ET.Element, kind: str, elements: list[ET.Element], new_ids: Iterator[str]) -> None:
    """Gives these elements new ids, and the references to them too."""
    replacements = {}
    for element in elements:
        _replace_id(element, next(new_ids))
        replacements[element.attrib[ORIGINAL_ID]] = element.attrib["id"]
    for path, key in _REFERENCES[kind] if replacements else ():
        for element in root.iterfind(path):
            if element.get(key) in replacements:
                element.set(key, replacements[element.attrib[key]])


def _replace_id(element: ET.Element, new_id: str) -> None:
    element.set(ORIGINAL_ID, element.get("id", ""))
    element.set("id", new_id)


def _mentioned_ids(root: ET.Element, *kinds: str) -> set[str]:
    """Also those that are only referred to: a dangling link must not come to mean a renumbered element."""
    places = [place for kind in kinds for place in [(kind, "id"), *_REFERENCES[kind]]]
    return {element.get(key, "") for path, key in places for element in root.iterfind(path)}


def _renumber_roads(root: ET.Element, warnings: MapWarnings) -> None:
    """OpenDRIVE allows any text as an id, and CARLA reads all but small numbers as the same one."""
    roads = [road for road in root.findall("road") if not _SMALL_NUMBER.fullmatch(road.get("id", ""))]
    for road in roads:
        warnings.add("Renumbered ids that are not small numbers", name_of(road))
    if roads:
        _replace_ids(root, "road", roads, _free_ids(_mentioned_ids(root, "road", "junction")))


def _renumber_junctions(root: ET.Element, warnings: MapWarnings) -> None:
    """CARLA takes a link to a junction for one to the road with the same id, if there is such a road."""
    road_ids = {road.get("id") for road in root.findall("road")}
    junctions = []
    for junction in root.findall("junction"):
        if junction.get("id") in road_ids:
            warnings.add("Renumbered junctions whose id is also a road's, which CARLA confuses", name_of(junction))
        elif not _SMALL_NUMBER.fullmatch(junction.get("id", "")):
            warnings.add("Renumbered ids that are not small numbers", name_of(junction))
        else:
            continue
        junctions.append(junction)
    if junctions:
        _replace_ids(root, "junction", junctions, _free_ids(_mentioned_ids(root, "road", "junction")))


def _leave_missing_junctions(root: ET.Element, warnings: MapWarnings) -> None:
    """Every junction in the file has a small number by now, so a road that names another id is in none of them."""
    for road in root.findall("road"):
        junction = road.get("junction", "").strip()
        if junction not in ("", "-1") and not _SMALL_NUMBER.fullmatch(junction):
            road.set("junction", "-1")
            warnings.add(_DANGLING, f"junction {junction}")


def _link_roads_to_junctions(root: ET.Element, warnings: MapWarnings) -> None:
    """Where a connecting road names an end of a road that has no link there, that end leads to the junction."""
    roads = {road.get("id"): road for road in root.findall("road")}
    junction_ids = {junction.get("id") for junction in root.findall("junction")}
    for connecting in roads.values():
        if connecting.get("junction") not in junction_ids:
            continue
        for link in connecting.findall("link/*[@elementType='road']"):
            road = roads.get(link.get("elementId"))
            tag = {"start": "predecessor", "end": "successor"}.get(link.get("contactPoint", ""))
            if road is None or tag is None or road.get("junction") in junction_ids:
                continue
            if road.find(f"link/{tag}") is None:
                if road.find("link") is None:
                    road.insert(0, ET.Element("link"))
                attributes = {"elementType": "junction", "elementId": connecting.attrib["junction"]}
                ET.SubElement(road.findall("link")[0], tag, attributes)
                warnings.add("Added missing links to junctions", name_of(road))


def _sort_lane_sections(root: ET.Element, warnings: MapWarnings) -> None:
    for road in root.findall("road"):
        for lanes in road.findall("lanes"):
            sections = lanes.findall("laneSection")
            in_order = sorted(sections, key=lambda section: float(section.attrib["s"]))
            if in_order != sections:
                lanes[:] = [child for child in lanes if child.tag != "laneSection"] + in_order
                warnings.add("Sorted lane sections that were out of order", name_of(road))


def _drop_repeated_lanes(root: ET.Element, warnings: MapWarnings) -> None:
    for road in root.findall("road"):
        for side in road.iterfind("lanes/laneSection/*"):
            seen = set()
            for lane in side.findall("lane"):
                if lane.get("id") in seen:
                    side.remove(lane)
                    warnings.add(
                        "Removed lanes that repeat the id of another", f"{name_of(road)} lane {lane.get('id')}"
                    )
                seen.add(lane.get("id"))


def _renumber_left_hand_lanes(root: ET.Element, warnings: MapWarnings) -> None:
    """SUMO writes left-hand traffic as lanes on the left with the ids of lanes on the right. CARLA goes by the ids."""
    if root.find("road/lanes/laneSection/right/lane") is not None:
        return
    if not all(int(lane.attrib["id"]) < 0 for lane in root.iterfind("road/lanes/laneSection/left/lane")):
        return
    for path, key in _LANE_IDS:
        for element in root.iterfind(f"{path}[@{key}]"):
            element.set(key, element.attrib[key].removeprefix("-"))
    for road in root.findall("road"):
        road.set("rule", "LHT")
        warnings.add("Read lanes on the left with negative ids as left-hand traffic", name_of(road))


def _drop_dangling_references(root: ET.Element, warnings: MapWarnings) -> None:
    """CARLA's reader follows these without checking them."""
    signals = {signal.get("id") for signal in root.iterfind("road/signals/signal")}
    controllers = {controller.get("id") for controller in root.findall("controller")}
    for parents, tag, key, kind, known in (
        ("road/signals", "signalReference", "id", "signal", signals),
        ("controller", "control", "signalId", "signal", signals),
        ("junction", "controller", "id", "controller", controllers),
    ):
        for parent in root.iterfind(parents):
            for element in parent.findall(tag):
                if element.get(key) not in known:
                    parent.remove(element)
                    warnings.add(_DANGLING, f"{kind} {element.get(key)}")


def _renumber_signals(root: ET.Element, warnings: MapWarnings) -> None:
    """References to a repeated id stay with the first signal that has it. Its controllers control them all."""
    signals = root.findall("road/signals/signal")
    new_ids = _free_ids({element.get("id", "") for element in [*signals, *root.iterfind("road/objects/object")]})
    controllers_of = collections.defaultdict(list)
    for controller in root.findall("controller"):
        for signal_id in {control.get("signalId") for control in controller.findall("control")}:
            controllers_of[signal_id].append(controller)
    seen = set()
    unfit = []
    for signal in signals:
        signal_id = signal.get("id", "")
        if signal_id in seen:
            warnings.add("Renumbered signals that share an id", name_of(signal))
            _replace_id(signal, next(new_ids))
            for controller in controllers_of.get(signal_id, ()):
                ET.SubElement(controller, "control", signalId=signal.attrib["id"])
        elif not _SIGNAL_ID.fullmatch(signal_id):
            warnings.add("Renumbered signals whose id is not 1 to 31 ASCII characters", name_of(signal))
            unfit.append(signal)
        seen.add(signal_id)
    _replace_ids(root, "signal", unfit, new_ids)


def _rename_speed_objects(root: ET.Element, warnings: MapWarnings) -> None:
    for element in root.iterfind("road/objects/object"):
        name = element.get("name", "")
        if _SPEED_OBJECT.match(name):
            element.set("name", name.replace("_", " ", 1))
            warnings.add("Renamed objects that CARLA would take for speed signs without a number", name_of(element))


def _repair_curve(shape: ET.Element, road: ET.Element, warnings: MapWarnings) -> None:
    """CARLA turns a spiral of constant curvature, and an arc of none, into NaN."""
    if shape.tag == "spiral":
        change = float(shape.attrib["curvStart"]) - float(shape.attrib["curvEnd"])
        if abs(change) < MIN_CURVATURE_CHANGE:
            shape.tag = "arc"
            shape.attrib = {"curvature": shape.attrib["curvStart"]}
            warnings.add("Rewrote spirals of constant curvature as arcs, for CARLA's reader", name_of(road))
    if shape.tag == "arc" and abs(float(shape.attrib["curvature"])) < MIN_CURVATURE:
        shape.tag = "line"
        shape.attrib = {}
        warnings.add("Rewrote arcs without curvature as lines, for CARLA's reader", name_of(road))


def _fill_lane_ids(side: ET.Element, road: ET.Element, warnings: MapWarnings) -> None:
    """CARLA's reader fails on a lane if the id before it is missing."""
    direction = {"left": 1, "right": -1}.get(side.tag)
    if direction is None:
        return
    numbers = {abs(int(lane.attrib["id"])) for lane in side.findall("lane")}
    for missing in sorted(set(range(1, max(numbers, default=0))) - numbers):
        lane = ET.SubElement(side, "lane", id=str(direction * missing), type="none")
        ET.SubElement(lane, "width", dict.fromkeys(("sOffset", "a", "b", "c", "d"), "0"))
        warnings.add("Filled gaps in the numbering of lanes with lanes of no width", name_of(road))


def _move_near_origin(root: ET.Element, warnings: MapWarnings) -> tuple[float, float]:
    """Centres a map with large coordinates, by whole kilometres. Returns the x and y that were subtracted."""
    geometries = root.findall("road/planView/geometry")
    origin = []
    for axis in "xy":
        values = [float(geometry.attrib[axis]) for geometry in geometries]
        is_far = max(map(abs, values)) > MAX_COORDINATE
        shift = round((min(values) + max(values)) / 2, -3) if is_far else 0.0
        if shift:
            for geometry, value in zip(geometries, values, strict=True):
                geometry.set(axis, repr(value - shift))
            warnings.add("On a server the map lies nearer the origin, for precision", f"{axis} less {shift:,.0f} m")
        origin.append(shift)
    return origin[0], origin[1]
