"""The scores by scenario type and by ability, and the scenarios that were skipped or adapted."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from carla_rl.evaluation.routes import bench2drive
from carla_rl.runs.episode import Episode

RouteMeasures = Mapping[str, Any]
"""What `measure` gives."""


def measure(episode: Episode) -> dict[str, Any]:
    """Of an episode with scenarios that has just been driven, as plain data."""
    log = episode.route_log
    assert log is not None
    measures = {
        "number": log.number,
        "id": log.id,
        "source": log.source,
        "town": episode.town.name,
        "outcomes": episode.outcomes,
        "skipped": [skipped._asdict() for skipped in log.skipped],
        "adapted": [placed._asdict() for placed in log.scenarios if placed.adapted],
        "bench2drive_success": None,
        "abilities": [],
    }
    if episode.leaderboard is None or episode.leaderboard.version not in bench2drive.VERSIONS:
        return measures
    verdict = bench2drive.judge(episode.states.criteria, log.first_junction)
    abilities = []
    for scenario_type, success in episode.outcomes:
        for ability in (name for name, types in bench2drive.ABILITIES.items() if scenario_type in types):
            has_passed = verdict.success or (ability == bench2drive.TRAFFIC_SIGNS and verdict.obeyed_signs)
            # Bench2Drive's routes have one scenario each. One of several is judged on its own.
            abilities.append((ability, has_passed if len(log.scenarios) == 1 else success))
    return measures | {"bench2drive_success": verdict.success, "abilities": abilities}


def summarise(drives: Sequence[RouteMeasures]) -> dict[str, Any]:
    """The keys that `evaluate --json` adds for a task with scenarios."""
    routes = {(drive["town"], drive["number"]): drive for drive in drives}.values()
    skipped = _listed(routes, "skipped")
    verdicts = [drive["bench2drive_success"] for drive in drives]
    is_judged = None not in verdicts
    tested = _success_rates(drives, "abilities")
    abilities = {name: tested[name] for name in bench2drive.ABILITIES if name in tested}
    has_all = len(abilities) == len(bench2drive.ABILITIES)
    return {
        "routes": len(routes),
        "by_scenario": _success_rates(drives, "outcomes"),
        "abilities": abilities if is_judged else None,
        "ability_mean": statistics.fmean(each["success_rate"] for each in abilities.values()) if has_all else None,
        "bench2drive_success_rate": statistics.fmean(verdicts) if is_judged else None,
        "skipped_scenarios": len(skipped),
        "skipped": skipped,
        "adapted": _listed(routes, "adapted"),
    }


def _listed(routes: Iterable[RouteMeasures], key: str) -> list[dict[str, str]]:
    return [{"route": route["id"], "source": route["source"], **each} for route in routes for each in route[key]]


def _success_rates(drives: Sequence[RouteMeasures], key: str) -> dict[str, dict[str, float]]:
    results = collections.defaultdict(list)
    for drive in drives:
        for name, success in drive[key]:
            results[name].append(success)
    return {name: {"episodes": len(own), "success_rate": sum(own) / len(own)} for name, own in sorted(results.items())}
