"""The square of a video that shows what the policy sees, with a panel for each of its observations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from carla_rl.env.config.task import BevConfig, TaskConfig
from carla_rl.evaluation.video.objects import draw_objects
from carla_rl.rendering.scene import ROAD_USERS, ROUTE, TRAIL
from carla_rl.rendering.town import Colour, fill_circle
from carla_rl.rendering.widgets import BAD, CHART_BACKGROUND, GOOD, PANEL, TEXT, draw_text, fill_rect, text_width
from carla_rl.sim.config import LidarConfig
from carla_rl.sim.looks import Paint
from carla_rl.sim.scene import BodyKind

CHANNEL_COLOURS = {  # in the order they are painted
    "road": (70, 78, 94),
    "route": ROUTE,
    "markings": TEXT,
    "red": BAD,
    "yellow": (250, 204, 21),
    "green": GOOD,
    "debris": Paint.DIRT.value,
    "props": Paint.ORANGE.value,
    "vehicles_past": (52, 90, 140),
    "vehicles": ROAD_USERS[BodyKind.VEHICLE],
    "emergency": Paint.RED.value,
    "walkers_past": (134, 66, 104),
    "walkers": ROAD_USERS[BodyKind.WALKER],
}
CLASS_COLOURS = {  # of the semantic camera, likewise
    "sky": (44, 74, 118),
    "terrain": (52, 84, 56),
    "scenery": (112, 96, 84),
    "sidewalks": (124, 132, 146),
    "signs": CHANNEL_COLOURS["yellow"],
    "lights": GOOD,
    **{name: CHANNEL_COLOURS[name] for name in ("road", "markings", "props", "vehicles", "walkers")},
}
HEIGHT_COLOURS = ((104, 116, 136), (250, 204, 21), Paint.ORANGE.value, BAD)  # of the lidar's planes, from the ground up

GAP = 2  # pixels between panels
LABEL_SIZE = 12

Painter = Callable[[np.ndarray, Any, TaskConfig], None]
"""Fills a panel, uint8 (height, width, 3), from the first of a batch of whole observations."""


def draw_observation(image: np.ndarray, x: int, y: int, side: int, observation: Any, task: TaskConfig) -> None:
    """Draws the first of a batch in a square. An observation that has no picture is shown as bars."""
    names = task.obs_names
    columns = 1 if len(names) <= 2 else math.ceil(math.sqrt(len(names)))
    width = (side + GAP) // columns - GAP
    height = (side + GAP) // math.ceil(len(names) / columns) - GAP
    for index, name in enumerate(names):
        panel = np.full((height, width, 3), CHART_BACKGROUND, np.uint8)
        PAINTERS.get(name, _paint_numbers)(panel, observation, task)
        if len(names) > 1:
            fill_rect(panel, (0, 0, text_width(name, LABEL_SIZE) + 6, LABEL_SIZE + 5), PANEL, 0.7)
            draw_text(panel, 3, 0, name, LABEL_SIZE)
        row, column = divmod(index, columns)
        top = y + row * (height + GAP)
        left = x + column * (width + GAP)
        image[top : top + height, left : left + width] = panel


def _paint_numbers(panel: np.ndarray, observation: Any, task: TaskConfig) -> None:
    if not isinstance(observation, dict):
        numbers = observation[0]
    elif len(task.obs_names) > 1:
        numbers = observation["state"][0]
    else:
        numbers = np.concatenate([values[0].ravel() for values in observation.values()])
    height, width, _ = panel.shape
    pitch = max(height // len(numbers), 2 if len(task.obs_names) == 1 else 1)
    top = (height % pitch) // 2
    for row, value in enumerate(numbers[: height // pitch]):
        length = round(min(abs(value) / 2, 1) * (width // 2 - 8))
        left = width // 2 - length if value < 0 else width // 2
        fill_rect(panel, (left, top + row * pitch, max(length, 1), max(pitch - 1, 1)), ROUTE)


def _paint_camera(panel: np.ndarray, observation: Any, task: TaskConfig) -> None:
    _fit(panel, observation["camera"][0].transpose(1, 2, 0))


def _paint_depth(panel: np.ndarray, observation: Any, task: TaskConfig) -> None:
    _fit(panel, cv2.applyColorMap(observation["depth"][0, 0], cv2.COLORMAP_MAGMA)[..., ::-1])


def _paint_semantic(panel: np.ndarray, observation: Any, task: TaskConfig) -> None:
    _fit(panel, _overlay_named(observation["semantic"][0], task.semantic.classes, CLASS_COLOURS))


def _paint_bev(panel: np.ndarray, observation: Any, task: TaskConfig) -> None:
    _fit_around_ego(panel, _overlay_named(observation["bev"][0], task.view.channels, CHANNEL_COLOURS), task.view)


def _paint_lidar(panel: np.ndarray, observation: Any, task: TaskConfig) -> None:
    planes = observation["lidar"][0]
    colours = [HEIGHT_COLOURS[min(index, len(HEIGHT_COLOURS) - 1)] for index in range(len(planes))]
    _fit_around_ego(panel, _overlay(planes.shape[1:], zip(planes, colours, strict=True)), task.lidar)


def _paint_objects(panel: np.ndarray, observation: Any, task: TaskConfig) -> None:
    height, width, _ = panel.shape
    side = min(height, width)
    draw_objects(panel, (width - side) // 2, (height - side) // 2, side, observation)


PAINTERS: dict[str, Painter] = {
    "bev": _paint_bev,
    "camera": _paint_camera,
    "depth": _paint_depth,
    "lidar": _paint_lidar,
    "objects": _paint_objects,
    "semantic": _paint_semantic,
}


def _overlay_named(planes: np.ndarray, names: Sequence[str], colours: Mapping[str, Colour]) -> np.ndarray:
    by_name = dict(zip(names, planes, strict=True))
    return _overlay(planes.shape[1:], ((by_name[name], colour) for name, colour in colours.items() if name in by_name))


def _overlay(size: tuple[int, ...], layers: Iterable[tuple[np.ndarray, Colour]]) -> np.ndarray:
    """Each plane is the opacity of its colour."""
    painted = np.full((*size, 3), CHART_BACKGROUND, np.float32)
    for plane, colour in layers:
        painted += plane[:, :, None] / np.float32(255) * (np.array(colour, np.float32) - painted)
    return painted.astype(np.uint8)


def _fit(panel: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """Scales a picture into the middle of a panel, and returns the part of the panel that it covers."""
    scale = min(panel.shape[0] / picture.shape[0], panel.shape[1] / picture.shape[1])
    height, width = (max(round(scale * size), 1) for size in picture.shape[:2])
    top = (panel.shape[0] - height) // 2
    left = (panel.shape[1] - width) // 2
    area = panel[top : top + height, left : left + width]
    area[:] = cv2.resize(picture, (width, height), interpolation=cv2.INTER_NEAREST)
    return area


def _fit_around_ego(panel: np.ndarray, picture: np.ndarray, view: BevConfig | LidarConfig) -> None:
    area = _fit(panel, picture)
    side = len(area)
    fill_circle(area, np.array([side / 2, side * (1 - view.behind / view.range)]), 3, TRAIL)
