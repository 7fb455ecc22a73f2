"""Experiment trackers. Each has a process that follows the run's files, so that none can end or hold up a run."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable

from carla_rl.errors import CarlaRLError

TRACKERS = {"wandb": "wandb_tracker:WandbTracker", "mlflow": "mlflow_tracker:MlflowTracker"}
"""By the name of its library: the module in this package, and the class."""


def check_installed(loggers: Iterable[str]) -> None:
    """Imports nothing."""
    for name in loggers:
        if name in TRACKERS and not _is_installed(name):
            raise CarlaRLError(f"--logger {name} needs the extra carla-rl[{name}]. Run: pip install {name}")


def _is_installed(name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None  # the folder ./wandb of its runs has no origin
