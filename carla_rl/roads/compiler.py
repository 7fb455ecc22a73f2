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
from typing import Any, NamedTuple

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.files import write_bytes
from carla_rl.roads import light_phases, opendrive
from carla_rl.roads.town import LANE, MARKING, POINT, STOP_LINE, Signal, Surface, Town

# Lengths are in metres, and angles in radians.
SAMPLE_SPACING = 0.5  # before simplification
SIMPLIFY_TOLERANCE = 0.01  # how far simplification may move a lane
MAX_PIECE_LENGTH = 8.0
NEGLIGIBLE_LENGTH = 0.05
MAX_PLAUSIBLE_LENGTH = 200.0  # no lane is this wide, or moves this far from one sample to the next
MIN_YAW_CORRECTION = 0.02
MAX_YAW_CORRECTION = 0.6
DASH_LENGTH = 3.0  # and that of the gap after a dash
JOIN_DISTANCE = 0.5  # lane ends this close are joined even if the file does not link them
MAX_LINK_GAP = 1.0  # lane ends this far apart are not joined even if it does
MIN_JOIN_COSINE = 0.7  # between the directions of two lane ends
MIN_LOOP_LENGTH = 5.0  # of a lane that leads into itself
STOP_LINE_RESOLUTION = 0.1
MAX_LANE_ID = 50

_SURFACES = {
    **dict.fromkeys(("driving", "entry", "exit", "onramp", "offramp", "connectingramp"), Surface.DRIVING),
    **dict.fromkeys(("shoulder", "parking", "stop", "biking", "bidirectional", "restricted", "bus"), Surface.PAVED),
    **dict.fromkeys(("sidewalk", "walking"), Surface.SIDEWALK),
}
_SIGNALS = {"1000001": Signal.LIGHT, "206": Signal.STOP_SIGN}  # by OpenDRIVE's signal type

LaneKey = tuple[int, int, int]  # OpenDRIVE's road id, section index and lane id


class _Section(NamedTuple):
    """A lane section, from `start` to `end` along its road's s."""

    road: ET.Element
    element: ET.Element
    number: int
    start: float
    end: float


def compile_town(text: str) -> Town:
    """The town of an OpenDRIVE text, without a name."""
    import carla

    source = opendrive.prepare(text)
    carla_map = carla.Map("town", source.text)
    lanes: list[tuple[Any, ...]] = []
    centre_lines = []
    markings = []
    driving_lanes: dict[LaneKey, int] = {}
    num_points = 0
    for section in _sections(source.root):
        road_id = int(section.road.attrib["id"])
        junction = int(section.road.get("junction") or -1)
        for element in section.element.findall("left/lane") + section.element.findall("right/lane"):
            lane_id = int(element.attrib["id"])
            samples = _sample_lane(carla_map, section, lane_id)
            if len(samples) < 2:
                continue
            markings += _lane_markings(section, element, samples)
            surface = _SURFACES.get(element.get("type", "").lower())
            if surface is None or samples["width"].max() < NEGLIGIBLE_LENGTH:
                continue
            if surface == Surface.DRIVING:
                driving_lanes[road_id, section.number, lane_id] = len(lanes)
            line = _centre_line(samples, _runs_forward(section.road, lane_id))
            first = num_points
            num_points += len(line)
            lanes.append((road_id, section.number, lane_id, junction, surface, first, num_points, line["s"][-1]))
            centre_lines.append(line)
    if not driving_lanes:
        raise CarlaRLError('it has no lane of type "driving"')

    town = Town(
        name="",
        digest=opendrive.digest(text),
        lanes=np.array(lanes, LANE),
        points=np.concatenate(centre_lines),
        links=_links(carla_map, driving_lanes, centre_lines),
        markings=np.array(markings, MARKING),
        stop_lines=_stop_lines(carla_map, source.root, driving_lanes, centre_lines),
    )
    light_phases.assign(town, source.root)
    _translate(town, source.origin[0], -source.origin[1])  # CARLA's y is the negative of OpenDRIVE's
    return town


def _translate(town: Town, dx: float, dy: float) -> None:
    for x in (town.points["x"], town.stop_lines["x"], town.markings["x0"], town.markings["x1"]):
        x += dx
    for y in (town.points["y"], town.stop_lines["y"], town.markings["y0"], town.markings["y1"]):
        y += dy


def _sections(root: ET.Element) -> Iterator[_Section]:
    """The lane sections that have a length."""
    for road in root.findall("road"):
        elements = road.findall("lanes/laneSection")
        length = float(road.attrib["length"])
        bounds = [min(max(float(element.attrib["s"]), 0.0), length) for element in elements] + [length]
        for number, element in enumerate(elements):
            if bounds[number + 1] > bounds[number]:
                yield _Section(road, element, number, bounds[number], bounds[number + 1])


def _runs_forward(road: ET.Element, lane_id: int) -> bool:
    """Whether a lane's traffic runs towards the road's greater s."""
    is_right_lane = lane_id < 0
    return not is_right_lane if road.get("rule") == "LHT" else is_right_lane


def _sample_lane(carla_map: Any, section: _Section, lane_id: int) -> np.ndarray:
    """A lane's POINTs, with the s and the direction of the road itself."""
    road_id = int(section.road.attrib["id"])
    length = section.end - section.start
    inset = min(length / 4, 1e-3 + section.end * 2e-7)  # s passes through a 32-bit float and must stay in the section
    count = math.ceil(length / SAMPLE_SPACING) + 1
    rows = []
    for s in np.linspace(section.start + inset, section.end - inset, count).tolist():
        waypoint = carla_map.get_waypoint_xodr(road_id, lane_id, s)
        if waypoint is not None:
            location = waypoint.transform.location
            yaw = math.radians(waypoint.transform.rotation.yaw)
            rows.append((location.x, location.y, location.z, yaw, max(waypoint.lane_width, 0.0), s))
    samples = np.array(rows, POINT)
    _check_samples(samples, section.road, lane_id)

    if len(samples) > 1:
        # The 0.9.15 client ignores the traffic rule, so which way its yaw points is measured where the lane allows.
        yaws = samples["yaw"][:-1]
        advance = (np.diff(samples["x"]) * np.cos(yaws) + np.diff(samples["y"]) * np.sin(yaws)).sum()
        points_back = advance < 0 if abs(advance) > NEGLIGIBLE_LENGTH else not _runs_forward(section.road, lane_id)
        half_turn = math.pi if points_back else 0.0
        samples["yaw"] = np.unwrap(samples["yaw"] + half_turn)
    return samples


def _check_samples(samples: np.ndarray, road: ET.Element, lane_id: int) -> None:
    name = f"road {road.get(opendrive.ORIGINAL_ID, road.get('id'))}"
    if not np.isfinite(samples.tolist()).all():
        raise CarlaRLError(f"the geometry of {name} cannot be computed; check its <planView>")
    if (samples["width"] > MAX_PLAUSIBLE_LENGTH).any():
        raise CarlaRLError(f"lane {lane_id} of {name} is {samples['width'].max():,.0f} m wide")
    steps = np.hypot(np.diff(samples["x"]), np.diff(samples["y"]))
    if steps.max(initial=0) > MAX_PLAUSIBLE_LENGTH:
        raise CarlaRLError(f"{name} jumps by {steps.max():,.0f} m at s = {samples['s'][steps.argmax()]:.1f}")


def _centre_line(samples: np.ndarray, runs_forward: bool) -> np.ndarray:
    """The samples in the direction of travel, with the lane's own s, and simplified."""
    line = samples.copy() if runs_forward else samples[::-1].copy()
    line["yaw"] += 0.0 if runs_forward else math.pi
    line["s"] = np.append(0.0, np.hypot(np.diff(line["x"]), np.diff(line["y"])).cumsum())
    if line["s"][-1] > 2 * SAMPLE_SPACING:
        # CARLA's yaw is the reference line's, and is off where a lane swerves from it or changes width.
        tangent = np.arctan2(np.gradient(line["y"], edge_order=2), np.gradient(line["x"], edge_order=2))
        error = (tangent - line["yaw"] + math.pi) % math.tau - math.pi
        is_corrected = (np.abs(error) > MIN_YAW_CORRECTION) & (np.abs(error) < MAX_YAW_CORRECTION)
        line["yaw"] += np.where(is_corrected, error, 0.0)
    values = np.stack([line["x"], line["y"], line["z"], line["yaw"] * 2, line["width"]], 1)
    return line[_simplify(values)]


def _simplify(values: np.ndarray) -> list[int]:
    """Douglas-Peucker: the rows to keep so that interpolation restores the others. Columns 0 and 1 are x and y."""
    keep = {0, len(values) - 1}
    pending = [(0, len(values) - 1)]
    while pending:
        first, last = pending.pop()
        if last - first < 2:
            continue
        interpolated = np.linspace(values[first], values[last], last - first + 1)
        error = np.abs(values[first : last + 1] - interpolated).max(1)
        if error.max() > SIMPLIFY_TOLERANCE:
            split = first + int(error.argmax())
        elif math.dist(values[first, :2], values[last, :2]) > MAX_PIECE_LENGTH:
            split = (first + last) // 2
        else:
            continue
        keep.add(split)
        pending += [(first, split), (split, last)]
    return sorted(keep)


def _lane_markings(section: _Section, lane: ET.Element, samples: np.ndarray) -> list[tuple[Any, ...]]:
    """The MARKINGs on a lane's outer border; for the innermost lane, also those on the road's centre line."""
    lane_id = int(lane.attrib["id"])
    outer_side = 1 if lane_id < 0 else -1
    markings = _border_markings(lane, outer_side, samples, section.start)
    if lane_id == -1 or (lane_id == 1 and section.element.find("right/lane") is None):
        for centre in section.element.findall("center/lane"):
            markings += _border_markings(centre, -outer_side, samples, section.start)
    return markings


def _border_markings(owner: ET.Element, side: int, samples: np.ndarray, section_start: float) -> list[tuple[Any, ...]]:
    """The road marks of `owner`, laid along the right (`side` 1) or left (-1) border of the sampled lane."""
    s = samples["s"]
    right = side * samples["width"] / 2
    x = samples["x"] - right * np.sin(samples["yaw"])
    y = samples["y"] + right * np.cos(samples["yaw"])
    marks = owner.findall("roadMark")
    bounds = [np.clip(section_start + float(mark.get("sOffset", 0)), s[0], s[-1]) for mark in marks] + [s[-1]]

    markings = []
    for i, mark in enumerate(marks):
        types = mark.get("type", "none").split()
        is_yellow = mark.get("color") == "yellow"
        is_double = len(types) == 2 and "botts" not in types
        for start, end in _painted_spans(types, bounds[i], bounds[i + 1]):
            if end - start < NEGLIGIBLE_LENGTH:
                continue
            span_s = np.linspace(start, end, math.ceil((end - start) / SAMPLE_SPACING) + 1)
            line = np.stack([np.interp(span_s, s, values) for values in (x, y, samples["z"])], 1)
            for (x0, y0, z0), (x1, y1, z1) in itertools.pairwise(line[_simplify(line)]):
                markings.append((x0, y0, x1, y1, (z0 + z1) / 2, is_yellow, is_double))
    return markings


def _painted_spans(types: list[str], start: float, end: float) -> list[tuple[float, float]]:
    """The ranges of s that have paint, for a road mark of these types."""
    if "solid" in types:
        return [(start, end)]
    if "broken" in types or "botts" in types:
        period = 2 * DASH_LENGTH
        dash_starts = np.arange(start - start % period, end, period).tolist()
        return [(max(dash, start), min(dash + DASH_LENGTH, end)) for dash in dash_starts]
    return []


def _lane_key(waypoint: Any) -> LaneKey:
    return waypoint.road_id, waypoint.section_id, waypoint.lane_id


def _links(carla_map: Any, driving_lanes: dict[LaneKey, int], centre_lines: list[np.ndarray]) -> np.ndarray:
    """The file's links where a car could follow them, and for lanes left without one, the lanes that they touch."""
    lanes = np.array(list(driving_lanes.values()))
    first_points = np.concatenate([line[:1] for line in centre_lines])

    def gaps_to(lane: int, others: np.ndarray) -> np.ndarray:
        """From the end of a lane to the start of each other one; infinite if that points another way."""
        end = centre_lines[lane][-1]
        starts = first_points[others]
        distances = np.sqrt(sum((starts[axis] - end[axis]) ** 2 for axis in "xyz"))
        return np.where(np.cos(starts["yaw"] - end["yaw"]) > MIN_JOIN_COSINE, distances, np.inf)

    links = set()
    for from_waypoint, to_waypoint in carla_map.get_topology():
        lane = driving_lanes.get(_lane_key(from_waypoint))
        successor = driving_lanes.get(_lane_key(to_waypoint))
        if lane is None or successor is None or lane == successor:
            continue
        if gaps_to(lane, np.array([successor]))[0] < MAX_LINK_GAP:
            links.add((lane, successor))

    unlinked = set(lanes.tolist()) - {lane for lane, _ in links}
    for lane in unlinked:
        gaps = gaps_to(lane, lanes)
        if centre_lines[lane]["s"][-1] < MIN_LOOP_LENGTH:
            gaps[lanes == lane] = np.inf  # only a loop leads into itself
        nearest = lanes[gaps < min(JOIN_DISTANCE, gaps.min() + NEGLIGIBLE_LENGTH)]
        links.update((lane, successor) for successor in nearest.tolist())
    return np.array(sorted(links), np.int32).reshape(-1, 2)


def _stop_lines(
    carla_map: Any, root: ET.Element, driving_lanes: dict[LaneKey, int], centre_lines: list[np.ndarray]
) -> np.ndarray:
    """A STOP_LINE for each signal on each lane that it controls, with its `group` and `phase` left at -1."""
    stop_lines = {}
    roads = {int(road.attrib["id"]): road for road in root.findall("road")}
    for landmark in carla_map.get_all_landmarks():
        if landmark.type not in _SIGNALS:
            continue
        for lane_id in _controlled_lane_ids(landmark, roads[landmark.road_id]):
            waypoint = carla_map.get_waypoint_xodr(landmark.road_id, lane_id, landmark.s)
            if waypoint is None or _lane_key(waypoint) not in driving_lanes:
                continue
            lane = driving_lanes[_lane_key(waypoint)]
            point = _nearest_point(centre_lines[lane], waypoint.transform.location)
            stop_lines[lane, landmark.id] = (lane, _SIGNALS[landmark.type], landmark.id.encode(), *point, -1, -1)
    return np.array([stop_lines[key] for key in sorted(stop_lines)], STOP_LINE)


def _nearest_point(line: np.ndarray, location: Any) -> list[float]:
    """The fields of the POINT on a centre line that is nearest to a `carla.Location`."""
    length = line["s"][-1]
    s = np.linspace(0, length, math.ceil(length / STOP_LINE_RESOLUTION) + 1)
    dense = {field: np.interp(s, line["s"], line[field]) for field in POINT.names or ()}
    nearest = np.hypot(dense["x"] - location.x, dense["y"] - location.y).argmin()
    return [values[nearest] for values in dense.values()]


def _controlled_lane_ids(landmark: Any, road: ET.Element) -> list[int]:
    """A signal that names no lanes controls the traffic that it faces; CARLA's reader takes the other side."""
    lane_ids = [lane_id for lane_id in range(-MAX_LANE_ID, MAX_LANE_ID + 1) if lane_id != 0]
    elements = [element for element in road.findall("signals/*") if element.get("id") == landmark.id]
    if not elements or any(element.find("validity") is not None for element in elements):
        ranges = landmark.get_lane_validities()
        return [lane_id for lane_id in lane_ids if any(min(ends) <= lane_id <= max(ends) for ends in ranges)]
    nearest = min(elements, key=lambda element: abs(float(element.get("s", 0)) - landmark.s))
    orientation = nearest.get("orientation")
    if orientation not in ("+", "-"):
        return lane_ids
    return [lane_id for lane_id in lane_ids if _runs_forward(road, lane_id) == (orientation == "+")]


def main() -> None:
    """Compiles standard input to the file named by the first argument. The last line of an error is its reason."""
    try:
        town = compile_town(sys.stdin.buffer.read().decode())
    except CarlaRLError as error:
        sys.exit(f"\n{error}")
    except (RuntimeError, IndexError, ValueError) as error:
        sys.exit(f"\nCARLA's reader refused it ({error})")
    write_bytes(Path(sys.argv[1]), town.as_bytes())
