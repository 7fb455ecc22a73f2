"""Checks OpenDRIVE text, and mends what CARLA's reader would get wrong or crash on."""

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
FAR = 20_000.0  # CARLA keeps positions as 32-bit floats, which beyond this are coarser than 2 mm

ORIGINAL_ID = "originalId"  # the attribute that keeps an id which had to be replaced

_SHAPES = {"line": (), "arc": ("curvature",), "spiral": ("curvStart", "curvEnd"), "poly3": (), "paramPoly3": ()}


@dataclasses.dataclass(frozen=True)
class OpenDrive:
    root: ET.Element
    text: str  # what CARLA should be given
    origin: tuple[float, float]  # what was taken off every position in `text`, in OpenDRIVE's frame


def digest(text: str) -> str:
    """Identifies a map. Line endings and surrounding space, which servers change, do not count."""
    return hashlib.sha256(text.replace("\r\n", "\n").strip("\ufeff \n\0").encode()).hexdigest()[:16]


def prepare(text: str) -> OpenDrive:
    """Raises an error that names the faulty road, or returns the map in a form that CARLA reads correctly."""
    root = _parse(text)
    before = ET.tostring(root)
    for road in root.findall("road"):
        if _check_road(road) == 0:
            root.remove(road)
    if root.find("road") is None:
        raise CarlaRLError("it has no road with lanes")
    _check_size(root)
    _mend_junctions(root)
    _mend_ids(root)
    for geometry in root.iterfind("road/planView/geometry"):
        _mend_curve(geometry)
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


def _number(road: ET.Element, element: ET.Element, name: str, default: str | None = None) -> float:
    raw = element.get(name, default)
    try:
        value = float(raw or "")
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        found = f"lacks '{name}'" if raw is None else f'has {name}="{raw}", which is not a number'
        raise CarlaRLError(f"in road {road.get('id')}, <{element.tag}> {found}")
    return value


def _check_road(road: ET.Element) -> int:
    """Returns how many lanes the road has."""
    name = f"road {road.get('id')}"
    lanes = road.findall("lanes/laneSection/left/lane") + road.findall("lanes/laneSection/right/lane")
    if not lanes:
        return 0
    if _number(road, road, "length") <= 0:
        raise CarlaRLError(f"{name} has a length of {road.get('length')}")
    if road.find("planView/geometry") is None:
        raise CarlaRLError(f"{name} has lanes but no <planView> geometry")
    for geometry in road.iterfind("planView/geometry"):
        for key in ("s", "x", "y", "hdg", "length"):
            _number(road, geometry, key)
        shape = next((child for child in geometry if child.tag in _SHAPES), None)
        if shape is None:
            raise CarlaRLError(f"{name} has a <geometry> that is none of {', '.join(_SHAPES)}")
        for key in _SHAPES[shape.tag]:
            _number(road, shape, key)
    for section in road.iterfind("lanes/laneSection"):
        _number(road, section, "s")
    for lane in lanes:
        _number(road, lane, "id")
        if lane.find("width") is None and lane.get("type") == "driving":
            raise CarlaRLError(f"lane {lane.get('id')} of {name} has no <width> (CARLA does not read <border>)")
    for tag in ("width", "laneOffset", "elevation", "roadMark"):
        for record in road.iter(tag):
            for key in ("s", "sOffset", "a", "b", "c", "d"):
                _number(road, record, key, "0")
    return len(lanes)


def _check_size(root: ET.Element) -> None:
    metres = sum(
        float(road.attrib["length"]) * max(len(section.findall("*/lane")) for section in road.iter("laneSection"))
        for road in root.findall("road")
    )
    if metres > MAX_LANE_METRES:
        raise CarlaRLError(
            f"it has {metres / 1000:,.0f} km of lanes, and the limit is {MAX_LANE_METRES // 1000:,} km; cut out a part"
        )


def _mend_junctions(root: ET.Element) -> None:
    """Drops direct connections, which CARLA cannot read. Lanes that meet are joined later by their geometry."""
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


def _mend_ids(root: ET.Element) -> None:
    """OpenDRIVE allows any text as an id, and CARLA reads all but small numbers as the same one."""
    references = {
        "road": [("junction/connection", "incomingRoad"), ("junction/connection", "connectingRoad")],
        "junction": [("road", "junction")],
    }
    for kind, attributes in references.items():
        ids = [element.get("id", "") for element in root.findall(kind)]
        if repeated := [name for name, count in collections.Counter(ids).items() if count > 1]:
            raise CarlaRLError(f"{kind} {repeated[0]} appears twice")
        if all(re.fullmatch(r"0|[1-9][0-9]{0,8}", name) for name in ids):
            continue
        numbers = {name: str(number) for number, name in enumerate(ids, 1)}
        for element in root.findall(kind):
            element.set(ORIGINAL_ID, element.get("id", ""))
        for path, key in [(kind, "id"), (f"road/link/*[@elementType='{kind}']", "elementId"), *attributes]:
            for element in root.iterfind(path):
                element.set(key, numbers.get(element.get(key, ""), "-1"))


def _mend_curve(geometry: ET.Element) -> None:
    """CARLA turns a spiral of constant curvature, and an arc of none, into NaN."""
    for shape in geometry:
        if shape.tag == "spiral" and abs(float(shape.attrib["curvStart"]) - float(shape.attrib["curvEnd"])) < 1e-9:
            shape.tag, shape.attrib = "arc", {"curvature": shape.attrib["curvStart"]}
        if shape.tag == "arc" and abs(float(shape.attrib["curvature"])) < 1e-6:  # 32-bit floats blur wider arcs
            shape.tag = "line"
            shape.attrib = {}


def _move_near_origin(root: ET.Element) -> tuple[float, float]:
    geometries = root.findall("road/planView/geometry")
    origin = []
    for axis in "xy":
        values = [float(geometry.attrib[axis]) for geometry in geometries]
        shift = round((min(values) + max(values)) / 2, -3) if max(map(abs, values)) > FAR else 0.0
        if shift:
            for geometry, value in zip(geometries, values, strict=True):
                geometry.set(axis, repr(value - shift))
        origin.append(shift)
    return origin[0], origin[1]
