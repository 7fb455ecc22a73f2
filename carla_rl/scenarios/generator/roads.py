"""A town's driving lanes joined into tracks, and what lies beside them every few metres.

A track is either a lane from one junction or fork to the next, or one way through a junction. `u` is metres along it.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import enum
import functools
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from carla_rl.roads.leaderboard.nearest import s_beside
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.leaderboard.planner import Span
from carla_rl.roads.leaderboard.smooth import CHANGE_TIME, MAX_CHANGE_LENGTH, MIN_CHANGE_LENGTH, speed_limit
from carla_rl.roads.town import LaneType, Signal, Town
from carla_rl.scenarios.junctions import LIGHT_REACH, MAX_WAY_LANES
from carla_rl.scenarios.waypoints import Side, Waypoint

STEP = 5.0  # between samples, m
MIN_WIDTH = 2.6  # of a lane to drive in, m
MIN_PARKING_WIDTH = 2.0
MAX_TURN = math.radians(150)  # routes make no U-turns
KEYPOINT_ROOM = 16.0  # that a lane change leaves to the end of its lane section, for the keypoint that makes it, m
SIDES: tuple[Side, Side] = ("left", "right")
OTHER_SIDE: dict[Side, Side] = {"left": "right", "right": "left"}


class Beside(enum.IntFlag):
    """What is on one side of a lane."""

    LANE = enum.auto()  # of the same direction
    OPEN_LANE = enum.auto()  # one that is wide enough, and that the markings allow a change to
    ONCOMING = enum.auto()
    PARKING = enum.auto()
    KERB = enum.auto()  # no traffic at all


SAMPLE = np.dtype(
    [(name, "i4") for name in ("track", "lane", *SIDES)]
    + [(name, "f8") for name in ("u", "yaw", "curvature", "width", "limit")]
)
"""A place on a track outside junctions. `left` and `right` are Besides, and `curvature` has no sign."""


class Place(NamedTuple):
    track: int
    u: float


class Piece(NamedTuple):
    """A range of a track. In a route, the next piece is on a successor, or begins beside this one's end."""

    track: int
    start: float
    end: float


@dataclasses.dataclass(slots=True)
class Track:
    lanes: list[int]
    offsets: list[float]  # the u at which each lane begins
    length: float
    junction: int  # the id of the first that it goes through, or -1
    heading: float  # at its end
    turn: float  # to the right, of a way through a junction
    signal: Signal | None  # at its end, or at the entry of its junction
    successors: list[int] = dataclasses.field(default_factory=list)
    predecessors: list[int] = dataclasses.field(default_factory=list)


class Roads:
    def __init__(self, town: Town) -> None:
        self._town = weakref.ref(town)
        self._length: list[float] = town.lanes["length"].tolist()
        self._junction: list[int] = town.lanes["junction"].tolist()
        self._heading: list[float] = town.points["yaw"][town.lanes["end"] - 1].tolist()
        self._stop_lines = collections.defaultdict(list)
        for lane, s, kind in town.stop_lines[["lane", "s", "kind"]].tolist():
            self._stop_lines[lane].append((s, Signal(kind)))

        self.tracks = [self._track(lanes) for lanes in self._chains()]
        self.place_of_lane = {
            lane: Place(number, offset)
            for number, track in enumerate(self.tracks)
            for lane, offset in zip(track.lanes, track.offsets, strict=True)
        }
        self.has_bike_lanes = bool((town.layout["type"] == LaneType.BIKING).any())
        self.samples = _samples(town, self.tracks)
        self._widths: list[float] = self.samples["width"].tolist()
        self._first_sample: list[int] = np.searchsorted(self.samples["track"], range(len(self.tracks) + 1)).tolist()
        self._is_open = {side: (self.samples[side] & Beside.OPEN_LANE > 0).tolist() for side in SIDES}
        for number in range(len(self.tracks)):
            self._link(number)

    @property
    def town(self) -> Town:
        town = self._town()
        assert town is not None
        return town

    def _chains(self) -> Iterator[list[int]]:
        town = self.town
        lanes = [lane for lane in town.driving_lanes.tolist() if self._junction[lane] < 0]
        following = {}
        for lane in lanes:
            after = town.successors[lane]
            if len(after) == 1 and self._junction[after[0]] < 0 and len(town.predecessors[after[0]]) == 1:
                following[lane] = after[0]
        continued = set(following.values())
        unused = set(lanes)
        for first in sorted(lanes, key=continued.__contains__):  # what is left at the end are closed loops
            chain = []
            lane = first
            while lane in unused:
                unused.remove(lane)
                chain.append(lane)
                lane = following.get(lane, -1)
            if chain:
                yield chain

    def _track(self, lanes: list[int], entry: Track | None = None) -> Track:
        """A way through a junction has an `entry`."""
        *offsets, length = itertools.accumulate((self._length[lane] for lane in lanes), initial=0.0)
        before, after = LIGHT_REACH
        signals = [entry.signal] if entry else []
        for lane, offset in zip(lanes, offsets, strict=True):
            for s, kind in self._stop_lines.get(lane, ()):
                if offset + s < after if entry else offset + s > length - before:
                    signals.append(kind)
        signal = min((each for each in signals if each is not None), default=None)
        heading = self._heading[lanes[-1]]
        turn = math.remainder(heading - entry.heading, math.tau) if entry else 0.0
        return Track(lanes, offsets, length, self._junction[lanes[0]], heading, turn, signal)

    def _link(self, number: int) -> None:
        """Adds the ways from the end of a track, one to each lane that it leads to."""
        successors = self.town.successors
        entry = self.tracks[number]
        queue = collections.deque([lane] for lane in successors[entry.lanes[-1]])
        seen = set()
        while queue:
            *inside, lane = queue.popleft()
            if lane in seen or len(inside) > MAX_WAY_LANES:
                continue
            seen.add(lane)
            if self._junction[lane] >= 0:
                queue.extend([*inside, lane, successor] for successor in successors[lane])
                continue
            chain = [number, self.place_of_lane[lane].track]
            if inside:
                way = self._track(inside, entry)
                if abs(way.turn) > MAX_TURN:
                    continue
                chain.insert(1, len(self.tracks))
                self.tracks.append(way)
            for earlier, later in itertools.pairwise(chain):
                self.tracks[earlier].successors.append(later)
                self.tracks[later].predecessors.append(earlier)

    def lane_at(self, track: int, u: float) -> tuple[int, float]:
        """The lane, and s on it."""
        each = self.tracks[track]
        index = max(bisect.bisect(each.offsets, u) - 1, 0)
        return each.lanes[index], u - each.offsets[index]

    def waypoint(self, track: int, u: float) -> Waypoint:
        return Waypoint(self.town, *self.lane_at(track, u))

    def limit(self, track: int, u: float) -> float:
        return speed_limit(self.town, *self.lane_at(track, u))

    def end_of(self, track: int) -> Place:
        return Place(track, self.tracks[track].length)

    def whole(self, track: int) -> Piece:
        return Piece(track, 0.0, self.tracks[track].length)

    def opens(self, track: int) -> bool:
        """Whether this track outside junctions begins from nothing, as a turning lane does."""
        return self._widths[self._first_sample[track]] < MIN_WIDTH / 2

    def closes(self, track: int) -> bool:
        return self._widths[self._first_sample[track + 1] - 1] < MIN_WIDTH / 2

    def spans(self, piece: Piece) -> list[Span]:
        track = self.tracks[piece.track]
        return [
            Span(lane, max(piece.start - offset, 0.0), min(piece.end - offset, self._length[lane]))
            for lane, offset in zip(track.lanes, track.offsets, strict=True)
            if offset < piece.end and offset + self._length[lane] > piece.start
        ]

    def has(self, track: int, u: float, side: Side, what: Beside) -> bool:
        """Whether any of `what` is beside this place, which is outside junctions."""
        index = min(self._first_sample[track] + int(max(u, 0.0) / STEP), self._first_sample[track + 1] - 1)
        return bool(self.samples[side][index] & what.value)

    def neighbour(self, track: int, u: float, side: Side) -> Place | None:
        """The place beside this one, on a driving lane of its direction."""
        town = self.town
        lane, s = self.lane_at(track, u)
        layout = town.layout[lane]
        other = int(layout[side])
        if other not in self.place_of_lane or layout[f"{side}_is_oncoming"]:
            return None
        other_track, offset = self.place_of_lane[other]
        return Place(other_track, offset + s_beside(town, lane, s, other))

    def change_length(self, track: int, u: float) -> float:
        """Of a lane change that begins here, with a little to spare."""
        return min(max(CHANGE_TIME * self.limit(track, u), MIN_CHANGE_LENGTH), MAX_CHANGE_LENGTH) + STEP

    def change(self, track: int, u: float, side: Side, squeeze: float = 1.0) -> Place | None:
        """The neighbour, if a lane change to it can begin here and have that share of its length."""
        if self.tracks[track].junction >= 0 or u < 1:
            return None
        first = self._first_sample[track] + int(u / STEP)
        if first >= self._first_sample[track + 1] or not self._is_open[side][first]:
            return None
        end = first + math.ceil(squeeze * self.change_length(track, u) / STEP) + 1
        lane, s = self.lane_at(track, u)
        has_room = end <= self._first_sample[track + 1] and 1 < s < self._length[lane] - KEYPOINT_ROOM
        return self.neighbour(track, u, side) if has_room and all(self._is_open[side][first:end]) else None

    @functools.cached_property
    def ways_by_junction(self) -> dict[int, list[int]]:
        """The tracks that go through each junction and no other."""
        ways = collections.defaultdict(list)
        for number, track in enumerate(self.tracks):
            if track.junction >= 0 and all(self._junction[lane] == track.junction for lane in track.lanes):
                ways[track.junction].append(number)
        return ways


@per_town
def roads_of(town: Town) -> Roads:
    return Roads(town)


def length_of(pieces: list[Piece]) -> float:
    return sum(piece.end - piece.start for piece in pieces)


def _samples(town: Town, tracks: list[Track]) -> np.ndarray:
    """SAMPLEs by track and u. Each track has one at 0."""
    counts = np.array([int(track.length / STEP) + 1 for track in tracks], int)
    firsts = np.cumsum(counts) - counts
    samples = np.zeros(counts.sum(), SAMPLE)
    if not tracks:
        return samples
    samples["track"] = np.repeat(np.arange(len(tracks)), counts)
    samples["u"] = (np.arange(len(samples)) - np.repeat(firsts, counts)) * STEP
    offsets = np.array([offset for track in tracks for offset in track.offsets])
    first_steps = np.repeat(firsts, [len(track.lanes) for track in tracks]) + np.ceil(offsets / STEP)
    which = np.searchsorted(first_steps, np.arange(len(samples)), "right") - 1
    samples["lane"] = np.array([lane for track in tracks for lane in track.lanes])[which]
    s = samples["u"] - offsets[which]
    samples["limit"] = _limits(town, samples["lane"], s)

    lengths = town.lanes["length"]
    origins = np.cumsum(lengths + 1) - lengths  # of the lanes on one axis, a metre apart
    axis = origins[town.lane_of_point] + town.points["s"]
    lanes = samples["lane"]
    samples["yaw"] = np.unwrap(np.interp(origins[lanes] + s, axis, town.points["yaw"]))
    samples["width"] = np.interp(origins[lanes] + s, axis, town.points["width"])
    samples["curvature"][:-1] = np.abs(np.diff(samples["yaw"])) * (np.diff(samples["track"]) == 0) / STEP

    markings = np.append(np.zeros(1, town.lane_changes.dtype), town.lane_changes)
    starts = origins[town.lane_changes["lane"]] + town.lane_changes["start"]
    marking = markings[np.searchsorted(starts, origins[lanes] + s, "right")]
    share = s / np.maximum(lengths[lanes], 1e-9)
    for side in SIDES:
        other = town.layout[side][lanes]
        is_oncoming = town.layout[f"{side}_is_oncoming"][lanes]
        other_s = np.where(is_oncoming, 1 - share, share) * lengths[other]
        width = np.interp(origins[other] + other_s, axis, town.points["width"])
        kind = np.where(other >= 0, town.layout["type"][other], -1)
        is_lane = (kind == LaneType.DRIVING) & ~is_oncoming
        may_cross = (marking["lane"] == lanes) & (s <= marking["end"]) & marking[side]
        samples[side] = (
            Beside.LANE * is_lane
            + Beside.OPEN_LANE * (is_lane & may_cross & (width >= MIN_WIDTH))
            + Beside.ONCOMING * ((kind == LaneType.DRIVING) & is_oncoming & (width >= MIN_WIDTH))
            + Beside.PARKING * ((kind == LaneType.PARKING) & (width >= MIN_PARKING_WIDTH))
            + Beside.KERB * _is_outermost(town, side)[lanes]
        )
    return samples


def _limits(town: Town, lanes: np.ndarray, s: np.ndarray) -> np.ndarray:
    """Looks one up only where it may have changed since the sample before."""
    known = town.speed_limits
    span = town.lanes["length"].max() + 1
    rows = np.searchsorted(known["lane"] * span + known["s"], lanes * span + s, "right")
    _, firsts, inverse = np.unique(rows, return_index=True, return_inverse=True)
    return np.array([speed_limit(town, lanes[first], s[first]) for first in firsts])[inverse]


def _is_outermost(town: Town, side: Side) -> np.ndarray:
    """For each lane, whether its road has no driving lane further to that side."""
    lanes = np.arange(len(town.lanes))
    is_reversed = np.zeros(len(lanes), bool)
    is_outermost = np.ones(len(lanes), bool)
    while (is_left := is_outermost & (lanes >= 0)).any():
        layout = town.layout[lanes]
        other_side = OTHER_SIDE[side]
        lanes = np.where(is_left, np.where(is_reversed, layout[other_side], layout[side]), -1)
        is_reversed ^= np.where(is_reversed, layout[f"{other_side}_is_oncoming"], layout[f"{side}_is_oncoming"])
        is_outermost &= (lanes < 0) | (town.layout["type"][lanes] != LaneType.DRIVING)
    return is_outermost
