"""Episodes of another Gymnasium environment under fixed seeds, and their metrics."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from carla_rl.env.config.external_env import cost_in
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import intervals
from carla_rl.evaluation.rollouts import reset_driver


@dataclasses.dataclass(frozen=True)
class ExternalEpisode:
    """An episode so far."""

    number: int
    seed: int
    episode_return: float
    steps: int
    ending: str  # "terminated", "truncated", or nothing while it runs
    success: bool | None  # if the environment reports `is_success`
    cost: float | None = None  # the sum of `info["cost"]`, if any step had one


def rollout(env: gymnasium.Env[Any, Any], driver: Any, number: int, seed: int) -> Iterator[ExternalEpisode]:
    """Runs one episode, pausing at its reset and after each step."""
    observation, info = env.reset(seed=seed)
    reset_driver(driver)
    episode_return = 0.0
    episode_cost = None
    steps = 0
    ending = ""
    while True:
        success = bool(info["is_success"]) if "is_success" in info else None
        yield ExternalEpisode(number, seed, episode_return, steps, ending, success, episode_cost)
        if ending:
            return
        observation, reward, terminated, truncated, info = env.step(driver(observation))
        episode_return += float(reward)
        cost = cost_in(info)
        if cost is not None:
            episode_cost = (episode_cost or 0.0) + cost
        steps += 1
        if terminated or truncated:
            ending = "terminated" if terminated else "truncated"


def run_episodes(
    env: gymnasium.Env[Any, Any], driver: Any, first_seed: int, count: int, heartbeat: Callable[[], None]
) -> list[ExternalEpisode]:
    episodes = []
    for number in range(count):
        for episode in rollout(env, driver, number, first_seed + number):
            heartbeat()
            if episode.ending:
                episodes.append(episode)
        if not math.isfinite(episode.episode_return):
            raise CarlaRLError(f"the environment paid a reward of {episode.episode_return} under seed {episode.seed}.")
        if not math.isfinite(episode.cost or 0.0):
            raise CarlaRLError(f"the environment reported a cost of {episode.cost} under seed {episode.seed}.")
    return episodes


def row(episode: ExternalEpisode) -> dict[str, Any]:
    """One episode's metrics, as in episodes.csv."""
    return {
        "episode": episode.number,
        "ending": episode.ending,
        "success": None if episode.success is None else int(episode.success),
        "return": episode.episode_return,
        "steps": episode.steps,
        "cost": episode.cost,
    }


def summarise(name: str, episodes: Sequence[ExternalEpisode]) -> dict[str, Any]:
    """The main keys of a driving task's scores, with None for those that do not apply."""
    reports_success = any(episode.success is not None for episode in episodes)
    successes = sum(bool(episode.success) for episode in episodes)
    returns = [episode.episode_return for episode in episodes]
    reports_cost = any(episode.cost is not None for episode in episodes)
    costs = [episode.cost or 0.0 for episode in episodes]
    return {
        "task": name,
        "task_version": None,
        "town": None,
        "simulator": "gymnasium",
        "episodes": len(episodes),
        "success_rate": successes / len(episodes) if reports_success else None,
        "return_mean": float(np.mean(returns)),
        "cost": float(np.mean(costs)) if reports_cost else None,
        "speed_error": None,
        "lateral_error": None,
        "intervals": {
            "success_rate": intervals.of_proportion(successes, len(episodes)) if reports_success else None,
            "return_mean": intervals.of_mean(returns),
            "cost": intervals.of_mean(costs) if reports_cost else None,
        },
        "endings": dict(collections.Counter(episode.ending for episode in episodes).most_common()),
        "by_town": {},
    }
