"""The semantic and depth cameras. `carla_rl.sim.perspective` has the RGB camera."""

from __future__ import annotations

import numpy as np

from carla_rl.roads.town import Town
from carla_rl.sim.sensors.rasteriser import rasterise
from carla_rl.sim.sensors.tags import Tag
from carla_rl.sim.sensors.view import SeenBodies, view_of

FAR_PLANE = 1000.0  # the depth of the sky, and the greatest that CARLA encodes, m


def semantic_images(town: Town, poses: np.ndarray, seen: SeenBodies, size: tuple[int, int], fov: float) -> np.ndarray:
    """uint8 (sensors, height, width): a Tag for each pixel. `size` is the width and height, and `fov` in degrees."""
    view = view_of(town, poses, seen, with_paint=True)
    return rasterise(poses, view.layers, size, fov, background=Tag.SKY.value).labels


def depth_images(town: Town, poses: np.ndarray, seen: SeenBodies, size: tuple[int, int], fov: float) -> np.ndarray:
    """float32 (sensors, height, width), in metres. As in Unreal, that is along the camera's axis, and not the ray."""
    inverse_depths = rasterise(poses, view_of(town, poses, seen).layers, size, fov).inverse_depths
    return 1 / np.maximum(inverse_depths, np.float32(1 / FAR_PLANE))
