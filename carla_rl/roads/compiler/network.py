"""A map's roads, lane sections and lanes while it is compiled: each with its XML and its sampled geometry.

A road has coordinates of its own: `s` along its reference line, and `t` to the left of that.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from carla_rl.roads.map_warnings import name_of
from carla_rl.roads.town import LaneType

NEGLIGIBLE_LENGTH = 0.05  # m

LANE_TYPES = {
    **dict.fromkeys(("driving", "entry", "exit", "onramp", "offramp", "connectingramp", "sliplane"), LaneType.DRIVING),
    **dict.fromkeys(("mwyentry", "mwyexit"), LaneType.DRIVING),
    "bidirectional": LaneType.BIDIRECTIONAL,
    "parking": LaneType.PARKING,
    "biking": LaneType.BIKING,
    **dict.fromkeys(("shoulder", "stop"), LaneType.SHOULDER),
    **dict.fromkeys(("restricted", "bus", "taxi", "hov"), LaneType.RESTRICTED),
    **dict.fromkeys(("sidewalk", "walking"), LaneType.SIDEWALK),
}
"""By OpenDRIVE's lane type, in lower case."""


class Pose(NamedTuple):
    """In CARLA's frame."""

    x: float
    y: float
    z: float
    yaw: float


def number(element: ET.Element, name: str, default: float = 0.0) -> float:
    """An attribute's value; NaN if it is not a finite number."""
    try:
        value = float(element.get(name, default))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan


def _cubic(records: list[ET.Element], start_name: str, s: float) -> float:
    """The value at `s` of OpenDRIVE's piecewise polynomial."""
    begun = bisect.bisect_right(records, s, key=lambda record: number(record, start_name))
    if not begun:
        return 0.0
    record = records[begun - 1]
    ds = s - number(record, start_name)
    return sum(number(record, name) * ds**power for power, name in enumerate("abcd"))


@dataclasses.dataclass(eq=False)
class Lane:
    section: Section
    element: ET.Element
    id: int
    samples: np.ndarray  # POINTs, with the s and the direction of the road
    index: int = -1  # in the town, which leaves out medians, kerbs and lanes without width

    def __post_init__(self) -> None:
        self.type = LANE_TYPES.get(self.element.get("type", "").lower())
        self.runs_forward = self.section.road.runs_forward(self.id)
        self.has_width = bool(self.samples["width"].max() >= NEGLIGIBLE_LENGTH)
        travelled = self.samples if self.runs_forward else self.samples[::-1]
        self.distances = np.append(0.0, np.hypot(np.diff(travelled["x"]), np.diff(travelled["y"])).cumsum())
        """From the lane's start to each sample, in the order of travel."""

    def __str__(self) -> str:
        return f"{self.section.road} lane {self.id}"

    @property
    def is_driven(self) -> bool:
        return self.index >= 0 and self.type == LaneType.DRIVING

    def lane_s(self, road_s: float) -> float:
        """Metres from the lane's start, in the direction of travel."""
        distances = self.distances if self.runs_forward else self.distances[::-1]
        if road_s <= self.section.start or road_s >= self.section.end:  # by far the commonest, so spared the search
            return float(distances[0 if road_s <= self.section.start else -1])
        return float(np.interp(road_s, self.samples["s"], distances))

    def spans(self, starts: list[float]) -> list[tuple[float, float]]:
        """For records that begin at these increasing road s, the range of the lane's own s that each covers."""
        bounds = [self.lane_s(s) for s in [*starts, self.section.end]]
        return [(min(bounds[i : i + 2]), max(bounds[i : i + 2])) for i in range(len(starts))]


@dataclasses.dataclass(eq=False)
class Section:
    """A lane section, from `start` to `end` along its road."""

    road: Road
    element: ET.Element
    number: int
    start: float
    end: float
    lanes: dict[int, Lane] = dataclasses.field(default_factory=dict)  # by id

    def lane_elements(self) -> list[ET.Element]:
        return self.element.findall("left/lane") + self.element.findall("right/lane")

    def lane_borders(self, s: float) -> dict[int, tuple[float, float]]:
        """The least and greatest t of each lane, by id."""
        offset = _cubic(self.road.lane_offsets, "s", s)
        borders = {}
        for side, direction in (("left", 1), ("right", -1)):
            inner = offset
            for element in sorted(self.element.findall(f"{side}/lane"), key=lambda lane: abs(number(lane, "id"))):
                outer = inner + direction * _cubic(element.findall("width"), "sOffset", s - self.start)
                borders[int(number(element, "id"))] = (min(inner, outer), max(inner, outer))
                inner = outer
        return borders


class Road:
    def __init__(self, element: ET.Element) -> None:
        self.element = element
        self.id = int(element.attrib["id"])
        self.junction = int(element.get("junction") or -1)
        self.length = float(element.attrib["length"])
        self.lane_offsets = element.findall("lanes/laneOffset")
        self.sections = list(self._sections())

    def __str__(self) -> str:
        return name_of(self.element)

    def _sections(self) -> Iterator[Section]:
        """Those that have a length."""
        elements = self.element.findall("lanes/laneSection")
        bounds = [min(max(float(element.attrib["s"]), 0.0), self.length) for element in elements] + [self.length]
        for index, element in enumerate(elements):
            if bounds[index + 1] > bounds[index]:
                yield Section(self, element, index, bounds[index], bounds[index + 1])

    def runs_forward(self, lane_id: int) -> bool:
        """Whether a lane's traffic runs towards greater s."""
        is_right_lane = lane_id < 0
        return not is_right_lane if self.element.get("rule") == "LHT" else is_right_lane

    def section_at(self, s: float) -> Section:
        return next((section for section in self.sections if s < section.end), self.sections[-1])

    def pose(self, s: float, t: float) -> Pose:
        """The place at these road coordinates, heading along the road. `s` may lie a little beyond the road's ends."""
        section = self.section_at(s)
        lane = next(iter(section.lanes.values()))
        samples = lane.samples
        sampled_s = min(max(s, samples["s"][0]), samples["s"][-1])
        after = min(int(np.searchsorted(samples["s"], sampled_s, "right")), len(samples) - 1)
        pair = samples[after - 1 : after + 1]
        x, y, z, yaw = (float(np.interp(sampled_s, pair["s"], pair[field])) for field in Pose._fields)
        left = t - sum(section.lane_borders(sampled_s)[lane.id]) / 2
        ahead = s - sampled_s
        cos = math.cos(yaw)
        sin = math.sin(yaw)
        return Pose(x + ahead * cos + left * sin, y + ahead * sin - left * cos, z, yaw)
