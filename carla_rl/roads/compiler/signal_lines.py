"""The lines at which signals take effect: one for each lane that a signal governs, however often the file says so."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from carla_rl.roads.compiler.signals import MAIN_LIGHT, VEHICLE_LIGHTS, LanePlace, MapSignal
from carla_rl.roads.map_warnings import MapWarnings
from carla_rl.roads.town import POINT, SIGN_LINE, SIGNAL, STOP_LINE, Signal, Town

# In metres.
RESOLUTION = 0.1
SAME_PLACE_DISTANCE = 12.0  # two signals of a kind that are this close along a lane stop its traffic once
SAME_SIGNAL_DISTANCE = 40.0  # a signal's second line within this distance repeats its first
MAX_JUNCTION_DEPTH = 25.0  # a light or sign that takes effect within this far into a junction is meant for its entrance
MAX_PAINT_DEPTH = 3.0  # the same for a painted stop, whose place is exact


class Line(NamedTuple):
    lane: int
    s: float
    signal: MapSignal


class SignalArrays(NamedTuple):
    """Those of a Town, with `group` and `phase` left at -1."""

    signals: np.ndarray
    stop_lines: np.ndarray
    sign_lines: np.ndarray
    stand_ins: dict[bytes, bytes]  # for a signal whose line was merged, the id on the line that was kept


def place_signals(town: Town, signals: list[MapSignal], warnings: MapWarnings) -> SignalArrays:
    merger = _Merger(town)
    stand_ins = {}
    for kind in Signal:
        lines = [line for signal in signals if signal.kind == kind for line in _lines_of(town, signal)]
        for line, kept in merger.merge(lines):
            stand_ins[line.signal.id.encode()] = kept.signal.id.encode()
            if line.signal is not kept.signal:
                warnings.add("Kept one line where two signals govern a lane in the same place", line.signal.name)

    stop_lines = []
    sign_lines = []
    for line in sorted(merger.kept, key=lambda line: (line.lane, line.signal.id)):
        signal = line.signal
        fields = (line.lane, signal.kind, signal.id.encode(), *_point_at(town, line.lane, line.s))
        if signal.kind in (Signal.LIGHT, Signal.STOP_SIGN):
            stop_lines.append((*fields, -1, -1))
        else:
            sign_lines.append((*fields, signal.limit))
    records = [_signal_record(town, signal) for signal in signals]
    return SignalArrays(
        np.array(records, SIGNAL), np.array(stop_lines, STOP_LINE), np.array(sign_lines, SIGN_LINE), stand_ins
    )


def _lines_of(town: Town, signal: MapSignal) -> list[Line]:
    """CARLA's towns refer to a signal from each way through its junction, each time at another depth. They all become
    one line at the entrance, which is also where the Leaderboard looks for a car that runs a red light."""
    if signal.kind == Signal.SPEED_SIGN:
        return [Line(*place, signal) for place in signal.places]
    max_depth = MAX_PAINT_DEPTH if signal.is_painted else MAX_JUNCTION_DEPTH
    places = {_at_entrance(town, place, max_depth) for place in signal.places}
    entered = {place.lane for place in places if place.s == 0}
    forks = {lane for way in entered for lane in town.predecessors[way] if len(town.successors[lane]) > 1}
    forks = {lane for lane in forks if entered.issuperset(town.successors[lane])}
    places -= {LanePlace(way, 0) for way in entered if town.predecessors[way] and forks >= set(town.predecessors[way])}
    places |= {LanePlace(lane, float(town.lanes["length"][lane])) for lane in forks}
    return [Line(*place, signal) for place in sorted(places)]


def _at_entrance(town: Town, place: LanePlace, max_depth: float) -> LanePlace:
    """The start of the way through a junction that `place` is on, if it is near enough. Otherwise `place` itself."""
    junctions = town.lanes["junction"]
    lane, depth = place
    while junctions[lane] >= 0 and depth < max_depth:
        within = [other for other in town.predecessors[lane] if junctions[other] == junctions[lane]]
        if not within:
            return LanePlace(lane, 0.0)
        if len(within) > 1 or len(town.successors[within[0]]) > 1:
            break
        lane = within[0]
        depth += max(town.lanes["length"][lane], RESOLUTION)
    return place


def _signal_record(town: Town, signal: MapSignal) -> tuple[object, ...]:
    pose = signal.pose
    if signal.places:
        pose = pose._replace(yaw=_point_at(town, *signal.places[0])[3])
    return signal.id.encode(), signal.kind, signal.type.encode(), signal.is_painted, -1, -1, *pose, signal.limit


def _point_at(town: Town, lane: int, s: float) -> list[float]:
    """The fields of a POINT on a lane's centre line."""
    line = town.centre_line(lane)
    length = line["s"][-1]
    steps = max(math.ceil(length / RESOLUTION), 1)
    step = round(s / length * steps) if length else 0
    s = length if step == steps else step * (length / steps)
    return [float(np.interp(s, line["s"], line[field])) for field in POINT.names or ()]


def _rank(signal: MapSignal) -> tuple[bool, ...]:
    """The least is kept: a sign before paint, and a full light before an arrow before a light for walkers."""
    return signal.is_painted, signal.type not in VEHICLE_LIGHTS, signal.type != MAIN_LIGHT


class _Merger:
    """Drops each line that no car can reach or leave without crossing another line for the same stop."""

    def __init__(self, town: Town) -> None:
        self.kept: list[Line] = []
        self._lengths = town.lanes["length"].tolist()
        self._junctions = town.lanes["junction"].tolist()
        self._successors = town.successors
        self._predecessors = town.predecessors
        self._lines: dict[int, list[Line]] = {}

    def merge(self, lines: list[Line]) -> Iterator[tuple[Line, Line]]:
        """Takes the lines of one kind. Yields each that it drops, with one that stands in for it."""
        self._lines = collections.defaultdict(list)
        unique = dict.fromkeys(lines)
        for line in unique:
            self._lines[line.lane].append(line)
        for line in sorted(unique, key=lambda line: _rank(line.signal), reverse=True):
            self._lines[line.lane].remove(line)
            stand_in = self._cover(line, line.lane, -line.s, -1) or self._cover(line, line.lane, -line.s, 1)
            if stand_in is None:
                self._lines[line.lane].append(line)
                self.kept.append(line)
            else:
                yield line, stand_in

    def _cover(self, line: Line, lane: int, start: float, direction: int) -> Line | None:
        """A line for the same stop, if every way upstream (`direction` -1) or downstream from `line` meets one.

        The search has come to `lane`, which begins `start` metres downstream of `line`.
        """
        for other in self._lines[lane]:
            distance = direction * (start + other.s)
            if distance >= 0 and self._stands_in(other, line, distance, direction):
                return other
        end = start + max(self._lengths[lane], RESOLUTION)
        if (end if direction > 0 else -start) > SAME_SIGNAL_DISTANCE:
            return None
        found = None
        for onward in self._successors[lane] if direction > 0 else self._predecessors[lane]:
            onward_start = end if direction > 0 else start - max(self._lengths[onward], RESOLUTION)
            found = self._cover(line, onward, onward_start, direction)
            if found is None:
                return None
        return found

    def _stands_in(self, other: Line, line: Line, distance: float, direction: int) -> bool:
        """Of two lines that rank the same, the first on the way stays."""
        if line.signal.kind == Signal.SPEED_SIGN:
            return other.lane == line.lane and other.signal.limit == line.signal.limit and distance < RESOLUTION
        if other.signal is line.signal:
            return direction < 0 and distance < SAME_SIGNAL_DISTANCE
        ranks = _rank(other.signal), _rank(line.signal)
        is_preferred = ranks[0] <= ranks[1] if direction < 0 else ranks[0] < ranks[1]
        first, second = (other, line) if direction < 0 else (line, other)
        left_a_junction = self._junctions[first.lane] not in (-1, self._junctions[second.lane])
        return is_preferred and distance < SAME_PLACE_DISTANCE and not left_a_junction
