"""The panel of a video that shows what the policy sees."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

from carla_rl.env.config.task import BevConfig
from carla_rl.rendering.scene import ROAD_USERS, ROUTE, TRAIL
from carla_rl.rendering.town import fill_circle
from carla_rl.rendering.widgets import BAD, CHART_BACKGROUND, GOOD, TEXT, fill_rect
from carla_rl.sim.scene import BodyKind

CHANNEL_COLOURS = {  # in the order they are painted
    "road": (70, 78, 94),
    "route": ROUTE,
    "markings": TEXT,
    "red": BAD,
    "yellow": (250, 204, 21),
    "green": GOOD,
    "vehicles_past": (52, 90, 140),
    "vehicles": ROAD_USERS[BodyKind.VEHICLE],
    "walkers_past": (134, 66, 104),
    "walkers": ROAD_USERS[BodyKind.WALKER],
}


def draw_observation(image: np.ndarray, x: int, y: int, side: int, observation: Any, view: BevConfig) -> None:
    """Draws the first of a batch in a square: its image if it has one that we know, or else its numbers as bars."""
    fill_rect(image, (x, y, side, side), CHART_BACKGROUND)
    if not isinstance(observation, dict):
        _draw_numbers(image, x, y, side, observation[0])
    elif "camera" in observation:
        _draw_camera(image, x, y, side, observation["camera"][0])
    elif "bev" in observation:
        _draw_bev(image, x, y, side, observation["bev"][0], view)
    else:
        _draw_numbers(image, x, y, side, np.concatenate([values[0].ravel() for values in observation.values()]))


def _draw_numbers(image: np.ndarray, x: int, y: int, side: int, numbers: np.ndarray) -> None:
    pitch = max(side // len(numbers), 2)
    top = y + (side % pitch) // 2
    centre = x + side // 2
    for row, value in enumerate(numbers[: side // pitch]):
        length = round(min(abs(value) / 2, 1) * (side // 2 - 8))
        left = centre - length if value < 0 else centre
        fill_rect(image, (left, top + row * pitch, max(length, 1), pitch - 1), ROUTE)


def _draw_camera(image: np.ndarray, x: int, y: int, side: int, planes: np.ndarray) -> None:
    picture = planes.transpose(1, 2, 0)
    longest = max(picture.shape[:2])
    height = max(side * picture.shape[0] // longest, 1)
    width = max(side * picture.shape[1] // longest, 1)
    x += (side - width) // 2
    y += (side - height) // 2
    image[y : y + height, x : x + width] = cv2.resize(picture, (width, height), interpolation=cv2.INTER_NEAREST)


def _draw_bev(image: np.ndarray, x: int, y: int, side: int, planes: np.ndarray, view: BevConfig) -> None:
    by_name: dict[str, np.ndarray] = dict(zip(view.channels, planes, strict=True))
    painted = np.full((view.size, view.size, 3), CHART_BACKGROUND, np.float32)
    for name, colour in CHANNEL_COLOURS.items():
        if name in by_name:
            opacity = by_name[name][:, :, None] / np.float32(255)
            painted += opacity * (np.array(colour, np.float32) - painted)
    scaled = cv2.resize(painted.astype(np.uint8), (side, side), interpolation=cv2.INTER_NEAREST)
    image[y : y + side, x : x + side] = scaled
    ego_row = y + side * (1 - view.behind / view.range)
    fill_circle(image, np.array([x + side / 2, ego_row]), 3, TRAIL)
