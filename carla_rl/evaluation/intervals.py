"""95% confidence intervals, each as [low, high]."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

Z = statistics.NormalDist().inv_cdf(0.975)


def of_proportion(hits: int, count: int) -> list[float]:
    """Wilson's, which stays honest at 0 and at all."""
    centre = hits + Z**2 / 2
    half_width = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4)
    return [round((centre + side * half_width) / (count + Z**2), 12) for side in (-1, 1)]


def of_mean(values: Sequence[float], lowest: float = -math.inf, highest: float = math.inf) -> list[float] | None:
    """Student's, cut to the possible range. None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    mean = statistics.fmean(values)
    half_width = stdtrit(len(values) - 1, 0.975) * statistics.stdev(values) / math.sqrt(len(values))
    return [float(max(mean - half_width, lowest)), float(min(mean + half_width, highest))]
