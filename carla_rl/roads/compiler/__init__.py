"""Turns OpenDRIVE into a Town. The geometry is sampled from `carla.Map`, and the rest is read from the XML.

`carla.Map` can crash its process, so `main` runs in a child.
"""

from __future__ import annotations

import dataclasses
import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.files import write_bytes
from carla_rl.roads import opendrive, town_file
from carla_rl.roads.compiler import light_phases, sampling
from carla_rl.roads.compiler.crosswalks import read_crosswalks
from carla_rl.roads.compiler.layout import lane_layout
from carla_rl.roads.compiler.links import find_links
from carla_rl.roads.compiler.locator import LaneLocator
from carla_rl.roads.compiler.markings import lane_markings
from carla_rl.roads.compiler.network import Lane, Road
from carla_rl.roads.compiler.signal_lines import place_signals
from carla_rl.roads.compiler.signals import read_signals
from carla_rl.roads.compiler.speed_limits import speed_limits
from carla_rl.roads.graph import MIN_LANE_WIDTH, MIN_TURN_RADIUS, has_tight_bend
from carla_rl.roads.map_warnings import MapWarnings
from carla_rl.roads.town import LANE, MARKING, STOP_LINE, LaneType, Surface, Town

LARGE_TOWN_METRES = 100_000  # of road, beyond which lanes are sampled sparsely

# Per cent of the time that compiling takes.
_PARSED = 15
_READ_BY_CARLA = 40
_SAMPLED = 85

_SURFACES = {LaneType.DRIVING: Surface.DRIVING, LaneType.SIDEWALK: Surface.SIDEWALK}
_UNUSED_LANE_TYPES = ("none", "border", "median", "curb")  # nothing drives or walks on these

Progress = Callable[[int], None]
"""Is told how many per cent are done."""


def compile_town(text: str, progress: Progress = lambda done: None) -> Town:
    """The town of an OpenDRIVE text, without a name."""
    import carla

    progress(0)
    source = opendrive.prepare(text)
    warnings = source.warnings
    progress(_PARSED)
    try:
        carla_map = carla.Map("town", source.text)
    except (RuntimeError, IndexError, ValueError) as error:
        raise CarlaRLError(f"CARLA's reader refused it ({error})") from None
    roads = [Road(element) for element in source.root.findall("road")]
    town, lanes = _sample_roads(carla_map, roads, opendrive.digest(text), warnings, progress)
    roads = _with_geometry(roads, warnings)
    town = dataclasses.replace(town, links=find_links(carla_map, town, lanes, warnings))

    locator = LaneLocator(town)
    placed = place_signals(town, read_signals(roads, lanes, locator, warnings), warnings)
    town = dataclasses.replace(town, signals=placed.signals, stop_lines=placed.stop_lines, sign_lines=placed.sign_lines)
    light_phases.assign(town, source.root, placed.stand_ins, warnings)
    layout, lane_changes = lane_layout(town, lanes, locator)
    town = dataclasses.replace(
        town,
        layout=layout,
        section_lengths=np.array([lane.section.end - lane.section.start for lane in lanes]),
        lane_changes=lane_changes,
        speed_limits=speed_limits(town, lanes, warnings),
        crosswalks=read_crosswalks(roads, warnings),
    )
    _warn_of_lanes_without_routes(town, lanes, warnings)
    _translate(town, source.origin[0], -source.origin[1])  # CARLA's y is the negative of OpenDRIVE's
    progress(100)
    return dataclasses.replace(town, warnings=np.array(warnings.sentences(), np.str_))


def _sample_roads(
    carla_map: Any, roads: list[Road], digest: str, warnings: MapWarnings, progress: Progress
) -> tuple[Town, list[Lane]]:
    """Gives every section its lanes. Returns a town with only lanes and markings, and the Lane of each of its lanes."""
    total_length = sum(road.length for road in roads)
    lanes: list[Lane] = []
    centre_lines = []
    markings = [np.zeros(0, MARKING)]
    for count, road in enumerate(roads):
        progress(_READ_BY_CARLA + (_SAMPLED - _READ_BY_CARLA) * count // len(roads))
        for lane in _sample_road(carla_map, road, total_length > LARGE_TOWN_METRES, warnings):
            markings += lane_markings(lane)
            if lane.type is not None and lane.has_width:
                lane.index = len(lanes)
                lanes.append(lane)
                centre_lines.append(sampling.centre_line(lane))
    if not any(lane.is_driven for lane in lanes):
        raise CarlaRLError('it has no lane of type "driving"')

    records = []
    end = 0
    for lane, line in zip(lanes, centre_lines, strict=True):
        assert lane.type is not None
        road = lane.section.road
        surface = _SURFACES.get(lane.type, Surface.PAVED)
        end += len(line)
        records.append(
            (road.id, lane.section.number, lane.id, road.junction, surface, end - len(line), end, line["s"][-1])
        )
    town = Town(
        name="",
        digest=digest,
        lanes=np.array(records, LANE),
        points=np.concatenate(centre_lines),
        links=np.zeros((0, 2), np.int32),
        markings=np.concatenate(markings),
        stop_lines=np.zeros(0, STOP_LINE),
    )
    return town, lanes


def _sample_road(carla_map: Any, road: Road, sparsely: bool, warnings: MapWarnings) -> list[Lane]:
    lanes = []
    for section in road.sections:
        for element in section.lane_elements():
            lane_id = int(element.attrib["id"])
            samples = sampling.sample_lane(carla_map, section, lane_id, sparsely)
            if len(samples) < 2:
                warnings.add("Skipped lanes for which CARLA's reader gives no points", f"{road} lane {lane_id}")
                continue
            lane = Lane(section, element, lane_id, samples)
            section.lanes[lane_id] = lane
            lanes.append(lane)
            lane_type = element.get("type", "none")
            if lane.type is None and lane_type.lower() not in _UNUSED_LANE_TYPES:
                warnings.add(f'Skipped lanes of type "{lane_type}"', str(road))
            elif lane.type is not None and element.find("width") is None:
                warnings.add("Skipped lanes without a <width> (CARLA does not read <border>)", str(lane))
            elif lane.type == LaneType.DRIVING and not lane.has_width:
                warnings.add("Skipped driving lanes without width", str(lane))
    return lanes


def _with_geometry(roads: list[Road], warnings: MapWarnings) -> list[Road]:
    """Drops the sections and roads in which no lane could be sampled."""
    for road in roads:
        road.sections = [section for section in road.sections if section.lanes]
        if not road.sections:
            warnings.add("Skipped roads without a usable lane, with their signals and objects", str(road))
    return [road for road in roads if road.sections]


def _warn_of_lanes_without_routes(town: Town, lanes: list[Lane], warnings: MapWarnings) -> None:
    for lane, is_tight in zip(lanes, has_tight_bend(town), strict=True):
        if lane.is_driven and is_tight:
            warnings.add(f"No route takes bends with a radius under {MIN_TURN_RADIUS} m", str(lane))
        if lane.is_driven and lane.samples["width"].max() < MIN_LANE_WIDTH:
            warnings.add(f"No route takes lanes narrower than {MIN_LANE_WIDTH} m", str(lane))
        if lane.type == LaneType.BIDIRECTIONAL and not any(each.is_driven for each in lane.section.lanes.values()):
            warnings.add('No route takes roads whose only lane for cars is "bidirectional"', str(lane.section.road))


def _translate(town: Town, dx: float, dy: float) -> None:
    for records in (town.points, town.stop_lines, town.sign_lines, town.signals):
        records["x"] += dx
        records["y"] += dy
    for end in "01":
        town.markings[f"x{end}"] += dx
        town.markings[f"y{end}"] += dy
    town.crosswalks["corners"] += (dx, dy)


def main() -> None:
    """Compiles standard input to the file named by the first argument.

    Standard output gets lines of the form "progress DONE TOTAL". The last line of an error is its reason.
    """
    gc.disable()  # it would walk millions of XML elements again and again, and this process is short-lived
    reported = set()

    def report(done: int) -> None:
        if done not in reported:
            reported.add(done)
            print(f"\nprogress {done} 100", flush=True)

    try:
        town = compile_town(sys.stdin.buffer.read().decode(), report)
    except CarlaRLError as error:
        sys.exit(f"\n{error}")
    except Exception as error:
        sys.exit(f"\ncarla_rl failed on it, which may be a fault of ours ({error!r})")
    write_bytes(Path(sys.argv[1]), town_file.as_bytes(town))
