"""Logs a run: run.json, the training and evaluation curves, log.txt, the terminal and experiment trackers."""

from __future__ import annotations

import collections
import datetime
import json
import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from carla_rl.evaluation.summary import describe_scores
from carla_rl.provenance import provenance
from carla_rl.runs.folder import RunFolder
from carla_rl.runs.metrics import MetricsWriter, read_rows
from carla_rl.sim.labels import SIMULATOR_LABELS
from carla_rl.training.display import Display
from carla_rl.training.loggers.process import Trackers
from carla_rl.training.rate_limiter import RateLimiter
from carla_rl.training.runtime.messages import Evaluated, MetricValues, Ready
from carla_rl.training.shared_state import SharedState

LOG_SECONDS = 2.0  # between points of the training curves


class RunLabels(NamedTuple):
    """The entries of run.json that say what the run is."""

    task: str
    algo: str
    device: str
    task_version: int | None = None
    name: str = ""


class _Counters(NamedTuple):
    seconds: float
    steps: int
    updates: int


class RunLogger:
    """Until `start` is called it only writes messages, so that a resume that is refused changes no record."""

    def __init__(
        self, labels: RunLabels, folder: RunFolder, shared: SharedState, rate_limiter: RateLimiter, display: Display
    ) -> None:
        self._labels = labels
        self._folder = folder
        self._shared = shared
        self._rate_limiter = rate_limiter
        self.display = display
        self._provenance = provenance()
        self.trackers = Trackers(folder, self.say)
        self.status = "running"
        self._last_evaluation = ""
        self._pending_metrics: MetricValues = collections.defaultdict(list)
        self._announced: set[Ready | str] = set()
        self._announced_path = folder.path
        self.processes: list[dict[str, Any]] = []
        self.record: dict[str, Any] = {  # the entries of run.json that outlast a resume
            "restarts": dict.fromkeys(("actor", "learner", "evaluator", "server"), 0),
            "recycles": 0,
            "parts": {},
            "simulator": None,
            "towns": {},
            "best": None,
            "starts": [],
            "datasets": [],
        }

    def start(self, checkpoint_record: Mapping[str, Any] | None) -> None:
        """Opens the curves. A resumed run passes the `record` that its checkpoint holds."""
        if checkpoint_record is not None:
            stored = {**checkpoint_record, **self._folder.read_record()}  # run.json is newer, if it has survived
            self.record = {key: stored.get(key, default) for key, default in self.record.items()}
            if "starts" not in stored and "versions" in stored:  # as 0.1.0 wrote it
                self.record["starts"] = [{"step": 0, "time": None, "commit": None, "versions": stored["versions"]}]
        self._mark_workers_stopped()
        self._curves = MetricsWriter(self._folder, self._shared.steps)
        self._last_logged = self._counters()
        evaluations = read_rows(self._folder.evals)
        if evaluations:
            self._last_evaluation = _without_time(evaluations[-1])

    def log_start(self) -> None:
        """Notes the code that trains from this step on."""
        time = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        self.record["starts"].append({"step": self._shared.steps, "time": time, **self._provenance})
        self.write_record("running")

    def log_datasets(self, datasets: list[dict[str, Any]]) -> None:
        """Notes the `path`, `steps` and `digest` of each. Says so if a resumed run had others."""
        digests = [[each["digest"] for each in entries] for entries in (self.record["datasets"], datasets)]
        if self.record["starts"] and digests[0] != digests[1]:
            self.say("WARNING: the data sets are not those that this run has learned from so far.")
        self.record["datasets"] = datasets

    @property
    def best(self) -> dict[str, Any] | None:
        """The validation scores of the best policy."""
        return self.record["best"]

    @property
    def made_by(self) -> dict[str, Any]:
        """The `commit` and `versions` of the latest start."""
        start = self.record["starts"][-1] if self.record["starts"] else self._provenance
        return {"commit": start["commit"], "versions": start["versions"]}

    def log(self, message: str) -> None:
        """To log.txt only."""
        self._folder.write_log(message)

    def say(self, message: str) -> None:
        """To log.txt and the terminal."""
        self.log(message)
        self.display.say(self._folder.with_real_paths(message))

    def follow_folder(self) -> None:
        """Says so if the run's folder has moved. Raises MissingFileError if it is gone."""
        self._folder.follow()
        if self._folder.path != self._announced_path:
            self.say(f"The run's folder has moved to {self._folder.path}. The run goes on there.")
            self._announced_path = self._folder.path

    def worker_entry(self, name: str) -> dict[str, Any]:
        """The live entry in run.json of an actor, the learner or the evaluator."""
        return self.record["parts"].setdefault(name, {"restarts": 0, "server_restarts": 0})

    def count_worker_restart(self, role: str, name: str) -> None:
        self.record["restarts"][role] += 1
        self.worker_entry(name)["restarts"] += 1

    def count_server_restart(self, worker_name: str) -> None:
        self.record["restarts"]["server"] += 1
        self.worker_entry(worker_name)["server_restarts"] += 1

    def count_recycle(self) -> None:
        self.record["recycles"] += 1

    def add_metrics(self, metrics: MetricValues) -> None:
        """They are averaged into the next point of the curves."""
        for name, values in metrics.items():
            self._pending_metrics[name] += values

    def log_ready(self, message: Ready) -> None:
        if not message.simulator or message in self._announced:
            return
        self._announced.add(message)
        self.record["simulator"] = message.simulator
        if message.town:
            self.record["towns"][message.town] = message.digest
            self.say(f"Driving in {message.town} on the {SIMULATOR_LABELS[message.simulator]}.")
        for warning in message.warnings:
            self.say(f"WARNING: {warning}")

    def log_evaluation(self, message: Evaluated) -> dict[str, Any] | None:
        """Returns the new row of evals.jsonl. There is none if the same policy has just had the same scores."""
        self.follow_folder()
        scores = message.scores
        self.record["best"] = message.best
        self.display.scores = scores
        row = {"step": scores["step"], "seconds": round(self._rate_limiter.seconds, 2), **scores}
        is_new = _without_time(row) != self._last_evaluation
        if is_new:
            self._last_evaluation = _without_time(row)
            self._curves.add_evaluation(row)
            mark = " (best so far)" if message.best == scores else ""
            self.say(f"Evaluation at {self._shared.step_name} {scores['step']:,}: {describe_scores(scores)}{mark}")
        for notice in message.notices:
            if notice not in self._announced:
                self._announced.add(notice)
                self.say(notice)
        return row if is_new else None

    def log_progress(self, force: bool = False) -> None:
        """Every few seconds, adds a point to the curves and refreshes run.json and the display."""
        last = self._last_logged
        if not force and self._rate_limiter.seconds - last.seconds < LOG_SECONDS:
            return
        self.follow_folder()
        now = self._counters()
        self._last_logged = now
        elapsed = now.seconds - last.seconds or math.inf
        row = {
            "step": now.steps,
            "updates": now.updates,
            "seconds": round(self._rate_limiter.seconds, 2),
            "steps_per_second": (now.steps - last.steps) / elapsed,
            "updates_per_second": max(now.updates - last.updates, 0) / elapsed,
            "replay_size": self._shared.replay.size,
        }
        if self._shared.is_offline:
            del row["steps_per_second"]
        for name, values in self._pending_metrics.items():
            if values:
                row[name] = statistics.fmean(values)
        self._pending_metrics.clear()
        if now.steps != last.steps or now.updates != last.updates:
            self._curves.add_training(row)
        self.trackers.poll()
        self.display.show(row, self._rate_limiter.progress)
        self.write_record("running")

    def write_record(self, status: str, message: str | None = None) -> None:
        """Writes run.json."""
        self.status = status
        running = status == "running"
        if not running:
            self._mark_workers_stopped()
        self._folder.write_record(
            {
                "status": status,
                "message": message,
                "name": self._labels.name,
                "task": self._labels.task,
                "task_version": self._labels.task_version,
                "algo": self._labels.algo,
                "steps": self._shared.steps,
                "updates": self._shared.updates,
                "seconds": round(self._rate_limiter.seconds, 2),
                "device": self._labels.device,
                **self.record,
                "processes": self.processes if running else [],
                **self.made_by,
            }
        )

    def _counters(self) -> _Counters:
        return _Counters(self._rate_limiter.seconds, self._shared.steps, self._shared.updates)

    def _mark_workers_stopped(self) -> None:
        for entry in self.record["parts"].values():
            entry["state"] = "stopped"


def _without_time(row: Mapping[str, Any]) -> str:
    """As text, in which NaN equals itself."""
    return json.dumps({name: value for name, value in row.items() if name != "seconds"})
