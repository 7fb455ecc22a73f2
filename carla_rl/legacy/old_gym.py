"""Our environments for `gym` 0.26, which calls `register` as it is imported, through an entry point."""

from __future__ import annotations

from typing import Any

import gym
import gymnasium
from gym.envs import registration
from gymnasium import spaces

from carla_rl.env.registration import LEGACY_ID, shipped_versions


def register() -> None:
    for name in (LEGACY_ID, *(f"CarlaRL/{task}" for task in shipped_versions())):
        # Its checker fails on NumPy 2.
        registration.register(name, f"{__name__}:_make", disable_env_checker=True, kwargs={"name": name})


def _space(space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return gym.spaces.Dict({key: _space(each) for key, each in space.items()})
    if isinstance(space, spaces.Discrete):
        return gym.spaces.Discrete(int(space.n))
    assert isinstance(space, spaces.Box)
    return gym.spaces.Box(space.low, space.high, dtype=space.dtype)


def _make(name: str, **options: Any) -> Any:
    class Env(gym.Env):  # gym.Env does not exist yet when this module is imported
        def __init__(self, env: Any) -> None:
            self._env = env
            self.metadata = env.metadata
            self.render_mode = env.render_mode
            self.action_space = _space(env.action_space)
            self.observation_space = _space(env.observation_space)
            self.state_space = _space(getattr(env, "state_space", env.observation_space))
            for method in ("compute_reward", "compute_terminated", "compute_truncated"):
                if hasattr(env, method):
                    setattr(self, method, getattr(env, method))

        @property
        def core(self) -> Any:
            return self._env.core

        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            return self._env.reset(seed=seed, options=options)

        def step(self, action: Any) -> Any:
            return self._env.step(action)

        def render(self) -> Any:
            return self._env.render()

        def close(self) -> None:
            self._env.close()

    return Env(gymnasium.make(name, **options).unwrapped)
