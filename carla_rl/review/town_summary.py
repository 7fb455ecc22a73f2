"""A town at a glance: its figures, and a map with coordinates."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from carla_rl.env.batch import kind_of
from carla_rl.env.config.files import load_task
from carla_rl.env.registration import shipped_tasks
from carla_rl.errors import CarlaRLError
from carla_rl.rendering.scene import ROUTE
from carla_rl.rendering.town import Camera, draw_town, fill, stroke
from carla_rl.rendering.widgets import MUTED, text
from carla_rl.roads.shapes import boxes
from carla_rl.roads.town import Signal, Town

MAP_SIDE = 1600


def survey(town: Town) -> dict[str, Any]:
    lanes = town.lanes[town.driving_lanes]
    stops = town.stop_lines
    return {
        "name": town.name,
        "hash": town.digest,
        "lanes": len(lanes),
        "lane_km": float(lanes["length"].sum() / 1000),
        "dead_ends": sum(not town.successors[lane] for lane in town.driving_lanes),
        "junctions": len(set(lanes["junction"]) - {-1}),
        "lights": len(set(stops["signal"][stops["kind"] == Signal.LIGHT])),
        "stop_signs": len(set(stops["signal"][stops["kind"] == Signal.STOP_SIGN])),
        "low": [float(town.points[axis].min()) for axis in "xyz"],
        "high": [float(town.points[axis].max()) for axis in "xyz"],
        "routes": {task: _count_routes(task, town) for task in shipped_tasks()},
    }


def _count_routes(name: str, town: Town) -> int:
    task = load_task(name)
    try:
        return len(kind_of(task).route_set_in(task, town).lengths)
    except CarlaRLError:
        return 0


def draw_map(town: Town) -> np.ndarray:
    """Arrows show which way each lane runs; the ticks are CARLA's x and y."""
    camera = Camera.over(town, MAP_SIDE, margin=70)
    image = draw_town(town, camera)
    lanes = [
        lane for lane in town.driving_lanes if town.lanes["junction"][lane] < 0 and town.lanes["length"][lane] > 10
    ]
    if lanes:
        at = np.array([line[len(line) // 2] for line in map(town.centre_line, lanes)])
        size = max(1.1, 3 / camera.scale)
        corners = boxes(at["x"], at["y"], at["yaw"], 1.5 * size, size)
        fill(image, camera.pixels(np.stack([corners[:, :2].mean(1), corners[:, 2], corners[:, 3]], 1)), ROUTE)

    least = 110 / camera.scale  # metres between ticks
    step = next(
        m * 10 ** math.floor(math.log10(least))
        for m in (1, 2, 5, 10)
        if m * 10 ** math.floor(math.log10(least)) >= least
    )
    for axis, (centre, length) in enumerate(((camera.x, camera.width), (camera.y, camera.height))):
        half = (length / 2 - 50) / camera.scale
        for value in np.arange(math.ceil((centre - half) / step), (centre + half) / step) * step:
            pixel = round(length / 2 + (value - centre) * camera.scale)
            label = f"{'xy'[axis]} {value + 0:.0f}"
            stroke(image, np.array([[(pixel, 0), (pixel, 8)]])[:, :, :: 1 - 2 * axis], MUTED, 1)
            x, y = (12, pixel - 9) if axis else (pixel, 12)
            text(image, x, y, label, 14, MUTED, align=0.5 - axis / 2)
    text(image, camera.width - 16, camera.height - 44, town.name, 26, align=1)
    return image
