"""Stable-Baselines3's SAC on our vector environment. It exits with status 0 once it solves Straight."""

from __future__ import annotations

import math
import sys
from typing import Any

import gymnasium as gym
import numpy as np
from common import meets_straight
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, cat, nn

from carla_rl.agents.algorithms.dsac import DSACConfig
from carla_rl.env.config.files import load_task
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.metrics import summarise
from carla_rl.runs.seeds import SeedSet
from carla_rl.training.config.resolve import BUILTIN_DEFAULTS
from carla_rl.training.runtime.resources import keep_freed_memory

USED_CHANNELS = {"view": {"channels": "road,markings,route"}}  # Straight leaves the other seven blank


class Adapter(VecEnv):
    """Stable-Baselines3 has a vector interface of its own, which resets within the step."""

    def __init__(self, worlds: int, seed: int) -> None:
        self._envs = gym.make_vec("CarlaRL/Straight-v1", worlds, **USED_CHANNELS)
        self._seed = SeedSet.TRAINING.first(seed)
        super().__init__(worlds, self._envs.single_observation_space, self._envs.single_action_space)

    def reset(self) -> Any:
        return self._envs.reset(seed=self._seed)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, _ = self._envs.step(self._actions)
        ended = terminated | truncated
        infos = [{"TimeLimit.truncated": each} for each in truncated]
        for world in np.flatnonzero(ended):
            infos[world]["terminal_observation"] = {key: value[world] for key, value in obs.items()}
        if ended.any():
            obs, _ = self._envs.reset(options={"reset_mask": ended})
        return obs, rewards, ended, infos

    def get_attr(self, *_: Any) -> list[Any]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


class SmallEncoder(BaseFeaturesExtractor):
    """The same shape as ours."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 64 + space["state"].shape[0])
        layers = nn.Conv2d(3, 16, 4, 4), nn.Conv2d(16, 32, 3, 2, 1), nn.Conv2d(32, 32, 3, 2, 1)
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        convolutions = [part for layer in layers for part in (layer, nn.ReLU())]
        self.image = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 64), nn.LayerNorm(64), nn.Tanh())

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        return cat([self.image(obs["bev"]), obs["state"]], 1)


class UntilSolved(BaseCallback):
    """On our schedule, and on our validation episodes."""

    def __init__(self, every: int) -> None:
        super().__init__()
        self._eval_envs = EvalEnvs(load_task("Straight", USED_CHANNELS), None, BUILTIN_DEFAULTS.eval_episodes)
        self._every = every
        self.solved = False

    def _on_step(self) -> bool:
        if self.num_timesteps % self._every < self.training_env.num_envs:
            episodes = self._eval_envs.drive(
                lambda _: lambda obs: self.model.predict(obs, deterministic=True)[0], SeedSet.VALIDATION.first(0)
            )
            result = summarise(episodes)
            self.solved = meets_straight(result)
            print(
                self.num_timesteps,
                *(result[key] for key in ("success_rate", "speed_error", "lateral_error")),
                flush=True,
            )
        return not self.solved


def tuned(seed: int) -> SAC:
    ours = DSACConfig()
    worlds = 2 * round(BUILTIN_DEFAULTS.steps_per_update)

    def learning_rate(progress_remaining: float) -> float:
        """Our cosine schedule."""
        final = ours.final_lr_fraction
        return ours.learning_rate * (final + (1 - final) * (1 - math.cos(math.pi * progress_remaining)) / 2)

    return SAC(
        "MultiInputPolicy",
        Adapter(worlds, seed),
        learning_rate,
        buffer_size=BUILTIN_DEFAULTS.steps,
        learning_starts=BUILTIN_DEFAULTS.warmup,
        batch_size=ours.batch_size,
        tau=ours.tau / ours.policy_delay,
        gamma=ours.gamma,
        gradient_steps=2,
        ent_coef=f"auto_{ours.temperature}",
        policy_kwargs={"features_extractor_class": SmallEncoder, "net_arch": [ours.network.width] * 2},
        seed=seed,
    )


if __name__ == "__main__":
    keep_freed_memory()
    kind = sys.argv[1]
    seed = int(sys.argv[2])
    if kind == "tuned":
        model = tuned(seed)
        callback = UntilSolved(BUILTIN_DEFAULTS.eval_every)
    else:
        model = SAC("MultiInputPolicy", Adapter(1, seed), buffer_size=100_000, seed=seed)
        callback = UntilSolved(500)
    model.learn(BUILTIN_DEFAULTS.steps, callback)
    sys.exit(not callback.solved)
