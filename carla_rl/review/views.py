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
from carla_rl.review.run_reader import RunReader
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Signal, Town
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import EpisodeArchive, simplified
from carla_rl.sim.scene import CAR_EXTENTS, STEP, Light

EXPERT = "Scripted expert"
TOLERANCE = 0.05  # of lanes and routes, m
NEARBY = 35.0  # of the road users in a trace, m
SAME_START = 1.0  # two drives that begin this close together have the same start, m


def as_json(value: Any) -> str:
    """Strict JSON, with null for what is not a number. It is safe inside a script element."""
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"), default=str)
    except ValueError:
        return as_json(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))
    return text.replace("<", "\\u003c")


def _rounded(values: np.ndarray, decimals: int = 3) -> list[Any]:
    return values.astype(float).round(decimals).tolist()


def town_view(town: Town) -> dict[str, Any]:
    lanes = []
    for lane, surface in enumerate(town.lanes["surface"]):
        line = town.centre_line(lane)
        if len(line) > 1:
            width = round(float(np.median(line["width"])), 2)
            lanes.append([int(surface), width, simplified(line, TOLERANCE)])
    stops = [town.stop_lines[field] for field in ("x", "y", "yaw", "width")]
    is_sign = town.stop_lines["kind"] == Signal.STOP_SIGN
    return {
        "name": town.name,
        "bounds": [float(bound(town.points[axis])) for bound in (np.min, np.max) for axis in "xy"],
        "lanes": lanes,
        "markings": _rounded(np.stack([town.markings[field] for field in ("x0", "y0", "x1", "y1", "yellow")], 1), 2),
        "stops": _rounded(np.stack([*stops, is_sign], 1), 2),
        "car_extents": CAR_EXTENTS[:2],
    }


def gallery(reader: RunReader, archive: EpisodeArchive) -> list[dict[str, Any]]:
    videos = reader.videos(archive.name)
    shown = ("episode", "town", "ending", "stop_sign", "success", "return", "seconds", "metres", "place", "path", "end")
    cards = []
    for number, row in archive.rows.items():
        card = {key: row.get(key) for key in shown}
        card["video"] = videos.get(number)
        cards.append(card)
    return cards


def trace(episode: Episode) -> dict[str, Any]:
    """Every series has a value for the reset and for each step."""
    states = episode.states
    frenet = states.frenet[0]
    route = states.route_set.points[frenet["first"] :][: math.ceil(frenet["goal"] / SPACING) + 1]
    return {
        **{key: value for key, value in metrics.row(episode).items() if value is not None},
        "car": episode.car,
        "goal_name": episode.task.kind.goal_name,
        "step_seconds": STEP,
        "bound": episode.task.endings.max_offset,
        "series": {name: _rounded(values) for name, values in _series(episode).items()},
        "terms": {name: _rounded(values) for name, values in episode.terms.items()},
        "route": simplified(route, TOLERANCE),
        "others": _nearby_by_step(episode),
        "lights": _light_changes(states.scene.lights),
    }


def _series(episode: Episode) -> dict[str, np.ndarray]:
    states = episode.states
    series = {name: states.scene.ego[name] for name in ("x", "y", "yaw")}
    series |= {name: states.frenet[name] for name in ("speed", "target", "lateral")}
    if not episode.task.kind.tracks_route:
        series["distance"] = states.frenet["goal"] - states.frenet["s"]
    series["pedal"] = states.action[:, 0]
    series["steer"] = states.action[:, 1]
    return series | episode.critic


def _nearby_by_step(episode: Episode) -> list[list[Any]]:
    """The x, y, yaw and kind of each road user near the ego."""
    others = episode.others
    ego = episode.states.scene.ego
    steps = np.repeat(np.arange(len(ego)), np.diff(episode.bounds))
    near = np.hypot(others["x"] - ego["x"][steps], others["y"] - ego["y"][steps]) < NEARBY
    bodies = np.stack([others[field][near] for field in ("x", "y", "yaw", "kind")], 1)
    step_starts = np.searchsorted(steps[near], range(1, len(ego)))
    return [_rounded(group, 2) for group in np.split(bodies, step_starts)]


def _light_changes(lights: np.ndarray) -> list[list[int]]:
    """The step, the stop line and the new state of each."""
    before = np.concatenate([np.full_like(lights[:1], Light.OFF), lights[:-1]])
    steps, lines = np.nonzero(lights != before)
    return np.column_stack([steps, lines, lights[steps, lines]]).tolist()


def expert_episodes(
    archive: EpisodeArchive, numbers: Sequence[int], heartbeat: Callable[[], None] = lambda: None
) -> list[Episode]:
    """The expert's drive from the same starts, among the same traffic, on the built-in simulator.

    Of several learning cars, each episode follows the one that the stored episode follows.
    """
    task = archive.task
    agents = task.kind.num_agents
    changes: dict[str, Any] = {"traffic": {"driver": "ours"}, "spawn": {"blueprint": SpawnConfig().blueprint}}
    episodes = []
    for key in archive.about["towns"]:
        in_town = [number for number in numbers if archive.rows[number]["place"] == key]
        if not in_town:
            continue
        env = DrivingVectorEnv(len(in_town) * agents, task=task, town=archive.town(key), mode="eval", **changes)
        with contextlib.closing(env):
            episodes += drive(env, Expert(env), int(archive.about["first_seed"]), in_town, heartbeat)
    return [_view_starting_at(episode, *archive.rows[episode.number]["path"][:2]) for episode in episodes]


def _view_starting_at(episode: Episode, x: float, y: float) -> Episode:
    for view in (episode, *episode.other_views):
        start = view.states.scene.ego[0]
        if math.hypot(start["x"] - x, start["y"] - y) <= SAME_START:
            return view
    raise CarlaRLError("the expert cannot be given this episode's start. Compare it with another checkpoint.")
