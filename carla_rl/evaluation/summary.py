"""Scores in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from carla_rl.sim.labels import SIMULATORS


def describe_scores(scores: Mapping[str, Any]) -> str:
    words = "" if scores["success_rate"] is None else f"{scores['success_rate']:.0%} success, "
    words += f"return {scores['return_mean']:.1f}"
    if scores["speed_error"] is None:
        return words
    return f"{words}, speed error {scores['speed_error']:.2f} m/s, lateral error {scores['lateral_error']:.2f} m"


def describe_endings(scores: Mapping[str, Any]) -> str:
    return ", ".join(f"{count} {name}" for name, count in scores["endings"].items())


def describe_place(scores: Mapping[str, Any]) -> str:
    return f" in {scores['town']} on the {SIMULATORS[scores['simulator']]}" if scores["town"] else ""


def _details(result: dict[str, Any]) -> Iterator[str]:
    def span(key: str, form: str) -> str:
        interval = result["intervals"].get(key)
        return f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""

    figures = [("success_rate", "success", ".1%"), ("return_mean", "return", ".1f")]
    figures += [("route_completion", "route completion", ".1%"), ("driving_score", "driving score", ".1f")]
    yield "means, with 95% intervals:"
    for key, name, form in figures:
        if result.get(key) is not None:
            rules = f", by the rules of Leaderboard {result.get('leaderboard')}" * (key == "driving_score")
            yield f"  {name:17}{result[key]:{form}}{span(key, form)}{rules}"
    if result.get("kilometres"):
        kinds = ", ".join(f"{count} {name}" for name, count in result["infractions"].items() if count) or "none"
        yield f"infractions: {result['infractions_per_km']:.2f} per km over {result['kilometres']:.1f} km ({kinds})"
    if result.get("jerk") is not None:
        jerk = result["jerk"]
        sideways = result["lateral_acceleration"]
        yield f"comfort: jerk {jerk:.2f} m/s^3, lateral acceleration {sideways:.2f} m/s^2"


def describe_in_full(result: dict[str, Any]) -> str:
    lines = [
        f"{result['task']}{describe_place(result)}, {result['episodes']} episodes:",
        f"  {describe_scores(result)}",
        f"  endings: {describe_endings(result)}",
        *(f"  {line}" for line in _details(result)),
    ]
    if len(result["by_town"]) > 1:
        lines += [f"  {town}: {describe_scores(figures)}" for town, figures in result["by_town"].items()]
    return "\n".join(lines)
