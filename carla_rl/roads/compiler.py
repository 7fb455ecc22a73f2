"""Turns OpenDRIVE into a Town by sampling `carla.Map`, so that the geometry is the server's own.

`carla.Map` can crash its process, so `main` runs in a child.
"""

from __future__ import annotations

import itertools
import math
import sys
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.files import write_bytes
from carla_rl.roads import light_phases, opendrive
from carla_rl.roads.town import LANE, MARKING, POINT, STOP_LINE, Signal, Surface, Town

SAMPLING = 0.5  # metres between samples, before thinning
TOLERANCE = 0.01  # how far thinning may move a lane
LONGEST_PIECE = 8.0
DASH = 3.0  # the length of a dash, and of the gap after it
ABSURD = 200.0  # no lane is this wide, or moves this far from one sample to the next
JOIN = 0.5  # lane ends this close are joined even if the file does not link them

_SURFACES = {
    **dict.fromkeys(("driving", "entry", "exit", "onramp", "offramp", "connectingramp"), Surface.DRIVING),
    **dict.fromkeys(("shoulder", "parking", "stop", "biking", "bidirectional", "restricted", "bus"), Surface.PAVED),
    **dict.fromkeys(("sidewalk", "walking"), Surface.SIDEWALK),
}
_SIGNALS = {"1000001": Signal.LIGHT, "206": Signal.STOP_SIGN}

Key = tuple[int, int, int]  # road, section, lane id


def compile_town(text: str) -> Town:
    import carla

    source = opendrive.prepare(text)
    reader = carla.Map("town", source.text)
    lanes: list[tuple[Any, ...]] = []
    lines = []
    markings = []
    count = 0
    for road, number, section, start, end in _sections(source.root):
        for element in section.findall("left/lane") + section.findall("right/lane"):
            lane_id = int(element.attrib["id"])
            samples, forward = _sample(reader, road, lane_id, start, end)
            if len(samples) < 2:
                continue
            markings += _markings(section, element, samples, start)
            surface = _SURFACES.get(element.get("type", "").lower())
            if surface is None or samples["width"].max() < 0.05:
                continue
            line = _centre_line(samples, forward)
            key = (int(road.attrib["id"]), number, lane_id)
            lanes.append((*key, int(road.get("junction") or -1), surface, count, count + len(line), line["s"][-1]))
            lines.append(line)
            count += len(line)
    table = np.array(lanes, LANE)
    if not (table["surface"] == Surface.DRIVING).any():
        raise CarlaRLError('it has no lane of type "driving"')

    driving = {lane[:3]: i for i, lane in enumerate(lanes) if lane[4] == Surface.DRIVING}
    town = Town(
        name="",
        digest=opendrive.digest(text),
        lanes=table,
        points=np.concatenate(lines),
        links=_links(reader, driving, lines),
        markings=np.array(markings, MARKING),
        stop_lines=_stop_lines(reader, source.root, driving, lines),
    )
    light_phases.assign(town, source.root)
    shift = {"x": source.origin[0], "y": -source.origin[1]}
    for array in (town.points, town.markings, town.stop_lines):
        for field in array.dtype.names or ():
            if field.rstrip("01") in shift:
                array[field] += shift[field[0]]
    return town


def _sections(root: ET.Element) -> Iterator[tuple[ET.Element, int, ET.Element, float, float]]:
    for road in root.findall("road"):
        sections = road.findall("lanes/laneSection")
        length = float(road.attrib["length"])
        bounds = [min(max(float(section.attrib["s"]), 0.0), length) for section in sections] + [length]
        for number, section in enumerate(sections):
            if bounds[number + 1] > bounds[number]:
                yield road, number, section, bounds[number], bounds[number + 1]


def _sample(reader: Any, road: ET.Element, lane_id: int, start: float, end: float) -> tuple[np.ndarray, bool]:
    """A lane's points along the road's own s, and whether its traffic runs that way."""
    inset = min((end - start) / 4, 1e-3 + end * 2e-7)  # s passes through a 32-bit float and must stay in the section
    rows = []
    for s in np.linspace(start + inset, end - inset, math.ceil((end - start) / SAMPLING) + 1).tolist():
        waypoint = reader.get_waypoint_xodr(int(road.attrib["id"]), lane_id, s)
        if waypoint is not None:
            at = waypoint.transform.location
            degrees = waypoint.transform.rotation.yaw
            rows.append((at.x, at.y, at.z, math.radians(degrees), max(waypoint.lane_width, 0.0), s))
    samples = np.array(rows, POINT)
    name = f"road {road.get(opendrive.ORIGINAL_ID, road.get('id'))}"
    if not np.isfinite(rows).all():
        raise CarlaRLError(f"the geometry of {name} cannot be computed; check its <planView>")
    if (samples["width"] > ABSURD).any():
        raise CarlaRLError(f"lane {lane_id} of {name} is {samples['width'].max():,.0f} m wide")
    if (jumps := np.hypot(np.diff(samples["x"]), np.diff(samples["y"]))).max(initial=0) > ABSURD:
        raise CarlaRLError(f"{name} jumps by {jumps.max():,.0f} m at s = {samples['s'][jumps.argmax()]:.1f}")
    forward = (lane_id < 0) != (road.get("rule") == "LHT")
    if len(samples) > 1:
        # The 0.9.15 client ignores the traffic rule, so which way its yaw points is measured where the lane allows.
        yaw = samples["yaw"][:-1]
        along = (np.diff(samples["x"]) * np.cos(yaw) + np.diff(samples["y"]) * np.sin(yaw)).sum()
        points_back = along < 0 if abs(along) > 0.05 else not forward
        samples["yaw"] = np.unwrap(samples["yaw"] + math.pi * points_back)
    return samples, forward


def _centre_line(samples: np.ndarray, forward: bool) -> np.ndarray:
    line = samples.copy() if forward else samples[::-1].copy()
    line["yaw"] += 0.0 if forward else math.pi
    line["s"] = np.append(0.0, np.hypot(np.diff(line["x"]), np.diff(line["y"])).cumsum())
    if line["s"][-1] > 2 * SAMPLING:
        # CARLA's yaw is the reference line's, and is off where a lane swerves from it or changes width.
        moving = np.arctan2(np.gradient(line["y"], edge_order=2), np.gradient(line["x"], edge_order=2))
        off = (moving - line["yaw"] + math.pi) % math.tau - math.pi
        line["yaw"] += np.where((np.abs(off) > 0.02) & (np.abs(off) < 0.6), off, 0.0)
    return line[_thin(np.stack([line["x"], line["y"], line["z"], line["yaw"] * 2, line["width"]], 1))]


def _thin(values: np.ndarray) -> list[int]:
    """Douglas-Peucker: the rows to keep so that interpolation restores the others. Columns 0 and 1 are x and y."""
    keep = {0, len(values) - 1}
    pending = [(0, len(values) - 1)]
    while pending:
        first, last = pending.pop()
        if last - first < 2:
            continue
        error = np.abs(values[first : last + 1] - np.linspace(values[first], values[last], last - first + 1)).max(1)
        if error.max() > TOLERANCE:
            split = first + int(error.argmax())
        elif math.dist(values[first, :2], values[last, :2]) > LONGEST_PIECE:
            split = (first + last) // 2
        else:
            continue
        keep.add(split)
        pending += [(first, split), (split, last)]
    return sorted(keep)


def _markings(section: ET.Element, lane: ET.Element, samples: np.ndarray, start: float) -> list[tuple[Any, ...]]:
    """The paint on a lane's outer border; for the innermost lane, also that on the road's centre line."""
    lane_id = int(lane.attrib["id"])
    outwards = 1 if lane_id < 0 else -1
    borders = [(lane, outwards)]
    if lane_id == -1 or (lane_id == 1 and section.find("right/lane") is None):
        borders += [(centre, -outwards) for centre in section.findall("center/lane")]

    pieces = []
    s = samples["s"]
    for owner, side in borders:
        right = side * samples["width"] / 2
        x = samples["x"] - right * np.sin(samples["yaw"])
        y = samples["y"] + right * np.cos(samples["yaw"])
        marks = owner.findall("roadMark")
        bounds = [np.clip(start + float(mark.get("sOffset", 0)), s[0], s[-1]) for mark in marks] + [s[-1]]
        for mark, low, high in zip(marks, bounds, bounds[1:], strict=False):
            kinds = mark.get("type", "none").split()
            if "solid" in kinds:
                spans = [(low, high)]
            elif {"broken", "botts"} & set(kinds):
                dashes = np.arange(low - low % (2 * DASH), high, 2 * DASH)
                spans = [(max(dash, low), min(dash + DASH, high)) for dash in dashes]
            else:
                continue
            style = (mark.get("color") == "yellow", len(kinds) == 2 and "botts" not in kinds)
            for first, last in spans:
                if last - first < 0.05:
                    continue
                at = np.linspace(first, last, math.ceil((last - first) / SAMPLING) + 1)
                line = np.stack([np.interp(at, s, values) for values in (x, y, samples["z"])], 1)
                for a, b in itertools.pairwise(line[_thin(line)]):
                    pieces.append((a[0], a[1], b[0], b[1], (a[2] + b[2]) / 2, *style))
    return pieces


def _key(waypoint: Any) -> Key:
    return waypoint.road_id, waypoint.section_id, waypoint.lane_id


def _links(reader: Any, driving: dict[Key, int], lines: list[np.ndarray]) -> np.ndarray:
    """The file's links where a car could follow them, and for lanes left without one, the lanes that they touch."""
    lanes = np.array(list(driving.values()))
    starts = np.concatenate([line[:1] for line in lines])

    def gaps(lane: int, others: np.ndarray) -> np.ndarray:
        end = lines[lane][-1]
        start = starts[others]
        gap = np.sqrt(sum((start[axis] - end[axis]) ** 2 for axis in "xyz"))
        return np.where(np.cos(start["yaw"] - end["yaw"]) > 0.7, gap, np.inf)

    links = set()
    for entry, following in reader.get_topology():
        a = driving.get(_key(entry))
        b = driving.get(_key(following))
        if a is not None and b is not None and a != b and gaps(a, np.array([b]))[0] < 2 * JOIN:
            links.add((a, b))
    for lane in set(lanes.tolist()) - {a for a, _ in links}:
        gap = gaps(lane, lanes)
        gap[(lanes == lane) & (lines[lane]["s"][-1] < 10 * JOIN)] = np.inf  # only a loop leads into itself
        links.update((lane, int(other)) for other in lanes[gap < min(JOIN, gap.min() + 0.05)])
    return np.array(sorted(links), np.int32).reshape(-1, 2)


def _stop_lines(reader: Any, root: ET.Element, driving: dict[Key, int], lines: list[np.ndarray]) -> np.ndarray:
    found = {}
    roads = {int(road.attrib["id"]): road for road in root.findall("road")}
    for landmark in reader.get_all_landmarks():
        if landmark.type not in _SIGNALS:
            continue
        for lane_id in _lanes_under(landmark, roads[landmark.road_id]):
            waypoint = reader.get_waypoint_xodr(landmark.road_id, lane_id, landmark.s)
            lane = None if waypoint is None else driving.get(_key(waypoint))
            if waypoint is None or lane is None:
                continue
            line = lines[lane]
            at = waypoint.transform.location
            s = np.linspace(0, line["s"][-1], math.ceil(line["s"][-1] / 0.1) + 1)
            dense = np.stack([np.interp(s, line["s"], line[field]) for field in POINT.names or ()], 1)
            point = dense[np.hypot(dense[:, 0] - at.x, dense[:, 1] - at.y).argmin()]
            found[lane, landmark.id] = (lane, _SIGNALS[landmark.type], landmark.id.encode(), *point, -1, -1)
    return np.array([found[key] for key in sorted(found)], STOP_LINE)


def _lanes_under(landmark: Any, road: ET.Element) -> list[int]:
    """A signal that names no lanes holds for the traffic that it faces; CARLA's reader takes the other side."""
    every = [lane for lane in range(-50, 51) if lane]
    elements = [each for each in road.findall("signals/*") if each.get("id") == landmark.id]
    if not elements or any(each.find("validity") is not None for each in elements):
        ranges = landmark.get_lane_validities()
        return [lane for lane in every if any(min(bounds) <= lane <= max(bounds) for bounds in ranges)]
    facing = min(elements, key=lambda each: abs(float(each.get("s", 0)) - landmark.s)).get("orientation")
    forward = {lane: (lane < 0) != (road.get("rule") == "LHT") for lane in every}
    return [lane for lane in every if facing not in ("+", "-") or forward[lane] == (facing == "+")]


def main() -> None:
    """Compiles standard input to the file named by the first argument. The last line of an error is its reason."""
    try:
        town = compile_town(sys.stdin.buffer.read().decode())
    except CarlaRLError as error:
        sys.exit(f"\n{error}")
    except (RuntimeError, IndexError, ValueError) as error:
        sys.exit(f"\nCARLA's reader refused it ({error})")
    write_bytes(Path(sys.argv[1]), town.as_bytes())
