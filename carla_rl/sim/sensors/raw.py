"""Reads the `raw_data` of CARLA's sensors into a scene, in the forms that our own sensors give."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from carla_rl.sim.config import CameraConfig, DepthConfig, LidarConfig, SemanticConfig, SensorConfig
from carla_rl.sim.scene import Scene
from carla_rl.sim.sensors.cameras import FAR_PLANE

_METRES_PER_LEVEL = np.array([1, 1 << 8, 1 << 16]) * FAR_PLANE / ((1 << 24) - 1)  # of red, green and blue


def fill(scene: Scene, configs: Mapping[str, SensorConfig], raw_data: Mapping[str, bytes]) -> None:
    """Sets `images` and `readings` of a scene with one world. Both mappings are by the sensor's name."""
    scene.images = {}
    scene.readings = {}
    for name, data in raw_data.items():
        config = configs[name]
        if isinstance(config, LidarConfig):
            scene.readings[name] = np.frombuffer(data, np.float32).reshape(1, -1, 4)[..., :3].copy()
        elif isinstance(config, SemanticConfig):
            scene.readings[name] = _rgb(data, config)[..., 0].copy()
        elif isinstance(config, DepthConfig):
            scene.readings[name] = (_rgb(data, config) @ _METRES_PER_LEVEL).astype(np.float32)
        else:
            scene.images[name] = _rgb(data, config)


def _rgb(bgra: bytes, config: CameraConfig) -> np.ndarray:
    """uint8 (1, height, width, 3)."""
    return np.frombuffer(bgra, np.uint8).reshape(1, config.height, config.width, 4)[..., 2::-1]
