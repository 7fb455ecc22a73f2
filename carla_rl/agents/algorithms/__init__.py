"""The algorithms: one file each, with its config class, its traits and its update.

To add one, write its file and give it a line in `ALGORITHMS`. A user's own is named by a `Reference` instead.
This module loads without torch.

In the equations, primes mark target networks at the next state, z is standard normal, and `discount` is γⁿ for an
n-step transition, or 0 if the episode terminated.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.user_code import Reference

ALGORITHMS = {
    "dsac": "carla_rl.agents.algorithms.dsac:DSAC",
    "dsac-v1": "carla_rl.agents.algorithms.dsac_v1:DSACv1",
    "sac": "carla_rl.agents.algorithms.sac:SAC",
    "double-q-sac": "carla_rl.agents.algorithms.double_q_sac:DoubleQSAC",
    "single-q-sac": "carla_rl.agents.algorithms.sac:SingleQSAC",
    "td3": "carla_rl.agents.algorithms.td3:TD3",
    "td4": "carla_rl.agents.algorithms.td4:TD4",
    "ddpg": "carla_rl.agents.algorithms.ddpg:DDPG",
    "maddpg": "carla_rl.agents.algorithms.maddpg:MADDPG",
    "ppo": "carla_rl.agents.algorithms.ppo:PPO",
    "bc": "carla_rl.agents.algorithms.from_data.bc:BC",
    "iql": "carla_rl.agents.algorithms.from_data.iql:IQL",
    "dagger": "carla_rl.agents.algorithms.from_data.dagger:DAgger",
}
DEFAULT_ALGORITHM = "dsac"


def algorithm_class(name: str) -> Any:
    """Imports and returns the subclass of `base.Algorithm` that is registered under this name, or the user's."""
    if isinstance(name, Reference):
        return _checked(name.load(), name)
    if name not in ALGORITHMS:
        raise CarlaRLError(unknown("algo", name, ALGORITHMS))
    return pkgutil.resolve_name(ALGORITHMS[name])


def registered_name_of(cls: type) -> str | None:
    """None unless the class is itself one of ours."""
    path = f"{cls.__module__}:{cls.__qualname__}"
    return next((name for name, registered in ALGORITHMS.items() if registered == path), None)


def _checked(found: Any, reference: Reference) -> Any:
    from carla_rl.agents.algorithms.base import Algorithm

    if not isinstance(found, type) or not issubclass(found, Algorithm):
        raise CarlaRLError(
            f"{reference} is not an algorithm. Subclass one of carla_rl.algorithms, as in "
            f"`class {reference.name}(carla_rl.algorithms.DSAC)`."
        )
    for parent in found.__mro__[1:]:
        if issubclass(parent, Algorithm) and parent.CONFIG not in getattr(found.CONFIG, "__mro__", ()):
            raise CarlaRLError(
                f"the config class of {reference} must extend its parent's, as in "
                f"`class Config({parent.__name__}.Config)`."
            )
    for name, field in found.CONFIG.model_fields.items():
        if field.is_required():
            raise CarlaRLError(f"the setting agent.{name} of {reference} has no default. Give it one.")
    return found
