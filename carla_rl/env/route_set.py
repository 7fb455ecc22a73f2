"""A task's routes in one town, with their target speeds, and where a car is along them."""

from __future__ import annotations

import functools
import math

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.errors import CarlaRLError
from carla_rl.jit import inner
from carla_rl.roads import routes
from carla_rl.roads.graph import NARROWEST, SPACING
from carla_rl.roads.town import Town
from carla_rl.sim.scene import POSE, START, STEP, Kind

BRAKING = 4.0  # m/s² at which the target falls ahead of a bend; half of what the brakes give
RECOVERY = 3.0  # m/s² at which it rises again; about what full throttle gives at 15 m/s
SHORTEST_DRIVE = 5.0  # even in training, no episode starts closer to its goal
LEADER_GAP = (12.0, 28.0)  # from the ego's centre to the leader's, at the start

FRENET_STATE = np.dtype(
    [(name, "i8") for name in ("first", "end", "index")]
    + [(name, "f8") for name in ("start", "goal", "s", "lateral", "heading", "speed", "target")]
)
"""A car on its route, which is `points[first:end]`; it has passed point `index`. `start`, `goal` and `s` are metres
along the route. `lateral` and `heading` are errors, positive to the right; `speed` is along the route.
`target` is the task's speed as lowered for bends and, once `EnvCore` has seen to it, for hazards."""


class RouteSet:
    def __init__(self, task: TaskConfig, found: list[routes.Route]) -> None:
        self.task = task
        self.points = np.concatenate([route.points for route in found])
        self.targets = np.concatenate([_target_speeds(route, task) for route in found])
        self.bounds = np.cumsum([0] + [len(route.points) for route in found])
        self.lengths = np.array([route.length for route in found])

    def draw_starts(self, draws: np.ndarray, evaluating: bool) -> tuple[np.ndarray, np.ndarray]:
        """Turns uniform draws, (episodes, 5), into a FRENET_STATE and a START for each episode."""
        task = self.task
        within = task.spawn.within if evaluating and task.spawn.within is not None else np.inf
        route = (draws[:, 0] * len(self.lengths)).astype(int)
        ahead = min(task.max_steps * STEP * task.target_speed, task.routes.min_length) if evaluating else SHORTEST_DRIVE
        return self.starts_at(route, draws[:, 1] * np.clip(self.lengths[route] - ahead, 0, within), draws[:, 2:5])

    def starts_at(self, route: np.ndarray, metres: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same that far along these routes. The draws, (episodes, 3), are for the offset, heading and speed."""
        task = self.task
        s = metres / SPACING
        frenet = np.zeros(len(draws), FRENET_STATE)
        frenet["first"] = self.bounds[route]
        frenet["end"] = self.bounds[route + 1]
        frenet["goal"] = self.lengths[route]
        frenet["index"] = frenet["first"] + s.astype(int)
        share = s % 1

        here = self.points[frenet["index"]]
        following = self.points[frenet["index"] + 1]
        starts = np.zeros(len(draws), START)
        for field in POSE:
            starts[field] = here[field] + share * (following[field] - here[field])
        offset = (2 * draws[:, 0] - 1) * task.spawn.max_offset
        starts["x"] -= offset * np.sin(starts["yaw"])
        starts["y"] += offset * np.cos(starts["yaw"])
        heading = (2 * draws[:, 1] - 1) * math.radians(task.spawn.max_heading)
        starts["yaw"] = (starts["yaw"] + heading + math.pi) % math.tau - math.pi
        starts["speed"] = draws[:, 2] * np.minimum(self.targets[frenet["index"]], self.targets[frenet["index"] + 1])
        starts["kind"] = Kind.VEHICLE
        return frenet, starts

    def draw_leaders(self, frenet: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The point and the START of a car ahead of each FRENET_STATE."""
        gaps = LEADER_GAP[0] + draws * (LEADER_GAP[1] - LEADER_GAP[0])
        indices = frenet["index"] + (gaps / SPACING).astype(int)
        starts = np.zeros(len(frenet), START)
        points = self.points[np.minimum(indices, frenet["end"] - 1)]
        for field in POSE:
            starts[field] = points[field]
        starts["kind"] = np.where(indices < frenet["end"], Kind.VEHICLE, Kind.NONE)
        return np.minimum(indices, frenet["end"] - 1), starts

    def itineraries(self, link_of_lane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The traffic's links of every route, each followed by -1; and where among them each point is."""
        links = np.insert(link_of_lane[self.points["lane"]], self.bounds[1:], -1)
        new = np.append(True, links[1:] != links[:-1])
        return links[new], (new.cumsum() - 1)[links >= 0]

    def locate(self, frenet: np.ndarray, bodies: np.ndarray) -> None:
        """Updates each FRENET_STATE, in place, from its world's ego."""
        _locate(frenet, bodies, self.points, self.targets, SPACING)

    def ahead(self, frenet: np.ndarray, metres: np.ndarray) -> np.ndarray:
        """The indices of the points that far ahead, (places, n), for `metres` of shape (n,) or (places, n)."""
        index = frenet["first"][:, None] + np.rint((frenet["s"][:, None] + metres) / SPACING).astype(int)
        return np.clip(index, frenet["first"][:, None], frenet["end"][:, None] - 1)


@functools.lru_cache(maxsize=8)
def route_set_for(task: TaskConfig, town: Town) -> RouteSet:
    listed = [route for route in task.listed_routes if route.town.lower() == town.name.lower().removesuffix("_opt")]
    found = [routes.between(town, route.start, route.goal) for route in listed] or routes.by_rule(town, task.routes)
    if not found:
        raise CarlaRLError(
            f"{town.name} has no road for the task {task.name}, which needs {task.routes}, in lanes "
            f"{NARROWEST} m wide or more. Choose another town, or change the task's `routes` settings."
        )
    return RouteSet(task, found)


def _target_speeds(route: routes.Route, task: TaskConfig) -> np.ndarray:
    """The task's speed, lowered for the bends between the start and the goal."""
    s = np.arange(len(route.points)) * SPACING
    curvature = np.where(s <= route.length, np.abs(route.points["curvature"]), 0)
    squared = np.minimum(task.target_speed**2, task.bend_acceleration / np.maximum(curvature, 1e-9))
    braking = np.minimum.accumulate((squared + 2 * BRAKING * s)[::-1])[::-1] - 2 * BRAKING * s
    recovering = np.minimum.accumulate(squared - 2 * RECOVERY * s) + 2 * RECOVERY * s
    return np.sqrt(np.minimum(braking, recovering)).round(9)


@inner
def _locate(frenet: np.ndarray, bodies: np.ndarray, points: np.ndarray, targets: np.ndarray, spacing: float) -> None:
    for world in range(len(frenet)):
        place = frenet[world]
        ego = bodies[world, 0]
        # Walking on from the last index, rather than searching, keeps the car on its own part of a route that
        # crosses itself.
        i = place.index
        while i < place.end - 2 and _past(points, i + 1, ego.x, ego.y) >= 0:
            i += 1
        while i > place.first and _past(points, i, ego.x, ego.y) < 0:
            i -= 1
        a = points[i]
        b = points[i + 1]
        since = _past(points, i, ego.x, ego.y)
        until = -_past(points, i + 1, ego.x, ego.y)
        share = since / max(since + until, 1e-3)
        within = min(max(share, 0.0), 1.0)
        yaw = a.yaw + within * (b.yaw - a.yaw)
        cos = math.cos(yaw)
        sin = math.sin(yaw)
        place.index, place.s = i, (i - place.first + share) * spacing
        place.lateral = (ego.y - a.y - within * (b.y - a.y)) * cos - (ego.x - a.x - within * (b.x - a.x)) * sin
        place.heading = (ego.yaw - yaw + math.pi) % (2 * math.pi) - math.pi
        place.speed = ego.vx * cos + ego.vy * sin
        place.target = targets[i] + within * (targets[i + 1] - targets[i])


@inner
def _past(points: np.ndarray, i: int, x: float, y: float) -> float:
    """How far (x, y) lies beyond point `i`, along its heading."""
    return (x - points[i].x) * math.cos(points[i].yaw) + (y - points[i].y) * math.sin(points[i].yaw)
