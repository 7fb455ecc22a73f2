"""Checks OpenDRIVE text, and repairs what CARLA's reader would get wrong or crash on."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import math
import re
import xml.etree.ElementTree as ET

from carla_rl.errors import CarlaRLError

MAX_BYTES = 200_000_000
MAX_LANE_METRES = 10_000_000
MAX_COORDINATE = 20_000.0  # CARLA keeps positions as 32-bit floats, which beyond this are coarser than 2 mm
MIN_CURVATURE = 1e-6  # per metre; 32-bit floats blur wider arcs
MIN_CURVATURE_CHANGE = 1e-9  # of a spiral

ORIGINAL_ID = "originalId"  # the attribute that keeps an id which had to be replaced

_SHAPE_ATTRIBUTES = {
    "line": (),
    "arc": ("curvature",),
    "spiral": ("curvStart", "curvEnd"),
    "poly3": (),
    "paramPoly3": (),
}

# For roads and junctions, the path and name of every attribute that holds such an id.
_ID_ATTRIBUTES = {
    "road": [
        ("road", "id"),
        ("road/link/*[@elementType='road']", "elementId"),
        ("junction/connection", "incomingRoad"),
        ("junction/connection", "connectingRoad"),
    ],
    "junction": [
        ("junction", "id"),
        ("road/link/*[@elementType='junction']", "elementId"),
        ("road", "junction"),
    ],
}


@dataclasses.dataclass(frozen=True)
class OpenDrive:
    """A map that has been checked and repaired."""

    root: ET.Element
    text: str  # what CARLA should be given
    origin: tuple[float, float]  # what was taken off every position in `text`, in OpenDRIVE's frame


def digest(text: str) -> str:
    """Identifies a map. Line endings and surrounding space, which servers change, do not count."""
    normalised = text.replace("\r\n", "\n").strip("\ufeff \n\0")
    return hashlib.sha256(normalised.encode()).hexdigest()[:16]


def prepare(text: str) -> OpenDrive:
    """Raises an error that names the faulty road, or returns the map in a form that CARLA reads correctly."""
    root = _parse(text)
    before = ET.tostring(root)
    for road in root.findall("road"):
        if _side_lanes(road):
            _check_road(road)
        else:
            root.remove(road)
    if root.find("road") is None:
        raise CarlaRLError("it has no road with lanes")
    _check_size(root)
    _drop_direct_connections(root)
    _renumber_ids(root)
    for geometry in root.iterfind("road/planView/geometry"):
        _repair_curve(geometry)
    origin = _move_near_origin(root)
    if ET.tostring(root) != before or not text.isascii():
        # Unreal would garble any byte beyond ASCII.
        text = '<?xml version="1.0" encoding="UTF-8"?>\n' + ET.tostring(root, encoding="us-ascii").decode()
    return OpenDrive(root, text, origin)


def _parse(text: str) -> ET.Element:
    text = text.strip("\ufeff \n\r\t\0")
    if not text:
        raise CarlaRLError("it is empty")
    try:
        root = ET.fromstring(re.sub(r"^<\?xml[^>]*\?>", "", text))  # the text is decoded, whatever it declares
    except ET.ParseError as error:
        raise CarlaRLError(f"it is not complete XML ({error})") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    if root.tag != "OpenDRIVE":
        raise CarlaRLError(f"it is XML but not OpenDRIVE: its root element is <{root.tag}>")
    return root


def _read_number(road: ET.Element, element: ET.Element, name: str, default: str | None = None) -> float:
    """An attribute of an element of `road`, which must be a finite number."""
    raw = element.get(name, default)
    try:
        value = float(raw or "")
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        found = f"lacks '{name}'" if raw is None else f'has {name}="{raw}", which is not a number'
        raise CarlaRLError(f"in road {road.get('id')}, <{element.tag}> {found}")
    return value


def _side_lanes(road: ET.Element) -> list[ET.Element]:
    """All of a road's lanes but the centre lane, which has no width."""
    return road.findall("lanes/laneSection/left/lane") + road.findall("lanes/laneSection/right/lane")


def _check_road(road: ET.Element) -> None:
    name = f"road {road.get('id')}"
    if _read_number(road, road, "length") <= 0:
        raise CarlaRLError(f"{name} has a length of {road.get('length')}")
    if road.find("planView/geometry") is None:
        raise CarlaRLError(f"{name} has lanes but no <planView> geometry")
    for geometry in road.iterfind("planView/geometry"):
        for key in ("s", "x", "y", "hdg", "length"):
            _read_number(road, geometry, key)
        shape = next((child for child in geometry if child.tag in _SHAPE_ATTRIBUTES), None)
        if shape is None:
            raise CarlaRLError(f"{name} has a <geometry> that is none of {', '.join(_SHAPE_ATTRIBUTES)}")
        for key in _SHAPE_ATTRIBUTES[shape.tag]:
            _read_number(road, shape, key)
    for section in road.iterfind("lanes/laneSection"):
        _read_number(road, section, "s")
    for lane in _side_lanes(road):
        _read_number(road, lane, "id")
        if lane.find("width") is None and lane.get("type") == "driving":
            raise CarlaRLError(f"lane {lane.get('id')} of {name} has no <width> (CARLA does not read <border>)")
    for tag in ("width", "laneOffset", "elevation", "roadMark"):
        for record in road.iter(tag):
            for key in ("s", "sOffset", "a", "b", "c", "d"):
                _read_number(road, record, key, "0")


def _check_size(root: ET.Element) -> None:
    metres = 0.0
    for road in root.findall("road"):
        lane_count = max(len(section.findall("*/lane")) for section in road.iter("laneSection"))
        metres += float(road.attrib["length"]) * lane_count
    if metres > MAX_LANE_METRES:
        raise CarlaRLError(
            f"it has {metres / 1000:,.0f} km of lanes, and the limit is {MAX_LANE_METRES // 1000:,} km; cut out a part"
        )


def _drop_direct_connections(root: ET.Element) -> None:
    """Drops direct connections, which CARLA cannot read, and checks the others.

    Lanes that meet are joined later by their geometry.
    """
    roads = {road.get("id") for road in root.findall("road")}
    for junction in root.findall("junction"):
        for connection in junction.findall("connection"):
            if connection.get("connectingRoad") is None:
                junction.remove(connection)
                continue
            for key in ("incomingRoad", "connectingRoad"):
                if connection.get(key) not in roads:
                    raise CarlaRLError(
                        f"junction {junction.get('id')} names road {connection.get(key)}, which is not in the file"
                    )


def _renumber_ids(root: ET.Element) -> None:
    """OpenDRIVE allows any text as an id, and CARLA reads all but small numbers as the same one."""
    for kind, attributes in _ID_ATTRIBUTES.items():
        ids = [element.get("id", "") for element in root.findall(kind)]
        repeated = [name for name, count in collections.Counter(ids).items() if count > 1]
        if repeated:
            raise CarlaRLError(f"{kind} {repeated[0]} appears twice")
        if all(re.fullmatch(r"0|[1-9][0-9]{0,8}", name) for name in ids):
            continue
        numbers = {name: str(number) for number, name in enumerate(ids, 1)}
        for element in root.findall(kind):
            element.set(ORIGINAL_ID, element.get("id", ""))
        for path, key in attributes:
            for element in root.iterfind(path):
                element.set(key, numbers.get(element.get(key, ""), "-1"))


def _repair_curve(geometry: ET.Element) -> None:
    """CARLA turns a spiral of constant curvature, and an arc of none, into NaN."""
    for shape in geometry:
        if shape.tag == "spiral":
            change = float(shape.attrib["curvStart"]) - float(shape.attrib["curvEnd"])
            if abs(change) < MIN_CURVATURE_CHANGE:
                shape.tag = "arc"
                shape.attrib = {"curvature": shape.attrib["curvStart"]}
        if shape.tag == "arc" and abs(float(shape.attrib["curvature"])) < MIN_CURVATURE:
            shape.tag = "line"
            shape.attrib = {}


def _move_near_origin(root: ET.Element) -> tuple[float, float]:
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
        origin.append(shift)
    return origin[0], origin[1]
