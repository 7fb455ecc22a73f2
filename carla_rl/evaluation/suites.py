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

from carla_rl.env.config.gym_env import Foreign
from carla_rl.env.config.task import Task
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import gym_rollouts as foreign
from carla_rl.evaluation import metrics as scores
from carla_rl.evaluation.envs import Pulse, Track
from carla_rl.runs.env_spec import Problem, TaskProblem, Vector
from carla_rl.runs.episode import Episode
from carla_rl.runs.episode_archive import store
from carla_rl.sim.carla.address import Server

DriverFor = Callable[[Any], Callable[[Any], Any]]
"""Makes the driver for an environment."""


@dataclasses.dataclass(frozen=True)
class Sitting:
    """One driver's go at a fixed set of episodes."""

    scores: dict[str, Any]
    rows: Callable[[], list[dict[str, Any]]]  # each episode's figures
    steps: int
    trial: str  # equal for sittings whose scores can be compared
    film: Callable[[int, Path, str], list[Path]]  # takes how many, the start of the files' paths, and a caption
    episodes: Sequence[Episode] = ()  # of a driving task

    def store(self, path: Path, about: Mapping[str, Any], beat: Callable[[], None] = lambda: None) -> None:
        """`about` has a `caption` and the `first_seed`, the problem's notes, and in training the `step`."""
        store(path, {**about, "scores": self.scores}, self.rows(), self.episodes, beat)


def _digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class TaskExaminer:
    task: Task
    track: Track
    beat: Pulse

    def vector_env(self) -> Vector:
        return self.track.env(0)

    def examine(self, driver_for: DriverFor, first_seed: int, leaderboard: str | None = None) -> Sitting:
        if leaderboard and not self.task.has_driving_score:
            raise CarlaRLError(
                f"a driving score needs one car on a route, unlike {self.task.name}. Leave out --leaderboard."
            )
        episodes = self.track.drive(driver_for, first_seed, leaderboard)
        rules = self.task.model_dump(
            mode="json", exclude={"towns", "carla_town", "name", "plugins", "effort"}, exclude_defaults=True
        )

        def film(count: int, stem: Path, caption: str) -> list[Path]:
            from carla_rl.evaluation import videos as video

            return video.record(episodes, count, stem, caption, self.beat)

        trial = _digest(rules, episodes[0].simulator, [episode.town.digest for episode in episodes])
        steps = sum(len(episode.rewards) - 1 for episode in episodes)
        return Sitting(
            scores.summarise(episodes), lambda: list(map(scores.row, episodes)), steps, trial, film, episodes
        )

    def close(self) -> None:
        self.track.close()


class ForeignExaminer:
    def __init__(self, settings: Foreign, episodes: int, beat: Pulse) -> None:
        self._settings, self._episodes, self._beat = settings, episodes, beat
        self._stack = contextlib.ExitStack()

    @functools.cached_property
    def _vector(self) -> Any:
        self._beat(connecting=True)
        return self._stack.enter_context(contextlib.closing(self._settings.make_vec(1)))

    def vector_env(self) -> Vector:
        return self._vector

    def examine(self, driver_for: DriverFor, first_seed: int, leaderboard: str | None = None) -> Sitting:
        if leaderboard:
            raise CarlaRLError("a driving score needs a driving task. Leave out --leaderboard.")
        env = self._vector.envs[0]
        outcomes = foreign.play(env, driver := driver_for(env), first_seed, self._episodes, self._beat)

        def film(count: int, stem: Path, caption: str) -> list[Path]:
            from carla_rl.evaluation.gym_videos import record

            return record(self._settings, driver, outcomes, count, stem, caption, self._beat)

        trial, steps = _digest(self._settings.as_dict(), self._episodes), sum(outcome.steps for outcome in outcomes)
        summary = foreign.summarise(self._settings.id, outcomes)
        return Sitting(summary, lambda: list(map(foreign.row, outcomes)), steps, trial, film)

    def close(self) -> None:
        self._stack.close()


def make_suite(problem: Problem, server: Server | None, episodes: int, beat: Pulse) -> TaskExaminer | ForeignExaminer:
    if isinstance(problem, TaskProblem):
        return TaskExaminer(problem.task, Track(problem.task, server, episodes, beat), beat)
    return ForeignExaminer(problem.env, episodes, beat)
