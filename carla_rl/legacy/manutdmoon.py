"""ManUtdMoon/Gym-Carla's parameters, actions and observations."""

from __future__ import annotations

import functools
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
from carla_rl.legacy.base import AncestorEnv, FourValues
from carla_rl.legacy.manutdmoon_rules import GOAL_RADIUS, MoonDriving, Rules
from carla_rl.legacy.params import NO_WINDOW, Params, name_idle
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Town
from carla_rl.settings import merge
from carla_rl.sim.scene import STEP

BRANCHES = ("image", "vectorized_state", "master", "turn-dev")
ONE_CURVE = {"town": "Town01", "start": (88.62, 285.39, 90), "goal": (105.57, 330.85, 0)}
SKY_SHARE = 0.36  # of the picture's rows, which `image` and `master` cut off
BOUND = 50.0
Side = Annotated[int, pydantic.Field(ge=16, le=2048)]
SEVEN = [0, 1, 2, 3, 5, 7, 8]  # of the twelve numbers


class MoonParams(Params):
    IDLE: ClassVar[dict[str, str]] = {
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
    def _as_the_branches_write(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "agent_id" in values:
            raise ValueError("the key 'agent_id' cannot be honoured: give each environment a port of its own.")
        return {**values, "obs_size": (side, side)} if isinstance(side := values.get("obs_size"), int) else values

    @pydantic.field_validator("dt")
    @classmethod
    def _divides_a_decision(cls, dt: float) -> float:
        if not 1 <= round(STEP / dt) <= 20 or abs(round(STEP / dt) * dt - STEP) > 1e-4:
            raise ValueError(f"a decision takes {STEP} s, in whole ticks of dt. Use 0.025, 0.05 or 0.1.")
        return dt

    def task(self, rules: Rules) -> TaskConfig:
        mode = self.task_mode.capitalize()
        name = "Curve" if mode == "One_curve" else mode
        listed = {"Straight": read_task(name)["listed_routes"][:1], "One_curve": [ONE_CURVE]}
        own = {
            "obs": self.obs,
            "ticks": round(STEP / self.dt),
            "camera": {"width": self.obs_size[0], "height": self.obs_size[1]},
            "reward": {"preset": "manutdmoon"},
            "endings": {"max_offset": 1 if rules.is_late else 20},
        }
        return load_task(
            name, merge(self.task_changes(), own, {"listed_routes": listed[mode]} if mode in listed else {})
        )


class Env(AncestorEnv):
    """Our actions and observations, under the ancestor's rules."""

    core: MoonDriving

    def __init__(self, params: Mapping[str, Any], render_mode: str | None = None, branch: str = "image") -> None:
        given = MoonParams.of(params)
        self.rules = rules = Rules(branch, given.code_mode == "test")
        if given.obs != "camera" and "obs_size" in params:
            name_idle("obs_size", "no camera is observed")
        slowest, fastest = rules.speeds(given.desired_speed)
        if not slowest < given.desired_speed < fastest:
            warnings.warn(
                f"carla-v0: episodes start at desired_speed, and fail outside {slowest:g} to {fastest:g} m/s.",
                stacklevel=2,
            )
        super().__init__(render_mode, params=given, task=given.task(rules), pose=functools.partial(MoonDriving, rules))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.core.tests *= seed is None
        result = super().reset(seed=seed)
        self.core.tests += 1
        return result

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        return (
            observation,
            reward,
            terminated,
            truncated,
            info | ({"ending": "too_fast"} if self.core.too_fast else {}),
        )


class OwnForms(FourValues):
    def __init__(self, params: Mapping[str, Any], branch: str) -> None:
        if branch not in BRANCHES:
            raise CarlaRLError(unknown("branch", branch, BRANCHES))
        if "obs" in params:
            raise CarlaRLError("the key 'obs' is for carla-v0. Here the branch decides what is observed.")
        super().__init__(
            env := Env({**params, "obs": "vector" if branch == "vectorized_state" else "camera"}, None, branch)
        )
        self._rules = env.rules
        camera = env.core.task.camera
        self._cut = 0 if branch == "turn-dev" else round(SKY_SHARE * camera.height)
        shape = camera.height - self._cut, camera.width, 1 if branch == "image" else 3
        self.action_space = spaces.Box(-1 - self._rules.is_late, 1 + self._rules.is_late, (2,), np.float32)
        self.observation_space = (
            spaces.Box(-BOUND, BOUND, (12,)) if branch == "vectorized_state" else spaces.Box(0, 1, shape)
        )

    def reset(self) -> tuple[Any, Any]:
        return self._forms(*self._reset())

    def step(self, action: Any) -> tuple[Any, float, bool, Any]:
        control = np.asarray(action, float).squeeze()
        if self._rules.is_late and control.shape == (2,):
            control = control + self._env.core.state.control[0]
        observation, reward, terminated, truncated, info = self._env.step(control)
        state, extra = self._forms(observation, info)
        return state, reward, terminated or truncated, extra

    def _forms(self, observation: Any, info: dict[str, Any]) -> tuple[np.ndarray, Any]:
        state = self._env.core.state
        branch = self._rules.branch
        named = _measured(state)
        scales = (1, 1, 1 / 2, 1 / 5, 10, 10, 1 / 2)
        twelve = np.hstack([np.multiply(*pair) for pair in zip(named.values(), scales, strict=True)])
        twelve = twelve.clip(-BOUND, BOUND).astype(np.float32)
        if branch == "vectorized_state":
            return twelve, info | named
        picture = observation["camera"].transpose(1, 2, 0)[self._cut :] / np.float32(255)
        if branch == "image":
            return (picture @ np.array([[0.299], [0.587], [0.114]], np.float32)).clip(0, 1), twelve[SEVEN]
        turn = np.exp(1j * state.scene.ego["yaw"][0])
        for key in ("velocity_t", "acceleration_t"):  # in the world's frame
            named[key] = np.array([(complex(*named[key]) * turn).real, (complex(*named[key]) * turn).imag])
        return picture, info | {key: named[key] for key in list(named)[:4]} | _guidance(
            state, self._env.core.simulator.town
        )


def _measured(state: EnvState) -> dict[str, Any]:
    """In the order of the twelve numbers. Angles are in degrees, and left of the lane's centre is positive."""
    place = state.frenet[0]
    yaws = state.route_set.points["yaw"][state.route_set.ahead(state.frenet, np.array([0.0, 1, 5, 10]))[0]]
    return {
        "velocity_t": state.velocity[0].copy(),
        "acceleration_t": state.acceleration[0].copy(),
        "delta_yaw_t": math.degrees(place["heading"]),
        "dyaw_dt_t": math.degrees(state.scene.ego["yaw_rate"][0]),
        "lateral_dist_t": -float(place["lateral"]),
        "action_t_1": state.control[0].copy(),
        "angles_t": np.degrees(yaws[1:] - yaws[0]),
    }


def _guidance(state: EnvState, town: Town) -> dict[str, Any]:
    """`direction` is one-hot: at the goal, follow the lane, left, right, or straight on at a junction within 20 m."""
    place = state.frenet[0]
    ego = state.scene.ego[0]
    route = state.route_set.points[place["first"] : place["end"]]
    goal = route[round(place["goal"] / SPACING)]
    ahead = route[place["index"] - place["first"] :]
    distance = math.hypot(goal["x"] - ego["x"], goal["y"] - ego["y"])
    choice = 1
    inside = np.flatnonzero(town.lanes["junction"][ahead["lane"][: round(20 / SPACING)]] >= 0)
    if place["goal"] - place["s"] < GOAL_RADIUS:
        choice = 0
    elif len(inside):
        lane = route["yaw"][route["lane"] == ahead["lane"][inside[0]]]
        choice = 4 if abs(lane[-1] - lane[0]) < 0.5 else 3 if lane[-1] > lane[0] else 2
    return {"dist_to_dest": distance, "direction": np.eye(5)[:, [choice]]}
