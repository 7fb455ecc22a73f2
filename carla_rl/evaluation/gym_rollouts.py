"""Episodes of another Gymnasium environment under fixed seeds, and their metrics."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import intervals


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
    total = 0.0
    ending = ""
    while True:
        yield total, ending, bool(info["is_success"]) if "is_success" in info else None
        if ending:
            return
        observation, reward, terminated, truncated, info = env.step(driver(observation))
        total = total + float(reward)
        ending = "terminated" if terminated else "truncated" if truncated else ""


def play(
    env: gymnasium.Env[Any, Any], driver: Any, first_seed: int, count: int, heartbeat: Callable[[], None]
) -> list[Outcome]:
    outcomes = []
    for number in range(count):
        passed = []
        for moment in moments(env, driver, first_seed + number):
            passed.append(moment)
            heartbeat()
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
