"""A route from above."""

from __future__ import annotations

import math

import cv2
import numpy as np

from carla_rl.env.state import EnvState
from carla_rl.rendering.scene import GOAL, ROUTE
from carla_rl.rendering.town import Camera, draw_polylines, draw_town, fill_polygons
from carla_rl.roads.graph import SPACING
from carla_rl.roads.shapes import boxes
from carla_rl.roads.town import Town

METRES_HIGH = 44.0  # or the view's range, if that is more
SHOWN_BEHIND = 40  # of the route, m
SHOWN_AHEAD = 70


def draw_route(town: Town, state: EnvState, row: int, size: tuple[int, int]) -> tuple[np.ndarray, Camera]:
    """The town, the route with its bounds, and the finish line."""
    frenet = state.frenet[row]
    route = state.route_set.points[frenet["first"] : frenet["end"]]
    along = np.arange(len(route)) * SPACING
    camera = _follow(route, along, frenet["s"], max(METRES_HIGH, state.task.view.range), size)
    image = draw_town(town, camera, level=state.scene.bodies[row, 0]["z"], details=True)

    nearby = (along > frenet["s"] - SHOWN_BEHIND) & (along < frenet["s"] + SHOWN_AHEAD)
    shown = route[nearby & (along <= frenet["goal"])]
    if len(shown) > 1:
        line = camera.pixels(np.stack([shown["x"], shown["y"]], 1))[None]
        band = image.copy()
        draw_polylines(band, line, ROUTE, 2 * state.task.endings.max_offset * camera.scale)
        cv2.addWeighted(band, 0.2, image, 0.8, 0, image)
        draw_polylines(image, line, ROUTE, 1)

    goal = route[[round(frenet["goal"] / SPACING)]]
    finish_line = boxes(goal["x"], goal["y"], goal["yaw"], 0.2, goal["width"] / 2)
    fill_polygons(image, camera.pixels(finish_line), GOAL)
    return image, camera


def _follow(route: np.ndarray, along: np.ndarray, s: float, metres_high: float, size: tuple[int, int]) -> Camera:
    """The route points up, not the car, so that the car's weaving shows as its own."""
    up = float(np.interp(s + np.linspace(-6, 10, 17), along, route["yaw"]).mean())
    lead = 0.2 * metres_high
    x = float(np.interp(s, along, route["x"])) + lead * math.cos(up)
    y = float(np.interp(s, along, route["y"])) + lead * math.sin(up)
    return Camera(x, y, size[1] / metres_high, *size, up)
