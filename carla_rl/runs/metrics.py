"""The metrics of a run: metrics.jsonl, evals.jsonl and TensorBoard."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from carla_rl.files import write_bytes
from carla_rl.runs.folder import RunPaths


class MetricsWriter:
    """Appends rows of metrics, each with a `step`, to the .jsonl files and to TensorBoard."""

    def __init__(self, paths: RunPaths, step: int) -> None:
        """Starts at `step`. Later rows come from work that was lost in a crash, and are dropped."""
        self._paths = paths
        for path in (paths.metrics, paths.evals):
            lines = [json.dumps(row) + "\n" for row in read_rows(path) if row["step"] <= step]
            write_bytes(path, "".join(lines).encode())
        self._events = paths.tensorboard / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        self._write_event(file_version="brain.Event:2")
        # This makes TensorBoard discard the later points of earlier event files.
        self._write_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add_training(self, row: Mapping[str, Any]) -> None:
        self._add(self._paths.metrics, "train", row)

    def add_evaluation(self, row: Mapping[str, Any]) -> None:
        self._add(self._paths.evals, "eval", row)

    def _add(self, path: Path, group: str, row: Mapping[str, Any]) -> None:
        with path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        scalars = {name: value for name, value in row.items() if isinstance(value, (int, float)) and name != "step"}
        values = [Summary.Value(tag=f"{group}/{name}", simple_value=value) for name, value in scalars.items()]
        self._write_event(step=row["step"], summary=Summary(value=values))

    def _write_event(self, **fields: Any) -> None:
        self._events.parent.mkdir(exist_ok=True)  # it may have been deleted to make room
        with self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The complete rows of a .jsonl file; a crash may have truncated the last."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows
