"""The speed limit all along every driving lane, from speed signs and from the roads' own records."""

from __future__ import annotations

import collections
import heapq
import math
import xml.etree.ElementTree as ET

import numpy as np

from carla_rl.roads.compiler.network import NEGLIGIBLE_LENGTH, Lane, number
from carla_rl.roads.compiler.signals import SPEED_UNITS
from carla_rl.roads.map_warnings import MapWarnings
from carla_rl.roads.town import SPEED_LIMIT, Signal, Town

TURN_COST = 1e6  # metres for a turn, so that a through road keeps its own limit where a side road joins it
MAX_STRAIGHT_TURN = math.radians(30)

Steps = list[tuple[float, float]]
"""Each lane s at which a limit begins, in order, with that limit in m/s."""


def speed_limits(town: Town, lanes: list[Lane], warnings: MapWarnings) -> np.ndarray:
    signs: dict[int, Steps] = collections.defaultdict(list)
    for line in np.sort(town.sign_lines[town.sign_lines["kind"] == Signal.SPEED_SIGN], order="s"):
        signs[int(line["lane"])].append((float(line["s"]), float(line["limit"])))
    on_entry = _limits_on_entry(town, signs)

    rows: list[tuple[int, float, float, float]] = []
    for lane in lanes:
        if not lane.is_driven:
            continue
        signed = [(0.0, on_entry.get(lane.index, math.nan)), *signs.get(lane.index, ())]
        recorded = _recorded_limits(lane, warnings)
        previous = None
        for s in sorted({s for s, _ in signed + recorded}):
            limits = (_limit_at(signed, s), _limit_at(recorded, s))
            if repr(limits) != previous:  # NaN differs from itself
                rows.append((lane.index, s, *limits))
            previous = repr(limits)
    return np.array(rows, SPEED_LIMIT)


def _limit_at(steps: Steps, s: float) -> float:
    return next((limit for start, limit in reversed(steps) if start <= s), math.nan)


def _limits_on_entry(town: Town, signs: dict[int, Steps]) -> dict[int, float]:
    """For each lane, the limit of the sign from which it is reached with the fewest turns, and then soonest."""
    yaw = town.points["yaw"]
    turn = np.abs(yaw[town.lanes["end"] - 1] - yaw[town.lanes["first"]])
    is_turn = (town.lanes["junction"] >= 0) & (turn > MAX_STRAIGHT_TURN)
    costs = (town.lanes["length"] + TURN_COST * is_turn).tolist()
    queue = [(costs[lane] - steps[-1][0], lane, steps[-1][1]) for lane, steps in signs.items()]  # at each lane's end
    heapq.heapify(queue)
    on_entry = {}
    while queue:
        cost, lane, limit = heapq.heappop(queue)
        for successor in town.successors[lane]:
            if successor not in on_entry:
                on_entry[successor] = limit
                if successor not in signs:
                    heapq.heappush(queue, (cost + costs[successor], successor, limit))
    return on_entry


def _recorded_limits(lane: Lane, warnings: MapWarnings) -> Steps:
    """A lane's own records override those of its road."""
    section = lane.section
    by_road_s = [(number(each, "s"), each.find("speed")) for each in section.road.element.findall("type")]
    own = [(section.start + number(each, "sOffset"), each) for each in lane.element.findall("speed")]
    if own:
        by_road_s = [record for record in by_road_s if record[0] < own[0][0]] + list(own)
    by_road_s = [(section.start, None), *(record for record in by_road_s if not math.isnan(record[0]))]
    spans = lane.spans([s for s, _ in by_road_s])
    steps = []
    for (start, end), (_, speed) in zip(spans, by_road_s, strict=True):
        if end - start > min(NEGLIGIBLE_LENGTH, lane.distances[-1] / 4):
            steps.append((start, _read_speed(speed, lane, warnings)))
    steps.sort(key=lambda step: step[0])
    return [(0.0, steps[0][1]), *steps[1:]] if steps else []


def _read_speed(speed: ET.Element | None, lane: Lane, warnings: MapWarnings) -> float:
    if speed is None or speed.get("max") in ("undefined", "no limit"):
        return math.nan
    limit = number(speed, "max") * SPEED_UNITS.get(speed.get("unit") or "m/s", math.nan)
    if not limit > 0:
        warnings.add("Skipped speed records without a value in km/h, mph or m/s", str(lane.section.road))
        return math.nan
    return limit
