"""cjy1992/gym-carla's parameters, actions and observations."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pydantic
from gymnasium import spaces

from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.obs.camera import camera_images
from carla_rl.env.obs.sensors.lidar import LidarObservation
from carla_rl.env.route_set import RouteSet
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.route.task import RouteTask
from carla_rl.errors import CarlaRLError
from carla_rl.legacy.base import LegacyEnv, OldGymApi
from carla_rl.legacy.birdeye import BirdeyeRenderer
from carla_rl.legacy.params import NO_WINDOW, Params
from carla_rl.roads.graph import SPACING
from carla_rl.settings import merge, setting
from carla_rl.sim.scene import STEP, BodyKind, Light

WAYPOINT_SPACING = 5.0  # m
PROXIMITY = 15.0  # within which a car or a red light counts as ahead, m
FULL_THROTTLE = 3.0  # the acceleration that stands for it, m/s²
FULL_BRAKE = 8.0
LIDAR = {"z": 2.1, "channels": 32, "points": 5600, "heights": (0.25, 3.1)}  # CARLA's default lasers, mounted as there
STATE = spaces.Box(np.array([-25, -math.pi, 0, 0], np.float32), np.array([25, math.pi, 100, 1], np.float32))


class GymCarlaParams(Params):
    IGNORED_KEYS: ClassVar[dict[str, str]] = {"display_size": NO_WINDOW, "pixor_size": "there are no PIXOR labels"}

    max_past_step: int = setting(1, "", ge=1, le=100)
    discrete: bool = False
    discrete_acc: tuple[float, ...] = setting((-3.0, 0.0, 3.0), "", min_length=1)
    discrete_steer: tuple[float, ...] = setting((-0.2, 0.0, 0.2), "", min_length=1)
    continuous_accel_range: tuple[float, float] = (-3.0, 3.0)
    continuous_steer_range: tuple[float, float] = (-0.3, 0.3)
    max_waypt: int = setting(12, "", ge=2, le=1000)
    obs_range: float = setting(32.0, "", ge=8, le=512)
    lidar_bin: float = setting(0.125, "", gt=0)
    d_behind: float = setting(12.0, "", ge=0)
    out_lane_thres: float = setting(2.0, "", gt=0, le=20)
    display_route: bool = True
    pixor: bool = False

    @property
    def side(self) -> int:
        return int(self.obs_range / self.lidar_bin)

    @pydantic.model_validator(mode="after")
    def _check_supported(self) -> GymCarlaParams:
        if self.pixor:
            raise ValueError("the key 'pixor' cannot be honoured: there are no PIXOR labels. Set it to False.")
        if abs(self.dt - STEP) > 1e-6:
            raise ValueError(f"the key 'dt' cannot be honoured: a decision takes {STEP} s. Set it to that.")
        if not 16 <= self.side <= 2048:
            raise ValueError(f"obs_range / lidar_bin is the pictures' side, {self.side}. Make it from 16 to 2,048.")
        if self.d_behind >= self.obs_range:
            raise ValueError("d_behind leaves nothing ahead. Make it less than obs_range.")
        for key in ("continuous_accel_range", "continuous_steer_range"):
            if getattr(self, key)[0] >= getattr(self, key)[1]:
                raise ValueError(f"{key} must go from the lower bound to the higher.")
        return self

    def task(self) -> TaskConfig:
        changes = {
            "obs": ("camera", "lidar"),
            "ticks": 1,
            "camera": {"width": self.side, "height": self.side, "x": 0.8, "z": 1.7, "pitch": 0},
            "lidar": {"size": self.side, "range": self.obs_range, "behind": self.d_behind, **LIDAR},
            "reward": {"preset": "cjy1992"},
            "endings": {"max_offset": self.out_lane_thres},
            "traffic": {"signals": True, "speed": 8},
        }
        if self.task_mode.lower() == "roundabout":
            return load_task("Roundabout-v0", merge(self.task_changes(), changes))
        longest = min(max(2 * STEP * self.max_time_episode * self.desired_speed, 400), 3000)
        changes["routes"] = {"min_length": 100, "max_length": longest}
        changes["carla_town"] = "Town03"
        changes["spawn"] = {"within": 50}
        return load_task("Navigate-v0", merge(self.task_changes(), changes))


class GymCarlaTask(RouteTask):
    """Every episode starts at rest, and near its route's beginning as in evaluation."""

    def starts_from(self, route_set: RouteSet, draws: np.ndarray, evaluating: bool) -> tuple[np.ndarray, np.ndarray]:
        frenet, starts = super().starts_from(route_set, draws, evaluating=True)
        starts["speed"] = 0
        return frenet, starts


class Env(LegacyEnv):
    """The original's actions and observations, with Gymnasium's reset and step."""

    def __init__(self, params: Mapping[str, Any], render_mode: str | None = None) -> None:
        config = GymCarlaParams.of(params)
        super().__init__(render_mode, params=config, kind=GymCarlaTask(config.task()))
        self._params = config
        self._lidar = LidarObservation(config.task())
        self._past: collections.deque[np.ndarray] = collections.deque(maxlen=config.max_past_step)
        self._discrete_actions = list(itertools.product(config.discrete_acc, config.discrete_steer))

        image = spaces.Box(0, 255, (config.side, config.side, 3), np.uint8)
        self.observation_space = spaces.Dict(camera=image, lidar=image, birdeye=image, state=STATE)
        if config.discrete:
            self.action_space = spaces.Discrete(len(self._discrete_actions))
        else:
            low, high = np.array([config.continuous_accel_range, config.continuous_steer_range], np.float32).T
            self.action_space = spaces.Box(low, high)

    @functools.cached_property
    def _birdeye(self) -> BirdeyeRenderer:
        return BirdeyeRenderer(self.core.town, self._params.side, self._params.obs_range, self._params.d_behind)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._past.clear()
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acceleration, steer_left = self._decode(action)
        pedal = acceleration / (FULL_THROTTLE if acceleration > 0 else FULL_BRAKE)
        return super().step(np.array([pedal, -steer_left]))

    def _decode(self, action: Any) -> tuple[float, float]:
        values = np.ravel(action)
        if not self._params.discrete and len(values) == 2:
            return values[0], values[1]
        if self._params.discrete and len(values) == 1 and values[0] in range(len(self._discrete_actions)):
            return self._discrete_actions[int(values[0])]
        raise CarlaRLError(f"the action {action!r} is not in the action space, {self.action_space}.")

    def _waypoint_indices(self) -> np.ndarray:
        state = self.core.state
        return state.route_set.ahead(state.frenet, WAYPOINT_SPACING * np.arange(self._params.max_waypt))[0]

    def _observation(self) -> dict[str, np.ndarray]:
        state = self.core.state
        frenet = state.frenet[0]
        self._past.append(state.scene.bodies[0].copy())
        route_end = self._waypoint_indices()[-1] + 1 if self._params.display_route else 0
        route = state.route_set.points[frenet["index"] : route_end]
        point = state.route_set.points[frenet["index"]]
        at_red = point["to_light"] < PROXIMITY and state.scene.lights[0, point["light"]] == Light.RED
        numbers = np.array([-frenet["lateral"], frenet["heading"], np.hypot(*state.velocity[0]), _vehicle_front(state)])
        return {
            "camera": camera_images(self.core.town, state.scene, "front", self.core.task.camera)[0].copy(),
            "lidar": self._birdeye.lidar(self._lidar.images(self.core.town, state)[0], self._past[-1][0], route),
            "birdeye": self._birdeye.draw(self._past, route, at_red),
            "state": numbers.astype(np.float32).clip(STATE.low, STATE.high),
        }

    def _info(self) -> dict[str, Any]:
        points = self.core.route_set.points[self._waypoint_indices()]
        waypoints = np.stack([points["x"], points["y"], np.degrees(points["yaw"])], 1).tolist()
        return super()._info() | {"waypoints": waypoints, "vehicle_front": _vehicle_front(self.core.state)}


def _vehicle_front(state: EnvState) -> bool:
    """Whether a car is on the route within PROXIMITY ahead."""
    others = state.scene.bodies[0, 1:]
    cars = others[others["kind"] == BodyKind.VEHICLE][:, None]
    ahead = state.route_set.points[state.route_set.ahead(state.frenet, np.arange(3, PROXIMITY, SPACING))[0]]
    distances = np.linalg.norm([cars[axis] - ahead[axis] for axis in "xyz"], axis=0)
    return bool((distances < ahead["width"] / 2).any())


class OriginalEnv(OldGymApi):
    def __init__(self, params: Mapping[str, Any]) -> None:
        super().__init__(Env(params))
        self.action_space = self._env.action_space
        self.observation_space = self._env.observation_space

    def reset(self) -> dict[str, np.ndarray]:
        return self._reset()[0]

    def step(self, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        return observation, reward, terminated or truncated, info | {"TimeLimit.truncated": truncated}
