"""Warns when a town lacks what a task asks for, so that an easier task is not taken for the real one."""

from __future__ import annotations

import warnings

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.tasks.base import TaskKind
from carla_rl.roads.town import Town
from carla_rl.sim.traffic.walking.sidewalks import sidewalk_nodes


class MissingFeatureWarning(UserWarning):
    """The task runs, without its signals, its walkers or some of its routes."""


def missing_features(task: TaskConfig, town: Town) -> list[str]:
    """A sentence for each."""
    missing = []
    if task.traffic.signals and not len(town.stop_lines):
        missing.append(
            f"{town.name} has no traffic lights or stop signs, so the task {task.name} has none to obey there. "
            "Choose another town, or set traffic.signals to false."
        )
    if task.traffic.actor_counts.walkers and not len(sidewalk_nodes(town)):
        missing.append(
            f"{town.name} has no sidewalks, so the task {task.name} has no walkers there. "
            "Choose another town, or set traffic.walkers to 0."
        )
    return missing


def warn_of_missing_features(task: TaskConfig, town: Town) -> None:
    for message in missing_features(task, town):
        warnings.warn(message, MissingFeatureWarning, stacklevel=2)


def warn_of_other_towns(kind: TaskKind) -> None:
    """For a vector environment, which stays in the first town where a single one would go to its routes' towns."""
    first, *others = kind.task.towns
    if kind.town_for(None, np.random.default_rng(0)) is not None:
        warnings.warn(
            f"a vector environment has one town, so this one drives only the routes in {first}. For those in "
            f"{', '.join(others)}, make one each with town=NAME.",
            MissingFeatureWarning,
            stacklevel=2,
        )
