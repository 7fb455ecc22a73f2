"""Divides a town's routes among training, validation and test, so that they share as little road as the town allows."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Town

SPLITS = ("train", "validation", "test")
HELD_OUT = {"test": 0.2, "validation": 0.15}  # fractions of the routes
MIN_TRAINING_FRACTION = 0.35  # of the routes, once those that overlap held-out ones are left out

# How much of the shorter of two routes in different splits may lie on the other, and whether that counts the other
# side of the road. The first rule that leaves enough routes is taken.
OVERLAP_RULES = ((0.05, True), (0.25, True), (0.25, False), (0.5, False), (0.7, False))

SAMPLE_SPACING = 5.0  # of the points by which routes are compared, m
STRETCH_LENGTH = 20.0  # roads are compared in stretches this long, m

Stretch = tuple[Hashable, bool]
"""A piece of road with all its lanes, and which side of it."""


@dataclasses.dataclass(frozen=True)
class RouteSplit:
    routes: Mapping[str, Any]  # for each of SPLITS, a sequence of the numbers of its routes
    is_apart: bool  # whether no route is in two splits
    shared_road: float  # the fraction of the test routes' length that training drives too, in the same direction
    is_generated: bool = False  # each number is the seed of a route

    @staticmethod
    def shared(count: int) -> RouteSplit:
        return RouteSplit.shared_among(np.arange(count))

    @staticmethod
    def shared_among(numbers: np.ndarray | Sequence[int]) -> RouteSplit:
        return RouteSplit(dict.fromkeys(SPLITS, numbers), is_apart=False, shared_road=1.0)

    def as_dict(self) -> dict[str, int | float | bool]:
        counts = {split: len(numbers) for split, numbers in self.routes.items()}
        return {**counts, "apart": self.is_apart, "shared_road": self.shared_road, "generated": self.is_generated}


def split_routes(stretches: Sequence[set[Stretch]]) -> RouteSplit:
    """Takes the stretches of each route. The same routes always give the same split."""
    roads = [{road for road, _ in own} for own in stretches]
    overlaps = {True: _overlaps(roads), False: _overlaps(stretches)}
    for most, both_sides in OVERLAP_RULES:
        routes = _hold_out(overlaps[both_sides] > most)
        if routes is not None:
            return RouteSplit(routes, is_apart=True, shared_road=shared_road(routes, stretches))
    return RouteSplit.shared(len(stretches))


def shared_road(routes: Mapping[str, np.ndarray], stretches: Sequence[set[Stretch]]) -> float:
    trained = {stretch for route in routes["train"] for stretch in stretches[route]}
    return float(np.mean([stretch in trained for route in routes["test"] for stretch in stretches[route]]))


def split_groups(groups: Sequence[Sequence[int]]) -> RouteSplit:
    """For routes that come in groups which share nothing, such as those of one junction. No group is divided."""
    chosen = _hold_out(np.eye(len(groups), dtype=bool))
    if chosen is None:
        numbers = np.sort(np.concatenate(groups))
        return RouteSplit(dict.fromkeys(SPLITS, numbers), is_apart=False, shared_road=1.0)
    routes = {split: np.sort(np.concatenate([groups[group] for group in own])) for split, own in chosen.items()}
    return RouteSplit(routes, is_apart=True, shared_road=0.0)


def stretches_of(points: np.ndarray, town: Town) -> set[Stretch]:
    """Those that a route's ROUTE_POINTs pass over. Neighbouring lanes give the same ones."""
    samples = points[:: round(SAMPLE_SPACING / SPACING)]
    stretches: set[Stretch] = set()
    for lane in np.unique(samples["lane"]).tolist():
        reference = int(_reference_lanes(town)[lane])
        line = town.centre_line(reference)
        own = samples[samples["lane"] == lane]
        nearest = np.hypot(own["x"][:, None] - line["x"], own["y"][:, None] - line["y"]).argmin(1)
        along = line["s"][nearest] + _distance_past(own, line[nearest])
        side = bool(town.lanes["id"][lane] > 0)
        stretches.update(((reference, int(s // STRETCH_LENGTH)), side) for s in np.maximum(along, 0))
    return stretches


def _distance_past(points: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """How far each point lies beyond its origin, along the origin's heading."""
    dx = points["x"] - origins["x"]
    dy = points["y"] - origins["y"]
    return dx * np.cos(origins["yaw"]) + dy * np.sin(origins["yaw"])


@functools.lru_cache(maxsize=8)
def _reference_lanes(town: Town) -> np.ndarray:
    """For each lane, the first one of its lane section."""
    sections = town.lanes["road"].astype(np.int64) << 32 | town.lanes["section"]
    _, first, inverse = np.unique(sections, return_index=True, return_inverse=True)
    return first[inverse]


def _overlaps(parts: Sequence[Collection[Hashable]]) -> np.ndarray:
    """For each pair of routes, the fraction of the shorter that they share."""
    routes_on = collections.defaultdict(list)
    for route, own in enumerate(parts):
        for part in own:
            routes_on[part].append(route)
    shared = np.zeros((len(parts), len(parts)))
    for routes in routes_on.values():
        shared[np.ix_(routes, routes)] += 1
    sizes = shared.diagonal()
    return shared / np.minimum(sizes[:, None], sizes)


def _hold_out(is_near: np.ndarray) -> dict[str, np.ndarray] | None:
    """Splits in which no route `is_near` one of another split. None if that leaves too few."""
    count = len(is_near)
    order = np.random.default_rng(0).permutation(count)
    is_near = is_near[np.ix_(order, order)]
    free = np.ones(count, bool)
    routes = {}
    for split, fraction in HELD_OUT.items():
        chosen = _cluster(is_near, free, max(round(fraction * count), 1))
        if not chosen.any():
            return None
        free &= ~is_near[chosen].any(0)
        routes[split] = np.sort(order[chosen])
    if free.sum() < max(int(MIN_TRAINING_FRACTION * count), 1):
        return None
    routes["train"] = np.sort(order[free])
    return {split: routes[split] for split in SPLITS}


def _cluster(is_near: np.ndarray, free: np.ndarray, size: int) -> np.ndarray:
    """Marks up to `size` of the free routes. It keeps to those near the ones that it has, and so leaves most free."""
    chosen = np.zeros_like(free)
    lost = np.zeros_like(free)  # to the other splits
    for _ in range(min(size, int(free.sum()))):
        candidates = np.flatnonzero(lost & free & ~chosen)
        if len(candidates):
            newly_lost = (is_near[candidates] & free & ~lost).sum(1)
            route = candidates[newly_lost.argmin()]
        else:
            route = np.argmax(free & ~chosen)
        chosen[route] = True
        lost |= is_near[route]
    return chosen
