"""The [env] table: any Gymnasium environment, in place of a driving task."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.settings import Settings, setting

DEFAULT_TIME_LIMIT = 1000
COST_PROBE_STEPS = 200  # random steps within which an environment must have reported a cost


def cost_in(info: Mapping[str, Any]) -> float | None:
    """A step's `info["cost"]`, or None unless that is one number."""
    cost = info.get("cost")
    if isinstance(cost, (np.ndarray, np.generic)) and cost.size == 1:
        cost = cost.item()
    return float(cost) if isinstance(cost, (int, float)) else None


class _FloatCost(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A vector environment gives a column of `info` the type of its first value, so an int would round the rest."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {key: value for key, value in info.items() if key != "cost"}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        cost = cost_in(info)
        info = {key: value for key, value in info.items() if key != "cost"}
        if cost is not None:
            info["cost"] = cost
        return observation, reward, terminated, truncated, info


class ExternalEnvConfig(Settings):
    id: str = setting("", "A Gymnasium id; MODULE:ID imports that module first")
    options: dict[str, Any] = setting({}, "Keyword arguments for gymnasium.make")
    max_steps: int | None = setting(None, "The time limit; by default its own, or 1,000 if it has none", ge=1)
    action_limit: float | None = setting(None, "Replaces action bounds that are infinite", gt=0)

    def make(self, render: bool = False) -> gymnasium.Env[Any, Any]:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame draws without a display
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        options = dict(self.options)
        if render:
            options["render_mode"] = "rgb_array"
        try:
            env = gymnasium.make(self.id, self.max_steps, disable_env_checker=True, **options)
        except gymnasium.error.NameNotFound:
            raise CarlaRLError(
                f"{unknown('environment', self.id, gymnasium.registry)} For your own, write MODULE:ID."
            ) from None
        except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
            raise CarlaRLError(f"cannot make the environment {self.id}: {error}") from None
        if env.spec is None or env.spec.max_episode_steps is None:
            env = gymnasium.wrappers.TimeLimit(env, DEFAULT_TIME_LIMIT)
        return env

    def make_vec(self, num_envs: int) -> SyncVectorEnv:
        return SyncVectorEnv([lambda: _FloatCost(self.make())] * num_envs)

    def check_reports_cost(self) -> None:
        """Raises unless some random steps give a cost, and none that is negative."""
        _, actions = self.spaces()
        actions.seed(0)
        costs = []
        with contextlib.closing(self.make()) as env:
            env.reset(seed=0)
            for _ in range(COST_PROBE_STEPS):
                _, _, terminated, truncated, info = env.step(actions.sample())
                cost = cost_in(info)
                if cost is not None:
                    costs.append(cost)
                if terminated or truncated:
                    env.reset()
        if not costs or min(costs) < 0:
            found = f"a cost of {min(costs):g}" if costs else "no cost"
            raise CarlaRLError(
                f'agent.cost_limit needs a number of at least 0 in each step\'s info["cost"], and {self.id} reports '
                f"{found}. Add that to the environment, or leave out agent.cost_limit."
            )

    def spaces(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        """The observation space, and the action space with finite bounds."""
        with contextlib.closing(self.make()) as env:
            actions = env.action_space
        if isinstance(actions, gymnasium.spaces.Box) and not actions.is_bounded():
            if self.action_limit is None:
                raise CarlaRLError(
                    f"{self.id} has unbounded actions. Say how far they go, as in --set env.action_limit=1."
                )
            low = np.where(actions.bounded_below, actions.low, np.minimum(actions.high, 0) - self.action_limit)
            high = np.where(actions.bounded_above, actions.high, np.maximum(actions.low, 0) + self.action_limit)
            actions = gymnasium.spaces.Box(low.astype("f4"), high.astype("f4"))
        return env.observation_space, actions

    def goal_reward_fn(self) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]:
        """Its `compute_reward` for batches of goals, and its `compute_terminated` if that takes them too."""
        env = self.make()
        sample = np.zeros((3, *env.observation_space["desired_goal"].shape), np.float32)  # type: ignore[index]

        def call(method: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
            infos = np.array([{}] * len(achieved))
            values = env.get_wrapper_attr(method)(achieved, desired, infos)
            return np.asarray(values, float).reshape(len(achieved))

        def reward_only(achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, None]:
            return call("compute_reward", achieved, desired), None

        def reward_and_terminated(achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return call("compute_reward", achieved, desired), call("compute_terminated", achieved, desired) > 0

        try:
            call("compute_reward", sample, sample)
        except Exception as error:
            raise CarlaRLError(
                f"hindsight needs {self.id} to have compute_reward(achieved, desired, info), for batches and with "
                f"nothing in info ({type(error).__name__}: {error}). Add that, or leave out agent.hindsight."
            ) from None
        try:
            call("compute_terminated", sample, sample)
        except Exception:
            return reward_only
        return reward_and_terminated
