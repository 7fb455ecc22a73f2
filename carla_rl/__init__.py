"""Reinforcement learning for driving in CARLA.

Importing this package registers the `CarlaRL/<Task>-v0` and `carla-v0` environments with Gymnasium. The public
interface is those environments, the names in `__all__` and the commands. Of `legacy`, that is `make`.
Every other submodule is internal and may change.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from carla_rl import legacy
from carla_rl.env.registration import register_tasks as _register_tasks
from carla_rl.errors import CarlaRLError, SimulatorError

if TYPE_CHECKING:
    from carla_rl.agents.policy.policy import Policy
    from carla_rl.env.expert import Expert
    from carla_rl.env.pettingzoo_env import parallel_env
    from carla_rl.env.plugins import register_observation, register_reward
    from carla_rl.env.step_context import Moment, StepContext
    from carla_rl.runs.policy_loading import load_policy

__version__ = "0.2.0.dev0"
__all__ = [
    "CarlaRLError",
    "Expert",
    "Moment",
    "Policy",
    "SimulatorError",
    "StepContext",
    "__version__",
    "legacy",
    "load_policy",
    "parallel_env",
    "register_observation",
    "register_reward",
]

# Imported on first use: torch and numba take seconds to load.
_LAZY = {
    "Expert": "env.expert",
    "Policy": "agents.policy.policy",
    "load_policy": "runs.policy_loading",
    "parallel_env": "env.pettingzoo_env",
    "StepContext": "env.step_context",
    "Moment": "env.step_context",
    "register_observation": "env.plugins",
    "register_reward": "env.plugins",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'carla_rl' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"carla_rl.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__


_register_tasks()
