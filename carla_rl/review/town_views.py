"""Towns as the plain data that the review page draws. A large town has its details only where cars drove."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from carla_rl.roads.grid import Grid
from carla_rl.roads.shapes import crosswalk_stripes, yield_teeth
from carla_rl.roads.town import LaneType, Signal, Surface, Town
from carla_rl.runs.episode_archive import EpisodeArchive, simplified
from carla_rl.sim.looks import LOOKS
from carla_rl.sim.models import MODELS

MAX_WHOLE_POINTS = 50_000  # a town with more points on its centre lines is large

# All in metres.
TOLERANCE = 0.05  # of lanes and routes
ROUGH_TOLERANCE = 1.0  # of the lanes far from any path
REACH = 50.0  # of the details, from a path
PATH_SPACING = 10.0

Polyline = Sequence[float]
"""x, y, x, y..."""


def rounded(values: np.ndarray, decimals: int = 3) -> list[Any]:
    return values.astype(float).round(decimals).tolist()


def looks() -> list[dict[str, Any]]:
    """Each model's kind and half extents, and its parts from above: back, front, left, right and colour."""
    return [
        {
            "kind": int(model.kind),
            "extents": [model.half_length, model.half_width],
            "parts": [[*part.ahead, *part.right, f"#{bytes(part.paint.value).hex()}"] for part in parts],
        }
        for model, parts in zip(MODELS, LOOKS, strict=True)
    ]


def town_view(archives: Sequence[EpisodeArchive], key: str) -> dict[str, Any]:
    """A town of these archives. A large one `is_partial`: away from their episodes, it has rough driving lanes."""
    town = archives[0].town(key)
    bounds = [float(bound(town.points[axis])) for bound in (np.min, np.max) for axis in "xy"]
    if len(town.points) <= MAX_WHOLE_POINTS:
        view = _details(town, lambda x, y: np.ones(len(x), bool))
        return {**view, "bounds": bounds, "is_partial": False}

    paths = [row["path"] for archive in archives for row in archive.rows.values() if row.get("place") == key]
    is_near = _nearness(_points_along(paths))
    view = _details(town, is_near)
    far_lanes = np.setdiff1d(town.driving_lanes, _lanes_near(town, is_near))
    view["lanes"] += _lanes(town, far_lanes, ROUGH_TOLERANCE)
    return {**view, "bounds": bounds, "is_partial": True}


def surroundings(town: Town, paths: Sequence[Polyline]) -> dict[str, Any] | None:
    """What a large town has beside these paths, which may leave the details of its `town_view`. None if it is small."""
    if len(town.points) <= MAX_WHOLE_POINTS:
        return None
    return _details(town, _nearness(_points_along(paths)))


def _points_along(paths: Sequence[Polyline]) -> np.ndarray:
    """Points about PATH_SPACING apart that cover the paths, (n, 2)."""
    points = []
    for path in paths:
        corners = np.reshape(path, (-1, 2))
        along = np.append(0, np.linalg.norm(np.diff(corners, axis=0), axis=1).cumsum())
        s = np.linspace(0, along[-1], math.ceil(along[-1] / PATH_SPACING) + 1)
        points.append(np.stack([np.interp(s, along, axis) for axis in corners.T], 1))
    return np.unique((np.concatenate(points) / PATH_SPACING).round(), axis=0) * PATH_SPACING


Nearness = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Marks the positions, given as x and y, that are to be shown."""


def _nearness(points: np.ndarray) -> Nearness:
    grid = Grid(points[:, None], REACH, cell=PATH_SPACING)
    return lambda x, y: grid.near(x.copy(), y.copy())[:, 1] > 0


def _lanes_near(town: Town, is_near: Nearness) -> np.ndarray:
    return np.unique(town.lane_of_point[is_near(town.points["x"], town.points["y"])])


def _details(town: Town, is_near: Nearness) -> dict[str, Any]:
    markings = town.markings[is_near(town.markings["x0"], town.markings["y0"])]
    lines = np.flatnonzero(is_near(town.stop_lines["x"], town.stop_lines["y"]))
    stops = town.stop_lines[lines]
    stop_columns = [stops["x"], stops["y"], stops["yaw"], stops["width"], stops["kind"] == Signal.STOP_SIGN, lines]
    paint = np.concatenate([crosswalk_stripes(town.crosswalks)[0], yield_teeth(town.sign_lines)[0]])
    return {
        "name": town.name,
        "lanes": _lanes(town, _lanes_near(town, is_near), TOLERANCE),
        "markings": rounded(np.stack([markings[field] for field in ("x0", "y0", "x1", "y1", "yellow")], 1), 2),
        "stops": rounded(np.stack(stop_columns, 1), 2),
        "paint": rounded(paint[is_near(*paint[:, 0].T)].reshape(-1, 8), 2),
    }


def _lanes(town: Town, lanes: np.ndarray, tolerance: float) -> list[list[Any]]:
    """The kind, width and centre line of each. The kinds are the Surfaces, and then parking and bike lanes."""
    kinds = town.lanes["surface"].copy()
    for kind, lane_type in enumerate((LaneType.PARKING, LaneType.BIKING), len(Surface)):
        kinds[np.flatnonzero(town.layout["type"] == lane_type)] = kind
    views = []
    for lane in lanes.tolist():
        line = town.centre_line(lane)
        if len(line) > 1:
            width = round(float(np.median(line["width"])), 2)
            views.append([int(kinds[lane]), width, simplified(line, tolerance)])
    return views
