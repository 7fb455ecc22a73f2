"""Where walkers go: rows of nodes along the pavements, and the places where they cross to the other side."""

from __future__ import annotations

import collections
import functools
import math

import numpy as np

from carla_rl.roads.grid import Grid
from carla_rl.roads.town import LEVEL_GAP, Surface, Town

STRIDE = 2.0  # metres between nodes
KERB = 0.7  # the least distance from a node to a driving lane
JOIN = 2.5  # pavement ends this close continue one another
CORNER = 8.0  # nobody crosses this close to a junction
WIDEST_CROSSING = 40.0

NODE = np.dtype(
    [(name, "f8") for name in ("x", "y", "z", "room")] + [(name, "i4") for name in ("a", "b", "across", "_")]
)
"""`a` and `b` are its neighbours and `across` the node on the other side of the road, or -1. A walker may stray `room`
metres to either side."""


@functools.lru_cache(maxsize=8)
def pavements_of(town: Town) -> np.ndarray:
    lanes = np.flatnonzero((town.lanes["surface"] == Surface.SIDEWALK) & (town.lanes["length"] > 0.5))
    if not len(lanes):
        return np.zeros(0, NODE)
    rows = [_row(town, lane) for lane in lanes.tolist()]
    bounds = np.cumsum([0, *map(len, rows)])
    nodes = np.concatenate(rows)
    nodes["a"], nodes["b"], nodes["across"] = np.arange(len(nodes)) - 1, np.arange(len(nodes)) + 1, -1
    nodes["a"][bounds[:-1]] = nodes["b"][bounds[1:] - 1] = -1
    _join_ends(nodes, [(int(i), "a") for i in bounds[:-1]] + [(int(i) - 1, "b") for i in bounds[1:]])

    sides = collections.defaultdict(list)
    for lane, first, end in zip(town.lanes[lanes], bounds, bounds[1:], strict=False):
        if lane["junction"] < 0:
            sides[lane["road"], lane["section"]].append((lane["id"], np.arange(first, end)))
    near_junction = _distance_to_lanes(town, nodes, CORNER, in_junctions=True) < CORNER
    for pavements in sides.values():
        left, right = ([each for each in pavements if each[0] * sign > 0] for sign in (1, -1))
        if left and right:
            ours, theirs = (min(side, key=lambda each: abs(each[0]))[1] for side in (left, right))
            _pair(nodes, ours[~near_junction[ours]], theirs)
            _pair(nodes, theirs[~near_junction[theirs]], ours)

    kept = (_distance_to_lanes(town, nodes, KERB + 1) >= KERB) & (nodes["room"] >= 0)
    renumbered = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
    nodes = nodes[kept]
    for field in ("a", "b", "across"):
        nodes[field] = renumbered[nodes[field]]
    return nodes


def _row(town: Town, lane: int) -> np.ndarray:
    line = town.centre_line(lane)
    count = math.ceil(line["s"][-1] / STRIDE)
    s = (np.arange(count) + 0.5) * line["s"][-1] / count
    row = np.zeros(count, NODE)
    for field in "xyz":
        row[field] = np.interp(s, line["s"], line[field])
    row["room"] = np.minimum(np.interp(s, line["s"], line["width"]) / 2 - 0.5, 1.0)
    return row


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sqrt(sum((a[axis][:, None] - b[axis]) ** 2 for axis in "xyz"))


def _join_ends(nodes: np.ndarray, ends: list[tuple[int, str]]) -> None:
    """Joins loose ends in pairs, the closest first."""
    at = nodes[[node for node, _ in ends]]
    near = []
    for i in range(len(ends)):
        distance = _distances(at[i : i + 1], at[:i])[0]
        near += [(distance[j], i, j) for j in np.flatnonzero(distance < JOIN + STRIDE / 2).tolist()]
    for _, i, j in sorted(near):
        (a, a_side) = ends[i]
        (b, b_side) = ends[j]
        if a != b and nodes[a_side][a] < 0 and nodes[b_side][b] < 0 and b not in (nodes["a"][a], nodes["b"][a]):
            nodes[a_side][a] = b
            nodes[b_side][b] = a


def _pair(nodes: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> None:
    for node in ours:
        distance = _distances(nodes[node : node + 1], nodes[theirs])[0]
        nodes["across"][node] = theirs[distance.argmin()] if distance.min() < WIDEST_CROSSING else -1


def _distance_to_lanes(town: Town, nodes: np.ndarray, reach: float, in_junctions: bool = False) -> np.ndarray:
    """From each node to the edge of the nearest driving lane, or at least `reach`."""
    pieces = town.pieces(Surface.DRIVING)
    if in_junctions:
        pieces = pieces[town.lanes["junction"][town.lane_of_point[pieces]] >= 0]
    found = np.full(len(nodes), np.inf)
    if len(pieces):
        grid = Grid(town.outlines(pieces), reach, cell=8.0, ids=pieces)
        slices = grid.near(nodes["x"].copy(), nodes["y"].copy())
        counts = slices[:, 1] - slices[:, 0]
        node = np.repeat(np.arange(len(nodes)), counts)
        piece = grid.items[np.arange(len(node)) + np.repeat(slices[:, 1] - counts.cumsum(), counts)]
        at = nodes[node]
        a = town.points[piece]
        b = town.points[piece + 1]
        dx = b["x"] - a["x"]
        dy = b["y"] - a["y"]
        share = np.clip(((at["x"] - a["x"]) * dx + (at["y"] - a["y"]) * dy) / (dx * dx + dy * dy + 1e-12), 0, 1)
        off = np.hypot(a["x"] + share * dx - at["x"], a["y"] + share * dy - at["y"]) - a["width"] / 2
        np.minimum.at(found, node, np.where(np.abs(at["z"] - a["z"]) < LEVEL_GAP, off, np.inf))
    return found
