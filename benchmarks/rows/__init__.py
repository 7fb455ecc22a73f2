"""The rows of benchmarks/speed.py."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from common import module, table_row

from carla_rl.runs.metrics import read_rows


def median_and_range(values: Sequence[float]) -> str:
    median = _format_number(statistics.median(values))
    if len(values) == 1:
        return median
    return f"{median} ({_format_number(min(values))} to {_format_number(max(values))})"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:,.1f}"


@dataclasses.dataclass(frozen=True)
class Row:
    """Our measurements against a baseline's, with at most one bound on the ratio of their medians."""

    name: str
    ours: Sequence[float]
    baseline: Sequence[float]
    min_ratio: float | None = None
    max_ratio: float | None = None
    inverse: bool = False  # whether the ratio is the baseline's over ours

    @property
    def ratio(self) -> float:
        ratio = statistics.median(self.ours) / statistics.median(self.baseline)
        return 1 / ratio if self.inverse else ratio

    @property
    def met(self) -> bool:
        if self.min_ratio is not None:
            return self.ratio >= self.min_ratio
        return self.max_ratio is None or self.ratio <= self.max_ratio

    def __str__(self) -> str:
        verdict = "yes" if self.met else "NO"
        if self.min_ratio is not None:
            target = f"at least {self.min_ratio:g}"
        elif self.max_ratio is not None:
            target = f"at most {self.max_ratio:g}"
        else:
            target = "-"
            verdict = "-"
        ours = median_and_range(self.ours)
        baseline = median_and_range(self.baseline)
        return table_row([self.name, ours, baseline, f"{self.ratio:.3g}", target, verdict])


def wait_for_metrics(run: subprocess.Popen[bytes], out: Path, count: int, after_updates: int) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl past this many updates, once there are `count` of them."""
    while True:
        points = [row for row in read_rows(out / "metrics.jsonl") if row["updates"] > after_updates]
        if len(points) >= count:
            return points
        assert run.poll() is None
        time.sleep(1)


def rate_between(first: dict[str, Any], last: dict[str, Any], counter: str) -> float:
    """How fast a counter grew between two rows of metrics.jsonl, per second."""
    return (last[counter] - first[counter]) / (last["seconds"] - first["seconds"])


@contextlib.contextmanager
def training(out: Path, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    """Straight, in the background until the block ends."""
    with subprocess.Popen(
        module("train", "--task", "Straight", "--out", out, *arguments), stdout=subprocess.DEVNULL
    ) as run:
        try:
            yield run
        finally:
            run.terminate()
