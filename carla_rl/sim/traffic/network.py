"""A town as traffic sees it: links between forks and merges, their conflict zones, and their right of way."""

from __future__ import annotations

import collections
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from carla_rl.roads.cache import tables
from carla_rl.roads.graph import MIN_LANE_WIDTH, SPACING, LaneGraph
from carla_rl.roads.grid import Grid
from carla_rl.roads.town import LEVEL_GAP, Signal, Town
from carla_rl.sim.scene import CAR_EXTENTS
from carla_rl.sim.traffic.overlap import touching_ranges
from carla_rl.sim.vehicle import REAR_AXLE

HALF_LENGTH, HALF_WIDTH = CAR_EXTENTS[:2]
CONFLICT_MARGIN = 0.25  # kept free around a car's box in a junction, m

# How far before and after its link a car's centre can be, with the car still in another's way, m.
LEAD_IN = 6.0
LEAD_OUT = 3.0

MERGE_LENGTH = 60.0  # links that merge are checked for conflicts only over this many metres before their ends,
MERGE_SLACK = 9.0  # and this many more
SOURCE_LENGTH = 4 * LEAD_OUT  # cars respawn within this many metres of where a road enters the map
SPAWN_GRID_CELL = 64.0
ENTRY_S = -HALF_LENGTH - 0.3  # where a car's centre is when its front is about to enter a link
MAX_STRAIGHT_TURN = math.radians(35)  # a link that turns less goes straight on
DUPLICATE_LINE_DISTANCE = 20.0  # a signal's second stop line within this many metres repeats its first

WAYPOINT = np.dtype(
    [
        ("x", "f8"),
        ("y", "f8"),
        ("z", "f8"),
        ("yaw", "f8"),
        ("slope", "f8"),
        ("curvature", "f8"),
        ("cos", "f8"),  # of a car's heading here, which in a curve points outwards of `yaw`
        ("sin", "f8"),
        ("s", "f8"),  # metres into the link
        ("link", "i4"),
        ("is_spawn_point", "?"),
    ],
    align=True,
)

LINK = np.dtype(
    [
        ("length", "f8"),
        ("spacing", "f8"),  # of its waypoints
        ("zone_start", "f8"),  # its conflict zone: a car whose centre is outside this range of s is in nobody's way
        ("zone_end", "f8"),
        ("min_radius", "f8"),
        ("first_waypoint", "i4"),
        ("last_waypoint", "i4"),  # inclusive
        ("priority", "i4"),  # the higher has the right of way
        ("in_roundabout", "i4"),
        ("junction", "i8"),  # its id, or -1
        # Its slices of the RoadNetwork's last four arrays.
        ("successor_first", "i4"),
        ("successor_end", "i4"),
        ("predecessor_first", "i4"),
        ("predecessor_end", "i4"),
        ("conflict_first", "i4"),
        ("conflict_end", "i4"),
        ("stop_line_first", "i4"),
        ("stop_line_end", "i4"),
    ]
)
"""Consecutive lanes with no fork or merge between them."""

CONFLICT = np.dtype([("own_end", "f8"), ("other_end", "f8"), ("other_link", "i8")])
"""Cars on a link and on `other_link` can touch, until the first is past `own_end` or the second past `other_end`."""

LINK_STOP_LINE = np.dtype([("s", "f8"), ("town_index", "i4"), ("sign", "i4")])
"""`town.stop_lines[town_index]`, `s` metres into a link. `sign` numbers its stop sign, or is -1 for a light."""


class _LinkStopLine(NamedTuple):
    """A LINK_STOP_LINE while the network is being built."""

    s: float
    town_index: int
    sign: int


class RoadNetwork(NamedTuple):
    """Flat arrays that kernels can read. Each link has a slice of each of the last four."""

    links: np.ndarray  # LINK
    waypoints: np.ndarray  # WAYPOINT
    spawn_points: np.ndarray  # indices of waypoints
    respawn_points: np.ndarray  # those where a road enters the map, or all of them if no road does
    link_of_lane: np.ndarray  # -1 for a lane that traffic does not use
    lane_offsets: np.ndarray  # how many metres into its link each lane begins
    signs: np.ndarray  # for each of the town's stop lines, its `sign` as in LINK_STOP_LINE
    successors: np.ndarray  # the links that traffic chooses from: those that avoid dead ends, if there are any
    predecessors: np.ndarray
    conflicts: np.ndarray  # CONFLICT
    stop_lines: np.ndarray  # LINK_STOP_LINE


@tables.shared(touching_ranges)
def network_of(town: Town) -> RoadNetwork:
    """Builds a town's traffic network, once."""
    graph = LaneGraph(town)
    chains = _lane_chains(graph)
    link_of_lane = np.full(len(town.lanes), -1)
    lane_offsets = np.zeros(len(town.lanes))
    for link, chain in enumerate(chains):
        link_of_lane[chain] = link
        lane_offsets[chain[1:]] = town.lanes["length"][chain[:-1]].cumsum()
    successors = [link_of_lane[graph.successors[chain[-1]]].tolist() for chain in chains]
    predecessors = [link_of_lane[graph.predecessors[chain[0]]].tolist() for chain in chains]
    junctions = town.lanes["junction"][[chain[0] for chain in chains]]

    links = np.zeros(len(chains), LINK)
    links["junction"] = junctions
    links["length"] = [max(graph.total_length(chain), 0.01) for chain in chains]
    links["spacing"] = links["length"] / np.ceil(links["length"] / SPACING)
    links["in_roundabout"] = [graph.touches_roundabout(chain) for chain in chains]
    extended = [_extended_waypoints(graph, chain, links[link], link) for link, chain in enumerate(chains)]
    link_waypoints = [_within_link(points, length) for points, length in zip(extended, links["length"], strict=True)]
    links["last_waypoint"] = np.cumsum([len(points) for points in link_waypoints]) - 1
    links["first_waypoint"] = np.append(0, links["last_waypoint"][:-1] + 1)
    links["min_radius"] = [1 / max(np.abs(points["curvature"]).max(), 1e-6) for points in link_waypoints]

    conflicts = _find_conflicts(links, extended, junctions, successors, predecessors)
    _, signal_numbers = np.unique(town.stop_lines["signal"], return_inverse=True)
    signs = np.where(town.stop_lines["kind"] == Signal.STOP_SIGN, signal_numbers, -1)
    stop_lines = _link_stop_lines(graph, chains, predecessors, signs)
    yield_lanes = town.sign_lines["lane"][town.sign_lines["kind"] == Signal.YIELD_SIGN]
    has_sign = np.isin(np.arange(len(links)), link_of_lane[yield_lanes])
    has_sign |= [any(line.sign >= 0 for line in lines) for lines in stop_lines]
    links["priority"] = _priorities(links, link_waypoints, successors, predecessors, has_sign)

    endless = _endless_links(successors, predecessors)
    allows_spawning = (junctions < 0) & np.array([not each for each in conflicts])
    if endless.any():
        allows_spawning &= endless
    waypoints = np.concatenate([points.view(np.uint8) for points in link_waypoints]).view(WAYPOINT)  # far quicker
    _restrict_spawn_points(waypoints, links, allows_spawning)
    spawn_points = np.flatnonzero(waypoints["is_spawn_point"])
    is_source = np.array([not each for each in predecessors])
    at_source = (is_source[waypoints["link"]] & (waypoints["s"] < SOURCE_LENGTH))[spawn_points]
    choices = [_prefer_endless(options, endless) for options in successors]
    return RoadNetwork(
        links=links,
        waypoints=waypoints,
        spawn_points=spawn_points,
        respawn_points=spawn_points[at_source] if at_source.any() else spawn_points,
        link_of_lane=link_of_lane,
        lane_offsets=lane_offsets,
        signs=signs,
        successors=_flatten(links, "successor", choices, np.dtype("i4")),
        predecessors=_flatten(links, "predecessor", predecessors, np.dtype("i4")),
        conflicts=_flatten(links, "conflict", conflicts, CONFLICT),
        stop_lines=_flatten(links, "stop_line", stop_lines, LINK_STOP_LINE),
    )


@tables.shared(network_of, touching_ranges)
def spawn_point_grid(town: Town) -> Grid:
    """Finds the network's `spawn_points` by their place."""
    network = network_of(town)
    places = np.stack([network.waypoints[axis][network.spawn_points] for axis in "xy"], 1)
    return Grid(places[:, None], reach=0.0, cell=SPAWN_GRID_CELL, ids=network.spawn_points)


def _flatten(links: np.ndarray, name: str, lists: list[list[Any]], dtype: np.dtype) -> np.ndarray:
    """Joins a list for each link into one array, and sets the links' `NAME_first` and `NAME_end`."""
    bounds = np.cumsum([0, *map(len, lists)])
    links[f"{name}_first"] = bounds[:-1]
    links[f"{name}_end"] = bounds[1:]
    return np.array(list(itertools.chain.from_iterable(lists)), dtype)


def _lane_chains(graph: LaneGraph) -> list[list[int]]:
    """The lanes of each link."""
    junction = graph.town.lanes["junction"]
    next_in_chain = {}
    for lane in graph.lanes:
        if len(graph.successors[lane]) == 1:
            successor = graph.successors[lane][0]
            if len(graph.predecessors[successor]) == 1 and junction[lane] == junction[successor]:
                next_in_chain[lane] = successor

    chains = []
    unused = set(graph.lanes)
    continuations = set(next_in_chain.values())
    # The lanes that begin a chain come first. Whatever is unused after them is a closed loop.
    for lane in sorted(graph.lanes, key=lambda lane: lane in continuations):
        chain = []
        while lane in unused:
            unused.remove(lane)
            chain.append(lane)
            lane = next_in_chain.get(lane, -1)
        if chain:
            chains.append(chain)
    return chains


def _extended_waypoints(graph: LaneGraph, chain: list[int], link: np.void, link_index: int) -> np.ndarray:
    """The link's waypoints, with those of the straightest way into it and out of it."""
    lanes, lead_length = graph.extend_backwards(chain, LEAD_IN)
    s = np.concatenate(
        [
            np.arange(-LEAD_IN, 0, SPACING),
            np.linspace(0, link["length"], round(link["length"] / link["spacing"]) + 1),
            link["length"] + np.arange(SPACING, LEAD_OUT + 0.1, SPACING),
        ]
    )
    points = graph.sample(graph.extend(lanes, lead_length + s[-1]), lead_length + s)
    waypoints = np.zeros(len(s), WAYPOINT)
    for field in ("x", "y", "z", "yaw", "slope", "curvature"):
        waypoints[field] = points[field]
    rear_curvature = np.interp(s - REAR_AXLE, s, points["curvature"])
    heading = points["yaw"] - np.arctan(REAR_AXLE * rear_curvature)
    waypoints["cos"] = np.cos(heading)
    waypoints["sin"] = np.sin(heading)
    waypoints["s"] = s
    waypoints["link"] = link_index
    waypoints["is_spawn_point"] = points["width"] >= MIN_LANE_WIDTH
    return waypoints


def _within_link(waypoints: np.ndarray, length: float) -> np.ndarray:
    first, end = np.searchsorted(waypoints["s"], (-1e-6, length + 1e-6))
    return waypoints[first:end]


def _restrict_spawn_points(waypoints: np.ndarray, links: np.ndarray, allows_spawning: np.ndarray) -> None:
    """Keeps the spawn points on these links that are a metre clear of any conflict zone of the links next to them."""
    link = waypoints["link"]
    waypoints["is_spawn_point"] &= allows_spawning[link]
    waypoints["is_spawn_point"] &= waypoints["s"] > LEAD_OUT + 1
    waypoints["is_spawn_point"] &= waypoints["s"] < links["length"][link] - LEAD_IN - 1


def _find_conflicts(
    links: np.ndarray,
    extended: list[np.ndarray],
    junctions: np.ndarray,
    successors: list[list[int]],
    predecessors: list[list[int]],
) -> list[list[tuple[float, float, int]]]:
    """Each link's CONFLICTs; also sets its conflict zone. Links that fork or follow one another have no conflict."""
    downstream = []  # the links within two steps of each
    for options in successors:
        downstream.append(set(options).union(*(successors[link] for link in options)))

    merging = [_merging_part(points, length) for points, length in zip(extended, links["length"], strict=True)]
    car_size = HALF_LENGTH + CONFLICT_MARGIN, HALF_WIDTH + CONFLICT_MARGIN
    conflicts: list[list[tuple[float, float, int]]] = [[] for _ in links]
    links["zone_start"] = np.inf
    links["zone_end"] = -np.inf
    for a, b in _candidate_pairs(junctions, predecessors):
        merge = not set(successors[a]).isdisjoint(successors[b])
        fork = not set(predecessors[a]).isdisjoint(predecessors[b])
        consecutive = a in downstream[b] or b in downstream[a]
        if not merge and (consecutive or fork):
            continue
        points = merging if merge else extended
        first_a, last_a, first_b, last_b = touching_ranges(points[a], points[b], *car_size, LEVEL_GAP)
        if first_a == np.inf:
            continue
        conflicts[a].append((last_a, last_b, b))
        conflicts[b].append((last_b, last_a, a))
        for link, first, last in ((a, first_a, last_a), (b, first_b, last_b)):
            links["zone_start"][link] = min(links["zone_start"][link], first - SPACING)
            links["zone_end"][link] = max(links["zone_end"][link], last)
    return conflicts


def _candidate_pairs(junctions: np.ndarray, predecessors: list[list[int]]) -> list[tuple[int, int]]:
    """The pairs of links that share a junction or lead into the same link."""
    links_of_junction = collections.defaultdict(list)
    for link in np.flatnonzero(junctions >= 0).tolist():
        links_of_junction[junctions[link]].append(link)
    pairs: set[tuple[int, int]] = set()
    for group in itertools.chain(links_of_junction.values(), predecessors):
        pairs.update(itertools.combinations(sorted(group), 2))
    return sorted(pairs)


def _merging_part(waypoints: np.ndarray, length: float) -> np.ndarray:
    return waypoints[np.searchsorted(waypoints["s"], length - MERGE_LENGTH - MERGE_SLACK, "right") :]


def _link_stop_lines(
    graph: LaneGraph, chains: list[list[int]], predecessors: list[list[int]], signs: np.ndarray
) -> list[list[_LinkStopLine]]:
    """Each link's stop lines in order, without those that repeat an earlier line of the same signal."""
    town_lines = graph.town.stop_lines
    lengths = [graph.total_length(chain) for chain in chains]
    lines_of_lane = collections.defaultdict(list)
    for index, lane in enumerate(town_lines["lane"].tolist()):
        lines_of_lane[lane].append(index)
    all_lines = []
    for chain in chains:
        lines = []
        lane_start = 0.0
        for lane in chain:
            for index in lines_of_lane[lane]:
                lines.append(_LinkStopLine(lane_start + town_lines["s"][index], index, signs[index]))
            lane_start += graph.length[lane]
        all_lines.append(sorted(lines))

    def is_duplicate(link: int, line: _LinkStopLine) -> bool:
        earlier = [other for other in all_lines[link] if other < line]
        for predecessor in predecessors[link]:
            earlier += [other._replace(s=other.s - lengths[predecessor]) for other in all_lines[predecessor]]
        nearby = [other.town_index for other in earlier if line.s - other.s < DUPLICATE_LINE_DISTANCE]
        return town_lines["signal"][line.town_index] in town_lines["signal"][nearby]

    return [[line for line in lines if not is_duplicate(link, line)] for link, lines in enumerate(all_lines)]


def _priorities(
    links: np.ndarray,
    link_waypoints: list[np.ndarray],
    successors: list[list[int]],
    predecessors: list[list[int]],
    has_sign: np.ndarray,
) -> np.ndarray:
    """Ranks the links by right of way.

    A roundabout counts most, then having no stop or yield sign, going straight, leaving a through road, and being
    short.
    """
    is_straight = [abs(points["yaw"][-1] - points["yaw"][0]) < MAX_STRAIGHT_TURN for points in link_waypoints]
    is_through_road = [any(is_straight[link] for link in options) for options in successors]

    def sort_key(link: int) -> tuple[float, ...]:
        must_yield = has_sign[link] or any(has_sign[other] for other in predecessors[link])
        leaves_through_road = any(is_through_road[other] for other in predecessors[link])
        in_roundabout = links["in_roundabout"][link]
        return in_roundabout, not must_yield, is_straight[link], leaves_through_road, -links["length"][link]

    return np.argsort(sorted(range(len(links)), key=sort_key))


def _endless_links(successors: list[list[int]], predecessors: list[list[int]]) -> np.ndarray:
    """Marks the links from which a car can drive on for ever."""
    ways_on = np.array([len(options) for options in successors])
    dead_ends = np.flatnonzero(ways_on == 0).tolist()
    while dead_ends:
        for link in predecessors[dead_ends.pop()]:
            ways_on[link] -= 1
            if ways_on[link] == 0:
                dead_ends.append(link)
    return ways_on > 0


def _prefer_endless(options: list[int], endless: np.ndarray) -> list[int]:
    preferred = [link for link in options if endless[link]]
    return preferred if preferred else options
