"""The algorithms, for subclassing, and what a subclass needs. docs/custom-algorithms.md lists the hooks.

The names in `__all__`, and the methods and attributes on that page, are public. All others may change.
"""

from carla_rl.agents.algorithms.actor_critic import CriticLoss, SoftConfig
from carla_rl.agents.algorithms.base import UpdateInfo, polyak_update
from carla_rl.agents.algorithms.ddpg import DDPG, DDPGConfig
from carla_rl.agents.algorithms.double_q_sac import DoubleQSAC
from carla_rl.agents.algorithms.dsac import DSAC, DSACConfig
from carla_rl.agents.algorithms.dsac_v1 import DSACv1, DSACv1Config
from carla_rl.agents.algorithms.from_data.bc import BC, BCConfig
from carla_rl.agents.algorithms.from_data.dagger import DAgger, DAggerConfig
from carla_rl.agents.algorithms.from_data.iql import IQL, IQLConfig
from carla_rl.agents.algorithms.maddpg import MADDPG, MADDPGConfig
from carla_rl.agents.algorithms.ppo import PPO, PPOConfig
from carla_rl.agents.algorithms.sac import SAC, SingleQSAC
from carla_rl.agents.algorithms.td3 import TD3, TD3Config
from carla_rl.agents.algorithms.td4 import TD4, TD4Config
from carla_rl.agents.replay.loader import Batch
from carla_rl.agents.replay.rollout_loader import Minibatch
from carla_rl.settings import setting

SACConfig = SoftConfig
SingleQSACConfig = SoftConfig
DoubleQSACConfig = SoftConfig

__all__ = [
    "BC",
    "DDPG",
    "DSAC",
    "IQL",
    "MADDPG",
    "PPO",
    "SAC",
    "TD3",
    "TD4",
    "BCConfig",
    "Batch",
    "CriticLoss",
    "DAgger",
    "DAggerConfig",
    "DDPGConfig",
    "DSACConfig",
    "DSACv1",
    "DSACv1Config",
    "DoubleQSAC",
    "DoubleQSACConfig",
    "IQLConfig",
    "MADDPGConfig",
    "Minibatch",
    "PPOConfig",
    "SACConfig",
    "SingleQSAC",
    "SingleQSACConfig",
    "TD3Config",
    "TD4Config",
    "UpdateInfo",
    "polyak_update",
    "setting",
]
