"""ManUtdMoon/Gym-Carla's parameters, actions and observations."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pydantic
from gymnasium import spaces

from carla_rl.env.config.files import load_task, read_task
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.state import EnvState
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.legacy.base import LegacyEnv, OldGymApi
from carla_rl.legacy.manutdmoon_rules import GOAL_RADIUS, LATER_BRANCHES, ManUtdMoonTask, speed_range
from carla_rl.legacy.params import NO_WINDOW, Params, warn_ignored
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Town
from carla_rl.settings import merge
from carla_rl.sim.config import CameraConfig
from carla_rl.sim.scene import STEP

BRANCHES = ("image", "vectorized_state", "master", "turn-dev")
ONE_CURVE = {"town": "Town01", "start": (88.62, 285.39, 90), "goal": (105.57, 330.85, 0)}
SKY_FRACTION = 0.36  # of the image's rows, which `image` and `master` cut off
BOUND = 50.0
Side = Annotated[int, pydantic.Field(ge=16, le=2048)]
STATE_SCALES = (1, 1, 1 / 2, 1 / 5, 10, 10, 1 / 2)  # of each of `_measurements`, which make twelve numbers
IMAGE_STATE = [0, 1, 2, 3, 5, 7, 8]  # the seven of those that the branch `image` returns
GREY = np.array([[0.299], [0.587], [0.114]], np.float32)
JUNCTION_RANGE = 20  # m
AT_GOAL, FOLLOW_LANE, TURN_LEFT, TURN_RIGHT, GO_STRAIGHT = range(5)


class ManUtdMoonParams(Params):
    IGNORED_KEYS: ClassVar[dict[str, str]] = {
        "display_size": NO_WINDOW,
        **dict.fromkeys(
            ("max_past_step", "max_waypt", "obs_range", "lidar_bin", "d_behind", "out_lane_thres"),
            "it is for gym-carla's tasks, 'random' and 'roundabout'",
        ),
    }

    code_mode: Literal["train", "test"] = "train"
    obs_size: tuple[Side, Side] = (160, 100)
    obs: Literal["camera", "bev", "vector"] = "camera"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _accept_every_branch(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "agent_id" in values:
            raise ValueError("the key 'agent_id' cannot be honoured: give each environment a port of its own.")
        size = values.get("obs_size")
        return {**values, "obs_size": (size, size)} if isinstance(size, int) else values

    @pydantic.field_validator("dt")
    @classmethod
    def _divides_a_decision(cls, dt: float) -> float:
        if not 1 <= round(STEP / dt) <= 20 or abs(round(STEP / dt) * dt - STEP) > 1e-4:
            raise ValueError(f"a decision takes {STEP} s, in whole ticks of dt. Use 0.025, 0.05 or 0.1.")
        return dt

    def task(self, branch: str) -> TaskConfig:
        mode = self.task_mode.capitalize()
        changes: dict[str, Any] = {
            "obs": self.obs,
            "ticks": round(STEP / self.dt),
            "camera": {"width": self.obs_size[0], "height": self.obs_size[1]},
            "reward": {"preset": "manutdmoon"},
            "endings": {"max_offset": 1 if branch in LATER_BRANCHES else 20},
        }
        if mode == "Straight":
            changes["listed_routes"] = read_task(f"{mode}-v0")["listed_routes"][:1]
        elif mode == "One_curve":
            changes["listed_routes"] = [ONE_CURVE]
        name = "Curve" if mode == "One_curve" else mode
        return load_task(f"{name}-v0", merge(self.task_changes(), changes))


class Env(LegacyEnv):
    """Our actions and observations, under the original's rules."""

    def __init__(self, params: Mapping[str, Any], render_mode: str | None = None, branch: str = "image") -> None:
        config = ManUtdMoonParams.of(params)
        if config.obs != "camera" and "obs_size" in params:
            warn_ignored("obs_size", "no camera is observed")
        slowest, fastest = speed_range(branch, config.desired_speed)
        if not slowest < config.desired_speed < fastest:
            warnings.warn(
                f"carla-v0: episodes start at desired_speed, and fail outside {slowest:g} to {fastest:g} m/s.",
                stacklevel=2,
            )
        self._kind = ManUtdMoonTask(config.task(branch), branch, testing=config.code_mode == "test")
        super().__init__(render_mode, params=config, kind=self._kind)

    @property
    def state_space(self) -> spaces.Box:
        """The original's own, as DSAC-Carla reads it. What `carla-v0` returns is in `observation_space`."""
        task = self.kind.task
        return _original_space("vectorized_state" if task.obs == "vector" else "image", task.camera)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._kind.episodes = 0
        result = super().reset(seed=seed, options=options)
        self._kind.episodes += 1
        return result

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        if self._kind.too_fast:
            info["ending"] = "too_fast"
        return observation, reward, terminated, truncated, info


class OriginalEnv(OldGymApi):
    """One branch's own actions and observations."""

    def __init__(self, params: Mapping[str, Any], branch: str) -> None:
        if branch not in BRANCHES:
            raise CarlaRLError(unknown("branch", branch, BRANCHES))
        if "obs" in params:
            raise CarlaRLError("the key 'obs' is for carla-v0. Here the branch decides what is observed.")
        obs = "vector" if branch == "vectorized_state" else "camera"
        super().__init__(Env({**params, "obs": obs}, None, branch))
        self._branch = branch
        camera = self._env.kind.task.camera
        self._sky_rows = _sky_rows(branch, camera)
        action_bound = 2 if branch in LATER_BRANCHES else 1
        self.action_space = spaces.Box(-action_bound, action_bound, (2,), np.float32)
        self.observation_space = _original_space(branch, camera)

    def reset(self) -> tuple[Any, Any]:
        return self._convert(*self._reset())

    def step(self, action: Any) -> tuple[Any, float, bool, Any]:
        control = np.asarray(action, float).squeeze()
        if self._branch in LATER_BRANCHES and control.shape == (2,):
            control = control + self._env.core.state.control[0]
        observation, reward, terminated, truncated, info = self._env.step(control)
        observation, extra = self._convert(observation, info)
        return observation, reward, terminated or truncated, extra

    def _convert(self, observation: Any, info: dict[str, Any]) -> tuple[np.ndarray, Any]:
        """The branch's observation, and what it returns in place of `info`."""
        core = self._env.core
        measured = _measurements(core.state)
        scaled = [np.multiply(value, scale) for value, scale in zip(measured.values(), STATE_SCALES, strict=True)]
        numbers = np.hstack(scaled).clip(-BOUND, BOUND).astype(np.float32)
        if self._branch == "vectorized_state":
            return numbers, info | measured

        image = observation["camera"].transpose(1, 2, 0)[self._sky_rows :] / np.float32(255)
        if self._branch == "image":
            return (image @ GREY).clip(0, 1), numbers[IMAGE_STATE]

        to_world_axes = np.exp(1j * core.state.scene.ego["yaw"][0])
        for key in ("velocity_t", "acceleration_t"):
            vector = complex(*measured[key]) * to_world_axes
            info[key] = np.array([vector.real, vector.imag])
        for key in ("delta_yaw_t", "dyaw_dt_t"):
            info[key] = measured[key]
        return image, info | _navigation(core.state, core.town)


def _sky_rows(branch: str, camera: CameraConfig) -> int:
    return 0 if branch == "turn-dev" else round(SKY_FRACTION * camera.height)


def _original_space(branch: str, camera: CameraConfig) -> spaces.Box:
    if branch == "vectorized_state":
        return spaces.Box(-BOUND, BOUND, (12,))
    channels = 1 if branch == "image" else 3
    return spaces.Box(0, 1, (camera.height - _sky_rows(branch, camera), camera.width, channels))


def _measurements(state: EnvState) -> dict[str, Any]:
    """In the order of the twelve numbers. Angles are in degrees, and left of the lane's centre is positive."""
    frenet = state.frenet[0]
    ahead = state.route_set.ahead(state.frenet, np.array([0.0, 1, 5, 10]))[0]
    yaws = state.route_set.points["yaw"][ahead]
    return {
        "velocity_t": state.velocity[0].copy(),
        "acceleration_t": state.acceleration[0].copy(),
        "delta_yaw_t": math.degrees(frenet["heading"]),
        "dyaw_dt_t": math.degrees(state.scene.ego["yaw_rate"][0]),
        "lateral_dist_t": -float(frenet["lateral"]),
        "action_t_1": state.control[0].copy(),
        "angles_t": np.degrees(yaws[1:] - yaws[0]),
    }


def _navigation(state: EnvState, town: Town) -> dict[str, Any]:
    """The straight distance to the goal, and the high-level command as a one-hot column."""
    frenet = state.frenet[0]
    ego = state.scene.ego[0]
    route = state.route_set.points[frenet["first"] : frenet["end"]]
    goal = route[round(frenet["goal"] / SPACING)]
    distance = math.hypot(goal["x"] - ego["x"], goal["y"] - ego["y"])
    return {"dist_to_dest": distance, "direction": np.eye(5)[:, [_command(frenet, route, town)]]}


def _command(frenet: np.void, route: np.ndarray, town: Town) -> int:
    if frenet["goal"] - frenet["s"] < GOAL_RADIUS:
        return AT_GOAL
    lanes_ahead = route["lane"][frenet["index"] - frenet["first"] :][: round(JUNCTION_RANGE / SPACING)]
    in_junction = lanes_ahead[town.lanes["junction"][lanes_ahead] >= 0]
    if not len(in_junction):
        return FOLLOW_LANE
    yaws = route["yaw"][route["lane"] == in_junction[0]]
    turn = yaws[-1] - yaws[0]
    if abs(turn) < 0.5:
        return GO_STRAIGHT
    return TURN_RIGHT if turn > 0 else TURN_LEFT
