"""Runs the workers of an evaluation, and keeps what they hand in."""

from __future__ import annotations

from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

from carla_rl.errors import SimulatorError
from carla_rl.evaluation.routes.dispatcher import MAX_WORLDS, Dispatcher
from carla_rl.evaluation.routes.journal import Journal
from carla_rl.evaluation.routes.plan import Planned
from carla_rl.evaluation.routes.process import CLOSING_SECONDS, WorkerLostError, WorkerProcess, receive, send
from carla_rl.evaluation.routes.progress import RouteProgress
from carla_rl.evaluation.routes.worker import Finished, FirstBatch, Job, NextDrive, Underway, work
from carla_rl.sim.carla.address import ServerAddress


class Workers:
    """`servers` has one for each worker, or None for the built-in simulator."""

    def __init__(
        self,
        job: Job,
        drives: Sequence[Planned],
        servers: Sequence[ServerAddress | None],
        journal: Journal,
        display: RouteProgress,
    ) -> None:
        self._job = job
        self._servers = servers
        self._journal = journal
        self._display = display
        self._dispatcher = Dispatcher(drives, len(servers), MAX_WORLDS if job.is_batched and not servers[0] else 1)
        self._taken: list[dict[int, Planned]] = [{} for _ in servers]  # by each worker, and not yet finished
        self._underway = [0.0 for _ in servers]  # m

    def run(self) -> None:
        """The `carla` client can abort its process, so this one drives on a server only if it must."""
        if list(self._servers) == [None] or not self._job.can_be_pickled:
            work(self._job, self._servers[0], lambda message: self._answer(0, message))
            return
        processes: list[WorkerProcess] = []
        try:
            processes.extend(WorkerProcess(work.__module__) for _ in self._servers)
            self._serve({process.connection: worker for worker, process in enumerate(processes)})
        finally:
            for process in processes:
                process.connection.close()
            for process in processes:
                process.end(CLOSING_SECONDS if self._servers[0] else 0.0)

    def _serve(self, workers: dict[Any, int]) -> None:
        """`workers` are by their connections. One with nothing left to do waits, since another may yet fail."""
        idle: list[Any] = []
        while len(idle) < len(workers):
            for connection in wait([each for each in workers if each not in idle]):
                worker = workers[connection]
                message = receive(connection)
                if isinstance(message, Exception):
                    del workers[connection]
                    self._give_up_on(worker, message, has_others=bool(workers))
                    idle = [each for each in idle if not self._give_batch(each, workers[each])]
                elif not isinstance(message, FirstBatch):
                    send(connection, self._answer(worker, message))
                elif not self._give_batch(connection, worker):
                    idle.append(connection)

    def _give_batch(self, connection: Any, worker: int) -> bool:
        batch = self._answer(worker, FirstBatch())
        if batch:
            send(connection, batch)
        return bool(batch)

    def _give_up_on(self, worker: int, error: Exception, has_others: bool) -> None:
        """The other servers take over from one that fails. Any other error ends the evaluation."""
        server = self._servers[worker]
        if not (server and has_others and isinstance(error, (SimulatorError, WorkerLostError))):
            raise error
        self._display.say(f"WARNING: going on without the server {server}: {error}")
        self._dispatcher.put_back(self._taken[worker].values())
        self._underway[worker] = 0.0

    def _answer(self, worker: int, message: Any) -> Any:
        taken = self._taken[worker]
        if isinstance(message, FirstBatch):
            self._underway[worker] = 0.0
            batch = self._dispatcher.first_batch(worker)
            taken.update((drive.number, drive) for drive in batch)
            return batch
        if isinstance(message, NextDrive):
            drive = self._dispatcher.next_drive(worker)
            if drive:
                taken[drive.number] = drive
            return drive
        if isinstance(message, Finished):
            self._journal.add(*message)
            metres = taken.pop(message.number).metres
            self._underway[worker] = max(self._underway[worker] - metres, 0.0)
            self._display.add(metres)
        elif isinstance(message, Underway):
            self._underway[worker] = message.metres
        else:  # it has just started
            return self._job, self._servers[worker]
        self._display.show(sum(self._underway))
        return None
