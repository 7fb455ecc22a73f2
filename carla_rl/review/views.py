"""Towns and episodes as the plain data that the review page draws."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from carla_rl.env.config.task import SpawnConfig
from carla_rl.env.expert import Expert
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import metrics
from carla_rl.evaluation.rollouts import drive
from carla_rl.review.reading import RunReader
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Town
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import EpisodeArchive, simplified
from carla_rl.sim.scene import STEP, Light

EXPERT = "Scripted expert"
TOLERANCE = 0.05  # of lanes and routes, m
NEARBY = 35.0  # of the road users in a trace, m


def as_json(value: Any) -> str:
    """Strict JSON, with null for what is not a number. It is safe inside a script element."""
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"), default=str)
    except ValueError:
        return as_json(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))
    return text.replace("<", "\\u003c")


def _rounded(values: np.ndarray, places: int = 3) -> list[Any]:
    return values.astype(float).round(places).tolist()


def town_view(town: Town) -> dict[str, Any]:
    lanes = [(town.centre_line(lane), town.lanes["surface"][lane]) for lane in range(len(town.lanes))]
    return {
        "name": town.name,
        "bounds": [float(bound(town.points[axis])) for bound in (np.min, np.max) for axis in "xy"],
        "lanes": [
            [int(kind), round(float(np.median(line["width"])), 2), simplified(line, TOLERANCE)]
            for line, kind in lanes
            if len(line) > 1
        ],
        "markings": _rounded(np.stack([town.markings[field] for field in ("x0", "y0", "x1", "y1", "yellow")], 1), 2),
        "stops": _rounded(np.stack([town.stop_lines[field] for field in ("x", "y", "yaw", "width")], 1), 2),
    }


def gallery(reader: RunReader, archive: EpisodeArchive) -> list[dict[str, Any]]:
    videos = reader.videos(archive.name)
    shown = ("episode", "town", "ending", "success", "return", "seconds", "metres", "place", "path", "end")
    return [{**{key: row.get(key) for key in shown}, "video": videos.get(n)} for n, row in archive.rows.items()]


def trace(episode: Episode) -> dict[str, Any]:
    """Every series has a value for each moment."""
    states = episode.states
    others = episode.others
    places = states.frenet
    ego = states.scene.ego
    lights = states.scene.lights
    when = np.repeat(np.arange(len(places)), np.diff(episode.bounds))
    near = np.hypot(others["x"] - ego["x"][when], others["y"] - ego["y"][when]) < NEARBY
    bodies = np.stack([others[field][near] for field in ("x", "y", "yaw", "kind")], 1)
    route = states.route_set.points[places["first"][0] :][: math.ceil(places["goal"][0] / SPACING) + 1]
    changes = np.argwhere(lights != np.concatenate([np.full_like(lights[:1], Light.OFF), lights[:-1]]))
    series = {
        **{name: ego[name] for name in ("x", "y", "yaw")},
        **{name: places[name] for name in ("speed", "target", "lateral")},
        **({"distance": places["goal"] - places["s"]} if states.route_set.task.lot else {}),
        **{"pedal": states.action[:, 0], "steer": states.action[:, 1], **episode.critic},
    }
    return {
        **{key: value for key, value in metrics.row(episode).items() if value is not None},
        "step_seconds": STEP,
        "bound": states.route_set.task.endings.max_offset,
        "series": {name: _rounded(values) for name, values in series.items()},
        "terms": {name: _rounded(values) for name, values in episode.terms.items()},
        "route": simplified(route, TOLERANCE),
        "others": [_rounded(each, 2) for each in np.split(bodies, np.searchsorted(when[near], range(1, len(places))))],
        "lights": np.column_stack([changes, lights[tuple(changes.T)]]).tolist(),  # moment, stop line, new state
    }


def expert_episodes(
    archive: EpisodeArchive, numbers: Sequence[int], heartbeat: Callable[[], None] = lambda: None
) -> list[Episode]:
    """The expert's drive from the same starts, among the same traffic, on the built-in simulator."""
    task = archive.task
    episodes = []
    changes: dict[str, Any] = {"traffic": {"driver": "ours"}, "spawn": {"blueprint": SpawnConfig().blueprint}}
    for key in archive.about["towns"]:
        if own := [number for number in numbers if archive.rows[number]["place"] == key]:
            env = DrivingVectorEnv(
                len(own) * task.num_agents, task=task, town=archive.town(key), mode="eval", **changes
            )
            with contextlib.closing(env):
                episodes += drive(env, Expert(env), int(archive.about["first_seed"]), own, heartbeat)
    for episode in episodes:
        cars = episode.at(0).scene.bodies[0, : task.num_agents]
        (x, y) = archive.rows[episode.number]["path"][:2]
        if np.hypot(cars["x"] - x, cars["y"] - y).min() > 1:
            raise CarlaRLError("the expert cannot be given this episode's start. Compare it with another checkpoint.")
    return episodes
