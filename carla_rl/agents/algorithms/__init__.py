"""The RL algorithms: one file each, with its config class, its traits and its update.

To add one, write its file and give it a line in `ALGORITHMS`. This module loads without torch.

In the equations, primes mark target networks at the next state, z is standard normal, and `discount` is γⁿ for an
n-step transition, or 0 if the episode terminated.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from carla_rl.errors import CarlaRLError, unknown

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
}
DEFAULT_ALGORITHM = "dsac"


def algorithm_class(name: str) -> Any:
    """Imports and returns the subclass of `base.Algorithm` that is registered under this name."""
    if name not in ALGORITHMS:
        raise CarlaRLError(unknown("algo", name, ALGORITHMS))
    return pkgutil.resolve_name(ALGORITHMS[name])
