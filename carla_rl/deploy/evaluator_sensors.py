"""The sensors that the Leaderboard's evaluator attaches for an agent, by the rules of its `agent_wrapper.py`."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.sim.config import CameraConfig, LidarConfig, SensorConfig

LIDAR_SETTINGS = {"channels": 64, "points": 60_000, "upper_fov": 10.0, "lower_fov": -30.0, "dropoff": 0.45}
"""The evaluator sets these, whatever an agent asks for."""
LIDAR_RANGE = 85.0  # m
TICKS_PER_TURN = 2  # its lidar turns at 10 Hz, and its world ticks at 20


def specifications(configs: Mapping[str, SensorConfig]) -> list[dict[str, Any]]:
    """As an agent's `sensors` method returns them."""
    return [_specification(name, config) for name, config in configs.items()]


def _specification(name: str, config: SensorConfig) -> dict[str, Any]:
    level = {"type": config.BLUEPRINT, "id": name, "x": config.x, "y": 0.0, "z": config.z}
    level |= {"pitch": 0.0, "yaw": 0.0, "roll": 0.0}
    if isinstance(config, LidarConfig):
        _check_lidar(config)
        return level
    if config.BLUEPRINT != CameraConfig.BLUEPRINT:
        raise CarlaRLError(
            f"this policy observes {name}, but the Leaderboard allows no {config.BLUEPRINT}. Give a policy without "
            "that sense, or score this one with `carla-rl evaluate --routes`."
        )
    return level | {key: getattr(config, key) for key in ("pitch", "width", "height", "fov")}


def _check_lidar(config: LidarConfig) -> None:
    differences = [
        f"task.lidar.{key} is {getattr(config, key):g} and not {value:g}"
        for key, value in LIDAR_SETTINGS.items()
        if getattr(config, key) != value
    ]
    if config.reach > LIDAR_RANGE:
        differences.append(f"task.lidar.range reaches {config.reach:.0f} m and not at most {LIDAR_RANGE:g}")
    if differences:
        raise CarlaRLError(
            f"the Leaderboard prescribes its own lidar, and this policy's differs: {'; '.join(differences)}. Train "
            "with the default lasers, or score this policy with `carla-rl evaluate --routes`."
        )


class LidarTurn:
    """Joins the half turns of successive ticks."""

    def __init__(self, config: LidarConfig) -> None:
        self._mounting = np.array([config.x, 0.0, config.z])
        self._parts: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=TICKS_PER_TURN)

    def add(self, raw_data: bytes, vehicle_matrix: list[list[float]]) -> None:
        """Call at every tick."""
        self._parts.append((np.frombuffer(raw_data, np.float32).reshape(-1, 4), np.array(vehicle_matrix)))

    def raw_data(self) -> bytes | None:
        """A whole turn, as seen from where the lidar is now. None until there is one."""
        if len(self._parts) < TICKS_PER_TURN:
            return None
        _, now = self._parts[-1]
        moved = []
        for points, then in self._parts:
            motion = np.linalg.solve(now, then)
            part = points.copy()
            part[:, :3] = (points[:, :3] + self._mounting) @ motion[:3, :3].T + motion[:3, 3] - self._mounting
            moved.append(part)
        return np.concatenate(moved).tobytes()
