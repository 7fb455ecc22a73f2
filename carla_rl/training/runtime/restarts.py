"""One place in a run, such as actor 2 on port 2006, kept filled through failures of its process and its server."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from carla_rl.errors import RunError, SimulatorError
from carla_rl.fleet import control
from carla_rl.sim.carla.address import Server
from carla_rl.training.logger import RunLogger
from carla_rl.training.runtime.messages import Evaluate, Evaluated, Failed
from carla_rl.training.runtime.process import ProcessGroup
from carla_rl.training.runtime.worker import Job

LONGEST_BACK_OFF = 30.0
WEIGH_SECONDS = 5.0  # how often a server's memory is measured

Result = TypeVar("Result")


def _in_background(work: Callable[[], Result]) -> Future[Result]:
    """In a thread that, unlike an executor's, cannot keep the process from exiting."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class WorkerSlot:
    def __init__(self, job: Job, server: Server | None, logger: RunLogger) -> None:
        self.job = job
        self.server = server
        self._logger = logger
        self._faults = job.shared.plan.config.faults
        self.name = f"actor {job.index}" if job.role == "actor" else f"the {job.role}"
        self.name += f" (server {server})" if server else ""
        if job.role == "actor" and job.shared.plan.config.ray:
            self.server = None  # it is on another node, where the actor's successor brings it back
        self.group: ProcessGroup | None = ProcessGroup(job)
        self.request: Evaluate | None = None  # not yet answered; a successor is asked again
        self._failures = 0
        self._evaluated_steps = 0
        self._progress_at_failure = self._steps_at_restart = self._progress()
        self._weighed = time.monotonic()
        self._weighing: Future[float] | None = None
        self._recovery: Future[None] | None = None
        self._leaving = threading.Event()
        self._address = server and str(server)
        self._server_lost = False

    def describe(self) -> dict[str, Any]:
        """For run.json."""
        if self.group is None:
            state = "waiting for its server" if self._server_lost else "being replaced"
        else:
            state = "starting" if not self.group.ready else "evaluating" if self.request else "running"
        return {"server": self._address, "state": state}

    @property
    def part(self) -> str:
        return f"actor {self.job.index}" if self.job.role == "actor" else self.job.role

    def ask(self, request: Evaluate) -> None:
        self.request = request
        if self.group is not None:
            self.group.send(request)

    def poll(self) -> list[Any]:
        """Returns the process's messages, and replaces whatever is broken. Raises if the run cannot go on."""
        if self.group is None:
            assert self._recovery is not None
            if self._recovery.done():
                self._recovery.result()
                self.group = ProcessGroup(self.job)
                if self.request:
                    self.ask(self.request)
            return []
        messages = self.group.receive()
        for message in messages:
            if isinstance(message, Evaluated):
                self.request = None
                self._failures = 0
                self._evaluated_steps += message.steps_driven
        if fault := self.group.fault():
            self._replace(self.group, fault)
        elif not self.group.told_to_stop and self.request is None and (reason := self._worn_out()):
            self._logger.say(f"Recycling the server {self.server}, which {reason}.")
            self.group.ask_to_stop()
        return messages

    def _progress(self) -> int:
        """Grows while the seat does its work."""
        shared = self.job.shared
        if self.job.role == "learner":
            return shared.snapshot.version
        return self._evaluated_steps + (shared.replay.shards[self.job.index].steps if self.job.role == "actor" else 0)

    def _worn_out(self) -> str | None:
        """Why the server should be restarted although it works. One that has done nothing yet is left alone."""
        faults = self._faults
        steps = self._progress() - self._steps_at_restart
        if self.server is None or not steps or not (faults.recycle_steps or faults.recycle_megabytes):
            return None
        if 0 < faults.recycle_steps <= steps and control.is_ours(self.server):
            return f"has taken {steps:,} steps"
        if self._weighing is None and faults.recycle_megabytes and time.monotonic() > self._weighed + WEIGH_SECONDS:
            self._weighing = _in_background(functools.partial(control.megabytes, self.server))  # Docker takes seconds
        elif self._weighing is not None and self._weighing.done():
            self._weighed, megabytes, self._weighing = time.monotonic(), self._weighing.result(), None
            if megabytes > faults.recycle_megabytes:
                return f"uses {megabytes:,.0f} MB"
        return None

    def _replace(self, group: ProcessGroup, fault: Failed) -> None:
        # The process goes first: a client that outlives its server's restart aborts.
        group.kill()
        self.group = self._weighing = None
        if fault.ends_the_run:
            raise fault.kind(fault.message)
        if group.told_to_stop:
            self._logger.count("recycles")
            self._recovery = _in_background(lambda: self._recover(0.0, restart=True))
            return

        # Progress clears the count, but not for an evaluation that fails every time, and idling is no failure.
        idle = group.ready and self.job.role == "evaluator"
        if (idle or self._progress() > self._progress_at_failure) and self.request is None:
            self._failures = 0
        self._failures, self._progress_at_failure = self._failures + 1, self._progress()
        lost = fault.kind is SimulatorError
        problem = f"{self.name[0].upper()}{self.name[1:]} {'lost its server' if lost else 'failed'}: {fault.message}"
        if self._failures > self._faults.retries:
            raise RunError(
                f"giving up after {self._failures} failure(s) in a row. {problem.rstrip('.')}. "
                f"See {self.job.paths.log} for the cause, or raise faults.retries."
            )
        self._server_lost = lost
        self._logger.count_restart("server" if lost else self.job.role, self.part)
        ours = lost and self.server is not None and control.is_ours(self.server)
        remedy = "Restarting the server" if ours else "Waiting for the server" if lost else "Replacing it"
        self._logger.say(f"{problem.rstrip('.')}. {remedy}.")
        pause = min(2.0 ** min(self._failures - 1, 10) - 1, LONGEST_BACK_OFF)
        self._recovery = _in_background(lambda: self._recover(pause, restart=lost))

    def _recover(self, pause: float, restart: bool) -> None:
        """Waits, then brings the server back if it was lost. The other seats are tended meanwhile."""
        if self._leaving.wait(pause) or self.server is None:
            return
        if not restart:
            if self.server.version(self.server.timeouts.tick) is not None:
                return
            self._server_lost = True
            self._logger.count_restart("server", self.part)
            self._logger.say(f"The server {self.server} does not answer either.")
        control.revive(self.server, self._faults.wait, self._faults.retries, self._leaving)
        self._steps_at_restart = self._progress()
        if not self._leaving.is_set():
            self._logger.say(f"The server {self.server} is back.")

    def leave(self) -> None:
        """Asks the process to stop, and replaces it no more."""
        self._leaving.set()
        if self.group is not None:
            self.group.ask_to_stop()

    @property
    def busy(self) -> bool:
        """Whether its process still runs, or a server's restart is still under way."""
        return self.group.running if self.group else self._recovery is not None and not self._recovery.done()
