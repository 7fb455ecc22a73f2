"""A town at a glance: its figures, and a map with coordinates."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.registration import shipped_tasks
from carla_rl.env.tasks.drive.config import DriveConfig
from carla_rl.errors import CarlaRLError
from carla_rl.rendering.scene import ROUTE
from carla_rl.rendering.town import Camera, draw_polylines, draw_town, fill_polygons
from carla_rl.rendering.widgets import MUTED, draw_text
from carla_rl.roads.shapes import boxes
from carla_rl.roads.town import Signal, Town
from carla_rl.scenarios.generator import types_in

MAP_SIDE = 1600
MIN_TICK_PIXELS = 110


def summarise_town(town: Town) -> dict[str, Any]:
    lanes = town.lanes[town.driving_lanes]
    signals = town.signals
    tasks = {name: load_task(name) for name in shipped_tasks()}
    limits = np.concatenate([signals["limit"], town.speed_limits["recorded"]])
    return {
        "name": town.name,
        "hash": town.digest,
        "lanes": len(lanes),
        "lane_km": float(lanes["length"].sum() / 1000),
        "dead_ends": sum(not town.successors[lane] for lane in town.driving_lanes),
        "junctions": len(set(lanes["junction"]) - {-1}),
        "lights": int((signals["kind"] == Signal.LIGHT).sum()),
        "stop_signs": int((signals["kind"] == Signal.STOP_SIGN).sum()),
        "painted_stops": int(signals["is_painted"].sum()),
        "yield_signs": int((signals["kind"] == Signal.YIELD_SIGN).sum()),
        "speed_signs": int((signals["kind"] == Signal.SPEED_SIGN).sum()),
        "speed_limits": sorted({round(limit * 3.6) for limit in np.unique(limits[limits > 0]).tolist()}),  # km/h
        "crosswalks": len(town.crosswalks),
        "low": [float(town.points[axis].min()) for axis in "xyz"],
        "high": [float(town.points[axis].max()) for axis in "xyz"],
        "routes": {
            name: _count_routes(task, town) for name, task in tasks.items() if not isinstance(task, DriveConfig)
        },
        "scenario_types": types_in(town),  # Drive has no end of routes
        "warnings": town.warnings.tolist(),
    }


def _count_routes(task: TaskConfig, town: Town) -> int:
    try:
        return len(task.kind.make_routes(town).lengths)
    except CarlaRLError:
        return 0


def draw_map(town: Town) -> np.ndarray:
    """Arrows show which way each lane runs; the ticks are CARLA's x and y."""
    camera = Camera.fit(town, MAP_SIDE, margin=70)
    image = draw_town(town, camera, details=True)
    _draw_arrows(image, camera, town)
    for pixel, x in _ticks(camera.x, camera.width, camera.scale):
        draw_polylines(image, np.array([[(pixel, 0), (pixel, 8)]]), MUTED, 1)
        draw_text(image, pixel, 12, f"x {x:.0f}", 14, MUTED, align=0.5)
    for pixel, y in _ticks(camera.y, camera.height, camera.scale):
        draw_polylines(image, np.array([[(0, pixel), (8, pixel)]]), MUTED, 1)
        draw_text(image, 12, pixel - 9, f"y {y:.0f}", 14, MUTED)
    draw_text(image, camera.width - 16, camera.height - 44, town.name, 26, align=1)
    return image


def _draw_arrows(image: np.ndarray, camera: Camera, town: Town) -> None:
    """One half-way along each lane that is long enough and outside junctions."""
    is_open_road = (town.lanes["junction"] < 0) & (town.lanes["length"] > 10)
    lines = [town.centre_line(lane) for lane in town.driving_lanes if is_open_road[lane]]
    if not lines:
        return
    middles = np.array([line[len(line) // 2] for line in lines])
    size = max(1.1, 3 / camera.scale)
    corners = boxes(middles["x"], middles["y"], middles["yaw"], 1.5 * size, size)
    tips = corners[:, :2].mean(1)
    fill_polygons(image, camera.pixels(np.stack([tips, corners[:, 2], corners[:, 3]], 1)), ROUTE)


def _ticks(centre: float, pixels: int, scale: float) -> Iterator[tuple[int, float]]:
    """The pixel and the coordinate of round values along one side of the image."""
    least_step = MIN_TICK_PIXELS / scale
    power = 10 ** math.floor(math.log10(least_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
    half = (pixels / 2 - 50) / scale
    for value in np.arange(math.ceil((centre - half) / step), (centre + half) / step) * step:
        yield round(pixels / 2 + (value - centre) * scale), value + 0  # adding 0 turns -0 into 0
