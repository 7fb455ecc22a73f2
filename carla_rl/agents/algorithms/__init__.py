"""The learning methods, one to a file. In their equations, primes mark target networks at the next state, z is standard
normal, and `discount` is γⁿ for an n-step transition, or 0 if the episode terminated."""

from typing import Any

from carla_rl.agents.algorithms.base import Algorithm
from carla_rl.agents.algorithms.ddpg import Ddpg
from carla_rl.agents.algorithms.double_q_sac import DoubleQSac
from carla_rl.agents.algorithms.dsac import Dsac
from carla_rl.agents.algorithms.dsac_v1 import DsacV1
from carla_rl.agents.algorithms.maddpg import Maddpg
from carla_rl.agents.algorithms.ppo import Ppo
from carla_rl.agents.algorithms.sac import Sac, SingleQSac
from carla_rl.agents.algorithms.td3 import Td3
from carla_rl.agents.algorithms.td4 import Td4

METHODS: dict[str, type[Algorithm[Any]]] = {
    "dsac": Dsac,
    "dsac-v1": DsacV1,
    "sac": Sac,
    "double-q-sac": DoubleQSac,
    "single-q-sac": SingleQSac,
    "td3": Td3,
    "td4": Td4,
    "ddpg": Ddpg,
    "maddpg": Maddpg,
    "ppo": Ppo,
}
