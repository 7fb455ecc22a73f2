"""Small Gymnasium environments with discrete actions or a cost. `--env cost_toys:NAME` imports this file."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Pick(gym.Env):
    """Each step shows one of three cues, and pays for the action that is that far above the first."""

    observation_space = spaces.Box(0, 1, (3,))
    action_space = spaces.Discrete(3, start=-5)

    def _show(self):
        self.cue = self.np_random.integers(3)
        return np.eye(3, dtype="f4")[self.cue]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        assert action in self.action_space
        reward = float(action + 5 == self.cue)
        return self._show(), reward, False, False, {}


class Throttle(gym.Env):
    """A step pays its action, and costs the square of it. Over 10 steps, a limit of 2.5 allows actions of 0.5."""

    observation_space = action_space = spaces.Box(0, 1, (1,))

    def __init__(self, costs=None):
        """`costs` replaces what its steps report."""
        self.costs = costs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, "f4"), {}

    def step(self, action):
        cost = action[0] ** 2 if self.costs is None else self.costs[self.np_random.integers(len(self.costs))]
        return np.zeros(1, "f4"), float(action[0]), False, False, {"cost": cost}


gym.register("Pick-v0", Pick, max_episode_steps=10)
gym.register("Throttle-v0", Throttle, max_episode_steps=10)
