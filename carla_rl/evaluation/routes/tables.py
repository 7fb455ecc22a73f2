"""The scores by scenario type and by ability as text for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

MAX_NAMED = 20  # skipped scenarios


def describe_scenarios(scores: Mapping[str, Any]) -> Iterator[str]:
    worst_first = sorted(scores["by_scenario"].items(), key=lambda item: item[1]["success_rate"])
    if worst_first:
        yield from _table("scenario type, worst first", dict(worst_first))
    if scores["abilities"]:
        yield from _table("Bench2Drive's ability", scores["abilities"])
    if scores["ability_mean"] is not None:
        yield f"mean of the five abilities: {scores['ability_mean']:.1%}"
    if scores["bench2drive_success_rate"] is not None:
        yield f"success by Bench2Drive's rule, which allows 200 s a route: {scores['bench2drive_success_rate']:.1%}"
    yield from _skipped(scores)
    if scores["adapted"]:
        yield f"scenarios adapted to their road: {len(scores['adapted'])}; --json and scores.json say how"


def _table(title: str, groups: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
    width = max(len(title), *(len(name) + 2 for name in groups))
    yield f"{title:{width}}  episodes  success"
    for name, group in groups.items():
        yield f"  {name:{width - 2}}  {group['episodes']:8}  {group['success_rate']:7.1%}"


def _skipped(scores: Mapping[str, Any]) -> Iterator[str]:
    count = scores["skipped_scenarios"]
    yield f"skipped scenarios: {count or 'none'}"
    for each in scores["skipped"][:MAX_NAMED]:
        yield f"  {each['name']} ({each['type']}) on route {each['route']} of {each['source']}: {each['reason']}"
    if count > MAX_NAMED:
        yield f"  and {count - MAX_NAMED} more; --json and scores.json name them all"
