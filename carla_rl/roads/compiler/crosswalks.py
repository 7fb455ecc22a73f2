"""Marked pedestrian crossings."""

from __future__ import annotations

import math
import re
import xml.etree.ElementTree as ET

import numpy as np

from carla_rl.roads.compiler.network import Road, number
from carla_rl.roads.map_warnings import MapWarnings, name_of
from carla_rl.roads.town import CROSSWALK

MIN_SIDE = 0.5  # m

_NAME = re.compile(r"(?<!stopline)crosswalk", re.IGNORECASE)  # CARLA's large towns give a name but no type
_DIAGONALS = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)])


def is_crosswalk(element: ET.Element) -> bool:
    return element.get("type") == "crosswalk" or bool(_NAME.search(element.get("name", "")))


def read_crosswalks(roads: list[Road], warnings: MapWarnings) -> np.ndarray:
    crosswalks = []
    for road in roads:
        for element in filter(is_crosswalk, road.element.iterfind("objects/object")):
            crosswalk = _read(road, element)
            if crosswalk is None:
                warnings.add("Skipped crosswalks without a place and a size", name_of(element))
            else:
                crosswalks.append(crosswalk)
    return np.array(crosswalks, CROSSWALK)


def _read(road: Road, element: ET.Element) -> tuple[np.ndarray, float] | None:
    s, t, heading = (number(element, name) for name in ("s", "t", "hdg"))
    on_road = np.array([(number(corner, "s"), number(corner, "t")) for corner in element.iter("cornerRoad")])
    local = np.array([(number(corner, "u"), number(corner, "v")) for corner in element.iter("cornerLocal")])
    if not len(local):
        local = _DIAGONALS * (number(element, "length") / 2, number(element, "width") / 2)
    outline = on_road if len(on_road) else local
    if math.isnan(s + t + heading) or not np.ptp(outline, axis=0).min() >= MIN_SIDE:
        return None

    corners = _four_corners(outline)
    centre = road.pose(s, t)
    if len(on_road):
        return np.array([road.pose(*corner)[:2] for corner in corners.tolist()]), centre.z
    cos = math.cos(centre.yaw - heading)
    sin = math.sin(centre.yaw - heading)
    return corners @ [(cos, sin), (sin, -cos)] + centre[:2], centre.z  # v points to the left


def _four_corners(outline: np.ndarray) -> np.ndarray:
    """The points of an outline that lie furthest along the diagonals of its bounding box."""
    scaled = outline / np.ptp(outline, axis=0)
    return outline[(scaled @ _DIAGONALS.T).argmax(0)]
