"""Where on its route an episode of Drive starts. It always does at rest, as on the Leaderboard."""

from __future__ import annotations

import math

import numpy as np

from carla_rl.env.tasks.drive.routes import DriveRoutes
from carla_rl.roads.graph import SPACING
from carla_rl.scenarios.program import Program
from carla_rl.scenarios.waypoints import Pose
from carla_rl.sim.scene import START, BodyKind

LEAD_IN = 30.0  # the least, from a start in the middle of a route to the next trigger, junction or stop line, m
EMERGENCY_ROOM = 450.0  # after its trigger, m
CANDIDATE_SPACING = 10.0  # of such starts, m


def start_in(
    routes: DriveRoutes, frenet: np.ndarray, world: int, generator: np.random.Generator | None = None
) -> np.void:
    """Sets that world's FRENET_STATE, and returns its START.

    With a generator, as in training, the ego is a little off its lane's centre, and drives a piece of a long route.
    """
    task = routes.task
    program = routes.programs[world]
    points = program.route.points
    distance = 0.0
    goal = program.route.length
    if generator is not None and goal > task.routes.max_length:
        distance = _draw_distance(program, goal - task.routes.min_length, generator)
        goal = min(goal, _past_emergencies(program, distance + task.routes.max_length))
    index = round(distance / SPACING)
    pose = Pose(*points[index].item()[:4])
    if not index and pose != program.start:
        pose = program.start
    elif generator is not None:
        offset, heading = generator.uniform(-1, 1, 2).tolist()
        pose = pose.moved(right=offset * task.spawn.max_offset, turn=heading * math.radians(task.spawn.max_heading))

    first = routes.bounds[world]
    frenet[world] = first, first + len(points), first + index, distance, goal, distance, 0, 0, 0, 0
    yaw = math.remainder(pose.yaw, math.tau)
    return np.array([(*pose[:3], yaw, points["slope"][index], 0.0, BodyKind.VEHICLE)], START)[0]


def _past_emergencies(program: Program, goal: float) -> float:
    """An emergency vehicle that is still behind at the goal is an infraction, so it must have time to pass."""
    scenarios = program.tables.scenarios
    for trigger in np.sort(scenarios["trigger"][scenarios["must_pass"] >= 0]).tolist():
        if trigger < goal + LEAD_IN:
            goal = max(goal, trigger + EMERGENCY_ROOM)
    return goal


def _draw_distance(program: Program, furthest: float, generator: np.random.Generator) -> float:
    tables = program.tables
    junctions = [(junction.enter, junction.leave) for junction in program.junctions]
    places = [(s, s) for s in (*tables.scenarios["trigger"], *tables.signals["s"])]
    first, last = np.array(junctions + places).T
    candidates = np.arange(0, furthest, CANDIDATE_SPACING)[:, None]
    is_free = ((candidates < first - LEAD_IN) | (candidates > last)).all(1)
    is_free[0] = True
    return float(generator.choice(candidates[is_free, 0]))
