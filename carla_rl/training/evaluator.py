"""The evaluator scores the newest policy on fixed episodes, keeps the best one and records videos."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from carla_rl.agents import serialization as weights
from carla_rl.agents.algorithms import METHODS
from carla_rl.agents.policy.policy import decode_policy
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.envs import Pulse
from carla_rl.evaluation.suites import Sitting, make_suite
from carla_rl.evaluation.value_bias import Appraised, measure_bias
from carla_rl.files import write_bytes
from carla_rl.review.report import refresh_report
from carla_rl.runs.episode_archive import Archive
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.policies import load_policy
from carla_rl.runs.seeds import Seeds
from carla_rl.training.actor import describe
from carla_rl.training.runtime.messages import Evaluated, Ready
from carla_rl.training.shared_state import Shared

REPORT_SECONDS = 120.0  # the least time between refreshes of report.html


class Evaluator:
    def __init__(self, shared: Shared, paths: RunPaths, beat: Pulse) -> None:
        self._shared, self._paths, self._beat, plan = shared, paths, beat, shared.plan
        self._config, self._seed = plan.config, plan.problem.seed(Seeds.VALIDATION, 0)
        self._examiner = make_suite(plan.problem, plan.evaluator_server, plan.config.eval.episodes or 1, beat)
        self._reported = time.monotonic()

    def open(self) -> Ready:
        return describe(self._examiner.vector_env())

    def close(self) -> None:
        self._examiner.close()

    def evaluate(self, final: bool) -> Evaluated:
        """Scores the newest policy on the validation episodes. The final evaluation films the best one instead."""
        config, remarks = self._config, list[str]()
        policy = decode_policy(data := self._shared.policy.read()[1], "the learner's policy")
        algorithm = METHODS[config.algo](self._shared.plan.design, config.agent, config.seed)
        algorithm.restore(weights.decode("learner", self._shared.snapshot.read()[1], "the learner's state")[0])
        env, count = self._examiner.vector_env(), config.eval.bias_episodes
        bias = measure_bias(algorithm, env, self._seed, count, self._beat) if count else {}
        step, sitting = policy.steps, self._examiner.examine(lambda env: Appraised(policy, algorithm), self._seed)
        result, best = {"step": step, **sitting.scores, **bias}, self._best_so_far(sitting.trial, remarks)
        if best is None or _rank(result) > _rank(best):
            # The file holds its own score, so the two cannot part however the run ends.
            arrays, notes = weights.decode("policy", data, "the learner's policy")
            notes.update(validation=result, trial=sitting.trial)
            write_bytes(self._paths.best, weights.encode("policy", arrays, notes))
            best = result
        if self._config.eval.stop_at_success and result["success_rate"] is None:
            remarks.append("WARNING: eval.stop_at_success will never be met: the environment reports no `is_success`.")
        about = {"caption": self._caption(step), "first_seed": str(self._seed), "step": step}
        for undone in self._paths.videos.glob(f"*-{step:09d}-episode-*.mp4"):  # a crash undid their evaluation
            undone.unlink()
        sitting.store(self._archive(step), {**about, **self._shared.plan.problem.notes()}, self._beat)
        try:
            if not final:
                sitting.film(config.eval.videos, self._paths.videos / self._archive(step).stem, self._caption(step))
            elif config.eval.final_videos:
                fresh = self._film_best(best["step"], sitting if best is result else None)
                for stale in set(self._paths.videos.glob("best-*.mp4")) - set(fresh):
                    stale.unlink()
        except Exception as error:  # a run is worth more than its videos
            remarks.append(f"WARNING: no video was made ({error}). `carla-rl doctor` checks the encoder.")
        if not final and time.monotonic() > self._reported + REPORT_SECONDS:
            remarks += refresh_report(self._paths, self._beat)
            self._reported = time.monotonic()
        return Evaluated(result, best, sitting.steps, final, remarks)

    def _archive(self, step: int) -> Path:
        return self._paths.episodes / f"step-{step:09d}.zip"

    def _caption(self, step: int) -> str:
        return f"{self._config.algo.upper()}, {step:,} steps"

    def _film_best(self, step: int, sitting: Sitting | None) -> list[Path]:
        """From its stored episodes if there are any, since a server would not repeat them."""
        count, stem = self._config.eval.final_videos, self._paths.videos / f"best-{step:09d}"
        if sitting is None and self._config.task and self._archive(step).exists():
            from carla_rl.evaluation import videos as video

            archive = Archive(self._archive(step))
            return video.record(
                archive.episodes(archive.worst_first()[:count]), count, stem, self._caption(step), self._beat
            )
        sitting = sitting or self._examiner.examine(lambda env: load_policy(self._paths.best), self._seed)
        return sitting.film(count, stem, self._caption(step))

    def _best_so_far(self, trial: str, remarks: list[str]) -> dict[str, Any] | None:
        """Its scores, if they can be compared with new ones. Otherwise it is set aside."""
        try:
            notes = weights.decode("policy", self._paths.best.read_bytes(), "")[1]
        except (OSError, CarlaRLError):
            return None
        if notes.get("trial") == trial:
            return notes["validation"]
        aside = self._paths.best.replace(self._paths.best.with_stem(f"best-at-{notes['steps']}"))
        remarks.append(f"The best policy so far was scored on other episodes or another simulator. It is now {aside}.")
        return None


def _rank(result: dict[str, Any]) -> tuple[float, float]:
    return result["success_rate"] or 0.0, result["return_mean"]
