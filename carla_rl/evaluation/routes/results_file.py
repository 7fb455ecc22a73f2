"""results.json, in the layout of the Leaderboard's own. Other tools parse its messages, so their wording is fixed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from carla_rl.evaluation.driving_score import route_score
from carla_rl.evaluation.routes import scoring
from carla_rl.runs.episode import Episode
from carla_rl.runs.route_log import Event
from carla_rl.sim.scene import STEP

FORMAT = 1
DIGITS = 3
SCORE_DIGITS = 6
MIN_KILOMETRES = 0.001  # that infractions are divided by

OUTSIDE = "outside_route_lanes"
TOO_SLOW = "min_speed_infractions"
SCORE_LABELS = {
    "score_composed": "Avg. driving score",
    "score_route": "Avg. route completion",
    "score_penalty": "Avg. infraction penalty",
}
FIRST_LABELS = {
    "collisions_pedestrian": "Collisions with pedestrians",
    "collisions_vehicle": "Collisions with vehicles",
    "collisions_layout": "Collisions with layout",
    "red_light": "Red lights infractions",
    "stop_infraction": "Stop sign infractions",
    OUTSIDE: "Off-road infractions",
    "route_dev": "Route deviations",
    "route_timeout": "Route timeouts",
    "vehicle_blocked": "Agent blocked",
}
LATER_LABELS = {  # from 2.0 on
    "yield_emergency_vehicle_infractions": "Yield emergency vehicles infractions",
    "scenario_timeouts": "Scenario timeouts",
    TOO_SLOW: "Min speed infractions",
}

_COLLIDED = "Agent collided against object with type={other} and id={id} at {place}"
EVENTS = {
    "walker": ("collisions_pedestrian", _COLLIDED),
    "vehicle": ("collisions_vehicle", _COLLIDED),
    "static": ("collisions_layout", _COLLIDED),
    "red_light": ("red_light", "Agent ran a red light {id} at {place}"),
    "stop_sign": ("stop_infraction", "Agent ran a stop with id={id} at {place}"),
    "not_yielding": ("yield_emergency_vehicle_infractions", "Agent failed to yield to an emergency vehicle"),
    "scenario_time_out": ("scenario_timeouts", "Agent timed out a scenario"),
    "off_route": ("route_dev", "Agent deviated from the route at {place}"),
    "blocked": ("vehicle_blocked", "Agent got blocked at {place}"),
    "time_limit": ("route_timeout", "Route timeout."),
}
"""The key and the message of each kind of event, and of each ending but the goal."""

FAILURES = {
    "off_route": "Failed - Agent deviated from the route",
    "blocked": "Failed - Agent got blocked",
    "time_limit": "Failed - Agent timed out",
}

Record = Mapping[str, Any]


def record_of(episode: Episode, wall_seconds: float) -> dict[str, Any]:
    """Of an episode that has just been driven to the Leaderboard's endings."""
    log = episode.route_log
    result = episode.leaderboard
    assert log is not None
    assert result is not None
    states = episode.states
    length = float(states.frenet["goal"][-1])
    slow = scoring.slow_parts(result.version, states.criteria[-1], length)

    infractions: dict[str, list[str]] = {key: [] for key in _labels(result.version)}
    for key, message in _messages(episode, log.events, slow):
        if key in infractions:
            infractions[key].append(message)
    count = sum(map(len, infractions.values()))
    scores = {
        "score_route": 100 * result.completion,
        "score_penalty": route_score(result.version, 1.0, result.counts, slow, result.outside) / 100,
        "score_composed": result.score,
    }
    return {
        "index": episode.number,
        "route_id": f"RouteScenario_{log.id}_rep{log.repetition}",
        "status": FAILURES.get(result.ending, "Completed" if count else "Perfect"),
        "num_infractions": count,
        "infractions": infractions,
        "scores": {name: round(score, SCORE_DIGITS) for name, score in scores.items()},
        "meta": {
            "route_length": round(length, DIGITS),
            "duration_game": round(float(states.steps[-1] * STEP), DIGITS),
            "duration_system": round(wall_seconds, DIGITS),
        },
        "town_name": episode.town.name,
        "source": log.source,
    }


def _labels(version: str) -> dict[str, str]:
    return FIRST_LABELS if version == "1.0" else FIRST_LABELS | LATER_LABELS


def _messages(episode: Episode, events: Sequence[Event], slow: Sequence[float]) -> Iterator[tuple[str, str]]:
    """Each with its key."""
    ending = Event(len(episode.rewards) - 1, episode.ending)
    for event in (*events, ending):
        if event.kind in EVENTS:
            key, message = EVENTS[event.kind]
            ego = episode.states.scene.ego[event.step]
            place = ", ".join(f"{axis}={round(float(ego[axis]), DIGITS)}" for axis in "xyz")
            yield key, message.format(other=event.other, id=event.other_id, place=f"({place})")
    criteria = episode.states.criteria[-1]
    if criteria["outside"]:
        metres = round(float(criteria["outside"]), DIGITS)
        percent = round(100 * scoring.outside_fraction(criteria), 2)
        yield (
            OUTSIDE,
            f"Agent went outside its route lanes for about {metres} meters ({percent}% of the completed route)",
        )
    for fraction in slow:
        yield TOO_SLOW, f"Average speed is {round(100 * fraction, 2)}% of the surrounding traffic's one"


def results(records: Sequence[Record], version: str, simulator: str) -> dict[str, Any]:
    """The whole file, for a finished evaluation."""
    overall = _global_record(records)
    figures = overall["scores_mean"] | overall["infractions"]
    labels = SCORE_LABELS | _labels(version)
    return {
        "format": FORMAT,
        "simulator": f"carla_rl {simulator}",
        "leaderboard": version,
        "_checkpoint": {"global_record": overall, "progress": [len(records), len(records)], "records": records},
        "entry_status": "Finished",
        "eligible": True,
        "sensors": [],
        "values": [str(figures[key]) for key in labels],
        "labels": list(labels.values()),
    }


def _global_record(records: Sequence[Record]) -> dict[str, Any]:
    def total(key: str) -> float:
        return round(sum(record["meta"][key] for record in records), DIGITS)

    scores = {name: [record["scores"][name] for record in records] for name in SCORE_LABELS}
    means = {name: round(sum(own) / len(own), SCORE_DIGITS) for name, own in scores.items()}
    failed = [record for record in records if record["status"] in FAILURES.values()]
    is_perfect = all(record["status"] == "Perfect" for record in records)
    return {
        "index": -1,
        "route_id": -1,
        "status": "Failed" if failed else "Perfect" if is_perfect else "Completed",
        "infractions": _infraction_rates(records),
        "scores_mean": means,
        "scores_std_dev": {name: _standard_deviation(own, means[name]) for name, own in scores.items()},
        "meta": {
            "total_length": total("route_length"),
            "duration_game": total("duration_game"),
            "duration_system": total("duration_system"),
            "exceptions": [[record["route_id"], record["index"], record["status"]] for record in failed],
        },
    }


def _standard_deviation(values: Sequence[float], mean: float) -> float:
    variance = sum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1)
    return round(math.sqrt(variance), DIGITS)


def _infraction_rates(records: Sequence[Record]) -> dict[str, float]:
    """For each kilometre that was completed; but OUTSIDE is the kilometres that were driven there."""
    metres = sum(record["meta"]["route_length"] * record["scores"]["score_route"] / 100 for record in records)
    kilometres = max(metres / 1000, MIN_KILOMETRES)
    rates = {}
    for key in records[0]["infractions"]:
        messages = [message for record in records for message in record["infractions"][key]]
        if key == OUTSIDE:
            rates[key] = sum(float(message.split()[8]) / 1000 for message in messages)
        else:
            rates[key] = len(messages) / kilometres
    return {key: round(float(rate), DIGITS) for key, rate in rates.items()}
