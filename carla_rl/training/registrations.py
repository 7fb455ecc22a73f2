"""Hands the workers what a script or notebook has registered: an environment, reward terms, scenario types."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from carla_rl.env import plugins
from carla_rl.env.config.task import TaskConfig
from carla_rl.errors import CarlaRLError
from carla_rl.scenarios.registry import ScenarioType, scenario_types
from carla_rl.training.config.schema import Config

_Registration = tuple[str, Callable[[Any], object], Any]
"""A name for messages, a function that registers, and its argument."""


def pack(config: Config) -> bytes:
    """Those that the run uses, and that no import in a worker would bring. Empty if there are none."""
    pickles = []
    for name, register, value in _of_task(config.task) if config.task else _of_env(config):
        try:
            pickles.append(cloudpickle.dumps((register, value)))
        except Exception as error:
            raise CarlaRLError(
                f"{name} cannot be sent to the run's processes, because of something that it uses ({error}). Put it "
                "in a module of its own, or train with serial=True."
            ) from None
    return pickle.dumps(pickles) if pickles else b""


def register_all(packed: bytes) -> None:
    for data in pickle.loads(packed):
        register, value = pickle.loads(data)
        register(value)


def _of_env(config: Config) -> Iterator[_Registration]:
    spec = gymnasium.registry.get(config.env.id) if config.env else None
    if spec is None or str(spec.entry_point).startswith("gymnasium."):
        return
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        spec = dataclasses.replace(spec, entry_point=creator)
    yield spec.id, _register_env, spec


def _of_task(task: TaskConfig) -> Iterator[_Registration]:
    imported = {plugins.import_plugin(plugin) for plugin in task.plugins}

    def is_callers(function: Callable[..., Any]) -> bool:
        return function.__module__ not in imported and not function.__module__.startswith("carla_rl_plugin_")

    for name, _, term in plugins.reward_terms(task):
        if is_callers(term.function):
            yield name, plugins.register_reward, term.function
    for observation in plugins.observations(task):
        if is_callers(observation.function):
            yield observation.function.__name__, plugins.register_observation(observation.size), observation.function
    for name, scenario_type in scenario_types().items() if "drive" in task.as_dict() else ():
        if scenario_type.family == "custom" and is_callers(scenario_type.function):
            yield name, _register_scenario, scenario_type


def _register_env(spec: EnvSpec) -> None:
    gymnasium.registry[spec.id] = spec


def _register_scenario(scenario_type: ScenarioType) -> None:
    scenario_types()[scenario_type.name] = scenario_type
