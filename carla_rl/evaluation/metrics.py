"""The metrics of a task's episodes, one by one and summarised."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.state import Infraction
from carla_rl.env.tasks.missing_features import missing_features
from carla_rl.evaluation import intervals
from carla_rl.evaluation.record import SCORES_FORMAT
from carla_rl.evaluation.routes import by_scenario, scoring
from carla_rl.runs.episode import Episode, LeaderboardResult
from carla_rl.sim.scene import STEP

FORMAT = SCORES_FORMAT
SETTLING_STEPS = round(4.0 / STEP)  # errors leave these out: a car from rest needs them to get up to speed
INFRACTIONS = {kind: kind.name.lower() for kind in Infraction}

Measures = Mapping[str, Any]
"""What `measure` gives."""


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """The object that `evaluate --json` prints."""
    return summarise_measures(episodes[0].task, [measure(episode) for episode in episodes])


def measure(episode: Episode) -> dict[str, Any]:
    """All that a summary needs of an episode that has just been driven, as plain data."""
    return {
        "row": row(episode) | {"failure_reason": failure_reason(episode)},
        "terms": {name: float(term.sum()) for name, term in episode.terms.items()},
        "sums": _errors_and_comfort(episode),
        "route_split": _route_split(episode),
        "town_digest": episode.town.digest,
        "warnings": missing_features(episode.task, episode.town),
        "route": by_scenario.measure(episode) if episode.route_log else None,
    }


def summarise_measures(task: TaskConfig, episodes: Sequence[Measures]) -> dict[str, Any]:
    by_town = collections.defaultdict(list)
    for episode in episodes:
        by_town[episode["row"]["town"]].append(episode)
    routes = [episode["route"] for episode in episodes if episode["route"]]
    return {
        "task": task.name,
        "task_version": task.version,
        "town": ",".join(by_town),
        "simulator": episodes[0]["row"]["simulator"],
        **_aggregate(episodes),
        "by_town": {town: _aggregate(own) | {"route_split": own[0]["route_split"]} for town, own in by_town.items()},
        "warnings": [text for own in by_town.values() for text in own[0]["warnings"]],
        "routes_apart": all(own[0]["route_split"]["apart"] for own in by_town.values()),
        **(by_scenario.summarise(routes) if routes else {}),
    }


def _route_split(episode: Episode) -> dict[str, Any]:
    split = episode.route_split or episode.states.route_set.split(episode.town)
    return split.as_dict() | {"too_few": episode.task.split_routes and not split.is_apart, "other_split": False}


def mark_other_split(scores: dict[str, Any], towns: Collection[str]) -> None:
    """Takes back, in place, that routes are apart in these towns (in lower case): the policy had another split."""
    for town, own in scores["by_town"].items():
        if town.lower() in towns and own["route_split"] and own["route_split"]["apart"]:
            own["route_split"] |= {"apart": False, "other_split": True}
            scores["routes_apart"] = False


def failure_reason(episode: Episode) -> str | None:
    """Of an episode that has just been driven. A stored one has it in its row."""
    return None if episode.success else episode.task.kind.failure_reasons(episode.states)[-1]


def row(episode: Episode) -> dict[str, Any]:
    """One episode's metrics, as in episodes.csv."""
    states = episode.states
    covered = states.frenet["s"][-1] - states.frenet["start"][-1]
    infractions = {
        name: int((states.new_collision == kind).sum() + (states.signal_violation == kind).sum())
        for kind, name in INFRACTIONS.items()
    }
    has_arrived = episode.route_log and episode.ending == "goal"  # on the Leaderboard, that is a little short of it
    return {
        "episode": episode.number,
        "town": episode.town.name,
        "simulator": episode.simulator,
        "ending": episode.ending,
        "success": int(episode.success),
        "return": float(episode.rewards.sum()),
        "seconds": round(float(states.steps[-1] * STEP), 6),
        "metres": distance_driven(episode),
        "route_completion": 1.0 if has_arrived else float(states.progress.max()),
        "coverage": float(covered / max(states.target_distance[-1], 1e-3)),
        **_means([_errors_and_comfort(episode)]),
        **infractions,
        **_leaderboard_columns(episode.leaderboard),
        **_route_columns(episode),
        "cost": total_cost(episode),
    }


def _route_columns(episode: Episode) -> dict[str, Any]:
    log = episode.route_log
    if log is None:
        return {}
    counts = episode.leaderboard.counts if episode.leaderboard else {}
    return {
        **{f"leaderboard_{offence.name.lower()}": counts.get(offence) for offence in scoring.LATER_OFFENCES},
        "route": log.number,
        "route_id": log.id,
        "route_source": log.source,
        "repetition": log.repetition,
        "scenario_type": episode.scenario_type,
        "scenarios": len(log.scenarios),
        "skipped_scenarios": len(log.skipped),
    }


def total_cost(episode: Episode) -> float:
    """The sum of its `info["cost"]`. With several learning cars it is their mean, as the return is."""
    kind = episode.task.kind
    return float(np.mean([kind.cost(car.states).sum() for car in (episode, *episode.other_views)]))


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


def _errors_and_comfort(episode: Episode) -> dict[str, tuple[float, int]]:
    """For each, the sum of its absolute values over the steps that count, and the number of those."""
    states = episode.states
    settled = states.frenet[SETTLING_STEPS + 1 :] if episode.task.kind.tracks_route else states.frenet[:0]
    acceleration = states.acceleration[1:]
    no_contact = states.scene.collided[1:] == 0  # a crash says nothing of comfort
    jerk = np.hypot(*np.diff(acceleration, axis=0).T) / STEP
    samples = {
        "speed_error": settled["speed"] - settled["target"],
        "lateral_error": settled["lateral"],
        "jerk": jerk[no_contact[1:] & no_contact[:-1]],
        "lateral_acceleration": acceleration[no_contact, 1],
    }
    return {name: (float(np.abs(values).sum()), len(values)) for name, values in samples.items()}


def _means(episodes: Sequence[Mapping[str, tuple[float, int]]]) -> dict[str, float | None]:
    """Of `_errors_and_comfort` over all the steps; None where there is none."""
    means = {}
    for name in episodes[0]:
        total, count = np.sum([sums[name] for sums in episodes], 0).tolist()
        means[name] = total / count if count else None
    return means


def _aggregate(episodes: Sequence[Measures]) -> dict[str, Any]:
    rows = [episode["row"] for episode in episodes]
    columns = {key: [each[key] for each in rows] for key in rows[0]}
    kilometres = sum(columns["metres"]) / 1000
    infractions = {name: sum(columns[name]) for name in INFRACTIONS.values()}
    has_driving_score = rows[0]["leaderboard"] is not None
    terms = {name: float(np.mean([episode["terms"][name] for episode in episodes])) for name in episodes[0]["terms"]}
    return {
        "episodes": len(episodes),
        "success_rate": float(np.mean(columns["success"])),
        "return_mean": float(np.mean(columns["return"])),
        "cost": float(np.mean(columns["cost"])),
        "reward_terms": terms,
        **_means([episode["sums"] for episode in episodes]),
        "route_completion": float(np.mean(columns["route_completion"])),
        "kilometres": kilometres,
        "infractions": infractions,
        "infractions_per_km": sum(infractions.values()) / kilometres if kilometres else None,
        "driving_score": float(np.mean(columns["driving_score"])) if has_driving_score else None,
        "leaderboard": rows[0]["leaderboard"],
        "intervals": {
            "success_rate": intervals.of_proportion(sum(columns["success"]), len(rows)),
            "return_mean": intervals.of_mean(columns["return"]),
            "cost": intervals.of_mean(columns["cost"], 0),
            "route_completion": intervals.of_mean(columns["route_completion"], 0, 1),
            "driving_score": intervals.of_mean(columns["driving_score"], 0, 100) if has_driving_score else None,
        },
        "endings": dict(collections.Counter(columns["ending"]).most_common()),
        "failure_reasons": dict(collections.Counter(filter(None, columns["failure_reason"])).most_common()),
    }
