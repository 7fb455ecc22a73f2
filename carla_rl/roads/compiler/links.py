"""Which lanes lead into which."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from carla_rl.roads.compiler.network import Lane
from carla_rl.roads.graph import MIN_LANE_WIDTH
from carla_rl.roads.grid import Grid
from carla_rl.roads.map_warnings import MapWarnings
from carla_rl.roads.town import Town

JOIN_DISTANCE = 0.5  # lane ends this close are joined even if the file does not link them, m
MAX_LINK_GAP = 1.0  # lane ends this far apart are not joined even if it does
MIN_JOIN_COSINE = 0.7  # between the directions of two lane ends
MIN_LOOP_LENGTH = 5.0  # of a lane that leads into itself

Link = tuple[int, int]


class _LaneEnds:
    def __init__(self, town: Town) -> None:
        self.starts = town.points[town.lanes["first"]]
        self.ends = town.points[town.lanes["end"] - 1]

    def gap(self, lane: int, successor: int) -> float:
        """From the end of a lane to the start of another; infinite if that points another way."""
        end = self.ends[lane]
        start = self.starts[successor]
        return _distance(end, start) if math.cos(start["yaw"] - end["yaw"]) > MIN_JOIN_COSINE else math.inf


def _distance(a: np.void, b: np.void) -> float:
    return math.dist(a.item()[:3], b.item()[:3])


def find_links(carla_map: Any, town: Town, lanes: list[Lane], warnings: MapWarnings) -> np.ndarray:
    """The file's links where a car could follow them, and at loose ends, links to the lanes that touch them."""
    ends = _LaneEnds(town)
    links = set()
    for lane, successor in _listed_links(carla_map, lanes):
        if ends.gap(lane, successor) < MAX_LINK_GAP:
            links.add((lane, successor))
        elif min(ends.ends["width"][lane], ends.starts["width"][successor]) >= MIN_LANE_WIDTH:  # not a taper
            warnings.add("Skipped links between lanes that do not meet", f"{lanes[lane]} to {lanes[successor]}")
    for lane, successor in _touching_loose_ends(town, ends, links):
        links.add((lane, successor))
        if lane != successor:  # CARLA's reader drops the link that closes a one-lane loop
            warnings.add("Joined lanes that meet but have no link", f"{lanes[lane]} to {lanes[successor]}")
    return np.array(sorted(links), np.int32).reshape(-1, 2)


def _listed_links(carla_map: Any, lanes: list[Lane]) -> list[Link]:
    index_of = {(lane.section.road.id, lane.section.number, lane.id): lane.index for lane in lanes if lane.is_driven}
    links = set()
    for waypoints in carla_map.get_topology():
        lane, successor = (index_of.get((each.road_id, each.section_id, each.lane_id)) for each in waypoints)
        if lane is not None and successor is not None and lane != successor:
            links.add((lane, successor))
    return sorted(links)


def _touching_loose_ends(town: Town, ends: _LaneEnds, links: set[Link]) -> list[Link]:
    """The pairs that touch, of which the first has no successor or the second no predecessor."""
    driving = town.driving_lanes
    starts = np.stack([ends.starts["x"], ends.starts["y"]], 1)
    grid = Grid(starts[driving, None], JOIN_DISTANCE, cell=2.0, ids=driving)
    slices = grid.near(ends.ends["x"][driving], ends.ends["y"][driving])
    leads_on = {lane for lane, _ in links}
    is_led_into = {successor for _, successor in links}
    touching = set()
    for lane, (first, end) in zip(driving.tolist(), slices.tolist(), strict=True):
        for other in grid.items[first:end].tolist():
            if (lane not in leads_on or other not in is_led_into) and _continues(town, ends, lane, other):
                touching.add((lane, other))

    # A lane that is shorter than JOIN_DISTANCE must not be skipped.
    successors: dict[int, set[int]] = {}
    for lane, other in links | touching:
        successors.setdefault(lane, set()).add(other)
    short = set(np.flatnonzero(town.lanes["length"] < JOIN_DISTANCE).tolist())
    return [
        (lane, other)
        for lane, other in sorted(touching)
        if not any(other in successors.get(between, ()) for between in successors[lane] & short)
    ]


def _continues(town: Town, ends: _LaneEnds, lane: int, other: int) -> bool:
    gap = ends.gap(lane, other)
    if gap >= JOIN_DISTANCE:
        return False
    if lane == other:
        return bool(town.lanes["length"][lane] >= MIN_LOOP_LENGTH)
    # A very short lane also touches those that begin or end with it.
    return gap < min(_distance(ends.starts[lane], ends.starts[other]), _distance(ends.ends[lane], ends.ends[other]))
