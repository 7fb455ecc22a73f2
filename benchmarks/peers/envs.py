"""Our vector environment as Stable-Baselines3 and SBX take it, and when they have solved Straight."""

from __future__ import annotations

import time
from typing import Any

import gymnasium as gym
import numpy as np
from common import meets_straight
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from carla_rl.env.config.files import load_task
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.metrics import summarise
from carla_rl.runs.seeds import SeedSet

USED_CHANNELS = {"view": {"channels": "road,markings,route"}}  # Straight leaves the other seven blank
IMAGE_SHAPE = (3, 64, 64)
IMAGE_BYTES = 3 * 64 * 64


class Adapter(VecEnv):
    """The step after an ending only resets that world, which costs the peer least. It is for timing."""

    def __init__(self, envs: gym.vector.VectorEnv, seed: int, space: gym.Space[Any] | None = None) -> None:
        self._envs = envs
        self._seed = SeedSet.TRAINING.first(seed)
        super().__init__(envs.num_envs, space or envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        return self._envs.reset(seed=self._seed)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, _ = self._envs.step(self._actions)
        return obs, rewards, terminated | truncated, [{}] * self.num_envs

    def get_attr(self, *_: Any) -> list[Any]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


def as_bytes(obs: dict[str, np.ndarray]) -> np.ndarray:
    """The view, and then the bytes of the state. The peers have n-step returns only for an observation of one array."""
    return np.concatenate([obs["bev"].reshape(len(obs["bev"]), -1), obs["state"].view(np.uint8)], 1)


class StraightAdapter(Adapter):
    """For learning: it resets within the step, as the peers expect."""

    def __init__(self, worlds: int, seed: int) -> None:
        envs = gym.make_vec("CarlaRL/Straight-v1", worlds, **USED_CHANNELS)
        size = as_bytes(envs.observation_space.sample()).shape[1]
        super().__init__(envs, seed, gym.spaces.Box(0, 255, (size,), np.uint8))

    def reset(self) -> Any:
        return as_bytes(super().reset())

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, _ = self._envs.step(self._actions)
        obs = as_bytes(obs)
        ended = terminated | truncated
        infos = [{"TimeLimit.truncated": each} for each in truncated]
        for world in np.flatnonzero(ended):
            infos[world]["terminal_observation"] = obs[world]
        if ended.any():
            obs = as_bytes(self._envs.reset(options={"reset_mask": ended})[0])
        return obs, rewards, ended, infos


class UntilSolved(BaseCallback):
    """On our schedule, and on our validation episodes. It prints the seconds of each evaluation that fails."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self._eval_envs = EvalEnvs(load_task("Straight", USED_CHANNELS), None, settings["eval"]["episodes"])
        self._every = settings["eval"]["every"]
        self._warmup = settings["collect"]["warmup"]
        self.solved = False

    def _on_step(self) -> bool:
        if self.num_timesteps > self._warmup and self.num_timesteps % self._every < self.training_env.num_envs:
            started_at = time.monotonic()
            result = summarise(self._eval_envs.drive(lambda _: self._act, SeedSet.VALIDATION.first(0)))
            self.solved = meets_straight(result)
            if not self.solved:
                print(time.monotonic() - started_at, flush=True)
        return not self.solved

    def _act(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        return self.model.predict(as_bytes(obs), deterministic=True)[0]
