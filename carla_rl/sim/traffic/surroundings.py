"""The roads and sidewalks around each route, where `placement = "route"` keeps the traffic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.jit import kernel
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Town
from carla_rl.sim.traffic.network import network_of, spawn_point_grid

SAMPLE_SPACING = 10.0  # of the points of a route from which distances are measured, m
SPAWN_FRACTION = 0.8  # of the reach, within which cars spawn; so none leaves as soon as it has come
SIDEWALK_REACH = 20.0  # how far from the route walkers start, m
LANE_PER_CAR = 25.0  # no more cars start than the lanes have room for at this many metres each


class Corridor(NamedTuple):
    """What lies around one route."""

    line: np.ndarray  # (n, 2): x and y along the route
    spawn_points: np.ndarray  # indices of waypoints
    nodes: np.ndarray  # indices of the sidewalks' nodes

    @property
    def room(self) -> int:
        """For how many cars."""
        return int(len(self.spawn_points) * SPACING / LANE_PER_CAR)


class Surroundings:
    """Finds a route's corridor when it is first driven. After that, nothing here depends on the size of the town."""

    def __init__(self, town: Town, nodes: np.ndarray, reach: float, routes: Sequence[np.ndarray]) -> None:
        """`routes` has the ROUTE_POINTs of each."""
        self._waypoints = network_of(town).waypoints
        self._spawn_point_grid = spawn_point_grid(town)
        self._nodes = nodes
        self._reach = reach
        self._routes = routes
        self._corridors: dict[int, Corridor] = {}

    def corridor(self, route: int) -> Corridor:
        if route not in self._corridors:
            samples = self._routes[route][:: round(SAMPLE_SPACING / SPACING)]
            line = np.stack([samples["x"], samples["y"]], 1)
            nodes = np.flatnonzero(_is_within(self._nodes, line, SIDEWALK_REACH))
            self._corridors[route] = Corridor(line, self._spawn_points_near(line), nodes)
        return self._corridors[route]

    def _spawn_points_near(self, line: np.ndarray) -> np.ndarray:
        reach = SPAWN_FRACTION * self._reach
        x, y = (line.min(0) + line.max(0)) / 2
        candidates = self._spawn_point_grid.around(x, y, np.ptp(line, axis=0).max() / 2 + reach).astype(int)
        return candidates[_is_within(self._waypoints[candidates], line, reach)]

    def strays(self, route: int, bodies: np.ndarray) -> np.ndarray:
        """Marks the bodies that have left the route's corridor."""
        return ~_is_within(bodies, self.corridor(route).line, self._reach) & (bodies["kind"] != 0)


@kernel
def _is_within(places: np.ndarray, line: np.ndarray, reach: float) -> np.ndarray:
    is_within = np.zeros(len(places), np.bool_)
    min_x = line[:, 0].min() - reach
    max_x = line[:, 0].max() + reach
    min_y = line[:, 1].min() - reach
    max_y = line[:, 1].max() + reach
    for i, place in enumerate(places):
        if not (min_x < place.x < max_x and min_y < place.y < max_y):
            continue
        for k in range(len(line)):
            if (place.x - line[k, 0]) ** 2 + (place.y - line[k, 1]) ** 2 < reach * reach:
                is_within[i] = True
                break
    return is_within
