"""Environment steps per CPU second, resets included, beside highway-env's with a 64 x 64 image at 10 Hz."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import carla_rl  # noqa: F401
from rows import Row

WORLDS = 256
ROUNDS = 7
SECONDS = 1.0


def highway(cars: int) -> gym.Env[Any, Any]:
    os.environ["SDL_VIDEODRIVER"] = "offscreen"  # with "dummy" it draws nothing
    import highway_env  # noqa: F401

    image = {"observation_shape": (64, 64), "stack_size": 1, "weights": [0.3, 0.59, 0.11], "scaling": 2}
    config = {
        "observation": {"type": "GrayscaleObservation", **image},
        "action": {"type": "ContinuousAction"},
        "vehicles_count": cars,
        "offscreen_rendering": True,
        **dict.fromkeys(("simulation_frequency", "policy_frequency", "duration"), 10),
    }
    env = gym.make("highway-v0", config=config)
    assert env.reset(seed=0)[0].std() > 0
    return env


def rate(env: Any, seconds: float = SECONDS) -> float:
    """Under mild random actions. A world's step that only resets it is not counted."""
    actions = np.random.default_rng(0).uniform((-0.1, -0.2), (0.9, 0.2), (64, *env.action_space.shape)).astype("f4")
    batched = actions.ndim == 3
    steps = 0
    started_at = time.process_time()
    for count in itertools.count():
        _, _, terminated, truncated, _ = env.step(actions[count % 64])
        if batched:
            steps += len(terminated) - int((terminated | truncated).sum())
        else:
            steps += 1
            if terminated or truncated:
                env.reset()
        if count % 8 == 7:  # reading the clock at every step would slow the loop
            elapsed = time.process_time() - started_at
            if elapsed > seconds:
                return steps / elapsed
    raise AssertionError


def rows(folder: Path) -> Iterator[Row]:
    nearby = {"traffic": {"vehicles": 20}, "view": {"range": 32, "behind": 6}}
    envs = {
        "batched": gym.make_vec("CarlaRL/Straight-v0", WORLDS),
        "single": gym.make("CarlaRL/Straight-v0"),
        "highway": highway(0),
        "traffic": gym.make_vec("CarlaRL/Junction-v0", WORLDS, **nearby),
        "highway traffic": highway(20),
    }
    for env in envs.values():
        env.reset(seed=0)
        rate(env, 0.2)
    rates: dict[str, list[float]] = {name: [] for name in envs}
    for _ in range(ROUNDS):
        for name, env in envs.items():
            rates[name].append(rate(env))
    name = f"Steps per CPU second, {WORLDS} worlds, alone; highway-env"
    yield Row(name, rates["batched"], rates["highway"], min_ratio=200)
    yield Row("The same with 20 cars within 100 m", rates["traffic"], rates["highway traffic"], min_ratio=200)
    yield Row("A single `gym.make` environment, alone", rates["single"], rates["highway"], min_ratio=15)
