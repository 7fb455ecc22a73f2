"""A town: the lanes, markings and stop lines of a road network, as flat arrays.

Everything is in CARLA's world frame (left-handed, so yaw grows towards the right), in metres and radians.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import io
from pathlib import Path

import numpy as np

from carla_rl.roads.grid import Grid

FORMAT = 2
"""The version of compiled towns. Raise it whenever compiling gives another result: caches are keyed by it. Stored
episodes keep towns of earlier versions, so a new array needs a default in `EpisodeArchive.town`."""

LEVEL_GAP = 3.0
"""Things further apart than this in height, beyond what a slope explains, are on different levels."""


class Surface(enum.IntEnum):
    """What a lane is for."""

    DRIVING = 0
    PAVED = 1  # shoulders, parking and the like: road that no route uses
    SIDEWALK = 2


class Signal(enum.IntEnum):
    """What stops the traffic at a stop line."""

    LIGHT = 0
    STOP_SIGN = 1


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

    def centre_line(self, lane: int) -> np.ndarray:
        """A lane's POINTs, as a view."""
        return self.points[self.lanes["first"][lane] : self.lanes["end"][lane]]

    @functools.cached_property
    def driving_lanes(self) -> np.ndarray:
        return np.flatnonzero(self.lanes["surface"] == Surface.DRIVING)

    @functools.cached_property
    def successors(self) -> list[list[int]]:
        """The lane graph: for each lane, those that it leads into."""
        successors: list[list[int]] = [[] for _ in self.lanes]
        for lane, successor in self.links.tolist():
            successors[lane].append(successor)
        return successors

    @functools.cached_property
    def lane_of_point(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lanes)), self.lanes["end"] - self.lanes["first"])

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

    def as_bytes(self) -> bytes:
        """The npz file that `load` reads."""
        buffer = io.BytesIO()
        arrays = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "name"}
        np.savez_compressed(buffer, format=FORMAT, **arrays)
        return buffer.getvalue()

    @staticmethod
    def load(path: Path, name: str) -> Town | None:
        """Reads a compiled town, or returns None if it is missing, damaged or of another format."""
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                arrays = dict(stored)
            if arrays.pop("format") != FORMAT:
                return None
            return Town(name=name, digest=str(arrays.pop("digest")), **arrays)
        except Exception:  # numpy, zipfile and zlib each have errors of their own for a damaged file
            return None
