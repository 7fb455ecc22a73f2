"""DAgger (Ross et al., arXiv:1011.0686): cloning a teacher's actions, in the states that the student reaches.

The actors store the teacher's action at every step, and take it with the probability β. The replay buffer aggregates
the steps, and the student learns from all of them as they arrive, rather than in rounds.
"""

from __future__ import annotations

from carla_rl.agents.algorithms.from_data.bc import BC, BCConfig
from carla_rl.agents.config import BetaConfig


class DAggerConfig(BCConfig):
    beta: BetaConfig = BetaConfig()

    @property
    def teaching(self) -> BetaConfig:
        return self.beta


class DAgger(BC):
    CONFIG = DAggerConfig
    OFFLINE = False
    TAKES_TEACHER = True
    NEEDS_TEACHER = True
