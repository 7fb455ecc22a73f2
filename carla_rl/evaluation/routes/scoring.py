"""A drive's score by each version of the Leaderboard, from the criteria that the scenario engine kept."""

from __future__ import annotations

import numpy as np

from carla_rl.evaluation.driving_score import route_score
from carla_rl.runs.episode import LeaderboardResult
from carla_rl.scenarios.runtime.criteria import ROUTE_PARTS, Offence, part_length

LAST_PART_COUNTS = 0.95  # once this fraction of the route is completed
LATER_OFFENCES = (Offence.NOT_YIELDING, Offence.SCENARIO_TIME_OUT)  # that 1.0 does not know


def leaderboard_result(version: str, criteria: np.void, length: float, ending: str) -> LeaderboardResult:
    """Of a drive that has ended with these CRITERIA, on a route of that many metres."""
    completion = 1.0 if criteria["has_arrived"] else round(float(criteria["furthest"] / length), 4)
    counts = penalised_counts(version, criteria)
    slow = slow_parts(version, criteria, length)
    outside = outside_fraction(criteria)
    return LeaderboardResult(
        version=version,
        score=route_score(version, completion, counts, slow, outside),
        completion=completion,
        ending=ending,
        counts=counts,
        slowness=len(slow) - sum(slow),
        outside=outside,
    )


def penalised_counts(version: str, criteria: np.void) -> dict[int, int]:
    """By Offence, of those that cost the same each time."""
    free = (Offence.OUTSIDE_LANES, *(LATER_OFFENCES if version == "1.0" else ()))
    return {offence: int(criteria["counts"][offence]) for offence in Offence if offence not in free}


def slow_parts(version: str, criteria: np.void, length: float) -> list[float]:
    """The ego's speed as a fraction of the background's, in each finished quarter of the route where it was slower.

    The last quarter comes twice: the evaluator records it as the route ends, and again as it cleans up.
    """
    if version == "1.0":
        return []
    parts = list(range(min(int(criteria["furthest"] / part_length(length)), ROUTE_PARTS - 1)))
    if criteria["furthest"] / length > LAST_PART_COUNTS:
        parts += [ROUTE_PARTS - 1, ROUTE_PARTS - 1]
    fractions = [round(own / traffic, 4) for own, traffic in criteria["speed_sums"][parts].tolist() if traffic]
    return [fraction for fraction in fractions if fraction < 1]


def outside_fraction(criteria: np.void) -> float:
    """Of the part of the route that was completed."""
    return float(criteria["outside"] / criteria["furthest"]) if criteria["outside"] else 0.0
