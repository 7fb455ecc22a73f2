"""The evaluator scores the newest policy on fixed episodes, keeps the best one and records videos."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from carla_rl.agents import serialization
from carla_rl.agents.algorithms import ALGORITHMS
from carla_rl.agents.policy.policy import decode_policy
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.envs import Heartbeat
from carla_rl.evaluation.suites import EvalResult, make_suite
from carla_rl.evaluation.value_bias import PolicyWithCritic, measure_bias
from carla_rl.files import write_bytes
from carla_rl.review.report import refresh_report
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.policies import load_policy
from carla_rl.runs.seeds import SeedSet
from carla_rl.training.actor import describe
from carla_rl.training.runtime.messages import Evaluated, Ready
from carla_rl.training.shared_state import SharedState

REPORT_SECONDS = 120.0  # the least time between refreshes of report.html


class Evaluator:
    def __init__(self, shared: SharedState, paths: RunPaths, heartbeat: Heartbeat) -> None:
        self._shared = shared
        self._paths = paths
        self._heartbeat = heartbeat
        plan = shared.plan
        self._config = plan.config
        self._seed = plan.env_spec.seed(SeedSet.VALIDATION, 0)
        self._suite = make_suite(plan.env_spec, plan.evaluator_server, plan.config.eval.episodes or 1, heartbeat)
        self._reported = time.monotonic()

    def open(self) -> Ready:
        return describe(self._suite.vector_env())

    def close(self) -> None:
        self._suite.close()

    def evaluate(self, final: bool) -> Evaluated:
        """Scores the newest policy on the validation episodes. The final evaluation films the best one instead."""
        config = self._config
        remarks = list[str]()
        policy = decode_policy(data := self._shared.policy.read()[1], "the learner's policy")
        algorithm = ALGORITHMS[config.algo](self._shared.plan.policy_spec, config.agent, config.seed)
        algorithm.restore(serialization.decode("learner", self._shared.snapshot.read()[1], "the learner's state")[0])
        env = self._suite.vector_env()
        count = config.eval.bias_episodes
        bias = measure_bias(algorithm, env, self._seed, count, self._heartbeat) if count else {}
        step = policy.steps
        evaluation = self._suite.evaluate(lambda env: PolicyWithCritic(policy, algorithm), self._seed)
        result = {"step": step, **evaluation.scores, **bias}
        best = self._best_so_far(evaluation.config_hash, remarks)
        if best is None or _rank(result) > _rank(best):
            # The file holds its own score, so the two cannot part however the run ends.
            arrays, notes = serialization.decode("policy", data, "the learner's policy")
            notes.update(validation=result, config_hash=evaluation.config_hash)
            write_bytes(self._paths.best, serialization.encode("policy", arrays, notes))
            best = result
        if self._config.eval.stop_at_success and result["success_rate"] is None:
            remarks.append("WARNING: eval.stop_at_success will never be met: the environment reports no `is_success`.")
        about = {"caption": self._caption(step), "first_seed": str(self._seed), "step": step}
        for undone in self._paths.videos.glob(f"*-{step:09d}-episode-*.mp4"):  # a crash undid their evaluation
            undone.unlink()
        evaluation.store(self._archive(step), {**about, **self._shared.plan.env_spec.notes()}, self._heartbeat)
        try:
            if not final:
                evaluation.film(config.eval.videos, self._paths.videos / self._archive(step).stem, self._caption(step))
            elif config.eval.final_videos:
                fresh = self._film_best(best["step"], evaluation if best is result else None)
                for stale in set(self._paths.videos.glob("best-*.mp4")) - set(fresh):
                    stale.unlink()
        except Exception as error:  # a run is worth more than its videos
            remarks.append(f"WARNING: no video was made ({error}). `carla-rl doctor` checks the encoder.")
        if not final and time.monotonic() > self._reported + REPORT_SECONDS:
            remarks += refresh_report(self._paths, self._heartbeat)
            self._reported = time.monotonic()
        return Evaluated(result, best, evaluation.steps, final, remarks)

    def _archive(self, step: int) -> Path:
        return self._paths.episodes / f"step-{step:09d}.zip"

    def _caption(self, step: int) -> str:
        return f"{self._config.algo.upper()}, {step:,} steps"

    def _film_best(self, step: int, evaluation: EvalResult | None) -> list[Path]:
        """From its stored episodes if there are any, since a server would not repeat them."""
        count = self._config.eval.final_videos
        stem = self._paths.videos / f"best-{step:09d}"
        if evaluation is None and self._config.task and self._archive(step).exists():
            from carla_rl.evaluation import videos

            archive = EpisodeArchive(self._archive(step))
            return videos.record(
                archive.episodes(archive.worst_first()[:count]), count, stem, self._caption(step), self._heartbeat
            )
        evaluation = evaluation or self._suite.evaluate(lambda env: load_policy(self._paths.best), self._seed)
        return evaluation.film(count, stem, self._caption(step))

    def _best_so_far(self, config_hash: str, remarks: list[str]) -> dict[str, Any] | None:
        """Its scores, if they can be compared with new ones. Otherwise it is set aside."""
        try:
            notes = serialization.decode("policy", self._paths.best.read_bytes(), "")[1]
        except (OSError, CarlaRLError):
            return None
        if notes.get("trial") == config_hash:
            return notes["validation"]
        aside = self._paths.best.replace(self._paths.best.with_stem(f"best-at-{notes['steps']}"))
        remarks.append(f"The best policy so far was scored on other episodes or another simulator. It is now {aside}.")
        return None


def _rank(result: dict[str, Any]) -> tuple[float, float]:
    return result["success_rate"] or 0.0, result["return_mean"]
