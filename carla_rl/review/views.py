"""Towns and episodes as the plain data that the review page draws."""

from __future__ import annotations

import contextlib
import json
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from carla_rl.env.config.task import SpawnConfig
from carla_rl.env.expert import Expert
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.env.tasks.drive.sources import SkippedScenarioWarning
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import metrics
from carla_rl.evaluation.rollouts import drive
from carla_rl.evaluation.routes.driving import Drive, drive_routes
from carla_rl.review.run_reader import RunReader
from carla_rl.review.town_views import TOLERANCE, rounded, surroundings
from carla_rl.roads.graph import SPACING
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import EpisodeArchive, simplified
from carla_rl.runs.route_log import RouteLog
from carla_rl.sim.looks import sketch_rows
from carla_rl.sim.scene import STEP, Light

EXPERT = "Scripted expert"
NEARBY = 35.0  # of the road users in a trace, m
SAME_START = 1.0  # two drives that begin this close together have the same start, m
SCENARIO_KEYS = ("route", "route_id", "route_source", "repetition", "scenario_type", "outcomes", "driving_score")


def as_json(value: Any) -> str:
    """Strict JSON, with null for what is not a number. It is safe inside a script element."""
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"), default=str)
    except ValueError:
        return as_json(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))
    return text.replace("<", "\\u003c")


def gallery(reader: RunReader, archive: EpisodeArchive) -> list[dict[str, Any]]:
    videos = reader.videos(archive.name)
    shown = ("episode", "town", "ending", "stop_sign", "success", "return", "seconds", "metres", "place", "path", "end")
    cards = []
    for number, row in archive.rows.items():
        card = {key: row.get(key) for key in shown}
        card["failure_reason"] = row.get("failure_reason")
        card["video"] = videos.get(number)
        if "outcomes" in row:
            card |= {key: row[key] for key in SCENARIO_KEYS}
        cards.append(card)
    return cards


def trace(episode: Episode) -> dict[str, Any]:
    """Every series has a value for the reset and for each step."""
    states = episode.states
    frenet = states.frenet[0]
    route = states.route_set.points[frenet["first"] :][: math.ceil(frenet["goal"] / SPACING) + 1]
    route_line = simplified(route, TOLERANCE)
    return {
        **{key: value for key, value in metrics.row(episode).items() if value is not None},
        "failure_reason": episode.failure_reason,
        "car": episode.car,
        "goal_name": episode.task.kind.goal_name,
        "step_seconds": STEP,
        "bound": episode.task.endings.max_offset,
        "lateral_bound": episode.lateral_bound,
        "series": {name: rounded(values) for name, values in _series(episode).items()},
        "terms": {name: rounded(values) for name, values in episode.terms.items()},
        "route": route_line,
        "surroundings": surroundings(episode.town, [route_line, simplified(states.scene.ego, TOLERANCE)]),
        "others": _nearby_by_step(episode),
        "lights": _light_changes(*episode.kept_lights()),
        **({"events": _events(episode.route_log)} if episode.route_log else {}),
    }


def _events(log: RouteLog) -> list[dict[str, Any]]:
    """`subject` is a scenario's type, or the blueprint of what was hit."""
    events = []
    for event in log.events:
        subject = event.other if event.is_infraction else log.scenarios[event.scenario].type
        events.append({"step": event.step, "kind": event.kind, "scenario": event.scenario, "subject": subject})
    return events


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
    """The `sketch_rows` of the bodies near the ego. Only in a task with scripted ones do their models vary."""
    others = episode.others
    ego = episode.states.scene.ego
    steps = np.repeat(np.arange(len(ego)), np.diff(episode.bounds))
    near = np.hypot(others["x"] - ego["x"][steps], others["y"] - ego["y"][steps]) < NEARBY
    bodies = sketch_rows(others[near], with_models=episode.task.kind.actor_counts().scripted > 0)
    step_starts = np.searchsorted(steps[near], range(1, len(ego)))
    return [rounded(group, 2) for group in np.split(bodies, step_starts)]


def _light_changes(lines: np.ndarray, lights: np.ndarray) -> list[list[int]]:
    """The step, the stop line and the new state of each."""
    before = np.concatenate([np.full_like(lights[:1], Light.OFF), lights[:-1]])
    steps, columns = np.nonzero(lights != before)
    return np.column_stack([steps, lines[columns], lights[steps, columns]]).tolist()


def expert_episodes(
    archive: EpisodeArchive, numbers: Sequence[int], heartbeat: Callable[[], None] = lambda: None
) -> list[Episode]:
    """The expert's drive from the same starts, among the same traffic, on the built-in simulator.

    Of several learning cars, each episode follows the one that the stored episode follows.
    """
    task = archive.task
    agents = task.kind.num_agents
    changes: dict[str, Any] = {"traffic": {"driver": "ours"}, "spawn": {"blueprint": SpawnConfig().blueprint}}
    mode = "validation" if "step" in archive.about else "test"
    episodes = []
    for key in archive.about["towns"]:
        in_town = [number for number in numbers if archive.rows[number]["place"] == key]
        if not in_town:
            continue
        env = DrivingVectorEnv(
            len(in_town) * agents, task=task, town=archive.town(key), mode=mode, warn=False, **changes
        )
        with contextlib.closing(env):
            if env.core.scenarios:
                episodes += _expert_on_routes(env, archive, in_town, heartbeat)
            else:
                episodes += drive(env, Expert(env), int(archive.about["first_seed"]), in_town, heartbeat)
    return [_view_starting_at(episode, *archive.rows[episode.number]["path"][:2]) for episode in episodes]


def _expert_on_routes(
    env: DrivingVectorEnv, archive: EpisodeArchive, numbers: Sequence[int], heartbeat: Callable[[], None]
) -> list[Episode]:
    logs = {number: log for number in numbers if (log := archive.route_log(number))}
    drives = [Drive(number, log.seed, log.number, log.repetition) for number, log in logs.items()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkippedScenarioWarning)  # the evaluation has named them
        episodes = list(drive_routes(env, Expert(env), iter(drives), heartbeat))
    driven = {episode.number: episode.route_log.scenarios for episode in episodes if episode.route_log}
    if any(driven[number] != log.scenarios for number, log in logs.items()):
        raise CarlaRLError("the expert cannot be given this route's scenarios: they have changed, or need a plugin.")
    return episodes


def _view_starting_at(episode: Episode, x: float, y: float) -> Episode:
    for view in (episode, *episode.other_views):
        start = view.states.scene.ego[0]
        if math.hypot(start["x"] - x, start["y"] - y) <= SAME_START:
            return view
    raise CarlaRLError("the expert cannot be given this episode's start. Compare it with another checkpoint.")
