"""What the policy observes. Numbers are divided by fixed scales, so that they are of order 1 for any learner."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from carla_rl.env import plugins
from carla_rl.env.config.task import MAX_AGENTS, TaskConfig
from carla_rl.env.obs.bev_renderer import ROUTE_BITS, BevRenderer
from carla_rl.env.state import SIGHT, EnvState
from carla_rl.env.tasks.parking import goals
from carla_rl.jit import inner, kernel
from carla_rl.roads.town import LEVEL_GAP, Town
from carla_rl.sim.scene import Kind, Light, Scene
from carla_rl.sim.settings import CameraConfig

BOUND = 10.0
SPEED, ACCELERATION, DISTANCE = 10.0, 10.0, 25.0  # the scales, in m/s, m/s² and m

STATE_SIZE = 8
AHEAD = np.array([2.0, 4.0, 7.0, 10.0, 14.0, 18.0, 24.0, 30.0])
NEIGHBOURS = 4
NEIGHBOUR_SIZE = 8
ARM_SIZE, NEAR = 4, 10.0  # the scale at a junction, m


Observer = Callable[[EnvState], Any]
"""Returns a fresh batch of observations."""
Column = Callable[[EnvState], np.ndarray]
"""Returns more numbers for each world."""


def observation_space(task: TaskConfig) -> spaces.Space[Any]:
    extra = sum(each.size for each in plugins.observations(task)) + MAX_AGENTS * bool(task.intersection)
    if task.obs == "goal":
        goal = _box(goals.SIZE)
        return spaces.Dict(achieved_goal=goal, desired_goal=goal, observation=_box(STATE_SIZE + extra))
    if task.obs == "vector":
        return _box(
            STATE_SIZE
            + 2
            + 3 * len(AHEAD)
            + NEIGHBOURS * NEIGHBOUR_SIZE
            + 4
            + MAX_AGENTS * ARM_SIZE * bool(task.intersection)
            + extra
        )
    camera = task.camera
    view = task.view
    shape = (3, camera.height, camera.width) if task.obs == "camera" else (len(view.channels), view.size, view.size)
    return spaces.Dict({task.obs: spaces.Box(0, 255, shape, np.uint8), "state": _box(STATE_SIZE + extra)})


def action_space() -> spaces.Box:
    return spaces.Box(-1, 1, (2,), np.float32)


def image_bits(task: TaskConfig) -> dict[str, tuple[int, ...]]:
    """For each image of the observation, how many bits each channel really uses."""
    return {"bev": tuple(ROUTE_BITS if name == "route" else 1 for name in task.view.channels), "camera": (8, 8, 8)}


def observer_for(task: TaskConfig, town: Town) -> Observer:
    extra: list[Column] = [*plugins.observations(task), *[_seat] * bool(task.intersection)]
    if task.obs == "goal":
        return functools.partial(_goal, extra)
    if task.obs == "vector":
        return functools.partial(_vector, [*[_arms] * bool(task.intersection), *extra])
    if task.obs == "camera":
        return functools.partial(_camera, town, extra)
    return functools.partial(_bev, BevRenderer(town, task.view), extra)


def camera_images(town: Town, scene: Scene, name: str, mount: CameraConfig) -> np.ndarray:
    """uint8 (worlds, height, width, 3): what a server's camera of that name sent, or else the plain picture."""
    if name in scene.pictures:
        return scene.pictures[name]
    from carla_rl.sim.perspective import perspective_of

    return np.stack(
        [perspective_of(town).from_ego(mount, *world) for world in zip(scene.bodies, scene.lights, strict=True)]
    )


def _camera(town: Town, extra: list[Column], state: EnvState) -> dict[str, np.ndarray]:
    pictures = camera_images(town, state.scene, "front", state.route_set.task.camera)
    return {
        "camera": pictures.transpose(0, 3, 1, 2).copy(),
        "state": _join(_state(state), *(each(state) for each in extra)),
    }


def _bev(view: BevRenderer, extra: list[Column], state: EnvState) -> dict[str, np.ndarray]:
    own = _join(_state(state), *(each(state) for each in extra)) if extra else _state(state)
    return {"bev": view.draw(state.scene, state.past, state.route_set.points, state.frenet), "state": own}


def _vector(extra: list[Column], state: EnvState) -> np.ndarray:
    errors = state.frenet["lateral"][:, None], 10 * state.frenet["heading"][:, None]
    seen = *_road_ahead(state), _neighbours(state), _next_light(state)
    return _join(_state(state), *errors, *seen, *(each(state) for each in extra))


def _goal(extra: list[Column], state: EnvState) -> dict[str, np.ndarray]:
    own = _join(_state(state), *(each(state) for each in extra))
    return {"achieved_goal": _join(goals.achieved(state)), "desired_goal": goals.desired(state), "observation": own}


def _arms(state: EnvState) -> np.ndarray:
    """For each seat of a meeting, from the car's own on: whether it is taken, the junction's middle in that car's axes,
    and its speed. Unlike the nearest road users, these keep their places."""
    cars = state.scene.bodies[:, :MAX_AGENTS]
    found = np.zeros((len(state.frenet), MAX_AGENTS, ARM_SIZE))
    way = (
        (state.junction_centre[:, :1] - cars["x"] + 1j * (state.junction_centre[:, 1:] - cars["y"]))
        * np.exp(-1j * cars["yaw"])
        / NEAR
    )
    values = np.ones(cars.shape), way.real, way.imag, np.hypot(cars["vx"], cars["vy"]) / SPEED
    found[:, : cars.shape[1]] = np.stack(values, 2) * (cars["kind"] != Kind.NONE)[..., None]
    return found.reshape(len(found), -1)


def _seat(state: EnvState) -> np.ndarray:
    return state.agent_id[:, None] == np.arange(1, MAX_AGENTS + 1)


def _box(size: int) -> spaces.Box:
    return spaces.Box(-BOUND, BOUND, (size,), np.float32)


def _join(*columns: np.ndarray) -> np.ndarray:
    joined = np.concatenate(columns, 1, dtype=np.float32)
    return np.minimum(np.maximum(joined, -BOUND, out=joined), BOUND, out=joined)


def _state(state: EnvState) -> np.ndarray:
    """Only what the car knows of itself, and the task's own target speed."""
    own = np.empty((len(state.frenet), STATE_SIZE), np.float32)
    _fill_state(
        own, state.velocity, state.acceleration, state.scene.bodies, state.action, state.route_set.task.target_speed
    )
    return own


@inner
def _fill_state(
    state: np.ndarray,
    velocity: np.ndarray,
    acceleration: np.ndarray,
    bodies: np.ndarray,
    action: np.ndarray,
    target: float,
) -> None:
    for world, row in enumerate(state):
        for axis in range(2):
            row[axis] = velocity[world, axis] / SPEED
            row[2 + axis] = acceleration[world, axis] / ACCELERATION
            row[5 + axis] = action[world, axis]
        row[4] = bodies[world, 0].yaw_rate
        row[7] = target / SPEED
        for i in range(STATE_SIZE):
            row[i] = min(max(row[i], -BOUND), BOUND)


def _seen_from_ego(state: EnvState, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """World vectors, (worlds, n), as their parts ahead and to the right."""
    yaw = state.scene.bodies["yaw"][:, :1]
    return x * np.cos(yaw) + y * np.sin(yaw), y * np.cos(yaw) - x * np.sin(yaw)


def _road_ahead(state: EnvState) -> tuple[np.ndarray, ...]:
    points = state.route_set.points[state.route_set.ahead(state.frenet, AHEAD)]
    ego = state.scene.bodies[:, :1]
    _, right = _seen_from_ego(state, points["x"] - ego["x"], points["y"] - ego["y"])
    turn = points["yaw"] - state.route_set.points["yaw"][state.frenet["index"]][:, None]
    return right / AHEAD, turn, 10 * points["curvature"]


def _neighbours(state: EnvState) -> np.ndarray:
    return _nearest(state.scene.bodies, int(Kind.VEHICLE), int(Kind.WALKER), LEVEL_GAP).reshape(len(state.frenet), -1)


@kernel
def _nearest(bodies: np.ndarray, vehicle: int, walker: int, level_gap: float) -> np.ndarray:
    found = np.zeros((len(bodies), NEIGHBOURS, NEIGHBOUR_SIZE))
    distances = np.empty(NEIGHBOURS)
    for world in range(len(bodies)):
        ego = bodies[world, 0]
        rows = found[world]
        cos = math.cos(ego.yaw)
        sin = math.sin(ego.yaw)
        distances[:] = SIGHT**2
        for other in bodies[world, 1:]:
            dx = other.x - ego.x
            dy = other.y - ego.y
            row = NEIGHBOURS - 1
            if other.kind == 0 or dx * dx + dy * dy >= distances[row] or abs(other.z - ego.z) >= level_gap:
                continue
            while row and dx * dx + dy * dy < distances[row - 1]:
                distances[row] = distances[row - 1]
                for column in range(NEIGHBOUR_SIZE):
                    rows[row, column] = rows[row - 1, column]
                row -= 1
            distances[row] = dx * dx + dy * dy
            vx = other.vx - ego.vx
            vy = other.vy - ego.vy
            rows[row, 0] = other.kind == vehicle
            rows[row, 1] = other.kind == walker
            rows[row, 2] = (dx * cos + dy * sin) / DISTANCE
            rows[row, 3] = (dy * cos - dx * sin) / DISTANCE
            rows[row, 4] = (vx * cos + vy * sin) / SPEED
            rows[row, 5] = (vy * cos - vx * sin) / SPEED
            rows[row, 6] = math.cos(other.yaw - ego.yaw)
            rows[row, 7] = math.sin(other.yaw - ego.yaw)
    return found


def _next_light(state: EnvState) -> np.ndarray:
    """Whether it is red, yellow or green, and how far off; all 0 if no light in sight is on."""
    point = state.route_set.points[state.frenet["index"]]
    found = np.zeros((len(state.frenet), 4))
    worlds = np.flatnonzero(point["to_light"] < SIGHT)
    states = state.scene.lights[worlds, point["light"][worlds]]
    worlds = worlds[states != Light.OFF]
    states = states[states != Light.OFF]
    found[worlds, states] = 1
    found[worlds, 3] = point["to_light"][worlds] / DISTANCE
    return found
