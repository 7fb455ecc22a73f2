"""The evaluator scores the newest policy on fixed episodes, keeps the best one and records videos."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carla_rl.agents import serialization
from carla_rl.agents.algorithms.base import Algorithm
from carla_rl.agents.cost_limit import cost_limit_of
from carla_rl.agents.policy.policy import decode_policy_as
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.envs import Heartbeat
from carla_rl.evaluation.suites import EvalResult, make_suite
from carla_rl.evaluation.value_bias import PolicyWithCritic, measure_bias
from carla_rl.files import write_bytes
from carla_rl.review.report import refresh_report
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.ranking import excess_cost, policy_rank
from carla_rl.runs.seeds import SeedSet
from carla_rl.training.actor import ready_message
from carla_rl.training.config.workers import EvaluatorConfig
from carla_rl.training.runtime.messages import Evaluate, Evaluated, Ready
from carla_rl.training.shared_state import SharedState

REPORT_SECONDS = 120.0  # the minimum time between refreshes of report.html
CONFIG_HASH_KEY = "trial"  # in the metadata of the best policy's file

Scores = dict[str, Any]


class Evaluator:
    def __init__(self, config: EvaluatorConfig, shared: SharedState, paths: RunPaths, heartbeat: Heartbeat) -> None:
        self._config = config
        self._shared = shared
        self._paths = paths
        self._heartbeat = heartbeat
        self._first_seed = config.env_spec.seed(SeedSet.VALIDATION, 0)
        self._suite = make_suite(config.env_spec, config.server, config.eval.episodes or 1, heartbeat, "validation")
        self._reported_at = time.monotonic()
        self._video_step = -math.inf  # of the last evaluation that had videos

    def open(self) -> Ready:
        return ready_message(self._suite.vector_env())

    def close(self) -> None:
        self._suite.close()

    def answer(self, request: Evaluate) -> Evaluated:
        if request.reused is None:
            return self.evaluate(request.final)
        notices: list[str] = []
        with _videos_may_fail(notices):
            self._replace_best_videos(request.reused.best["step"], None)
        return dataclasses.replace(request.reused, steps=0, final=True, notices=notices)

    def evaluate(self, final: bool) -> Evaluated:
        """Scores the newest policy on the validation episodes. The final evaluation records videos of the best one."""
        settings = self._config.eval
        notices: list[str] = []
        _, policy_file = self._shared.policy.read()
        policy = decode_policy_as(policy_file, "the learner's policy", self._config.policy_spec)
        algorithm = self._load_algorithm() if self._config.algorithm.USES_REWARDS else None
        env = self._suite.vector_env()
        bias = {}
        if algorithm is not None and settings.bias_episodes:
            bias = measure_bias(algorithm, env, self._first_seed, settings.bias_episodes, self._heartbeat)
        evaluation = self._suite.evaluate(
            lambda env: copy.copy(policy) if algorithm is None else PolicyWithCritic(policy, algorithm),
            self._first_seed,
        )
        step = policy.steps
        scores = {"step": step, **evaluation.scores, **bias}

        best = self._best_so_far(evaluation.config_hash, notices)
        cost_limit = cost_limit_of(self._config.agent)
        if cost_limit is not None:
            scores["cost_limit"] = cost_limit
            if best is not None:
                best["cost_limit"] = cost_limit  # a resume may have changed it
        if best is None or policy_rank(scores) > policy_rank(best):
            self._save_best(policy_file, scores, evaluation.config_hash)
            best = scores
        if final and excess_cost(best):
            notices.append(
                "WARNING: no policy kept to agent.cost_limit in validation. The best is the one with the lowest cost, "
                f"{best['cost']:.2f}. Train for longer, or raise agent.multiplier.learning_rate or the limit."
            )
        if settings.stop_at_success and scores["success_rate"] is None:
            notices.append("WARNING: eval.stop_at_success will never be met: the environment reports no `is_success`.")

        self._store_episodes(evaluation, step)
        with _videos_may_fail(notices):
            if final:
                self._replace_best_videos(best["step"], evaluation if best is scores else None)
            elif not settings.video_every or step >= self._video_step + settings.video_every:
                self._video_step = step
                stem = self._paths.videos / self._archive_path(step).stem
                evaluation.record_videos(settings.videos, stem, self._caption(step))
        if not final and time.monotonic() > self._reported_at + REPORT_SECONDS:
            notices += refresh_report(self._paths, self._heartbeat)
            self._reported_at = time.monotonic()
        return Evaluated(scores, best, evaluation.steps, final, notices)

    def _load_algorithm(self) -> Algorithm[Any]:
        """The learner's newest snapshot, for its critics."""
        config = self._config
        algorithm = config.algorithm(config.policy_spec, config.agent, config.seed, learns=False)
        _, snapshot = self._shared.snapshot.read()
        arrays, _ = serialization.decode("learner", snapshot, "the learner's state")
        algorithm.restore(arrays)
        return algorithm

    def _save_best(self, policy_file: bytes, scores: Scores, config_hash: str) -> None:
        """The file holds its own scores, so the two stay together however the run ends."""
        arrays, notes = serialization.decode("policy", policy_file, "the learner's policy")
        notes["validation"] = scores
        notes[CONFIG_HASH_KEY] = config_hash
        write_bytes(self._paths.best, serialization.encode("policy", arrays, notes))

    def _best_so_far(self, config_hash: str, notices: list[str]) -> Scores | None:
        """The best policy's scores, if they can be compared with new ones. Otherwise its file is renamed."""
        path = self._paths.best
        try:
            _, notes = serialization.decode("policy", path.read_bytes(), "")
        except (OSError, CarlaRLError):
            return None
        if notes.get(CONFIG_HASH_KEY) == config_hash:
            return notes["validation"]
        moved = path.replace(path.with_stem(f"best-at-{notes['steps']}"))
        notices.append(f"The best policy so far was scored on other episodes or another simulator. It is now {moved}.")
        return None

    def _store_episodes(self, evaluation: EvalResult, step: int) -> None:
        for stale in self._paths.videos.glob(f"*-{step:09d}-episode-*.mp4"):  # of an evaluation that a crash undid
            stale.unlink()
        notes = {
            "caption": self._caption(step),
            "first_seed": str(self._first_seed),
            "step": step,
            **self._config.env_spec.notes(),
        }
        evaluation.store(self._archive_path(step), notes, self._heartbeat)

    def _replace_best_videos(self, step: int, evaluation: EvalResult | None) -> None:
        if self._config.eval.final_videos:
            videos = self._record_best(step, evaluation)
            for stale in set(self._paths.videos.glob("best-*.mp4")) - set(videos):
                stale.unlink()

    def _record_best(self, step: int, evaluation: EvalResult | None) -> list[Path]:
        """Videos of the best policy: from its stored episodes if there are any, as a server would not repeat them."""
        count = self._config.eval.final_videos
        stem = self._paths.videos / f"best-{step:09d}"
        caption = self._caption(step)
        if evaluation is None:
            if isinstance(self._config.env_spec, TaskEnvSpec) and self._archive_path(step).exists():
                from carla_rl.evaluation.video.driving import record_stored

                return record_stored(EpisodeArchive(self._archive_path(step)), count, stem, caption, self._heartbeat)
            path = self._paths.best
            evaluation = self._suite.evaluate(
                lambda env: decode_policy_as(path.read_bytes(), str(path), self._config.policy_spec), self._first_seed
            )
        return evaluation.record_videos(count, stem, caption)

    def _archive_path(self, step: int) -> Path:
        return self._paths.episodes / f"step-{step:09d}.zip"

    def _caption(self, step: int) -> str:
        policy_spec = self._config.policy_spec
        name = policy_spec.code["algo"].name if "algo" in policy_spec.code else policy_spec.algo.upper()
        return f"{name}, {step:,} {self._shared.step_name}s"


@contextlib.contextmanager
def _videos_may_fail(notices: list[str]) -> Iterator[None]:
    """A run is worth more than its videos."""
    try:
        yield
    except Exception as error:
        notices.append(f"WARNING: no video was made ({error}). `carla-rl doctor` checks the encoder.")
