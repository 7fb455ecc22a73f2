"""Scores as text for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from carla_rl.sim.labels import SIMULATOR_LABELS

_MEANS = (  # the key, its label and its format
    ("success_rate", "success", ".1%"),
    ("return_mean", "return", ".1f"),
    ("route_completion", "route completion", ".1%"),
    ("driving_score", "driving score", ".1f"),
)


def describe_scores(scores: Mapping[str, Any]) -> str:
    parts = []
    if scores["success_rate"] is not None:
        parts.append(f"{scores['success_rate']:.0%} success")
    parts.append(f"return {scores['return_mean']:.1f}")
    if scores["speed_error"] is not None:
        parts.append(f"speed error {scores['speed_error']:.2f} m/s")
        parts.append(f"lateral error {scores['lateral_error']:.2f} m")
    return ", ".join(parts)


def describe_endings(scores: Mapping[str, Any]) -> str:
    return ", ".join(f"{count} {name}" for name, count in scores["endings"].items())


def describe_place(scores: Mapping[str, Any]) -> str:
    return f" in {scores['town']} on the {SIMULATOR_LABELS[scores['simulator']]}" if scores["town"] else ""


def describe_in_full(scores: Mapping[str, Any]) -> str:
    lines = [describe_scores(scores), f"endings: {describe_endings(scores)}", *_details(scores)]
    if len(scores["by_town"]) > 1:
        lines += [f"{town}: {describe_scores(own)}" for town, own in scores["by_town"].items()]
    title = f"{scores['task']}{describe_place(scores)}, {scores['episodes']} episodes:"
    return "\n  ".join([title, *lines])


def _details(scores: Mapping[str, Any]) -> Iterator[str]:
    yield "means, with 95% intervals:"
    for key, label, form in _MEANS:
        if scores.get(key) is None:
            continue
        line = f"  {label:17}{scores[key]:{form}}"
        interval = scores["intervals"].get(key)
        if interval:
            line += f" ({interval[0]:{form}} to {interval[1]:{form}})"
        if key == "driving_score":
            line += f", by the rules of Leaderboard {scores['leaderboard']}"
        yield line
    if scores.get("kilometres"):
        kinds = ", ".join(f"{count} {name}" for name, count in scores["infractions"].items() if count) or "none"
        yield f"infractions: {scores['infractions_per_km']:.2f} per km over {scores['kilometres']:.1f} km ({kinds})"
    if scores.get("jerk") is not None:
        lateral = scores["lateral_acceleration"]
        yield f"comfort: jerk {scores['jerk']:.2f} m/s^3, lateral acceleration {lateral:.2f} m/s^2"
