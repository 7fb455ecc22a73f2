"""Any Gymnasium environment with continuous actions."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.evaluation import intervals
from carla_rl.settings import Settings, setting

DEFAULT_TIME_LIMIT = 1000


class Foreign(Settings):
    id: str = setting("", "A Gymnasium id; MODULE:ID imports that module first")
    options: dict[str, Any] = setting({}, "Keyword arguments for gymnasium.make")
    max_steps: int | None = setting(None, "The time limit; by default its own, or 1,000 if it has none", ge=1)
    action_limit: float | None = setting(None, "Stands in for action bounds that are infinite", gt=0)

    def make(self, render: bool = False) -> gymnasium.Env[Any, Any]:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        for device in ("VIDEO", "AUDIO"):  # pygame draws without a display
            os.environ.setdefault(f"SDL_{device}DRIVER", "dummy")
        options = {**self.options, **({"render_mode": "rgb_array"} if render else {})}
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

    def make_vec(self, worlds: int) -> SyncVectorEnv:
        return SyncVectorEnv([self.make] * worlds)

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

    def judge(self) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]:
        """Its `compute_reward` for batches of goals, and its `compute_terminated` if that takes them too."""
        env = self.make()
        trial = np.zeros((2, 3, *env.observation_space["desired_goal"].shape), np.float32)  # type: ignore[index]

        def ask(name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
            answers = env.get_wrapper_attr(name)(achieved, desired, np.array([{}] * len(achieved)))
            return np.asarray(answers, float).reshape(len(achieved))

        try:
            ask("compute_reward", *trial)
        except Exception as error:
            raise CarlaRLError(
                f"hindsight needs {self.id} to have compute_reward(achieved, desired, info), for batches and with "
                f"nothing in info ({type(error).__name__}: {error}). Add that, or leave out agent.hindsight."
            ) from None
        try:
            ask("compute_terminated", *trial)
        except Exception:
            return lambda achieved, desired: (ask("compute_reward", achieved, desired), None)
        return lambda *goals: (ask("compute_reward", *goals), ask("compute_terminated", *goals) > 0)


@dataclasses.dataclass(frozen=True)
class Outcome:
    number: int
    seed: int
    total: float
    steps: int
    ending: str
    success: bool | None  # if the environment reports `is_success`


def moments(env: gymnasium.Env[Any, Any], driver: Any, seed: int) -> Iterator[tuple[float, str, bool | None]]:
    """Runs one episode, pausing at its reset and after each step with the return so far, the ending and the success."""
    observation, info = env.reset(seed=seed)
    getattr(driver, "reset", lambda: None)()
    total, ending = 0.0, ""
    while True:
        yield total, ending, bool(info["is_success"]) if "is_success" in info else None
        if ending:
            return
        observation, reward, terminated, truncated, info = env.step(driver(observation))
        total, ending = total + float(reward), "terminated" if terminated else "truncated" if truncated else ""


def play(
    env: gymnasium.Env[Any, Any], driver: Any, first_seed: int, count: int, beat: Callable[[], None]
) -> list[Outcome]:
    outcomes = []
    for number in range(count):
        passed = []
        for moment in moments(env, driver, first_seed + number):
            passed.append(moment)
            beat()
        total, ending, success = passed[-1]
        if not math.isfinite(total):
            raise CarlaRLError(f"the environment paid a reward of {total} under seed {first_seed + number}.")
        outcomes.append(Outcome(number, first_seed + number, total, len(passed) - 1, ending, success))
    return outcomes


def row(outcome: Outcome) -> dict[str, Any]:
    """One episode's figures, as in episodes.csv."""
    success = None if outcome.success is None else int(outcome.success)
    return {
        "episode": outcome.number,
        "ending": outcome.ending,
        "success": success,
        "return": outcome.total,
        "steps": outcome.steps,
    }


def summarise(name: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The main keys of a driving task's scores, with None for those that do not apply."""
    judged = any(outcome.success is not None for outcome in outcomes)
    successes = sum(bool(outcome.success) for outcome in outcomes)
    return {
        "task": name,
        "town": None,
        "simulator": "gymnasium",
        "episodes": len(outcomes),
        "success_rate": successes / len(outcomes) if judged else None,
        "return_mean": float(np.mean([outcome.total for outcome in outcomes])),
        "speed_error": None,
        "lateral_error": None,
        "intervals": {
            "success_rate": intervals.of_share(successes, len(outcomes)) if judged else None,
            "return_mean": intervals.of_mean([outcome.total for outcome in outcomes]),
        },
        "endings": dict(collections.Counter(outcome.ending for outcome in outcomes).most_common()),
        "by_town": {},
    }
