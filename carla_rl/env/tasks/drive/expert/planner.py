"""Runs the expert's stages for each world, and turns its plan into an action."""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np

from carla_rl.env.actions import to_actions
from carla_rl.env.state import PAST_STEPS, EnvState
from carla_rl.env.tasks.drive.expert import junctions, lateral, occupancy, prediction, projection, speed
from carla_rl.env.tasks.drive.routes import DriveRoutes
from carla_rl.jit import Fields
from carla_rl.roads.graph import SPACING
from carla_rl.roads.leaderboard.per_town import per_town
from carla_rl.roads.town import Signal, Town
from carla_rl.scenarios.runtime.engine import lane_of_point
from carla_rl.sim import contact, vehicle
from carla_rl.sim.scene import STEP

POINTS_BEHIND = round(60 / SPACING)
POINTS_AHEAD = round(180 / SPACING)
MAX_LANES = 6
LESS_WANTED_LANE = 60.0  # the cost of each place down the list of lanes, in metres of progress
FALLING_BACK = 0.7  # of the speed limit, at which an ego that cannot change lanes lets a gap come to it
PULLED_OUT = 0.3  # m
SQUEEZING_SECONDS = 12.0  # held up for this long, the ego passes oncoming cars closely


class Command(NamedTuple):
    """For `vehicle.pedal_to_follow` and `vehicle.steer_to_follow`."""

    acceleration: float
    target_speed: float
    preview_curvature: float
    axle_curvature: float
    lateral_error: float
    heading_error: float


STAND = Command(-10.0, 0.0, 0.0, 0.0, 0.0, 0.0)


class _Situation(NamedTuple):
    """Of one ego. Each `s` counts from POINTS_BEHIND points behind it, as the arrays of its route do."""

    s: float
    offset: float
    held_up: float
    limit: float
    signal: float  # the s at which it must stop for one
    settled: float
    top_speed: float
    extents: tuple[float, float]
    motion: Fields  # these three as the kernels take them
    pose: Fields
    road: Fields
    tracks: np.ndarray
    targets: np.ndarray
    limits: np.ndarray


class _Course(NamedTuple):
    """What `lateral.plan` returns."""

    stop: float
    may_abort: bool
    pass_end: float
    crosses_centre: bool


class Planner:
    """For one town. Its arrays are only room to work in."""

    def __init__(self, town: Town) -> None:
        self._ground = contact.ground_of(town)
        self._layout = town.layout
        self._is_sign = town.stop_lines["kind"] == Signal.STOP_SIGN
        lanes = np.arange(len(town.lanes) + 1)
        links = town.links[np.argsort(town.links[:, 0], kind="stable")]
        order = np.lexsort((town.stop_lines["s"], town.stop_lines["lane"]))
        lines = np.zeros(len(order), prediction.LINE)
        lines["s"] = town.stop_lines["s"][order]
        lines["index"] = order
        lines["is_light"] = ~self._is_sign[order]
        self._lanes = (
            *(self._ground.items, town.points, lane_of_point(town), town.lanes, town.layout),
            *(np.searchsorted(links[:, 0], lanes), links[:, 1].copy()),
            *(np.searchsorted(town.stop_lines["lane"][order], lanes), lines),
        )

        shape = prediction.MAX_TRACKS, prediction.STEPS
        num_points = POINTS_BEHIND + POINTS_AHEAD
        self._tracks = np.zeros(shape[0], prediction.TRACK)
        self._poses = np.zeros(shape, prediction.POSE)
        pending = np.zeros(prediction.MAX_WAYS, prediction.WAY)
        self._work = self._tracks, self._poses, pending, np.zeros((2, shape[1]))
        self._places = np.zeros(shape, projection.PLACE)
        self._headings = np.zeros((num_points, 2))
        self._options = np.zeros(MAX_LANES)
        self._path = np.zeros(num_points, lateral.PATH_POINT)
        self._blocks = np.zeros(shape, occupancy.BLOCK)
        self._zones = np.zeros(shape[0], occupancy.ZONE)
        self._watch = np.zeros((2, shape[0]), np.int64)
        self._caps = np.zeros(len(speed.Style) * num_points)
        self._engine = vehicle.ACCELERATION_TABLE[[0, -1]]

    def plan(self, state: EnvState, world: int) -> Command:
        """Tries one lane after another, until the ego can simply drive on in one."""
        situation = self._read(state, world)
        path = self._path[: len(situation.targets)]
        best = STAND
        least = np.inf
        num_lanes = lateral.lanes_to_try(situation.road, situation.pose, situation.tracks, self._places, self._options)
        options = [(lane, True) for lane in self._options[:num_lanes].tolist()]
        for rank, (lane, passes) in enumerate(options):
            predicted = situation.tracks, self._poses, self._places
            course = _Course(*lateral.plan(lane, passes, situation.road, situation.pose, *predicted, path))
            cost, acceleration, target, goes = self._choose_speed(situation, course, path, falls_back=rank > 0)
            if cost + rank * LESS_WANTED_LANE < least:
                least = cost + rank * LESS_WANTED_LANE
                steering = lateral.steering(path, SPACING, situation.pose, vehicle.STEERING_PREVIEW)
                best = Command(acceleration, target, *steering)
            if goes and cost < 0:
                break
            if passes and course.pass_end > situation.s and not course.may_abort:
                options.insert(rank + 1, (lane, False))
        return best

    def _read(self, state: EnvState, world: int) -> _Situation:
        routes = cast(DriveRoutes, state.route_set)
        first, end, index, _, _, s, offset, heading, _, _ = state.frenet[world].item()
        window = slice(max(index - POINTS_BEHIND, first), min(index + POINTS_AHEAD, end))
        points = routes.points[window]
        corridor = routes.corridor[window]
        s -= (window.start - first) * SPACING
        half_length = state.scene.bodies["half_length"].item(world, 0)
        half_width = state.scene.bodies["half_width"].item(world, 0)
        own_speed = max(state.velocity.item(world, 0), 0.0)
        held_up = state.criteria["held_up"].item(world)
        motion = s, own_speed, state.acceleration.item(world, 0), half_length
        pose = s, offset, heading, own_speed, half_length, half_width, held_up

        tracks = self._predict(state, world)
        projection.project(points, self._headings, SPACING, tracks, self._poses, prediction.STEP, self._places)
        return _Situation(
            s=s,
            offset=offset,
            held_up=held_up,
            limit=routes.limits.item(index),
            signal=junctions.stop_for_signal(
                points, corridor, state.scene.lights[world], self._is_sign, SPACING, motion
            ),
            settled=junctions.settled_after_turn(points, corridor, SPACING, s),
            top_speed=lateral.speed_to_be_passed(pose, tracks, self._places),
            extents=(half_length, half_width),
            motion=motion,
            pose=pose,
            road=(points, corridor, self._headings, self._layout, SPACING),
            tracks=tracks,
            targets=routes.targets[window],
            limits=routes.limits[window],
        )

    def _predict(self, state: EnvState, world: int) -> np.ndarray:
        bodies = state.scene.bodies[world]
        nearby = self._ground.near(bodies["x"].copy(), bodies["y"].copy())
        seconds = min(max(state.steps[world], 1), PAST_STEPS) * STEP
        lights = state.scene.lights[world]
        count = prediction.predict(bodies, state.past_bodies[world], seconds, lights, nearby, self._lanes, self._work)
        return self._tracks[:count]

    def _choose_speed(
        self, situation: _Situation, course: _Course, path: np.ndarray, falls_back: bool
    ) -> tuple[float, float, float, bool]:
        tracks = situation.tracks
        is_wary = course.may_abort and situation.held_up < SQUEEZING_SECONDS
        predicted = tracks, self._poses, self._places
        count = occupancy.occupy(path, SPACING, situation.extents, is_wary, predicted, self._blocks, self._zones)
        caps = self._caps[: len(speed.Style) * len(path)].reshape(-1, len(path))
        graph = tracks, self._places, self._blocks, self._zones[:count], self._watch, caps, self._engine, SPACING

        stop = min(course.stop, situation.signal)
        top_speed = min(situation.top_speed, FALLING_BACK * situation.limit if falls_back else np.inf)
        is_pulling_out = not course.may_abort and abs(situation.offset) > PULLED_OUT
        passing = course.pass_end, is_pulling_out, course.crosses_centre
        ego = (*situation.motion, situation.held_up, stop, top_speed, *passing, situation.settled)
        return speed.choose(path, situation.targets, situation.limits, ego, graph)


_planner_for = per_town(Planner)


def plan_actions(state: EnvState) -> np.ndarray:
    """(worlds, 2). A car whose episode has ended stands."""
    planner = _planner_for(cast(DriveRoutes, state.route_set).town)
    commands = [STAND if ending else planner.plan(state, world) for world, ending in enumerate(state.ending.tolist())]
    acceleration, target_speed, *steering = np.array(commands).T.copy()
    own_speed = state.velocity[:, 0].copy()
    pedal = vehicle.pedal_to_follow(acceleration, own_speed, target_speed, state.scene.ego["slope"])
    steer = vehicle.steer_to_follow(steering[0], steering[1], steering[2], steering[3], own_speed)
    return to_actions(pedal, steer, own_speed, state.task.raw_steer)
