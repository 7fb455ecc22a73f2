"""Runs the workers until the data set has its steps."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

from carla_rl.collect.batches import Batches
from carla_rl.collect.plan import Job
from carla_rl.collect.progress import CollectionProgress
from carla_rl.collect.worker import Finished, Underway, Worker
from carla_rl.errors import SimulatorError
from carla_rl.evaluation.routes.process import CLOSING_SECONDS, WorkerLostError, WorkerProcess, receive, send
from carla_rl.sim.carla.address import ServerAddress


def record_in_process(job: Job, batches: Batches) -> None:
    def report(underway: Underway) -> None:
        assert batch is not None
        batches.report(batch, underway.steps)

    with contextlib.closing(Worker(job, None, report)) as worker:
        while (batch := batches.take()) is not None:
            batches.finish(batch, worker.record(batch))


class Workers:
    """A process for each of `servers`, in which None is the built-in simulator or another environment."""

    def __init__(
        self, job: Job, servers: Sequence[ServerAddress | None], batches: Batches, display: CollectionProgress
    ) -> None:
        self._job = job
        self._all_servers = servers
        self._batches = batches
        self._display = display
        # By connection:
        self._servers: dict[Any, ServerAddress | None] = {}  # of the workers that have not failed
        self._current: dict[Any, int] = {}  # the batch that each is recording
        self._idle: list[Any] = []
        self._has_job: set[Any] = set()

    def run(self) -> None:
        processes = []
        try:
            for server in self._all_servers:
                processes.append(WorkerProcess(Worker.__module__))
                self._servers[processes[-1].connection] = server
            while not self._batches.is_done:
                self._give_batches()
                for connection in wait(list(self._servers)):
                    self._handle(connection, receive(connection))
        finally:
            for process in processes:
                process.connection.close()
            for process in processes:
                process.end(CLOSING_SECONDS if self._all_servers[0] else 0.0)

    def _give_batches(self) -> None:
        while self._idle and (batch := self._batches.take()) is not None:
            connection = self._idle.pop()
            self._current[connection] = batch
            send(connection, batch if connection in self._has_job else (self._job, self._servers[connection], batch))
            self._has_job.add(connection)

    def _handle(self, connection: Any, message: Any) -> None:
        if isinstance(message, Underway):
            self._batches.report(self._current[connection], message.steps)
        elif isinstance(message, Exception):
            self._give_up_on(connection, message)
        else:
            if isinstance(message, Finished):
                self._batches.finish(self._current.pop(connection), message)
            self._idle.append(connection)

    def _give_up_on(self, connection: Any, error: Exception) -> None:
        """The others take over from a worker that has crashed or lost its server. Any other error ends the work."""
        server = self._servers.pop(connection)
        if not (self._servers and isinstance(error, (SimulatorError, WorkerLostError))):
            raise error
        self._display.warn(f"going on without {f'the server {server}' if server else 'one worker'}: {error}")
        if connection in self._current:
            self._batches.put_back(self._current.pop(connection))
        if connection in self._idle:
            self._idle.remove(connection)
