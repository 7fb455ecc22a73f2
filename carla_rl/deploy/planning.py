"""Plans a route for a vehicle that is already somewhere: to a destination, or along a plan that others made."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.roads.graph import SPACING
from carla_rl.roads.leaderboard import planner
from carla_rl.roads.leaderboard.nearest import Place, nearest_lanes
from carla_rl.roads.leaderboard.route_file import RouteSpec
from carla_rl.roads.town import LEVEL_GAP, Town
from carla_rl.scenarios.program import Program, compile_route
from carla_rl.sim.carla.reading.bodies import Body

ARRIVAL_DISTANCE = 2.0  # a vehicle this near its destination has nowhere to drive, m
LANE_CHOICE = 4.5  # a vehicle may belong to a lane that is this much further off than the nearest, m
HEADING_COST = 4.0  # metres of distance that a radian counts as, in choosing among those
LEAD = 2.0  # to a second keypoint, which tells the vehicle's lane from one that crosses it, m
ON_PLAN_DISTANCE = 8.0  # a vehicle that is further from a plan drives to its start first, m
TURNING_ROOM = planner.MAX_STEP_BACK + 2 * LEAD  # ahead of a vehicle that must come round to what is just behind it


def route_to(town: Town, ego: Body, destination: np.ndarray) -> Program | None:
    """It ends on the lane that is nearest to the destination's x, y and z. None if the vehicle is there."""
    goal = _position(town, _place_of(town, destination, "the destination"))
    if math.dist(goal[:2], ego[:2]) < ARRIVAL_DISTANCE:
        return None
    return _compile(town, np.vstack([_keypoints_from(town, ego, goal), goal]))


def route_through(town: Town, ego: Body, keypoints: np.ndarray) -> Program:
    """Through rows of x, y and z, which may be sparse or dense."""
    if len(keypoints) > 1:
        program = _compile(town, keypoints)
        if start_index(program, ego) is not None:
            return program
    return _compile(town, np.vstack([_keypoints_from(town, ego, keypoints[0]), keypoints]))


def start_index(program: Program, ego: Body) -> int | None:
    """The route's nearest point where it first passes the vehicle, in its direction. None if it does not."""
    points = program.route.points[: math.ceil(program.route.length / SPACING) + 1]
    distances = np.hypot(points["x"] - ego.x, points["y"] - ego.y)
    is_near = (distances < ON_PLAN_DISTANCE) & (np.abs(points["z"] - ego.z) < LEVEL_GAP)
    matches = np.flatnonzero(is_near & (np.cos(points["yaw"] - ego.yaw) > 0))
    if not len(matches):
        return None
    first_pass = matches[matches - matches[0] <= 2 * ON_PLAN_DISTANCE / SPACING]
    return int(first_pass[distances[first_pass].argmin()])


def _compile(town: Town, keypoints: np.ndarray) -> Program:
    return compile_route(town, RouteSpec("0", town.name, keypoints), spans=planner.plan(town, keypoints))


def _keypoints_from(town: Town, ego: Body, target: np.ndarray) -> np.ndarray:
    """The first ones of a route from the vehicle to that x, y and z."""
    place = _place_of(town, np.array(ego[:3]), "the vehicle", ego.yaw)
    start = _position(town, place)
    east, north = target[:2] - start[:2]
    is_just_behind = math.hypot(east, north) < TURNING_ROOM and east * math.cos(ego.yaw) + north * math.sin(ego.yaw) < 0
    lane = place.lane
    s = place.s + (TURNING_ROOM if is_just_behind else LEAD)
    while is_just_behind and s > town.lanes["length"][lane] and town.successors[lane]:
        s -= town.lanes["length"][lane]
        lane = town.successors[lane][0]
    return np.array([start, _position(town, Place(lane, s, 0.0))])


def _place_of(town: Town, position: np.ndarray, name: str, yaw: float | None = None) -> Place:
    """On the nearest driving lane or, with a `yaw`, on a near one that heads that way."""

    def cost(place: Place) -> float:
        line = town.centre_line(place.lane)
        lane_yaw = np.interp(place.s, line["s"], line["yaw"])
        return place.distance + (0.0 if yaw is None else HEADING_COST * abs(math.remainder(lane_yaw - yaw, math.tau)))

    place = min(nearest_lanes(town, position[None], tie=0.0 if yaw is None else LANE_CHOICE)[0], key=cost)
    if place.distance > planner.MAX_KEYPOINT_DISTANCE:
        raise CarlaRLError(
            f"{name}, at x={position[0]:.0f}, y={position[1]:.0f}, is {place.distance:.0f} m from the nearest driving "
            f"lane of {town.name}. Choose a place on a road, such as one of the map's spawn points."
        )
    return place


def _position(town: Town, place: Place) -> np.ndarray:
    line = town.centre_line(place.lane)
    return np.array([np.interp(place.s, line["s"], line[axis]) for axis in "xyz"])
