"""Each lane's neighbours, and where the markings let a car change to them."""

from __future__ import annotations

import itertools
import math
import xml.etree.ElementTree as ET

import numpy as np

from carla_rl.roads.compiler.locator import LaneLocator
from carla_rl.roads.compiler.network import NEGLIGIBLE_LENGTH, Lane, Pose, number
from carla_rl.roads.town import LANE_CHANGE, LANE_LAYOUT, Town

MAX_NEIGHBOUR_OFFSET = 0.75  # of an oncoming lane on another road, from where its centre would be if they touched, m
_SIDES = ("left", "right")


def lane_layout(town: Town, lanes: list[Lane], locator: LaneLocator) -> tuple[np.ndarray, np.ndarray]:
    """The town's LANE_LAYOUTs and LANE_CHANGEs."""
    layout = np.zeros(len(lanes), LANE_LAYOUT)
    layout["type"] = [lane.type for lane in lanes]
    changes = []
    for lane, row in zip(lanes, layout, strict=True):
        open_spans: dict[str, list[tuple[float, float]]] = {side: [] for side in _SIDES}
        for side in _SIDES:
            direction = 1 if (side == "left") == lane.runs_forward else -1  # ids grow to the road's left
            neighbour = _neighbour_on_road(lane, direction)
            if neighbour is not None:
                row[side] = neighbour.index
                row[f"{side}_is_oncoming"] = neighbour.runs_forward != lane.runs_forward
            else:
                row[side] = _oncoming_on_other_road(town, lane, side, locator) if lane.id == -direction else -1
                row[f"{side}_is_oncoming"] = row[side] >= 0
            if row[side] >= 0:
                open_spans[side] = _open_spans(lane, direction)
        changes += _lane_changes(lane, open_spans)
    return layout, np.array(changes, LANE_CHANGE)


def _neighbour_on_road(lane: Lane, direction: int) -> Lane | None:
    """The next lane with any width. A median or a kerb has no index, and so separates the lanes on either side."""
    beyond = [
        other for other in lane.section.lanes.values() if (other.id - lane.id) * direction > 0 and other.has_width
    ]
    return min(beyond, key=lambda other: abs(other.id - lane.id), default=None)


def _oncoming_on_other_road(town: Town, lane: Lane, side: str, locator: LaneLocator) -> int:
    """Some converters give each direction a road of its own."""
    if not lane.is_driven or lane.section.road.junction >= 0:
        return -1
    line = town.centre_line(lane.index)
    x, y, z, yaw, width = (np.interp(line["s"][-1] / 2, line["s"], line[field]) for field in (*Pose._fields, "width"))
    right = width if side == "right" else -width
    beside = Pose(x - right * math.sin(yaw), y + right * math.cos(yaw), z, yaw + math.pi)
    for found in locator.heading_like(beside):
        if found.distance < MAX_NEIGHBOUR_OFFSET and town.lanes["junction"][found.lane] < 0:
            return found.lane
    return -1


def _open_spans(lane: Lane, direction: int) -> list[tuple[float, float]]:
    """The ranges of the lane's s in which it may be left towards greater (`direction` 1) or lesser ids."""
    section = lane.section
    owner_id = lane.id if lane.id * direction > 0 else lane.id + direction  # a lane owns its outer border's marks
    owners = [section.lanes[owner_id].element] if owner_id in section.lanes else section.element.findall("center/lane")
    marks = [mark for owner in owners for mark in owner.findall("roadMark")]
    if not marks:
        return lane.spans([section.start])
    spans = lane.spans([section.start + number(mark, "sOffset") for mark in marks])
    return [span for span, mark in zip(spans, marks, strict=True) if _may_cross(mark, direction, owner_id)]


def _may_cross(mark: ET.Element, direction: int, owner_id: int) -> bool:
    """The file's own word counts, as it does for CARLA. Without one, the paint decides."""
    rule = mark.get("laneChange")
    if rule is not None:
        return rule in ("both", "increase" if direction > 0 else "decrease")
    lines = mark.get("type", "none").split()
    # Two lines are listed from the inside of the road outwards, and on the centre line from left to right.
    comes_to_first = owner_id * direction > 0 if owner_id else direction < 0
    nearer = lines[0 if comes_to_first else -1] if lines else "none"
    return nearer not in ("solid", "curb", "grass", "edge")


def _lane_changes(lane: Lane, open_spans: dict[str, list[tuple[float, float]]]) -> list[tuple[float, ...]]:
    bounds = sorted({s for spans in open_spans.values() for span in spans for s in span})
    changes: list[tuple[float, ...]] = []
    for start, end in itertools.pairwise(bounds):
        allowed = tuple(any(low <= start and end <= high for low, high in open_spans[side]) for side in _SIDES)
        if changes and changes[-1][2:] == (start, *allowed):
            changes[-1] = (lane.index, changes[-1][1], end, *allowed)
        elif any(allowed):
            changes.append((lane.index, start, end, *allowed))
    return [change for change in changes if change[2] - change[1] >= NEGLIGIBLE_LENGTH]
