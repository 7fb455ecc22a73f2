"""The walkers' graph: rows of nodes along the sidewalks, and the places where walkers cross to the other side."""

from __future__ import annotations

import collections
import math

import numpy as np

from carla_rl.jit import inner
from carla_rl.roads.cache import tables
from carla_rl.roads.grid import Grid
from carla_rl.roads.town import LEVEL_GAP, Surface, Town

# All in metres.
NODE_SPACING = 2.0
MIN_SIDEWALK_LENGTH = 0.5
MIN_LANE_DISTANCE = 0.7  # from a node to the edge of a driving lane
EDGE_MARGIN = 0.5  # that a walker keeps to the edge of the sidewalk
MAX_OFFSET = 1.0  # of a walker from the middle of the sidewalk
JOIN_DISTANCE = 2.5  # sidewalk ends this close continue one another
JUNCTION_MARGIN = 8.0  # nobody crosses this close to a junction
MAX_CROSSING_LENGTH = 40.0
GRID_CELL = 8.0

NODE = np.dtype(
    [
        ("x", "f8"),
        ("y", "f8"),
        ("z", "f8"),
        ("max_offset", "f8"),  # how far to either side of it a walker may pass
        ("neighbour_a", "i4"),  # along the sidewalk, or -1
        ("neighbour_b", "i4"),
        ("across", "i4"),  # the node on the other side of the road, or -1
    ],
    align=True,
)


@tables.shared()
def sidewalk_nodes(town: Town) -> np.ndarray:
    """Every NODE of a town."""
    lanes = np.flatnonzero((town.lanes["surface"] == Surface.SIDEWALK) & (town.lanes["length"] > MIN_SIDEWALK_LENGTH))
    if not len(lanes):
        return np.zeros(0, NODE)
    rows = [_nodes_along(town, lane) for lane in lanes.tolist()]
    bounds = np.cumsum([0, *map(len, rows)])
    nodes = np.concatenate(rows, dtype=NODE)
    _link_neighbours(nodes, firsts=bounds[:-1], lasts=bounds[1:] - 1)
    _link_crossings(town, nodes, lanes, bounds)
    return _without_unusable(town, nodes)


def _nodes_along(town: Town, lane: int) -> np.ndarray:
    line = town.centre_line(lane)
    length = line["s"][-1]
    count = math.ceil(length / NODE_SPACING)
    s = (np.arange(count) + 0.5) * length / count
    nodes = np.zeros(count, NODE)
    for axis in "xyz":
        nodes[axis] = np.interp(s, line["s"], line[axis])
    width = np.interp(s, line["s"], line["width"])
    nodes["max_offset"] = np.minimum(width / 2 - EDGE_MARGIN, MAX_OFFSET)
    nodes["across"] = -1
    return nodes


def _distances(nodes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.sqrt(sum((nodes[axis] - others[axis]) ** 2 for axis in "xyz"))


def _link_neighbours(nodes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> None:
    """Links the nodes of each row. Then joins the rows' loose ends in pairs, the closest first."""
    nodes["neighbour_a"] = np.arange(len(nodes)) - 1
    nodes["neighbour_b"] = np.arange(len(nodes)) + 1
    nodes["neighbour_a"][firsts] = -1
    nodes["neighbour_b"][lasts] = -1

    ends = [(node, "neighbour_a") for node in firsts.tolist()]
    ends += [(node, "neighbour_b") for node in lasts.tolist()]
    end_nodes = nodes[[node for node, _ in ends]]
    reach = JOIN_DISTANCE + NODE_SPACING / 2
    grid = Grid(np.stack([end_nodes["x"], end_nodes["y"]], 1)[:, None], reach, cell=GRID_CELL)
    candidates = []
    for i, (first, end) in enumerate(grid.near(end_nodes["x"].copy(), end_nodes["y"].copy()).tolist()):
        nearby = grid.items[first:end]
        distances = _distances(end_nodes[i], end_nodes[nearby])
        candidates += [(distances[k], i, nearby[k]) for k in np.flatnonzero((distances < reach) & (nearby < i))]
    for _, i, j in sorted(candidates):
        node, field = ends[i]
        other, other_field = ends[j]
        both_loose = nodes[field][node] < 0 and nodes[other_field][other] < 0
        already_linked = other in (node, nodes["neighbour_a"][node], nodes["neighbour_b"][node])
        if both_loose and not already_linked:
            nodes[field][node] = other
            nodes[other_field][other] = node


def _link_crossings(town: Town, nodes: np.ndarray, lanes: np.ndarray, bounds: np.ndarray) -> None:
    """Sets `across` between the innermost sidewalks of each road. `lanes[i]` has `nodes[bounds[i] : bounds[i + 1]]`."""
    sections: dict[tuple[int, int], dict[int, np.ndarray]] = collections.defaultdict(dict)
    for i, lane in enumerate(town.lanes[lanes]):
        if lane["junction"] < 0:
            sections[lane["road"], lane["section"]].setdefault(lane["id"], np.arange(bounds[i], bounds[i + 1]))
    near_junction = _distance_to_lanes(town, nodes, JUNCTION_MARGIN, junctions_only=True) < JUNCTION_MARGIN
    for nodes_by_lane_id in sections.values():
        left_ids = [lane_id for lane_id in nodes_by_lane_id if lane_id > 0]
        right_ids = [lane_id for lane_id in nodes_by_lane_id if lane_id < 0]
        if left_ids and right_ids:
            left = nodes_by_lane_id[min(left_ids)]
            right = nodes_by_lane_id[max(right_ids)]
            _link_to_nearest(nodes, left[~near_junction[left]], right)
            _link_to_nearest(nodes, right[~near_junction[right]], left)


@inner
def _link_to_nearest(nodes: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
    for source in sources:
        node = nodes[source]
        least_distance = MAX_CROSSING_LENGTH
        for target in targets:
            other = nodes[target]
            distance = math.sqrt((node.x - other.x) ** 2 + (node.y - other.y) ** 2 + (node.z - other.z) ** 2)
            if distance < least_distance:
                least_distance = distance
                node.across = target


def _without_unusable(town: Town, nodes: np.ndarray) -> np.ndarray:
    """Drops the nodes that are too close to traffic or on too narrow a sidewalk, and renumbers the rest."""
    clear_of_lanes = _distance_to_lanes(town, nodes, MIN_LANE_DISTANCE + 1) >= MIN_LANE_DISTANCE
    keep = clear_of_lanes & (nodes["max_offset"] >= 0)
    new_index = np.where(keep, keep.cumsum() - 1, -1)
    new_index = np.append(new_index, -1)  # so that -1 stays -1
    nodes = nodes[keep]
    for field in ("neighbour_a", "neighbour_b", "across"):
        nodes[field] = new_index[nodes[field]]
    return nodes


def _distance_to_lanes(town: Town, nodes: np.ndarray, reach: float, junctions_only: bool = False) -> np.ndarray:
    """From each node to the edge of the nearest driving lane, or at least `reach`."""
    pieces = town.pieces(Surface.DRIVING)
    if junctions_only:
        pieces = pieces[town.lanes["junction"][town.lane_of_point[pieces]] >= 0]
    nearest = np.full(len(nodes), np.inf)
    grid = Grid(town.outlines(pieces), reach, cell=GRID_CELL, ids=pieces)
    slices = grid.near(nodes["x"].copy(), nodes["y"].copy())
    _lower_to_edges(nearest, nodes, slices, grid.items, town.points, LEVEL_GAP)
    return nearest


@inner
def _lower_to_edges(
    nearest: np.ndarray, nodes: np.ndarray, slices: np.ndarray, pieces: np.ndarray, points: np.ndarray, level_gap: float
) -> None:
    """Lowers each node's `nearest` to its distance from the edges of its slice of `pieces`."""
    for i, node in enumerate(nodes):
        for k in range(slices[i, 0], slices[i, 1]):
            start = points[pieces[k]]
            end = points[pieces[k] + 1]
            if abs(node.z - start.z) < level_gap:
                dx = end.x - start.x
                dy = end.y - start.y
                fraction = ((node.x - start.x) * dx + (node.y - start.y) * dy) / (dx * dx + dy * dy + 1e-12)
                fraction = min(max(fraction, 0.0), 1.0)
                to_centre = math.hypot(start.x + fraction * dx - node.x, start.y + fraction * dy - node.y)
                nearest[i] = min(nearest[i], to_centre - start.width / 2)
