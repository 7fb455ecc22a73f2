"""The metrics of a task's episodes, one by one and summarised."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from carla_rl.env.state import Infraction
from carla_rl.evaluation import intervals
from carla_rl.runs.episode import Episode, LeaderboardResult
from carla_rl.sim.scene import STEP

FORMAT = 1  # of scores.json and episodes.csv
SETTLING_STEPS = round(4.0 / STEP)  # errors leave these out: a car from rest needs them to get up to speed
INFRACTIONS = {kind: kind.name.lower() for kind in Infraction}


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The object that `evaluate --json` prints."""
    by_town = collections.defaultdict(list)
    for episode in episodes:
        by_town[episode.town.name].append(episode)
    return {
        "task": episodes[0].task.name,
        "town": ",".join(by_town),
        "simulator": episodes[0].simulator,
        **_aggregate(episodes),
        "by_town": {town: _aggregate(own) for town, own in by_town.items()},
    }


def row(episode: Episode) -> dict[str, Any]:
    """One episode's metrics, as in episodes.csv."""
    states = episode.states
    covered = states.frenet["s"][-1] - states.frenet["start"][-1]
    infractions = {
        name: int((states.new_collision == kind).sum() + (states.signal_violation == kind).sum())
        for kind, name in INFRACTIONS.items()
    }
    return {
        "episode": episode.number,
        "town": episode.town.name,
        "simulator": episode.simulator,
        "ending": episode.ending,
        "success": int(episode.success),
        "return": float(episode.rewards.sum()),
        "seconds": round(float(states.steps[-1] * STEP), 6),
        "metres": distance_driven(episode),
        "route_completion": float(states.progress.max()),
        "coverage": float(covered / max(states.target_distance[-1], 1e-3)),
        **_errors_and_comfort([episode]),
        **infractions,
        **_leaderboard_columns(episode.leaderboard),
    }


def distance_driven(episode: Episode) -> float:
    return float(np.hypot(*episode.states.velocity[1:].T).sum() * STEP)


def _leaderboard_columns(result: LeaderboardResult | None) -> dict[str, Any]:
    """All None without a driving score."""
    fields = {
        "driving_score": "score",
        "leaderboard": "version",
        "leaderboard_completion": "completion",
        "leaderboard_slowness": "slowness",
        "leaderboard_outside": "outside",
        "leaderboard_ending": "ending",
    }
    columns = {column: getattr(result, field) if result else None for column, field in fields.items()}
    for kind, name in INFRACTIONS.items():
        columns[f"leaderboard_{name}"] = result.counts[kind] if result else None
    return columns


def _errors_and_comfort(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """Mean absolute values over all the steps that count; None if there is none."""
    samples: dict[str, list[np.ndarray]] = {
        name: [np.zeros(0)] for name in ("speed_error", "lateral_error", "jerk", "lateral_acceleration")
    }
    tracks_route = episodes[0].task.kind.tracks_route
    for episode in episodes:
        if tracks_route:
            settled = episode.states.frenet[SETTLING_STEPS + 1 :]
            samples["speed_error"].append(settled["speed"] - settled["target"])
            samples["lateral_error"].append(settled["lateral"])
        acceleration = episode.states.acceleration[1:]
        no_contact = episode.states.scene.collided[1:] == 0  # a crash says nothing of comfort
        jerk = np.hypot(*np.diff(acceleration, axis=0).T) / STEP
        samples["jerk"].append(jerk[no_contact[1:] & no_contact[:-1]])
        samples["lateral_acceleration"].append(acceleration[no_contact, 1])
    return {name: _mean_absolute(np.concatenate(parts)) for name, parts in samples.items()}


def _mean_absolute(values: np.ndarray) -> float | None:
    return float(np.abs(values).mean()) if len(values) else None


def _aggregate(episodes: Sequence[Episode]) -> dict[str, Any]:
    rows = [row(episode) for episode in episodes]
    columns = {key: [each[key] for each in rows] for key in rows[0]}
    kilometres = sum(columns["metres"]) / 1000
    infractions = {name: sum(columns[name]) for name in INFRACTIONS.values()}
    has_driving_score = rows[0]["leaderboard"] is not None
    terms = {name: float(np.mean([episode.terms[name].sum() for episode in episodes])) for name in episodes[0].terms}
    return {
        "episodes": len(episodes),
        "success_rate": float(np.mean(columns["success"])),
        "return_mean": float(np.mean(columns["return"])),
        "reward_terms": terms,
        **_errors_and_comfort(episodes),
        "route_completion": float(np.mean(columns["route_completion"])),
        "kilometres": kilometres,
        "infractions": infractions,
        "infractions_per_km": sum(infractions.values()) / kilometres if kilometres else None,
        "driving_score": float(np.mean(columns["driving_score"])) if has_driving_score else None,
        "leaderboard": rows[0]["leaderboard"],
        "intervals": {
            "success_rate": intervals.of_proportion(sum(columns["success"]), len(rows)),
            "return_mean": intervals.of_mean(columns["return"]),
            "route_completion": intervals.of_mean(columns["route_completion"], 0, 1),
            "driving_score": intervals.of_mean(columns["driving_score"], 0, 100) if has_driving_score else None,
        },
        "endings": dict(collections.Counter(columns["ending"]).most_common()),
    }
