"""Small Gymnasium environments of every kind of space. `--env toys:NAME` imports this file."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

CUE = spaces.Box(-1, 1, (1,))


class Aim(gym.Env):
    """Each step shows a cue, and pays for an action at the matching share of its odd bounds."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, kind="flat", actions=None, render_mode=None):
        self.kind = kind
        self.render_mode = render_mode
        self.action_space = actions or spaces.Box(np.float32([[10, -0.5]]), np.float32([[20, 0]]))
        image = spaces.Box(0, 255, (17, 21, 3), np.uint8)
        self.observation_space = {
            "flat": spaces.Box(-np.inf, np.inf, (1, 2), np.float64),
            "image": image,
            "dict": spaces.Dict(eye=spaces.Box(0, 255, (12, 12), np.uint8), body=spaces.Dict(cue=CUE)),
            "tuple": spaces.Tuple([CUE]),
            "discrete": spaces.Dict(gear=spaces.Discrete(3)),
        }[kind]

    def _show(self):
        self.cue = self.np_random.uniform(0.1, 0.9)
        if self.kind == "flat":
            return np.array([[500 + self.cue, 0.0]])
        if self.kind == "dict":
            return {"eye": np.full((12, 12), 9, np.uint8), "body": {"cue": np.float32([self.cue])}}
        return self.render()

    def reset(self, *, seed=None, options=None):
        assert seed is None or seed < 2**31
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        assert action in self.action_space
        share = (action - self.action_space.low) / (self.action_space.high - self.action_space.low)
        miss = float(np.abs(share - self.cue).mean())
        return self._show(), -miss, False, False, {"is_success": miss < 0.15}

    def render(self):
        picture = np.zeros((17, 21, 3), np.uint8)
        picture[:, : round(20 * self.cue), 1] = 255
        return picture


class Steady(gym.Env):
    """Pays 1 at every step; if it `ends`, it terminates at the tenth."""

    observation_space = action_space = CUE

    def __init__(self, ends):
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps / 10]), 1.0, self.ends and self.steps == 10, False, {}


class Reach(gym.Env):
    """A point moves by its action, and is paid only close to its goal."""

    action_space = spaces.Box(-1, 1, (3,))
    observation_space = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), action_space))

    def __init__(self, judges=True):
        if judges:
            self.compute_reward = lambda achieved, desired, info: 1.0 * (np.abs(achieved - desired).max(-1) < 0.12)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.abs(achieved - desired).max(-1) > 9)  # for one goal only

    def _show(self):
        return {"observation": self.at, "achieved_goal": self.at, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-1, 1, (2, 3)).astype("f4")
        return self._show(), {}

    def step(self, action):
        self.at = np.clip(self.at + 0.2 * action, -1, 1)
        reward = self.compute_reward(self.at, self.goal, {})
        return self._show(), reward, False, False, {"is_success": reward}


gym.register("Reach-v0", Reach, max_episode_steps=20)
gym.register("Aim-v0", Aim, max_episode_steps=10)
gym.register("Unbounded-v0", Aim, kwargs={"actions": spaces.Box(np.float32([0, -np.inf]), np.inf)})
gym.register("Steady-v0", Steady, max_episode_steps=10)
