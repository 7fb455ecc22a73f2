"""Reward terms and observations that users register, and the files that do so."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.state import EnvState
from carla_rl.env.step_context import StepContext, step_context_of
from carla_rl.errors import CarlaRLError, describe_user_error
from carla_rl.files import expand_path

Function = TypeVar("Function", bound=Callable[[StepContext], Any])


@dataclasses.dataclass(frozen=True)
class Plugin:
    """A user's function, with checks on what it returns."""

    kind: str
    function: Callable[[StepContext], Any]
    size: int

    def __call__(self, state: EnvState) -> np.ndarray:
        """(worlds, size)"""
        name = f"the {self.kind} '{self.function.__name__}'"
        worlds = len(state.frenet)
        try:
            values = np.asarray(self.function(step_context_of(state)), float)
        except Exception as error:
            raise CarlaRLError(f"{name} failed: {describe_user_error(error)}") from error
        is_flat = self.size == 1 and values.shape == (worlds,)
        if not is_flat and values.shape != (worlds, self.size):
            wanted = "(worlds,)" if self.size == 1 else f"(worlds, {self.size})"
            raise CarlaRLError(f"{name} gave the shape {values.shape} for {worlds} world(s). Return {wanted}.")
        if not np.isfinite(values).all():
            raise CarlaRLError(f"{name} gave NaN or infinity. Note that `others` has NaN for road users out of range.")
        return values.reshape(worlds, self.size)


Registry = dict[str, list[Plugin]]
"""Every function that was registered under a name, the newest last."""

_REWARDS: Registry = {}
_OBSERVATIONS: Registry = {}


def register_reward(function: Function) -> Function:
    """A decorator that offers a function to `reward.extra`, under its own name. It gives one number for each world."""
    _REWARDS.setdefault(function.__name__, []).append(Plugin("reward term", function, 1))
    return function


def register_observation(size: int) -> Callable[[Function], Function]:
    """Makes a decorator that offers a function to `extra_observations`. It gives `size` numbers for each world."""
    if not isinstance(size, int) or size < 1:
        raise CarlaRLError("say how many numbers the observation has, as in @carla_rl.register_observation(size=1).")

    def register(function: Function) -> Function:
        _OBSERVATIONS.setdefault(function.__name__, []).append(Plugin("observation", function, size))
        return function

    return register


def load(task: TaskConfig) -> None:
    for plugin in task.plugins:
        import_plugin(plugin)


def observations(task: TaskConfig) -> list[Plugin]:
    load(task)
    return [_find(_OBSERVATIONS, name, "observation", task) for name in task.extra_observations]


def reward_terms(task: TaskConfig) -> list[tuple[str, float, Plugin]]:
    return [(each.term, each.weight, _find(_REWARDS, each.term, "reward term", task)) for each in task.reward.extra]


def _find(registry: Registry, name: str, kind: str, task: TaskConfig) -> Plugin:
    """One from the task's own plugins comes first."""
    modules = [import_plugin(plugin) for plugin in task.plugins]
    if name not in registry:
        known = f" Registered: {', '.join(sorted(registry))}." if registry else ""
        raise CarlaRLError(f"no {kind} '{name}' is registered.{known} Name the file that registers it in `plugins`.")
    from_task = [plugin for plugin in registry[name] if plugin.function.__module__ in modules]
    return from_task[-1] if from_task else registry[name][-1]


def is_file(plugin: str) -> bool:
    return plugin.endswith(".py") or os.sep in plugin


def import_plugin(plugin: str) -> str:
    """Imports a file or a module, once, and returns the module's name."""
    if plugin.startswith("~"):
        plugin = str(expand_path(plugin))
    name = f"carla_rl_plugin_{hashlib.sha256(os.fsencode(plugin)).hexdigest()[:12]}" if is_file(plugin) else plugin
    if name in sys.modules:
        return name
    if is_file(plugin) and not (plugin.endswith(".py") and Path(plugin).is_file()):
        raise CarlaRLError(f"the plugin {plugin} is not a Python file. Correct its path in `plugins` or --plugin.")
    try:
        if is_file(plugin):
            spec = importlib.util.spec_from_file_location(name, plugin)
            assert spec is not None
            assert spec.loader is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        else:
            importlib.import_module(name)
    except Exception as error:
        sys.modules.pop(name, None)
        raise CarlaRLError(f"cannot import the plugin {plugin}: {describe_user_error(error)}") from error
    return name
