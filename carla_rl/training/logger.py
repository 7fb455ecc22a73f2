"""Keeps the books of a run: run.json, curves and the log. The same for serial and supervised runs."""

from __future__ import annotations

import collections
import contextlib
import importlib.metadata
import platform
import statistics
import time
from typing import Any

from carla_rl import __version__
from carla_rl.evaluation.summary import describe_scores
from carla_rl.runs.folder import RunFolder, RunPaths
from carla_rl.runs.metrics import MetricsWriter
from carla_rl.sim.labels import SIMULATORS
from carla_rl.training.checkpointing import Checkpointer
from carla_rl.training.display import Display
from carla_rl.training.runtime.messages import Evaluated, HeartbeatMessage, MetricValues, Ready
from carla_rl.training.shared_state import SharedState

REPORT_SECONDS = 2.0


class RunLogger:
    def __init__(self, folder: RunFolder, shared: SharedState, display: Display) -> None:
        """Fills `shared` from the folder's newest checkpoint, if it has one."""
        self.shared = shared
        self.paths = RunPaths(folder.path)
        self._folder = folder
        self._display = display
        self._config = shared.plan.config
        self.processes: list[dict[str, Any]] = []
        self.evaluated_at_end = False
        self._record: dict[str, Any] = {
            "restarts": dict.fromkeys(("actor", "learner", "evaluator", "server"), 0),
            "recycles": 0,
            "parts": {},
            "simulator": None,
            "towns": {},
            "best": None,
        }
        self._pending: MetricValues = collections.defaultdict(list)
        self._announced: set[Ready | str] = set()
        self.checkpointer = Checkpointer(folder, shared, self.say)
        self._versions = package_versions()
        self._evaluated_at = self.checkpointer.resumed.get("evaluated_at", 0)
        self._steps_at_start = shared.replay.steps
        if self.checkpointer.resumed:
            recorded = {
                **self.checkpointer.resumed["record"],
                **folder.read_record(),
            }  # run.json is newer, if it has survived
            self._record = {key: recorded.get(key, value) for key, value in self._record.items()}
        for part in self._record["parts"].values():
            part["state"] = "stopped"
        self._metrics = MetricsWriter(folder, shared.replay.steps)
        self._reported = (time.monotonic(), shared.replay.steps, shared.updates)
        self.write_record("running")

    @property
    def has_advanced(self) -> bool:
        return self.shared.replay.steps > self._steps_at_start

    @property
    def best(self) -> dict[str, Any] | None:
        return self._record["best"]

    def log(self, message: str) -> None:
        self._folder.write_log(message)

    def say(self, message: str) -> None:
        self.log(message)
        self._display.say(message)

    def count(self, key: str) -> None:
        self._record[key] += 1

    def part(self, name: str) -> dict[str, Any]:
        """The live entry in run.json of an actor, the learner or the evaluator."""
        return self._record["parts"].setdefault(name, {"restarts": 0, "server_restarts": 0})

    def count_restart(self, kind: str, part: str) -> None:
        self._record["restarts"][kind] += 1
        self.part(part)["server_restarts" if kind == "server" else "restarts"] += 1

    def add_metrics(self, metrics: MetricValues) -> None:
        for name, values in metrics.items():
            self._pending[name] += values

    def note(self, message: object) -> None:
        """Takes in a worker's message."""
        if isinstance(message, HeartbeatMessage):
            self.add_metrics(message.metrics)
        elif isinstance(message, Ready) and message.simulator and message not in self._announced:
            self._announced.add(message)
            self._record["simulator"] = message.simulator
            if message.town:
                self._record["towns"][message.town] = message.digest
                self.say(f"Driving in {message.town} on the {SIMULATORS[message.simulator]}.")
        elif isinstance(message, Evaluated):
            result = message.result
            self._record["best"] = message.best
            self.evaluated_at_end = message.final
            if result != self._display.scores:  # a late scheduled evaluation can meet the final policy
                self._display.scores = result
                self._metrics.add_evaluation(
                    {"step": result["step"], "seconds": round(self.shared.seconds, 2), **result}
                )
                mark = " (best so far)" if message.best == result else ""
                self.say(f"Evaluation at step {result['step']:,}: {describe_scores(result)}{mark}")
            for remark in message.remarks:
                if remark not in self._announced:
                    self._announced.add(remark)
                    self.say(remark)

    @property
    def target_reached(self) -> bool:
        wanted = {"return_mean": self._config.eval.stop_at_return, "success_rate": self._config.eval.stop_at_success}
        scores = [((self.best or {}).get(key), least) for key, least in wanted.items() if least is not None]
        return bool(scores) and all(score is not None and score >= least for score, least in scores)

    @property
    def finished(self) -> bool:
        return self.shared.finished or self.target_reached

    @property
    def evaluation_is_due(self) -> bool:
        """Those that fall due while the evaluator is busy become one."""
        every = self._config.eval.every or 1
        steps = self.shared.replay.steps
        ending = steps >= (self._config.steps or steps + 1)  # the final evaluation follows
        return steps // every > self._evaluated_at // every and self.shared.updates > 0 and not ending

    def mark_evaluation(self) -> None:
        self._evaluated_at = self.shared.replay.steps

    def report(self, now: bool = False) -> None:
        """Every few seconds, adds a point to the curves and refreshes run.json and the display."""
        self.checkpointer.keep_numbered_policy()
        shared = self.shared
        (then, steps_then, updates_then) = self._reported
        passed = time.monotonic() - then
        if passed < REPORT_SECONDS and not now:
            return
        steps = shared.replay.steps
        updates = shared.updates
        self._reported = (then + passed, steps, updates)
        row = {
            "step": steps,
            "updates": updates,
            "seconds": round(shared.seconds, 2),
            "steps_per_second": (steps - steps_then) / passed,
            "updates_per_second": max(updates - updates_then, 0) / passed,
            "replay_size": shared.replay.size,
            **{name: statistics.fmean(values) for name, values in self._pending.items() if values},
        }
        self._pending.clear()
        if (steps, updates) != (steps_then, updates_then):
            self._metrics.add_training(row)
        self._display.show(row, shared.progress)
        self.write_record("running")

    def write_record(self, status: str, message: str | None = None) -> None:
        shared = self.shared
        config = self._config
        for part in self._record["parts"].values() if status != "running" else ():
            part["state"] = "stopped"
        self._folder.write_record(
            {
                "status": status,
                "message": message,
                "task": shared.plan.env_spec.name,
                "algo": config.algo,
                "steps": shared.replay.steps,
                "updates": shared.updates,
                "seconds": round(shared.seconds, 2),
                "device": ",".join(shared.plan.devices),
                **self._record,
                "processes": self.processes if status == "running" else [],
                "versions": self._versions,
            }
        )

    def save(self) -> bool:
        return self.checkpointer.save({"evaluated_at": self._evaluated_at, "record": self._record})


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "carla_rl": __version__}
    for name in ("torch", "gymnasium", "numpy", "numba", "carla"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
