"""Scoring a driver on a fixed set of episodes, of a driving task or of another environment."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from carla_rl.env.config.gym_env import GymEnvConfig
from carla_rl.env.config.task import TaskConfig
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import gym_rollouts, metrics
from carla_rl.evaluation.envs import EvalEnvs, Heartbeat
from carla_rl.runs.env_spec import EnvSpec, TaskEnvSpec, Vector
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import store
from carla_rl.sim.carla.address import Server

DriverFactory = Callable[[Any], Callable[[Any], Any]]
"""Makes the driver for an environment."""


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """One driver's go at a fixed set of episodes."""

    scores: dict[str, Any]
    rows: Callable[[], list[dict[str, Any]]]  # each episode's figures
    steps: int
    config_hash: str  # equal for sittings whose scores can be compared
    film: Callable[[int, Path, str], list[Path]]  # takes how many, the start of the files' paths, and a caption
    episodes: Sequence[Episode] = ()  # of a driving task

    def store(self, path: Path, about: Mapping[str, Any], heartbeat: Callable[[], None] = lambda: None) -> None:
        """`about` has a `caption` and the `first_seed`, the problem's notes, and in training the `step`."""
        store(path, {**about, "scores": self.scores}, self.rows(), self.episodes, heartbeat)


def _digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class TaskEvalSuite:
    task: TaskConfig
    envs: EvalEnvs
    heartbeat: Heartbeat

    def vector_env(self) -> Vector:
        return self.envs.env(0)

    def evaluate(self, make_driver: DriverFactory, first_seed: int, leaderboard: str | None = None) -> EvalResult:
        if leaderboard and not self.task.has_driving_score:
            raise CarlaRLError(
                f"a driving score needs one car on a route, unlike {self.task.name}. Leave out --leaderboard."
            )
        episodes = self.envs.drive(make_driver, first_seed, leaderboard)
        rules = self.task.model_dump(
            mode="json", exclude={"towns", "carla_town", "name", "plugins", "budget_multiplier"}, exclude_defaults=True
        )

        def film(count: int, stem: Path, caption: str) -> list[Path]:
            from carla_rl.evaluation.video import driving as videos

            return videos.record(episodes, count, stem, caption, self.heartbeat)

        config_hash = _digest(
            TaskConfig.with_former_names(rules), episodes[0].simulator, [episode.town.digest for episode in episodes]
        )
        steps = sum(len(episode.rewards) - 1 for episode in episodes)
        return EvalResult(
            metrics.summarise(episodes), lambda: list(map(metrics.row, episodes)), steps, config_hash, film, episodes
        )

    def close(self) -> None:
        self.envs.close()


class GymEvalSuite:
    def __init__(self, settings: GymEnvConfig, episodes: int, heartbeat: Heartbeat) -> None:
        self._settings = settings
        self._episodes = episodes
        self._heartbeat = heartbeat
        self._stack = contextlib.ExitStack()

    @functools.cached_property
    def _vector(self) -> Any:
        self._heartbeat(connecting=True)
        return self._stack.enter_context(contextlib.closing(self._settings.make_vec(1)))

    def vector_env(self) -> Vector:
        return self._vector

    def evaluate(self, make_driver: DriverFactory, first_seed: int, leaderboard: str | None = None) -> EvalResult:
        if leaderboard:
            raise CarlaRLError("a driving score needs a driving task. Leave out --leaderboard.")
        env = self._vector.envs[0]
        outcomes = gym_rollouts.play(env, driver := make_driver(env), first_seed, self._episodes, self._heartbeat)

        def film(count: int, stem: Path, caption: str) -> list[Path]:
            from carla_rl.evaluation.video.gym import record

            return record(self._settings, driver, outcomes, count, stem, caption, self._heartbeat)

        config_hash = _digest(self._settings.as_dict(), self._episodes)
        steps = sum(outcome.steps for outcome in outcomes)
        summary = gym_rollouts.summarise(self._settings.id, outcomes)
        return EvalResult(summary, lambda: list(map(gym_rollouts.row, outcomes)), steps, config_hash, film)

    def close(self) -> None:
        self._stack.close()


def make_suite(
    env_spec: EnvSpec, server: Server | None, episodes: int, heartbeat: Heartbeat
) -> TaskEvalSuite | GymEvalSuite:
    if isinstance(env_spec, TaskEnvSpec):
        return TaskEvalSuite(env_spec.task, EvalEnvs(env_spec.task, server, episodes, heartbeat), heartbeat)
    return GymEvalSuite(env_spec.env, episodes, heartbeat)
