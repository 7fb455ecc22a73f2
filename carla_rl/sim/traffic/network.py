"""A town as traffic sees it: links between forks and joins, and where their cars would touch."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from carla_rl.roads.graph import NARROWEST, SPACING, LaneGraph
from carla_rl.roads.town import LEVEL_GAP, Signal, Town
from carla_rl.sim.scene import CAR_EXTENTS
from carla_rl.sim.vehicle import REAR_AXLE

HALF_LENGTH, HALF_WIDTH = CAR_EXTENTS[:2]
ROOM = 0.25  # kept free around a car's box in a junction
BEFORE, AFTER = 6.0, 3.0  # how far beyond its link a car's centre can be, and the car still be in another's way
ENTRY = -HALF_LENGTH - 0.3  # where a car's centre is when its nose is about to enter a link
STRAIGHT_ON = math.radians(35)
SAME_SIGNAL = 20.0  # a signal's second line within this many metres repeats its first

POSE = np.dtype(
    [(name, "f8") for name in ("x", "y", "z", "yaw", "slope", "curvature", "cos", "sin", "s")]
    + [("link", "i4"), ("spot", "?")],
    align=True,
)
"""A point `s` metres into a link. `cos` and `sin` are of a car's heading there, which in a bend points outwards of
`yaw`. A car may start on a `spot`."""

_RANGES = ("next", "previous", "conflict", "line")
LINK = np.dtype(
    [(name, "f8") for name in ("length", "spacing", "hold", "clear", "radius")]
    + [(name, "i4") for name in ("first", "last", "rank", "circulating")]
    + [(f"{name}_{end}", "i4") for name in _RANGES for end in ("first", "end")]
)
"""Lanes in a row, with no fork or join between them. Its poses are `first` to `last`, inclusive. If it has conflicts,
a car whose centre is before `hold` or past `clear` is in nobody's way. A higher `rank` has the right of way."""

CONFLICT = np.dtype([("own_end", "f8"), ("other_end", "f8"), ("other", "i8")])
"""Cars on a link and on `other` can touch, until either has passed its `end`."""

LINE = np.dtype([("s", "f8"), ("stop_line", "i4"), ("sign", "i4")])
"""One of the town's stop lines. `sign` numbers its stop sign, or is -1 for a light."""


class Network(NamedTuple):
    """Each of the last four arrays is cut into one range for each link."""

    links: np.ndarray  # LINK
    poses: np.ndarray  # POSE
    link_of_lane: np.ndarray
    signs: np.ndarray  # for each of the town's stop lines, as LINE's `sign`
    following: np.ndarray  # the links that traffic chooses from: those that lead on for ever, if there are any
    preceding: np.ndarray
    conflicts: np.ndarray  # CONFLICT
    lines: np.ndarray  # LINE


@functools.lru_cache(maxsize=8)
def network_of(town: Town) -> Network:
    graph = LaneGraph(town)
    chains = _chains(graph)
    link_of_lane = np.full(len(town.lanes), -1)
    for link, chain in enumerate(chains):
        link_of_lane[chain] = link
    following = [link_of_lane[graph.following[chain[-1]]].tolist() for chain in chains]
    preceding = [link_of_lane[graph.preceding[chain[0]]].tolist() for chain in chains]
    junctions = town.lanes["junction"][[chain[0] for chain in chains]]

    links = np.zeros(len(chains), LINK)
    links["length"] = [max(sum(graph.length[lane] for lane in chain), 0.01) for chain in chains]
    links["spacing"] = links["length"] / np.ceil(links["length"] / SPACING)
    links["circulating"] = [not graph.circulating.isdisjoint(chain) for chain in chains]
    swept = [_poses(graph, chain, links[link], link) for link, chain in enumerate(chains)]
    own = [poses[(poses["s"] > -1e-6) & (poses["s"] < links["length"][poses["link"]] + 1e-6)] for poses in swept]
    links["last"] = np.cumsum([len(poses) for poses in own]) - 1
    links["first"] = np.append(0, links["last"][:-1] + 1)
    links["radius"] = [1 / max(np.abs(poses["curvature"]).max(), 1e-6) for poses in own]

    conflicts = _conflicts(links, swept, junctions, following, preceding)
    stops = town.stop_lines
    signs = np.where(stops["kind"] == Signal.STOP_SIGN, np.unique(stops["signal"], return_inverse=True)[1], -1)
    lines = _lines(graph, chains, preceding, signs)
    links["rank"] = _ranks(links, own, following, preceding, lines)

    lasting = _lasting(following)
    poses = np.concatenate(own)
    open_road = (junctions < 0) & np.array([not each for each in conflicts]) & (lasting | ~lasting.any())
    poses["spot"] &= open_road[poses["link"]] & (poses["s"] > AFTER + 1)
    poses["spot"] &= poses["s"] < links["length"][poses["link"]] - BEFORE - 1
    choices = [[link for link in options if lasting[link]] or options for options in following]
    return Network(
        *(links, poses, link_of_lane, signs),
        _flatten(links, "next", choices, np.dtype("i4")),
        _flatten(links, "previous", preceding, np.dtype("i4")),
        _flatten(links, "conflict", conflicts, CONFLICT),
        _flatten(links, "line", lines, LINE),
    )


def _flatten(links: np.ndarray, name: str, lists: list[list[Any]], dtype: np.dtype) -> np.ndarray:
    bounds = np.cumsum([0, *map(len, lists)])
    links[f"{name}_first"] = bounds[:-1]
    links[f"{name}_end"] = bounds[1:]
    return np.array(list(itertools.chain(*lists)), dtype)


def _chains(graph: LaneGraph) -> list[list[int]]:
    junction = graph.town.lanes["junction"]
    onward = {
        lane: options[0]
        for lane in graph.lanes
        if len(options := graph.following[lane]) == 1 == len(graph.preceding[options[0]])
        and junction[lane] == junction[options[0]]
    }
    chains = []
    left = set(graph.lanes)
    continuing = set(onward.values())
    for lane in sorted(graph.lanes, key=continuing.__contains__):  # what is left after the true starts are loops
        chain = []
        while lane in left:
            left.remove(lane)
            chain.append(lane)
            lane = onward.get(lane, -1)
        chains += [chain] if chain else []
    return chains


def _poses(graph: LaneGraph, chain: list[int], link: np.void, number: int) -> np.ndarray:
    """The link's poses, and those of the straightest way into it and out of it."""
    lanes = list(chain)
    lead = 0.0
    while lead < BEFORE and (options := graph.preceding[lanes[0]]):
        lanes.insert(0, min(options, key=lambda lane: graph.turn[lane]))
        lead += max(graph.length[lanes[0]], 0.01)
    s = np.concatenate(
        [
            np.arange(-BEFORE, 0, SPACING),
            np.linspace(0, link["length"], round(link["length"] / link["spacing"]) + 1),
            link["length"] + np.arange(SPACING, AFTER + 0.1, SPACING),
        ]
    )
    points = graph.sample(graph.walk(lanes, lead + s[-1], None), lead + s)
    poses = np.zeros(len(s), POSE)
    for field in ("x", "y", "z", "yaw", "slope", "curvature"):
        poses[field] = points[field]
    heading = points["yaw"] - np.arctan(REAR_AXLE * np.interp(s - REAR_AXLE, s, points["curvature"]))
    poses["cos"] = np.cos(heading)
    poses["sin"] = np.sin(heading)
    poses["s"] = s
    poses["link"] = number
    poses["spot"] = points["width"] >= NARROWEST
    return poses


def _conflicts(
    links: np.ndarray,
    swept: list[np.ndarray],
    junctions: np.ndarray,
    following: list[list[int]],
    preceding: list[list[int]],
) -> list[list[tuple[float, float, int]]]:
    """Each link's CONFLICTs; also sets its `hold` and `clear`. Links that fork or follow one another have none."""
    members = collections.defaultdict(list)
    for link in np.flatnonzero(junctions >= 0).tolist():
        members[junctions[link]].append(link)
    pairs = {pair for group in [*members.values(), *preceding] for pair in itertools.combinations(sorted(group), 2)}
    onward = [{*options, *(far for near in options for far in following[near])} for options in following]
    found: list[list[tuple[float, float, int]]] = [[] for _ in links]
    links["hold"] = np.inf
    links["clear"] = -np.inf
    for a, b in sorted(pairs):
        merging = not set(following[a]).isdisjoint(following[b])
        if not merging and (a in onward[b] or b in onward[a] or not set(preceding[a]).isdisjoint(preceding[b])):
            continue
        ours, theirs = (swept[link][swept[link]["s"] > (links["length"][link] - 60) * merging - 9] for link in (a, b))
        rows, columns = np.nonzero(_touching(ours[:, None], theirs) & _touching(theirs, ours[:, None]))
        if len(rows):
            zones = {a: ours["s"][rows], b: theirs["s"][columns]}
            for link, other in ((a, b), (b, a)):
                found[link].append((zones[link].max(), zones[other].max(), other))
                links["hold"][link] = min(links["hold"][link], zones[link].min() - SPACING)
                links["clear"][link] = max(links["clear"][link], zones[link].max())
    return found


def _touching(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where neither axis of a car at `a` separates it from one at `b`."""
    dx = b["x"] - a["x"]
    dy = b["y"] - a["y"]
    length = HALF_LENGTH + ROOM
    width = HALF_WIDTH + ROOM
    along = np.abs(a["cos"] * b["cos"] + a["sin"] * b["sin"])
    across = np.abs(a["cos"] * b["sin"] - a["sin"] * b["cos"])
    return (
        (np.abs(dx * a["cos"] + dy * a["sin"]) < length + length * along + width * across)
        & (np.abs(dy * a["cos"] - dx * a["sin"]) < width + length * across + width * along)
        & (np.abs(a["z"] - b["z"]) < LEVEL_GAP)
    )


def _lines(
    graph: LaneGraph, chains: list[list[int]], preceding: list[list[int]], signs: np.ndarray
) -> list[list[tuple[float, int, int]]]:
    """Each link's LINEs, in order."""
    stops = graph.town.stop_lines
    lengths = [sum(graph.length[lane] for lane in chain) for chain in chains]
    every = []
    for chain in chains:
        starts = dict(zip(chain, itertools.accumulate([0.0, *(graph.length[lane] for lane in chain)]), strict=False))
        lines = np.flatnonzero(np.isin(stops["lane"], chain)).tolist()
        every.append(sorted((starts[stops["lane"][i]] + stops["s"][i], i, signs[i]) for i in lines))

    def repeats(link: int, s: float, line: int) -> bool:
        earlier = [(at - lengths[other], i) for other in preceding[link] for at, i, _ in every[other]]
        earlier += [(at, i) for at, i, _ in every[link] if (at, i) < (s, line)]
        return any(s - at < SAME_SIGNAL and stops["signal"][i] == stops["signal"][line] for at, i in earlier)

    return [[line for line in lines if not repeats(link, *line[:2])] for link, lines in enumerate(every)]


def _ranks(
    links: np.ndarray,
    poses: list[np.ndarray],
    following: list[list[int]],
    preceding: list[list[int]],
    lines: list[list[tuple[float, int, int]]],
) -> np.ndarray:
    """Circulating comes first, then having no stop sign, going straight, leaving a through road, and a short turn."""
    straight = [abs(each["yaw"][-1] - each["yaw"][0]) < STRAIGHT_ON for each in poses]

    def merit(link: int) -> tuple[float, ...]:
        signed = any(sign >= 0 for each in (link, *preceding[link]) for _, _, sign in lines[each])
        through = any(straight[sibling] for before in preceding[link] for sibling in following[before])
        return links["circulating"][link], not signed, straight[link], through, -links["length"][link]

    return np.argsort(sorted(range(len(links)), key=merit))


def _lasting(following: list[list[int]]) -> np.ndarray:
    """The links from which a car can drive on for ever."""
    lasting = np.ones(len(following), bool)
    while ending := [link for link in np.flatnonzero(lasting) if not lasting[following[link]].any()]:
        lasting[ending] = False
    return lasting
