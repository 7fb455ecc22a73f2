"""The evaluator scores the newest policy on fixed episodes, keeps the best one and records videos."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from carla_rl.agents import serialization
from carla_rl.agents.algorithms.base import Algorithm
from carla_rl.agents.policy.policy import decode_policy
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.envs import Heartbeat
from carla_rl.evaluation.suites import EvalResult, make_suite
from carla_rl.evaluation.value_bias import PolicyWithCritic, measure_bias
from carla_rl.files import write_bytes
from carla_rl.review.report import refresh_report
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.policy_loading import load_policy
from carla_rl.runs.seeds import SeedSet
from carla_rl.training.actor import ready_message
from carla_rl.training.config.workers import EvaluatorConfig
from carla_rl.training.runtime.messages import Evaluated, Ready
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
        self._suite = make_suite(config.env_spec, config.server, config.eval.episodes or 1, heartbeat)
        self._reported_at = time.monotonic()

    def open(self) -> Ready:
        return ready_message(self._suite.vector_env())

    def close(self) -> None:
        self._suite.close()

    def evaluate(self, final: bool) -> Evaluated:
        """Scores the newest policy on the validation episodes. The final evaluation records videos of the best one."""
        settings = self._config.eval
        notices: list[str] = []
        _, policy_file = self._shared.policy.read()
        policy = decode_policy(policy_file, "the learner's policy")
        algorithm = self._load_algorithm()
        env = self._suite.vector_env()
        bias = {}
        if settings.bias_episodes:
            bias = measure_bias(algorithm, env, self._first_seed, settings.bias_episodes, self._heartbeat)
        evaluation = self._suite.evaluate(lambda env: PolicyWithCritic(policy, algorithm), self._first_seed)
        step = policy.steps
        scores = {"step": step, **evaluation.scores, **bias}

        best = self._best_so_far(evaluation.config_hash, notices)
        if best is None or _rank(scores) > _rank(best):
            self._save_best(policy_file, scores, evaluation.config_hash)
            best = scores
        if settings.stop_at_success and scores["success_rate"] is None:
            notices.append("WARNING: eval.stop_at_success will never be met: the environment reports no `is_success`.")

        self._store_episodes(evaluation, step)
        try:
            if not final:
                stem = self._paths.videos / self._archive_path(step).stem
                evaluation.record_videos(settings.videos, stem, self._caption(step))
            elif settings.final_videos:
                videos = self._record_best(best["step"], evaluation if best is scores else None)
                for stale in set(self._paths.videos.glob("best-*.mp4")) - set(videos):
                    stale.unlink()
        except Exception as error:  # a run is worth more than its videos
            notices.append(f"WARNING: no video was made ({error}). `carla-rl doctor` checks the encoder.")
        if not final and time.monotonic() > self._reported_at + REPORT_SECONDS:
            notices += refresh_report(self._paths, self._heartbeat)
            self._reported_at = time.monotonic()
        return Evaluated(scores, best, evaluation.steps, final, notices)

    def _load_algorithm(self) -> Algorithm[Any]:
        """The learner's newest snapshot, for its critics."""
        config = self._config
        algorithm = config.algorithm(config.policy_spec, config.agent, config.seed)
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

    def _record_best(self, step: int, evaluation: EvalResult | None) -> list[Path]:
        """Videos of the best policy: from its stored episodes if there are any, as a server would not repeat them."""
        count = self._config.eval.final_videos
        stem = self._paths.videos / f"best-{step:09d}"
        caption = self._caption(step)
        if evaluation is None:
            if isinstance(self._config.env_spec, TaskEnvSpec) and self._archive_path(step).exists():
                from carla_rl.evaluation.video.driving import record

                archive = EpisodeArchive(self._archive_path(step))
                episodes = archive.episodes(archive.worst_first()[:count])
                return record(episodes, count, stem, caption, self._heartbeat)
            evaluation = self._suite.evaluate(lambda env: load_policy(self._paths.best), self._first_seed)
        return evaluation.record_videos(count, stem, caption)

    def _archive_path(self, step: int) -> Path:
        return self._paths.episodes / f"step-{step:09d}.zip"

    def _caption(self, step: int) -> str:
        return f"{self._config.policy_spec.algo.upper()}, {step:,} steps"


def _rank(scores: Scores) -> tuple[float, float]:
    return scores["success_rate"] or 0.0, scores["return_mean"]
