"""Checks OpenDRIVE text, and prepares it for CARLA's reader."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import math
import re
import xml.etree.ElementTree as ET

from carla_rl.errors import CarlaRLError
from carla_rl.roads import repairs
from carla_rl.roads.map_warnings import MapWarnings, name_of

GENERATED_MAP_NAME = "OpenDriveMap"  # what a CARLA server calls any map that it was given as text
MAX_BYTES = 200_000_000
MAX_LANE_METRES = 10_000_000

_SHAPE_ATTRIBUTES = {
    "line": (),
    "arc": ("curvature",),
    "spiral": ("curvStart", "curvEnd"),
    "poly3": (),
    "paramPoly3": (),
}


@dataclasses.dataclass(frozen=True)
class OpenDrive:
    """A map that has been checked and repaired."""

    root: ET.Element
    text: str  # what CARLA should be given
    origin: tuple[float, float]  # what was taken off every position in `text`, in OpenDRIVE's frame
    warnings: MapWarnings


def digest(text: str) -> str:
    """Identifies a map. Line endings and surrounding space, which servers change, do not count."""
    normalised = text.replace("\r\n", "\n").strip("\ufeff \n\0")
    return hashlib.sha256(normalised.encode()).hexdigest()[:16]


def prepare(text: str) -> OpenDrive:
    """Raises an error that names the faulty road, or returns the map in a form that CARLA reads correctly."""
    root = _parse(text)
    warnings = MapWarnings()
    for road in root.findall("road"):
        if _side_lanes(road):
            _check_road(road)
        else:
            _remove_road(root, road)
            warnings.add("Removed roads without lanes, with their signals and objects", name_of(road))
    if root.find("road") is None:
        raise CarlaRLError("it has no road with lanes")
    _check_size(root)
    _check_ids(root)
    origin = repairs.repair(root, warnings)
    if warnings or not text.isascii():
        # Unreal would garble any byte beyond ASCII.
        text = '<?xml version="1.0" encoding="UTF-8"?>\n' + ET.tostring(root, encoding="us-ascii").decode()
    return OpenDrive(root, text, origin, warnings)


def _parse(text: str) -> ET.Element:
    text = text.strip("\ufeff \n\r\t\0")
    if not text:
        raise CarlaRLError("it is empty")
    try:
        root = ET.fromstring(re.sub(r"^<\?xml[^>]*\?>", "", text))  # the text is decoded, whatever it declares
    except ET.ParseError as error:
        raise CarlaRLError(f"it is not complete XML ({error})") from None
    if "}" in root.tag:
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
    if root.tag != "OpenDRIVE":
        raise CarlaRLError(f"it is XML but not OpenDRIVE: its root element is <{root.tag}>")
    return root


def _read_number(road: ET.Element, element: ET.Element, name: str) -> float:
    """An attribute of an element of `road`, which must be a finite number."""
    raw = element.get(name)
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


def _remove_road(root: ET.Element, road: ET.Element) -> None:
    """With the connections of junctions that name it."""
    root.remove(road)
    for junction in root.findall("junction"):
        for connection in junction.findall("connection"):
            if road.get("id") in (connection.get("incomingRoad"), connection.get("connectingRoad")):
                junction.remove(connection)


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
        if not re.fullmatch(r"\s*[-+]?[0-9]{1,3}\s*", lane.attrib["id"]):
            raise CarlaRLError(f"{name} has a lane with the id {lane.get('id')}, which is not a small whole number")
        if lane.find("width") is None and lane.get("type") == "driving":
            raise CarlaRLError(f"lane {lane.get('id')} of {name} has no <width> (CARLA does not read <border>)")
    for tag in ("width", "laneOffset", "elevation", "roadMark"):
        for record in road.iter(tag):
            for key in ("s", "sOffset", "a", "b", "c", "d"):
                if key in record.attrib:
                    _read_number(road, record, key)


def _check_size(root: ET.Element) -> None:
    metres = 0.0
    for road in root.findall("road"):
        lane_count = max(len(section.findall("*/lane")) for section in road.iter("laneSection"))
        metres += float(road.attrib["length"]) * lane_count
    if metres > MAX_LANE_METRES:
        raise CarlaRLError(
            f"it has {metres / 1000:,.0f} km of lanes, and the limit is {MAX_LANE_METRES // 1000:,} km; cut out a part"
        )


def _check_ids(root: ET.Element) -> None:
    for kind in ("road", "junction"):
        counts = collections.Counter(element.get("id", "") for element in root.findall(kind))
        for name, count in counts.items():
            if count > 1:
                raise CarlaRLError(f"{kind} {name} appears twice")
    roads = {road.get("id") for road in root.findall("road")}
    for junction in root.findall("junction"):
        for connection in junction.findall("connection[@connectingRoad]"):
            for key in ("incomingRoad", "connectingRoad"):
                if connection.get(key) not in roads:
                    raise CarlaRLError(
                        f"junction {junction.get('id')} names road {connection.get(key)}, which is not in the file"
                    )
