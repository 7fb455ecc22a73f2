"""Evaluation suites: a fixed set of episodes, of a driving task or of another environment, and a driver's result."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium.vector import SyncVectorEnv

from carla_rl.env.config.external_env import ExternalEnvConfig
from carla_rl.env.config.task import TaskConfig, without_training_settings
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import external_rollouts, metrics
from carla_rl.evaluation.envs import EvalEnvs, Heartbeat
from carla_rl.runs import episode_archive
from carla_rl.runs.env_spec import EnvSpec, TaskEnvSpec, Vector
from carla_rl.runs.episode import Episode
from carla_rl.sim.carla.address import ServerAddress

DriverFactory = Callable[[Any], Callable[[Any], Any]]
"""Makes the driver for an environment."""

_NOT_HASHED = {"towns", "carla_town", "name", "plugins", "budget_multiplier"}  # they change no episode in a given town


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """One driver's result on a suite."""

    scores: dict[str, Any]
    rows: Callable[[], list[dict[str, Any]]]  # each episode's metrics
    steps: int
    config_hash: str  # equal for results whose scores can be compared
    record_videos: Callable[
        [int, Path, str], list[Path]
    ]  # takes how many, the start of the files' paths, and a caption
    episodes: Sequence[Episode] = ()  # of a driving task

    @property
    def towns(self) -> dict[str, str]:
        """The digest of each, by name."""
        return {episode.town.name: episode.town.digest for episode in self.episodes}

    def store(self, path: Path, about: Mapping[str, Any], heartbeat: Callable[[], None] = lambda: None) -> None:
        """`about` has a `caption` and the `first_seed`, the EnvSpec's notes, and in training the `step`."""
        episode_archive.store(path, {**about, "scores": self.scores}, self.rows(), self.episodes, heartbeat)


class TaskEvalSuite:
    def __init__(
        self,
        task: TaskConfig,
        server: ServerAddress | None,
        episodes: int,
        heartbeat: Heartbeat,
        split: str,
        is_batched: bool,
    ) -> None:
        self._task = task
        self._envs = EvalEnvs(task, server, episodes, heartbeat, split, is_batched)
        self._heartbeat = heartbeat

    def vector_env(self) -> Vector:
        return self._envs.env(0)

    def evaluate(self, make_driver: DriverFactory, first_seed: int, leaderboard: str | None = None) -> EvalResult:
        if leaderboard and not self._task.kind.has_driving_score:
            raise CarlaRLError(
                f"a driving score needs one car on a route, unlike {self._task.name}. Leave out --leaderboard."
            )
        episodes = self._envs.drive(make_driver, first_seed, leaderboard)

        def record_videos(count: int, stem: Path, caption: str) -> list[Path]:
            from carla_rl.evaluation.video.driving import record

            return record(episodes, count, stem, caption, self._heartbeat)

        rules = self._task.model_dump(mode="json", exclude=_NOT_HASHED, exclude_defaults=True)
        if "drive" in rules:  # hashes of 0.1.0 include `randomise`, so the other tasks' keep it
            rules = without_training_settings(rules)
        if self._task.obs == TaskConfig.model_fields["obs"].default:
            rules.pop("obs", None)  # pydantic keeps the default of a field that has its own serializer
        towns = [episode.town.digest for episode in episodes]
        measures = [metrics.measure(episode) for episode in episodes]
        return EvalResult(
            metrics.summarise_measures(episodes[0].task, measures),
            lambda: [each["row"] for each in measures],
            sum(len(episode.rewards) - 1 for episode in episodes),
            _hash(TaskConfig.with_former_names(rules), episodes[0].simulator, towns),
            record_videos,
            episodes,
        )

    def close(self) -> None:
        self._envs.close()


class ExternalEvalSuite:
    def __init__(self, config: ExternalEnvConfig, episodes: int, heartbeat: Heartbeat) -> None:
        self._config = config
        self._episodes = episodes
        self._heartbeat = heartbeat
        self._stack = contextlib.ExitStack()

    @functools.cached_property
    def _vector_env(self) -> SyncVectorEnv:
        self._heartbeat(connecting=True)
        return self._stack.enter_context(contextlib.closing(self._config.make_vec(1)))

    def vector_env(self) -> Vector:
        return self._vector_env

    def evaluate(self, make_driver: DriverFactory, first_seed: int, leaderboard: str | None = None) -> EvalResult:
        if leaderboard:
            raise CarlaRLError("a driving score needs a driving task. Leave out --leaderboard.")
        env = self._vector_env.envs[0]
        driver = make_driver(env)
        episodes = external_rollouts.run_episodes(env, driver, first_seed, self._episodes, self._heartbeat)

        def record_videos(count: int, stem: Path, caption: str) -> list[Path]:
            from carla_rl.evaluation.video.external import record

            return record(self._config, driver, episodes, count, stem, caption, self._heartbeat)

        return EvalResult(
            external_rollouts.summarise(self._config.id, episodes),
            lambda: [external_rollouts.row(episode) for episode in episodes],
            sum(episode.steps for episode in episodes),
            _hash(self._config.as_stored(), self._episodes),
            record_videos,
        )

    def close(self) -> None:
        self._stack.close()


def make_suite(
    env_spec: EnvSpec,
    server: ServerAddress | None,
    episodes: int,
    heartbeat: Heartbeat,
    split: str = "test",
    is_batched: bool = True,
) -> TaskEvalSuite | ExternalEvalSuite:
    """Unless the driver `is_batched`, the episodes run one after another."""
    if isinstance(env_spec, TaskEnvSpec):
        return TaskEvalSuite(env_spec.task, server, episodes, heartbeat, split, is_batched)
    return ExternalEvalSuite(env_spec.env, episodes, heartbeat)


def _hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
