"""95% confidence intervals, each as [low, high]."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

Z = statistics.NormalDist().inv_cdf(0.975)
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365)  # by degrees of freedom, from 1


def of_share(hits: int, count: int) -> list[float]:
    """Wilson's, which stays honest at 0 and at all."""
    middle = hits + Z**2 / 2
    spread = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4)
    return [round((middle + side * spread) / (count + Z**2), 12) for side in (-1, 1)]


def of_mean(values: Sequence[float], least: float = -math.inf, most: float = math.inf) -> list[float] | None:
    """Student's, cut to the possible range. None for a single value."""
    if (freedom := len(values) - 1) < 1:
        return None
    series = Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)
    series += (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / (384 * freedom**3)
    factor = _STUDENT[freedom - 1] if freedom <= len(_STUDENT) else series
    mean = statistics.fmean(values)
    spread = factor * statistics.stdev(values) / math.sqrt(len(values))
    return [float(max(mean - spread, least)), float(min(mean + spread, most))]
