"""The learning methods, one to a file. In their equations, primes mark target networks at the next state, z is standard
normal, and `discount` is γⁿ for an n-step transition, or 0 if the episode terminated."""

from typing import Any

from carla_rl.agents.algorithms.base import Algorithm
from carla_rl.agents.algorithms.ddpg import DDPG
from carla_rl.agents.algorithms.double_q_sac import DoubleQSAC
from carla_rl.agents.algorithms.dsac import DSAC
from carla_rl.agents.algorithms.dsac_v1 import DSACv1
from carla_rl.agents.algorithms.maddpg import MADDPG
from carla_rl.agents.algorithms.ppo import PPO
from carla_rl.agents.algorithms.sac import SAC, SingleQSAC
from carla_rl.agents.algorithms.td3 import TD3
from carla_rl.agents.algorithms.td4 import TD4

ALGORITHMS: dict[str, type[Algorithm[Any]]] = {
    "dsac": DSAC,
    "dsac-v1": DSACv1,
    "sac": SAC,
    "double-q-sac": DoubleQSAC,
    "single-q-sac": SingleQSAC,
    "td3": TD3,
    "td4": TD4,
    "ddpg": DDPG,
    "maddpg": MADDPG,
    "ppo": PPO,
}
