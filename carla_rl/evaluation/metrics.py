"""The figures by which a driver is judged."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from carla_rl.env.state import Infraction
from carla_rl.evaluation import intervals
from carla_rl.runs.episode import Episode
from carla_rl.sim.scene import STEP

FORMAT = 1  # of scores.json and episodes.csv
SETTLING = round(4.0 / STEP)  # the steps that errors leave out, in which a car from rest gets up to speed
INFRACTIONS = [kind.name.lower() for kind in Infraction]


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The object that `evaluate --json` prints."""
    towns = list(dict.fromkeys(episode.town.name for episode in episodes))
    return {
        "task": episodes[0].states.route_set.task.name,
        "town": ",".join(towns),
        "simulator": episodes[0].simulator,
        **_figures(episodes),
        "by_town": {town: _figures([each for each in episodes if each.town.name == town]) for town in towns},
    }


def row(episode: Episode) -> dict[str, Any]:
    """One episode's figures, as in episodes.csv."""
    states = episode.states
    frenet = episode.states.frenet
    leaderboard = episode.leaderboard
    return {
        "episode": episode.number,
        "town": episode.town.name,
        "simulator": episode.simulator,
        "ending": episode.ending,
        "success": int(episode.success),
        "return": float(episode.rewards.sum()),
        "seconds": round(float(states.steps[-1] * STEP), 6),
        "metres": float(np.hypot(*states.velocity[1:].T).sum() * STEP),
        "route_completion": float(states.progress.max()),
        "coverage": float((frenet["s"][-1] - frenet["start"][-1]) / max(states.allowed[-1], 1e-3)),
        **_means([episode]),
        **{kind.name.lower(): int((states.hit == kind).sum() + (states.ran == kind).sum()) for kind in Infraction},
        "driving_score": leaderboard and leaderboard.score,
        "leaderboard": leaderboard and leaderboard.version,
        "leaderboard_completion": leaderboard and leaderboard.completion,
        "leaderboard_slowness": leaderboard and leaderboard.slowness,
        "leaderboard_outside": leaderboard and leaderboard.outside,
        "leaderboard_ending": leaderboard and leaderboard.ending,
        **{f"leaderboard_{kind.name.lower()}": leaderboard and leaderboard.counts[kind] for kind in Infraction},
    }


def _means(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """Of absolute values, over all steps that count; None if there is none. A crash says nothing of comfort."""

    def mean(parts: list[np.ndarray]) -> float | None:
        values = np.abs(np.concatenate(parts))
        return float(values.mean()) if len(values) else None

    settled = [each.states.frenet[SETTLING + 1 :] for each in episodes]
    if episodes[0].states.route_set.task.lot:  # there is no lane or speed to keep
        settled = [settled[0][:0]]
    felt = [(each.states.acceleration[1:], each.states.scene.collided[1:] == 0) for each in episodes]
    return {
        "speed_error": mean([frenet["speed"] - frenet["target"] for frenet in settled]),
        "lateral_error": mean([frenet["lateral"] for frenet in settled]),
        "jerk": mean([np.hypot(*np.diff(a, axis=0).T)[calm[1:] & calm[:-1]] / STEP for a, calm in felt]),
        "lateral_acceleration": mean([a[calm, 1] for a, calm in felt]),
    }


def _figures(episodes: Sequence[Episode]) -> dict[str, Any]:
    rows = [row(episode) for episode in episodes]
    columns = {key: [each[key] for each in rows] for key in rows[0]}
    kilometres = sum(columns["metres"]) / 1000
    counts = {name: sum(columns[name]) for name in INFRACTIONS}
    scored = rows[0]["leaderboard"] is not None
    return {
        "episodes": len(episodes),
        "success_rate": float(np.mean(columns["success"])),
        "return_mean": float(np.mean(columns["return"])),
        "reward_terms": {
            name: float(np.mean([each.terms[name].sum() for each in episodes])) for name in episodes[0].terms
        },
        **_means(episodes),
        "route_completion": float(np.mean(columns["route_completion"])),
        "kilometres": kilometres,
        "infractions": counts,
        "infractions_per_km": sum(counts.values()) / kilometres if kilometres else None,
        "driving_score": float(np.mean(columns["driving_score"])) if scored else None,
        "leaderboard": rows[0]["leaderboard"],
        "intervals": {
            "success_rate": intervals.of_share(sum(columns["success"]), len(rows)),
            "return_mean": intervals.of_mean(columns["return"]),
            "route_completion": intervals.of_mean(columns["route_completion"], 0, 1),
            "driving_score": intervals.of_mean(columns["driving_score"], 0, 100) if scored else None,
        },
        "endings": dict(collections.Counter(columns["ending"]).most_common()),
    }
