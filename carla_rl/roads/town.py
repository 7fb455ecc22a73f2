"""A town: the lanes, markings and signals of a road network, as flat arrays.

Everything is in CARLA's world frame (left-handed, so yaw grows towards the right), in metres and radians.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable

import numpy as np

from carla_rl.roads.grid import Grid

LEVEL_GAP = 3.0
"""Things further apart than this in height, beyond what a slope explains, are on different levels."""


class Surface(enum.IntEnum):
    """What a lane is for."""

    DRIVING = 0
    PAVED = 1  # shoulders, parking and the like: road that no route uses
    SIDEWALK = 2


class LaneType(enum.IntEnum):
    """OpenDRIVE's lane types, grouped by who may use them."""

    DRIVING = 0
    BIDIRECTIONAL = 1  # a central lane that both directions turn from
    PARKING = 2
    BIKING = 3
    SHOULDER = 4
    RESTRICTED = 5  # bus lanes and the like
    SIDEWALK = 6


class Signal(enum.IntEnum):
    """What a light, a sign or a word painted on the road tells the traffic. The first two have stop lines."""

    LIGHT = 0
    STOP_SIGN = 1
    YIELD_SIGN = 2
    SPEED_SIGN = 3


POINT = np.dtype([(name, "f8") for name in ("x", "y", "z", "yaw", "width", "s")])
"""A point of a lane's centre line. Points run in the direction of travel, `s` from 0; yaw is unwrapped."""

LANE = np.dtype(
    [(name, "i4") for name in ("road", "section", "id", "junction", "surface", "first", "end")] + [("length", "f8")]
)
"""A lane of one OpenDRIVE lane section. It owns `points[first:end]`; `junction` is -1 outside junctions."""

MARKING = np.dtype([(name, "f8") for name in ("x0", "y0", "x1", "y1", "z")] + [("yellow", "?"), ("double", "?")])
"""A straight piece of painted line. A broken line has one for each dash."""

STOP_LINE = np.dtype(
    [("lane", "i4"), ("kind", "i4"), ("signal", "S32"), *POINT.descr, ("group", "i4"), ("phase", "i4")]
)
"""Where a signal, named by its OpenDRIVE id, stops the traffic of one lane. The lights of a `group` take turns, by
increasing `phase` from 0; both are -1 for a sign."""

SIGNAL = np.dtype(
    [("id", "S32"), ("kind", "i4"), ("type", "S8"), ("is_painted", "?"), ("group", "i4"), ("phase", "i4")]
    + [(name, "f8") for name in ("x", "y", "z", "yaw", "limit")]
)
"""A light or sign where it stands, with its OpenDRIVE id and type. `yaw` is the heading of the traffic that it governs.
A speed sign has a `limit`, in m/s. Where several SIGNALs stop a lane in one place, such as a stop sign and a painted
stop, the lane's one stop line carries the id of one of them."""

SIGN_LINE = np.dtype([("lane", "i4"), ("kind", "i4"), ("signal", "S32"), *POINT.descr, ("limit", "f8")])
"""Where a yield sign or a speed sign takes effect on one lane."""

LANE_LAYOUT = np.dtype(
    [("type", "i4"), ("left", "i4"), ("right", "i4"), ("left_is_oncoming", "?"), ("right_is_oncoming", "?")]
)
"""A lane's LaneType, and the lanes that touch it on its driver's left and right, or -1."""

LANE_CHANGE = np.dtype([("lane", "i4"), ("start", "f8"), ("end", "f8"), ("left", "?"), ("right", "?")])
"""A range of a lane's `s`, and whether the marking there may be crossed to the neighbour on each side. A town's
are sorted by lane and `start`, and leave out the ranges where neither may."""

SPEED_LIMIT = np.dtype([("lane", "i4"), ("s", "f8"), ("signed", "f8"), ("recorded", "f8")])
"""The limits from `s` to the lane's next SPEED_LIMIT, in m/s or NaN: that of the last speed sign on the way here, and
that of the road's own record. A town's are sorted by lane and `s`, and each driving lane has one at 0."""

CROSSWALK = np.dtype([("corners", "f8", (4, 2)), ("z", "f8")])
"""A marked pedestrian crossing. Its corners are x and y, in order around it."""


def _empty(dtype: np.dtype | type) -> Callable[[], np.ndarray]:
    return lambda: np.zeros(0, dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Town:
    """A compiled road network. Elsewhere, a lane is an index of `lanes`, and a piece an index of `points`."""

    name: str
    digest: str  # identifies the OpenDRIVE text
    lanes: np.ndarray  # LANE
    points: np.ndarray  # POINT
    links: np.ndarray  # (n, 2) int32: a driving lane, and one that it leads into
    markings: np.ndarray  # MARKING
    stop_lines: np.ndarray  # STOP_LINE

    # These are empty in the town of an episode that release 0.1.0 stored.
    signals: np.ndarray = dataclasses.field(default_factory=_empty(SIGNAL))
    sign_lines: np.ndarray = dataclasses.field(default_factory=_empty(SIGN_LINE))
    layout: np.ndarray = dataclasses.field(default_factory=_empty(LANE_LAYOUT))  # one for each lane
    section_lengths: np.ndarray = dataclasses.field(default_factory=_empty(float))  # of each lane's reference line
    lane_changes: np.ndarray = dataclasses.field(default_factory=_empty(LANE_CHANGE))
    speed_limits: np.ndarray = dataclasses.field(default_factory=_empty(SPEED_LIMIT))
    crosswalks: np.ndarray = dataclasses.field(default_factory=_empty(CROSSWALK))
    warnings: np.ndarray = dataclasses.field(default_factory=_empty(np.str_))  # what was skipped or repaired

    def centre_line(self, lane: int) -> np.ndarray:
        """A lane's POINTs, as a view."""
        return self.points[self.lanes["first"][lane] : self.lanes["end"][lane]]

    @functools.cached_property
    def driving_lanes(self) -> np.ndarray:
        return np.flatnonzero(self.lanes["surface"] == Surface.DRIVING)

    @functools.cached_property
    def successors(self) -> list[list[int]]:
        """The lane graph: for each lane, those that it leads into."""
        successors: list[list[int]] = [[] for _ in range(len(self.lanes))]
        for lane, successor in self.links.tolist():
            successors[lane].append(successor)
        return successors

    @functools.cached_property
    def predecessors(self) -> list[list[int]]:
        predecessors: list[list[int]] = [[] for _ in range(len(self.lanes))]
        for lane, successor in self.links.tolist():
            predecessors[successor].append(lane)
        return predecessors

    @functools.cached_property
    def lane_of_point(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lanes)), self.lanes["end"] - self.lanes["first"])

    def speed_limit(self, lane: int, s: float) -> float:
        """In m/s: that of the last sign on the way to this place, or else the road's own. NaN if there is neither."""
        first, end = np.searchsorted(self.speed_limits["lane"], [lane, lane + 1])
        if first == end:
            return math.nan
        limit = self.speed_limits[first + np.searchsorted(self.speed_limits["s"][first + 1 : end], s, "right")]
        return float(limit["recorded"] if math.isnan(limit["signed"]) else limit["signed"])

    def may_change(self, lane: int, s: float) -> tuple[bool, bool]:
        """Whether the markings at this place may be crossed to the lane's left neighbour, and to its right one."""
        first, end = np.searchsorted(self.lane_changes["lane"], [lane, lane + 1])
        spans = self.lane_changes[first:end]
        here = spans[(spans["start"] <= s) & (s <= spans["end"])]
        return bool(here["left"].any()), bool(here["right"].any())

    def pieces(self, *surfaces: Surface) -> np.ndarray:
        """The indices `i` for which points `i` and `i + 1` bound a piece of lane with one of these surfaces."""
        lane = self.lane_of_point
        same_lane = lane[:-1] == lane[1:]
        has_surface = np.isin(self.lanes["surface"][lane[:-1]], surfaces)
        return np.flatnonzero(same_lane & has_surface)

    def outlines(self, pieces: np.ndarray, margin: float = 0.0) -> np.ndarray:
        """The four corners of each piece, (n, 4, 2), grown by `margin` on every side."""
        start = self.points[pieces]
        end = self.points[pieces + 1]
        corners = []
        for point, along, across in ((start, -1, -1), (end, 1, -1), (end, 1, 1), (start, -1, 1)):
            ahead = along * margin
            right = across * (point["width"] / 2 + margin)
            cos = np.cos(point["yaw"])
            sin = np.sin(point["yaw"])
            x = point["x"] + ahead * cos - right * sin
            y = point["y"] + ahead * sin + right * cos
            corners.append(np.stack([x, y], 1))
        return np.stack(corners, 1)

    def project(
        self, pieces: np.ndarray, x: np.ndarray | float, y: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The nearest point to (x, y) on each piece's centre line: its fraction of the way along, and its distance."""
        start = self.points[pieces]
        end = self.points[pieces + 1]
        dx = end["x"] - start["x"]
        dy = end["y"] - start["y"]
        fraction = np.clip(((x - start["x"]) * dx + (y - start["y"]) * dy) / (dx * dx + dy * dy + 1e-12), 0, 1)
        distance = np.hypot(start["x"] + fraction * dx - x, start["y"] + fraction * dy - y)
        return fraction, distance

    @functools.cached_property
    def ground(self) -> Grid:
        """Finds the pieces of lane under and just beside a position."""
        pieces = self.pieces(*Surface)
        return Grid(self.outlines(pieces), reach=1.0, cell=4.0, ids=pieces)
