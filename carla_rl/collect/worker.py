"""A worker records the batches that it is given, and compresses them. It also runs as a process of its own."""

from __future__ import annotations

import contextlib
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from carla_rl.cli import limit_garbage_collection
from carla_rl.collect.driving import TaskRecorder
from carla_rl.collect.external import ExternalRecorder
from carla_rl.collect.plan import Job
from carla_rl.env.tasks.drive.sources import SkippedScenarioWarning
from carla_rl.errors import CarlaRLError, RunError
from carla_rl.runs.datasets.chunks import Chunk, encode_chunk
from carla_rl.sim.carla.address import ServerAddress

REPORT_SECONDS = 0.5  # between reports of progress, at which a worker also learns that its parent is gone


class Underway(NamedTuple):
    steps: int  # of the batch, so far


class Finished(NamedTuple):
    chunk: Chunk
    towns: dict[str, str]  # the digest of each, by name
    has_costs: bool
    warnings: list[str]


class Worker:
    def __init__(self, job: Job, server: ServerAddress | None, report: Callable[[Underway], None]) -> None:
        self._job = job
        self._server = server
        self._report = report
        self._reported_at = time.monotonic()
        self._recorder: TaskRecorder | ExternalRecorder | None = None
        self._town = 0  # of the recorder
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # more would round differently, and spin on the other workers' cores

    def record(self, batch: int) -> Finished:
        """The task's towns take turns."""
        town = batch % self._job.recorded.num_towns
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SkippedScenarioWarning)
            if self._recorder is None or town != self._town:
                self.close()
                is_task = self._job.simulated is not None
                self._recorder = TaskRecorder(self._job, town, self._server) if is_task else ExternalRecorder(self._job)
                self._town = town
            recorder = self._recorder
            recordings = recorder.record(batch, self._on_step)
        messages = [*recorder.warnings, *(str(warning.message) for warning in caught)]
        return Finished(encode_chunk(recordings), recorder.towns, recorder.has_costs, messages)

    def close(self) -> None:
        recorder = self._recorder
        self._recorder = None  # first, since closing may fail
        if recorder is not None:
            recorder.close()

    def _on_step(self, steps: int) -> None:
        if time.monotonic() > self._reported_at + REPORT_SECONDS:
            self._report(Underway(steps))
            self._reported_at = time.monotonic()


def main(descriptor: int) -> None:
    """It says None when it has started, and gets the Job and its server. Then it is sent one batch after another."""
    limit_garbage_collection()
    connection = Connection(descriptor)

    def send(message: Any) -> None:
        try:
            connection.send(message)
        except ConnectionError:
            sys.exit()  # its parent is gone

    def receive() -> Any:
        try:
            return connection.recv()
        except (EOFError, ConnectionError):
            sys.exit()

    try:
        send(None)
        job, server, batch = receive()
        with contextlib.closing(Worker(job, server, send)) as worker:
            while True:
                send(worker.record(batch))
                batch = receive()
    except (CarlaRLError, OSError) as error:
        send(error)
    except Exception:
        send(RunError(f"a worker failed:\n{traceback.format_exc()}"))
