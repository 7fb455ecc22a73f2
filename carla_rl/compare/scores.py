"""Which numbers of an evaluation are scores, and how tables and figures show each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.experiments.differences import flatten, is_among

NOT_SCORES = (
    *("step", "seconds", "episodes", "routes", "task_version", "cost_limit"),
    *("skipped_scenarios", "intervals", "endings"),
)
"""Nor are `failure_reasons`: like `endings`, they list only what has happened, so a mean over runs would be wrong."""


class Style(NamedTuple):
    label: str
    scale: float = 1.0
    decimals: int | None = None  # None chooses them by the values


STYLES = {
    "success_rate": Style("Success (%)", 100, 1),
    "return_mean": Style("Return"),
    "driving_score": Style("Driving score", 1, 1),
    "cost": Style("Cost"),
    "route_completion": Style("Route completion (%)", 100, 1),
    "infractions_per_km": Style("Infractions per km"),
    "speed_error": Style("Speed error (m/s)"),
    "lateral_error": Style("Lateral error (m)"),
    "jerk": Style("Jerk (m/s³)"),
    "lateral_acceleration": Style("Lateral acceleration (m/s²)"),
    "kilometres": Style("Distance (km)"),
    "ability_mean": Style("Mean ability (%)", 100, 1),
    "bench2drive_success_rate": Style("Bench2Drive success (%)", 100, 1),
}
"""In the order of the tables."""


class Choice(NamedTuple):
    """The scores that each output shows."""

    data: list[str]  # JSON and CSV
    text: list[str]
    paper: list[str]  # the LaTeX table and the figure


HEADLINE = ("success_rate", "return_mean", "driving_score", "cost")
IN_TEXT = (*HEADLINE, "route_completion", "infractions_per_km")


def choose_scores(all_scores: Sequence[Mapping[str, float]], asked: str | None) -> Choice:
    """`all_scores` has those of each run, and `asked` is the value of --scores."""
    found = dict.fromkeys(key for scores in all_scores for key in scores)
    available = [key for key in {**STYLES, **found} if key in found]
    if asked is not None:
        chosen = list(dict.fromkeys(score.strip() for score in asked.split(",")))
        for score in chosen:
            if score not in available:
                raise CarlaRLError(unknown("score", score, (key for key in available if "by_town" not in key)))
        return Choice(chosen, chosen, chosen)
    data = [key for key in available if "." not in key]
    has_cost = any(scores.get("cost") for scores in all_scores)
    paper = [score for score in data if score in HEADLINE and (score != "cost" or has_cost)]
    return Choice(data, [score for score in data if score in IN_TEXT] or data, paper or data)


def style_of(score: str) -> Style:
    return STYLES.get(score, Style(score))


def numeric_scores(scores: Mapping[str, Any]) -> dict[str, float]:
    """By dotted key, such as `return_mean` or `infractions.vehicle`."""
    return {
        key: float(value)
        for key, value in flatten(scores).items()
        if type(value) in (int, float) and not is_among(key, (*NOT_SCORES, "failure_reasons"))
    }


def formatter(score: str, values: list[float]) -> str:
    """The format for a score whose values, once scaled, are these: three digits of the largest, or more."""
    decimals = style_of(score).decimals
    if decimals is None:
        largest = max(map(abs, values), default=0.0)
        decimals = min(max(2 - math.floor(math.log10(largest)), 1), 6) if largest else 1
    return f".{decimals}f"
