"""A task's routes in one town, with their target speeds, and where a car is along them."""

from __future__ import annotations

import copy
import functools
import math

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.route_split import RouteSplit, Stretch, split_routes, stretches_of
from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner
from carla_rl.roads import routes
from carla_rl.roads.graph import MIN_LANE_WIDTH, SPACING
from carla_rl.roads.town import Town
from carla_rl.sim.scene import POSE, START, BodyKind

BRAKING = 4.0  # m/s² at which the target falls ahead of a bend; half of what the brakes give
RECOVERY = 3.0  # m/s² at which it rises again; about what full throttle gives at 15 m/s
DRIFT_SECONDS = 0.6  # for which a car that starts at an angle may drift on, and still be in its lane
LEADER_GAP = (12.0, 28.0)  # from the ego's centre to the leader's at the start, m

FRENET_STATE = np.dtype(
    [
        ("first", "i8"),  # the car's route is `points[first:end]`
        ("end", "i8"),
        ("index", "i8"),  # the last point that it has passed
        ("start", "f8"),  # metres along the route
        ("goal", "f8"),
        ("s", "f8"),
        ("lateral", "f8"),  # errors, positive to the right
        ("heading", "f8"),
        ("speed", "f8"),  # along the route
        ("target", "f8"),  # the task's speed, lowered for bends and then by EnvCore for hazards
    ]
)
"""A car in the frame of its route."""


class RouteSet:
    """The points of all the routes lie in one array, SPACING apart."""

    def __init__(self, task: TaskConfig, planned: list[routes.Route]) -> None:
        self.task = task
        self.points = np.concatenate([route.points for route in planned])
        corridors = [route.corridor for route in planned if route.corridor is not None]
        self.corridor = np.concatenate(corridors) if corridors else None  # where lane changes are allowed
        limits = [speed_limits(route, task) for route in planned]
        self.limits = np.concatenate(limits)
        self.targets = np.concatenate(
            [target_speeds(route, task, own) for route, own in zip(planned, limits, strict=True)]
        )
        self.bounds = np.cumsum([0] + [len(route.points) for route in planned])  # where each route begins
        self.lengths = np.array([route.length for route in planned])  # to each goal, m
        self.in_use = np.arange(len(planned))  # the routes that episodes are drawn from
        self._split: RouteSplit | None = None

    def split(self, town: Town) -> RouteSplit:
        """Which routes are for training, validation and test."""
        if self._split is None:
            self._split = self._make_split(town) if self.task.split_routes else self._all_in_one_split()
        return self._split

    def _all_in_one_split(self) -> RouteSplit:
        return RouteSplit.shared(len(self.lengths))

    def _make_split(self, town: Town) -> RouteSplit:
        return split_routes([self._stretches(route, town) for route in range(len(self.lengths))])

    def _stretches(self, route: int, town: Town) -> set[Stretch]:
        first = self.bounds[route]
        return stretches_of(self.points[first : first + round(self.lengths[route] / SPACING)], town)

    def for_split(self, split: str, town: Town) -> RouteSet:
        """The same routes under the same numbers, with only those of one split in use."""
        in_use = self.split(town).routes[split]
        restricted = copy.copy(self)
        restricted.in_use = in_use
        return restricted

    def draw_route(self, draws: np.ndarray) -> np.ndarray:
        """Turns uniform draws into numbers of routes."""
        return self.in_use[(draws * len(self.in_use)).astype(int)]

    def route_of(self, frenet: np.ndarray) -> np.ndarray:
        """The number of each car's route."""
        return np.searchsorted(self.bounds, frenet["first"])

    def starts_at(self, route: np.ndarray, distance: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A FRENET_STATE and a START that many metres along these routes.

        The uniform draws, (episodes, 3), are for the offset, the heading and the speed.
        """
        spawn = self.task.spawn
        position = distance / SPACING
        frenet = np.zeros(len(draws), FRENET_STATE)
        frenet["first"] = self.bounds[route]
        frenet["end"] = self.bounds[route + 1]
        frenet["goal"] = self.lengths[route]
        frenet["index"] = frenet["first"] + position.astype(int)

        index = frenet["index"]
        passed = self.points[index]
        following = self.points[index + 1]
        fraction = position % 1
        starts = np.zeros(len(draws), START)
        for field in POSE:
            starts[field] = passed[field] + fraction * (following[field] - passed[field])

        offset = (2 * draws[:, 0] - 1) * spawn.max_offset
        starts["x"] -= offset * np.sin(starts["yaw"])
        starts["y"] += offset * np.cos(starts["yaw"])
        heading_error = (2 * draws[:, 1] - 1) * math.radians(spawn.max_heading)
        starts["yaw"] = (starts["yaw"] + heading_error + math.pi) % math.tau - math.pi
        starts["speed"] = draws[:, 2] * np.minimum(self.targets[index], self.targets[index + 1])
        if spawn.winnable:
            room = self.task.endings.max_offset - offset * np.sign(heading_error)
            drift_per_speed = DRIFT_SECONDS * np.abs(np.sin(heading_error))
            starts["speed"] = np.minimum(starts["speed"], room / np.maximum(drift_per_speed, 1e-9))
        starts["kind"] = BodyKind.VEHICLE
        return frenet, starts

    def draw_leaders(self, frenet: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The point and the START of a car ahead of each ego. There is none where the route is too short."""
        gaps = LEADER_GAP[0] + draws * (LEADER_GAP[1] - LEADER_GAP[0])
        wanted = frenet["index"] + (gaps / SPACING).astype(int)
        indices = np.minimum(wanted, frenet["end"] - 1)
        points = self.points[indices]
        starts = np.zeros(len(frenet), START)
        for field in POSE:
            starts[field] = points[field]
        starts["kind"] = np.where(wanted < frenet["end"], BodyKind.VEHICLE, BodyKind.NONE)
        return indices, starts

    def itineraries(self, link_of_lane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The traffic's links of every route, each followed by -1; and where among them each point is."""
        links = np.insert(link_of_lane[self.points["lane"]], self.bounds[1:], -1)
        is_new = np.append(True, links[1:] != links[:-1])
        return links[is_new], (is_new.cumsum() - 1)[links >= 0]

    def locate(self, frenet: np.ndarray, bodies: np.ndarray) -> None:
        """Updates each FRENET_STATE, in place, from its world's ego."""
        _locate(frenet, bodies, self.points, self.targets, SPACING)

    def ahead(self, frenet: np.ndarray, metres: np.ndarray) -> np.ndarray:
        """The indices of the points that far ahead, (cars, n), for `metres` of shape (n,) or (cars, n)."""
        first = frenet["first"][:, None]
        index = first + np.rint((frenet["s"][:, None] + metres) / SPACING).astype(int)
        return np.clip(index, first, frenet["end"][:, None] - 1)


@functools.lru_cache(maxsize=8)
def route_set_for(task: TaskConfig, town: Town) -> RouteSet:
    """The routes that the task lists for this town, or else those that its rule finds."""
    name = town.name.lower().removesuffix("_opt")
    listed = [route for route in task.listed_routes if route.town.lower() == name]
    if listed:
        return RouteSet(task, [routes.between(town, route.start, route.goal) for route in listed])
    found = routes.by_rule(town, task.routes)
    if not found:
        raise CarlaRLError(
            f"{town.name} has no road for the task {task.name}, which needs {task.routes}, in lanes "
            f"{MIN_LANE_WIDTH} m wide or more. Choose another town, or change the task's `routes` settings."
        )
    return RouteSet(task, found)


def speed_limits(route: routes.Route, task: TaskConfig) -> np.ndarray:
    """The task's speed or, on a route with a corridor, a lower speed limit. That falls as its sign comes nearer."""
    if route.corridor is None:
        return np.full(len(route.points), task.target_speed)
    squared = np.minimum(route.corridor["limit"].astype(float), task.target_speed) ** 2
    return np.sqrt(_with_braking(squared, np.arange(len(squared)) * SPACING))


def target_speeds(route: routes.Route, task: TaskConfig, limits: np.ndarray) -> np.ndarray:
    """Those limits, lowered for the bends between the start and the goal. The passes work on squared speeds."""
    s = np.arange(len(route.points)) * SPACING
    curvature = np.where(s <= route.length, np.abs(route.points["curvature"]), 0)
    squared = np.minimum(limits**2, task.bend_acceleration / np.maximum(curvature, 1e-9))
    recovering = np.minimum.accumulate(squared - 2 * RECOVERY * s) + 2 * RECOVERY * s
    return np.sqrt(np.minimum(_with_braking(squared, s), recovering)).round(9)


def _with_braking(squared: np.ndarray, s: np.ndarray) -> np.ndarray:
    return np.minimum.accumulate((squared + 2 * BRAKING * s)[::-1])[::-1] - 2 * BRAKING * s


@inner
def _locate(frenets: np.ndarray, bodies: np.ndarray, points: np.ndarray, targets: np.ndarray, spacing: float) -> None:
    for world, frenet in enumerate(frenets):
        ego = bodies[world, 0]
        # Walking on from the last index, rather than searching, keeps the car on its own part of a route that
        # crosses itself.
        i = frenet.index
        while i < frenet.end - 2 and _distance_past(points, i + 1, ego.x, ego.y) >= 0:
            i += 1
        while i > frenet.first and _distance_past(points, i, ego.x, ego.y) < 0:
            i -= 1

        since = _distance_past(points, i, ego.x, ego.y)
        until = -_distance_past(points, i + 1, ego.x, ego.y)
        position = since / max(since + until, 1e-3)  # outside 0 to 1 beyond the route's ends
        fraction = min(max(position, 0.0), 1.0)
        a = points[i]
        b = points[i + 1]
        yaw = a.yaw + fraction * (b.yaw - a.yaw)
        cos = math.cos(yaw)
        sin = math.sin(yaw)
        dx = ego.x - a.x - fraction * (b.x - a.x)
        dy = ego.y - a.y - fraction * (b.y - a.y)

        frenet.index = i
        frenet.s = (i - frenet.first + position) * spacing
        frenet.lateral = dy * cos - dx * sin
        frenet.heading = (ego.yaw - yaw + math.pi) % (2 * math.pi) - math.pi
        frenet.speed = ego.vx * cos + ego.vy * sin
        frenet.target = targets[i] + fraction * (targets[i + 1] - targets[i])


@inner
def _distance_past(points: np.ndarray, i: int, x: float, y: float) -> float:
    """How far (x, y) lies beyond point `i`, along its heading."""
    return (x - points[i].x) * math.cos(points[i].yaw) + (y - points[i].y) * math.sin(points[i].yaw)
