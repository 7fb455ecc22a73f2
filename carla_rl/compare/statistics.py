"""The mean and the interquartile mean over runs, with percentile bootstrap intervals."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import scipy.stats

CONFIDENCE = 0.95
RESAMPLES = 10_000
SEED = 0

Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One score of one group. A single run has no intervals."""

    mean: float
    iqm: float
    interval: Interval | None  # of the mean
    iqm_interval: Interval | None
    runs: int  # those that have this score

    @staticmethod
    def of(values: Sequence[float]) -> Estimate:
        ordered = np.sort(np.asarray(values, float))  # so that the order of the runs changes no digit
        return Estimate(
            mean=float(ordered.mean()),
            iqm=float(interquartile_mean(ordered)),
            interval=bootstrap_interval(ordered, np.mean),
            iqm_interval=bootstrap_interval(ordered, interquartile_mean),
            runs=len(ordered),
        )


def interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Leaves out the lowest and the highest quarter, each rounded down to whole runs."""
    return scipy.stats.trim_mean(values, 0.25, axis=axis)


def bootstrap_interval(values: np.ndarray, statistic: Callable[..., np.ndarray] = np.mean) -> Interval | None:
    if len(values) < 2:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # about the standard error, where all values are equal
        result = scipy.stats.bootstrap(
            (np.sort(values),),
            statistic,
            n_resamples=RESAMPLES,
            confidence_level=CONFIDENCE,
            method="percentile",
            rng=np.random.default_rng(SEED),
        )
    return float(result.confidence_interval.low), float(result.confidence_interval.high)
