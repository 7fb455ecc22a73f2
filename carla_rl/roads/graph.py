"""Walking the lane graph, and laying evenly spaced points along the way."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.roads.town import Surface, Town

SPACING = 0.5  # metres between the points of a path
NARROWEST = 2.4  # the least lane width that a car uses
LONGEST_ROUNDABOUT = 250.0
ROUNDNESS = 0.25  # how much a roundabout's radius may vary, as a share of its mean; a square's varies by 0.36

ROUTE_POINT = np.dtype(
    [(name, "f8") for name in ("x", "y", "z", "yaw", "width", "curvature", "slope", "to_light")]
    + [("lane", "i4"), ("light", "i4")]
)
"""`light` is the next stop line (-1 if none), `to_light` metres ahead. Yaw has no jumps."""


class LaneGraph:
    """The lanes that a car fits on."""

    def __init__(self, town: Town) -> None:
        self.town = town
        self.length: list[float] = town.lanes["length"].tolist()
        self.lanes = [int(lane) for lane in town.driving_lanes if town.centre_line(lane)["width"].max() >= NARROWEST]
        fits = set(self.lanes)
        self.following = [[lane for lane in lanes if lane in fits] for lanes in town.successors]
        self.preceding: list[list[int]] = [[] for _ in town.lanes]
        for lane in self.lanes:
            for successor in self.following[lane]:
                self.preceding[successor].append(lane)
        self.turn = np.abs(town.points["yaw"][town.lanes["end"] - 1] - town.points["yaw"][town.lanes["first"]])

    @functools.cached_property
    def circulating(self) -> frozenset[int]:
        """The lanes that go round a roundabout: a short, round loop that can be joined and left."""
        found: set[int] = set()
        for lane in self.lanes:
            if lane not in found and len(self.preceding[lane]) > 1 and (loop := self._shortest_loop(lane)):
                path = self.trace(loop)
                radius = np.hypot(path["x"] - path["x"].mean(), path["y"] - path["y"].mean())
                found.update(loop if np.ptp(radius) < ROUNDNESS * radius.mean() else ())
        return frozenset(found)

    def _shortest_loop(self, start: int) -> list[int]:
        queue = [(self.length[start], [start])]
        seen = set()
        while queue and queue[0][0] < LONGEST_ROUNDABOUT:
            length, lanes = heapq.heappop(queue)
            if start in self.following[lanes[-1]]:
                return lanes
            if lanes[-1] not in seen:
                seen.add(lanes[-1])
                for lane in self.following[lanes[-1]]:
                    heapq.heappush(queue, (length + self.length[lane], [*lanes, lane]))
        return []

    def ways(self, lanes: list[int], inside: Callable[[int], bool]) -> Iterator[list[int]]:
        """Every continuation of `lanes`, with no lane twice, up to and including the first that is not `inside`."""
        for lane in self.following[lanes[-1]]:
            if not inside(lane):
                yield [*lanes, lane]
            elif lane not in lanes:
                yield from self.ways([*lanes, lane], inside)

    def starts(self, rng: np.random.Generator, tries: int, repeat: bool) -> list[int]:
        """Lanes to start from, long ones first more often. With `repeat`, a small town's come up several times."""
        lanes = np.array(self.lanes, int)
        order = lanes[np.argsort(rng.exponential(size=len(lanes)) / (self.town.lanes["length"][lanes] + 1e-6))]
        return np.tile(order, 4 if repeat else 1)[:tries].tolist()

    def walk(self, lanes: list[int], length: float, rng: np.random.Generator | None) -> list[int]:
        """Extends `lanes` to `length` metres or a dead end, by random ways or else the straightest."""
        total = sum(self.length[lane] for lane in lanes)
        while total < length and (options := self.following[lanes[-1]]):
            lane = min(options, key=self._turn_ahead) if rng is None else options[rng.integers(len(options))]
            lanes.append(lane)
            total += max(self.length[lane], 0.01)
        return lanes

    def _turn_ahead(self, lane: int) -> float:
        """How far a way through a junction turns. Some files split such a way into several lanes."""
        turn = self.turn[lane]
        road = self.town.lanes["road"][lane]
        for _ in range(20):
            options = self.following[lane]
            if len(options) != 1 or self.town.lanes["road"][options[0]] != road:
                break
            lane = options[0]
            turn += self.turn[lane]
        return float(turn)

    def trace(self, lanes: list[int]) -> np.ndarray:
        """Points SPACING apart along consecutive lanes, up to where they get too narrow."""
        path = self.sample(lanes, np.arange(0.0, max(sum(self.length[lane] for lane in lanes), 2.5 * SPACING), SPACING))
        wide = path["width"] >= NARROWEST
        path = path[np.argmax(wide) :] if not wide[0] and wide.any() else path
        narrow = np.flatnonzero(path["width"] < NARROWEST)
        return path[: max(int(narrow[0]), 1)] if len(narrow) else path

    def sample(self, lanes: list[int], s: np.ndarray) -> np.ndarray:
        """A ROUTE_POINT at each of these rising distances along consecutive lanes."""
        lines = [self.town.centre_line(lane) for lane in lanes]
        offsets = np.cumsum([0.0] + [self.length[lane] for lane in lanes])
        line = np.concatenate(lines)
        along = line["s"] + np.repeat(offsets[:-1], [len(part) for part in lines])
        path = np.zeros(len(s), ROUTE_POINT)
        line["yaw"] = np.unwrap(line["yaw"])
        for field in ("x", "y", "z", "yaw", "width"):
            path[field] = np.interp(s, along, line[field])
        path["lane"] = np.array(lanes)[np.searchsorted(offsets, s, "right").clip(1, len(lanes)) - 1]
        for field, source in (("curvature", "yaw"), ("slope", "z")):  # over 3 m, which hides the steps at joints
            ahead = np.minimum(s + 1.5, s[-1])
            behind = np.maximum(s - 1.5, s[0])
            path[field] = (np.interp(ahead, s, path[source]) - np.interp(behind, s, path[source])) / (ahead - behind)

        stops = self.town.stop_lines
        which_lane, light = np.nonzero(np.array(lanes)[:, None] == stops["lane"])
        at = offsets[which_lane] + stops["s"][light]
        order = np.argsort(at)
        following = np.searchsorted(at[order], s)
        path["light"] = np.append(light[order], -1)[following]
        path["to_light"] = np.append(at[order], np.inf)[following] - s
        return path

    def snap(self, pose: Sequence[float], role: str) -> dict[int, tuple[float, float]]:
        """The lanes within 3 m of a pose that point its way: how far along each it is, and how far off its centre."""
        x, y, yaw = pose
        pieces = self.town.pieces(Surface.DRIVING)
        a = self.town.points[pieces]
        b = self.town.points[pieces + 1]
        dx = b["x"] - a["x"]
        dy = b["y"] - a["y"]
        share = np.clip(((x - a["x"]) * dx + (y - a["y"]) * dy) / (dx * dx + dy * dy + 1e-12), 0, 1)
        off = np.hypot(a["x"] + share * dx - x, a["y"] + share * dy - y)
        aligned = np.cos(a["yaw"] + share * (b["yaw"] - a["yaw"]) - math.radians(yaw)) > math.cos(math.radians(45))
        found: dict[int, tuple[float, float]] = {}
        for i in sorted(np.flatnonzero(aligned & (off < 3)), key=lambda i: off[i]):
            s = a["s"][i] + share[i] * (b["s"][i] - a["s"][i])
            found.setdefault(int(self.town.lane_of_point[pieces[i]]), (float(s), float(off[i])))
        if not found:
            raise CarlaRLError(
                f"in {self.town.name}, no lane within 3 m of the {role} {tuple(pose)} points that way. Give CARLA's "
                "x, y and yaw in degrees (y and yaw are the negatives of OpenDRIVE's); `carla-rl maps show` draws them."
            )
        return found
