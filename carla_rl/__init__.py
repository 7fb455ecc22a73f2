"""Reinforcement learning for driving in CARLA.

Importing this package registers `CarlaRL/<Task>-v1`, `CarlaRL/<Task>-v0` and `carla-v0` with Gymnasium. The public
interface is those environments, the names in `__all__` and the commands. Of `legacy`, that is `make`, and
of `algorithms` its `__all__`. Every other submodule is internal and may change.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from carla_rl import legacy
from carla_rl.env.registration import register_tasks as _register_tasks
from carla_rl.errors import CarlaRLError, SimulatorError

if TYPE_CHECKING:
    from carla_rl import algorithms
    from carla_rl.agents.policy.policy import Policy
    from carla_rl.deploy.policy_agent import PolicyAgent
    from carla_rl.env.expert import Expert
    from carla_rl.env.pettingzoo_env import parallel_env
    from carla_rl.env.plugins import register_observation, register_reward
    from carla_rl.env.step_context import Moment, StepContext
    from carla_rl.evaluate import evaluate_policy
    from carla_rl.runs.datasets.reader import Dataset
    from carla_rl.runs.policy_loading import load_policy
    from carla_rl.scenarios.builder import Scenario
    from carla_rl.scenarios.registry import register_scenario
    from carla_rl.training.trainer import Run, Trainer

__version__ = "0.2.0"
__all__ = [
    "CarlaRLError",
    "Dataset",
    "Expert",
    "Moment",
    "Policy",
    "PolicyAgent",
    "Run",
    "Scenario",
    "SimulatorError",
    "StepContext",
    "Trainer",
    "__version__",
    "algorithms",
    "evaluate_policy",
    "legacy",
    "load_policy",
    "parallel_env",
    "register_observation",
    "register_reward",
    "register_scenario",
]

# Imported on first use: torch and numba take seconds to load.
_LAZY = {
    "Dataset": "runs.datasets.reader",
    "Expert": "env.expert",
    "Policy": "agents.policy.policy",
    "PolicyAgent": "deploy.policy_agent",
    "evaluate_policy": "evaluate",
    "load_policy": "runs.policy_loading",
    "parallel_env": "env.pettingzoo_env",
    "StepContext": "env.step_context",
    "Moment": "env.step_context",
    "register_observation": "env.plugins",
    "register_reward": "env.plugins",
    "Scenario": "scenarios.builder",
    "register_scenario": "scenarios.registry",
    "Run": "training.trainer",
    "Trainer": "training.trainer",
}


def __getattr__(name: str) -> Any:
    import importlib

    if name == "algorithms":
        return importlib.import_module("carla_rl.algorithms")
    if name not in _LAZY:
        raise AttributeError(f"module 'carla_rl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"carla_rl.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__


_register_tasks()
