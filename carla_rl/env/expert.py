"""A scripted driver that reads the scene: the proof that a task can be solved, and the baseline for returns.

Each kind of task has its own controller.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from carla_rl.errors import CarlaRLError


class Expert:
    """Drives any of our environments: single, vector or parallel. It is called like a policy, and ignores its input.

    >>> import gymnasium, carla_rl
    >>> env = gymnasium.make("CarlaRL/Straight-v0")
    >>> observation, info = env.reset(seed=0)
    >>> carla_rl.Expert(env)(observation).shape
    (2,)
    """

    _yields = True

    def __init__(self, env: Any) -> None:
        if not hasattr(type(env.unwrapped), "core"):
            raise CarlaRLError("the expert drives only the environments of CarlaRL/ tasks, and parallel_env.")
        self._env = env.unwrapped

    def __call__(self, observation: Any = None) -> Any:
        env = self._env
        actions = env.core.kind.action_set.encode(self._pedal_and_steer())
        if hasattr(env, "possible_agents"):
            return {agent: actions[env.possible_agents.index(agent)] for agent in env.agents}
        return actions.reshape(env.action_space.shape)[()]  # one discrete action is a scalar

    def _pedal_and_steer(self) -> np.ndarray:
        """(worlds, 2). Discrete actions are the nearest to these."""
        core = self._env.core
        return core.kind.expert_actions(core.state, self._yields)


class TrafficBlindExpert(Expert):
    """Drives like the expert, as if there were no other road users and no signals: the control for a traffic task."""

    _yields = False
