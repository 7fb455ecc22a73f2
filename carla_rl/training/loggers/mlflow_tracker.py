"""MLflow. The tracking store and the experiment come from the user's own settings of mlflow."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from carla_rl.files import home, lock
from carla_rl.training.loggers.tracker import Identity, Point, flatten

STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
MAX_VALUE_LENGTH = 500  # of a parameter, on every version of the server


class MlflowTracker:
    def open(self, name: str, stored: Identity) -> Identity:
        with _turn_on_a_local_store():
            self._client = mlflow.MlflowClient()
            if stored and self._exists(stored["id"]):
                run = mlflow.start_run(run_id=stored["id"])
            else:
                run = mlflow.start_run(run_name=name)
        self._id = run.info.run_id
        self._experiment_id = run.info.experiment_id
        return {"id": self._id}

    def location(self) -> str:
        store = re.sub(r"//[^/@]*@", "//", mlflow.get_tracking_uri())  # without a password
        return f"run {self._id} of experiment {self._experiment_id} in {store}"

    def log_config(self, config: Mapping[str, Any]) -> None:
        """A parameter cannot change, so one that a resume has changed becomes a tag."""
        stored = self._client.get_run(self._id).data
        params = []
        tags = []
        for key, value in flatten(config, ".").items():
            name = _valid(key)
            text = (value if isinstance(value, str) else json.dumps(value))[:MAX_VALUE_LENGTH]
            if name not in stored.params:
                params.append(Param(name, text))
            elif stored.params[name] != text or f"resumed.{name}" in stored.tags:
                tags.append(RunTag(f"resumed.{name}", text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)
        self._client.log_dict(self._id, dict(config), "config.json")

    def log_points(self, points: Sequence[Point], index: int) -> None:
        now = round(time.time() * 1000)
        metrics = [
            Metric(_valid(name), value, now, point.step) for point in points for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def log_video(self, path: Path, step: int, index: int) -> None:
        self._client.log_artifact(self._id, str(path), "videos")

    def finish(self, status: str, best: Mapping[str, float]) -> None:
        if best:
            self.log_points([Point(int(best["best/step"]), dict(best))], 0)
        mlflow.end_run(STATUSES[status])

    def _exists(self, run_id: str) -> bool:
        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise


def _turn_on_a_local_store() -> contextlib.AbstractContextManager[object]:
    """The first client to open one makes its tables and its experiment, and a sweep's runs start together."""
    if urlsplit(mlflow.get_tracking_uri()).scheme in ("", "file", "sqlite"):
        with contextlib.suppress(OSError):
            return lock(home() / "locks" / "mlflow", wait=True) or contextlib.nullcontext()
    return contextlib.nullcontext()


def _valid(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)
