"""The order of policies, and the order in which to look at episodes."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from typing import Any


def excess_cost(scores: Mapping[str, Any]) -> float:
    """How far an evaluation's cost is above its `cost_limit`: 0 within it, and without one."""
    if "cost_limit" not in scores:
        return 0.0
    return max((scores["cost"] or 0.0) - scores["cost_limit"], 0.0)


def policy_rank(scores: Mapping[str, Any]) -> tuple[float, float, float]:
    """Higher is better: keeping to the cost limit comes first, then success, then return."""
    return -excess_cost(scores), scores["success_rate"] or 0.0, scores["return_mean"]


def worst_first(rows: Iterable[Mapping[str, Any]]) -> list[int]:
    """The episodes' numbers: failures before successes, and each by rising return.

    Scenario types take turns, the one with the most failures first, so that the first few show different faults.
    """
    by_return = sorted(rows, key=lambda row: row["return"])
    failures = collections.Counter(row.get("scenario_type") for row in by_return if not row["success"])
    turns: collections.Counter[tuple[bool, str | None]] = collections.Counter()
    ranks = {}
    for row in by_return:
        success = bool(row["success"])
        scenario_type = row.get("scenario_type")
        turns[success, scenario_type] += 1
        ranks[row["episode"]] = success, turns[success, scenario_type], -failures[scenario_type]
    return sorted(ranks, key=ranks.__getitem__)
