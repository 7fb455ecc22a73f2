"""The restart logic: restarts a worker that crashes or hangs, and a server that is lost or due for recycling."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from carla_rl.errors import RunError, SimulatorError
from carla_rl.fleet import control
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.training.config.schema import FaultConfig
from carla_rl.training.logger import RunLogger
from carla_rl.training.runtime.forking.client import ForkServer
from carla_rl.training.runtime.messages import Evaluate, Evaluated, Failed
from carla_rl.training.runtime.process import ProcessGroup
from carla_rl.training.runtime.suspension import RunClock
from carla_rl.training.runtime.worker_args import WorkerArgs

MAX_BACKOFF_SECONDS = 30.0
MAX_BACKOFF_DOUBLINGS = 10
MEMORY_CHECK_SECONDS = 5.0  # how often a server's memory is measured

Result = TypeVar("Result")


class RestartingWorker:
    """Keeps one worker running, such as actor 2 on port 2006, through failures of its process and its server."""

    def __init__(
        self,
        job: WorkerArgs,
        server: ServerAddress | None,
        faults: FaultConfig,
        logger: RunLogger,
        clock: RunClock,
        fork_server: ForkServer,
    ) -> None:
        self.job = job
        self.name = f"actor {job.index}" if job.role == "actor" else job.role  # its key in run.json
        self._faults = faults
        self._logger = logger
        self._clock = clock
        self._fork_server = fork_server
        self._address = str(server) if server else None
        # A Ray actor's server is on another node, where the actor's replacement brings it back.
        self.server = None if job.ray else server
        self.group: ProcessGroup | None = ProcessGroup(job, clock, fork_server)  # None while it is being restarted
        self.pending_request: Evaluate | None = None  # a replacement is asked again
        self._consecutive_failures = 0
        self._evaluated_steps = 0
        self._work_at_failure = self._work_done()
        self._work_at_server_restart = self._work_at_failure
        self._memory_checked_at = time.monotonic()
        self._memory_check: Future[float] | None = None
        self._recovery: Future[None] | None = None
        self._stopping = threading.Event()
        self._server_lost = False
        self._threads: list[threading.Thread] = []

    @property
    def busy(self) -> bool:
        """Whether its process still runs, or a server's restart is still under way."""
        if self.group is not None:
            return self.group.running
        return self._recovery is not None and not self._recovery.done()

    def status(self) -> dict[str, Any]:
        """For run.json."""
        if self.group is None:
            state = "waiting for its server" if self._server_lost else "being replaced"
        elif not self.group.ready:
            state = "starting"
        else:
            state = "evaluating" if self.pending_request else "running"
        return {"server": self._address, "state": state}

    def request_evaluation(self, request: Evaluate) -> None:
        self.pending_request = request
        if self.group is not None:
            self.group.send(request)

    def request_stop(self) -> None:
        """Asks the process to stop, and restarts it no more."""
        self._stopping.set()
        if self.group is not None:
            self.group.request_stop()

    def join_threads(self, timeout: float) -> None:
        """Call after `request_stop`."""
        for thread in self._threads:
            thread.join(timeout)

    def poll(self) -> list[Any]:
        """Returns the process's messages, and restarts whatever is broken. Raises if the run cannot go on."""
        if self.group is None:
            self._start_if_recovered()
            return []
        messages = self.group.receive()
        for message in messages:
            if isinstance(message, Evaluated):
                self.pending_request = None
                self._consecutive_failures = 0
                self._evaluated_steps += message.steps
        failure = self.group.failure()
        if failure is not None:
            self._restart(self.group, failure)
        elif not self.group.stop_requested and self.pending_request is None:
            reason = self._reason_to_recycle()
            if reason is not None:
                self._logger.say(f"Recycling the server {self.server}, which {reason}.")
                self.group.request_stop()
        return messages

    def _in_background(self, work: Callable[[], Result]) -> Future[Result]:
        """Runs it in a thread that, unlike an executor's, cannot keep the process from exiting."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return future

    def _start_if_recovered(self) -> None:
        assert self._recovery is not None
        if self._recovery.done():
            self._recovery.result()  # raises if the server did not come back
            self.group = ProcessGroup(self.job, self._clock, self._fork_server)
            if self.pending_request is not None:
                self.group.send(self.pending_request)

    def _work_done(self) -> int:
        """A count that grows while the worker makes progress: snapshots for a learner, otherwise steps."""
        shared = self.job.shared
        if self.job.role == "learner":
            return shared.snapshot.version
        if self.job.role == "actor":
            return self._evaluated_steps + shared.replay.shards[self.job.index].steps
        return self._evaluated_steps

    def _reason_to_recycle(self) -> str | None:
        """Why the server should be restarted although it works. One that has done nothing yet is left alone."""
        faults = self._faults
        steps = self._work_done() - self._work_at_server_restart
        if self.server is None or not steps:
            return None
        if 0 < faults.recycle_steps <= steps and control.is_managed(self.server):
            return f"has taken {steps:,} steps"
        if not faults.recycle_megabytes:
            return None
        if self._memory_check is None:
            if time.monotonic() > self._memory_checked_at + MEMORY_CHECK_SECONDS:
                # In the background, because Docker takes seconds to answer.
                self._memory_check = self._in_background(functools.partial(control.memory_megabytes, self.server))
        elif self._memory_check.done():
            megabytes = self._memory_check.result()
            self._memory_check = None
            self._memory_checked_at = time.monotonic()
            if megabytes > faults.recycle_megabytes:
                return f"uses {megabytes:,.0f} MB"
        return None

    def _restart(self, group: ProcessGroup, failure: Failed) -> None:
        """Kills the process and starts the recovery, after which `poll` starts a new process."""
        # The process goes first: a client that outlives its server's restart aborts.
        group.kill()
        self.group = None
        self._memory_check = None
        if failure.is_fatal:
            raise failure.kind(failure.message)
        if group.stop_requested:
            self._logger.count_recycle()
            self._recovery = self._in_background(lambda: self._recover(0.0, restart_server=True))
            return

        self._count_failure(was_ready=group.ready)
        server_lost = failure.kind is SimulatorError
        problem = self._describe_failure(failure, server_lost)
        if self._consecutive_failures > self._faults.retries:
            raise RunError(
                f"giving up after {self._consecutive_failures} failure(s) in a row. {problem} "
                f"See {self.job.paths.log} for the cause, or raise faults.retries."
            )
        self._server_lost = server_lost
        if server_lost:
            self._logger.count_server_restart(self.name)
            is_managed = self.server is not None and control.is_managed(self.server)
            remedy = "Restarting the server." if is_managed else "Waiting for the server."
        else:
            self._logger.count_worker_restart(self.job.role, self.name)
            remedy = "Replacing it."
        self._logger.say(f"{problem} {remedy}")
        doublings = min(self._consecutive_failures - 1, MAX_BACKOFF_DOUBLINGS)
        backoff = min(2.0**doublings - 1, MAX_BACKOFF_SECONDS)
        self._recovery = self._in_background(lambda: self._recover(backoff, restart_server=server_lost))

    def _count_failure(self, was_ready: bool) -> None:
        """Progress clears the count, but not for an evaluation that fails every time. Idling counts as progress."""
        was_idle_evaluator = was_ready and self.job.role == "evaluator"
        made_progress = self._work_done() > self._work_at_failure
        if self.pending_request is None and (made_progress or was_idle_evaluator):
            self._consecutive_failures = 0
        self._consecutive_failures += 1
        self._work_at_failure = self._work_done()

    def _describe_failure(self, failure: Failed, server_lost: bool) -> str:
        worker = f"Actor {self.job.index}" if self.job.role == "actor" else f"The {self.job.role}"
        if self._address:
            worker += f" (server {self._address})"
        event = "lost its server" if server_lost else "failed"
        return f"{worker} {event}: {failure.message.rstrip('.')}."

    def _recover(self, backoff: float, restart_server: bool) -> None:
        """Waits, then brings the server back if it was lost. The other workers are polled meanwhile."""
        stopping = self._stopping.wait(backoff)
        if stopping or self.server is None:
            return
        if not restart_server:
            if self._answers(self.server):
                return
            self._server_lost = True
            self._logger.count_server_restart(self.name)
            self._logger.say(f"The server {self.server} does not answer either.")
        self._restart_or_wait(self.server)
        self._work_at_server_restart = self._work_done()
        if not self._stopping.is_set():
            self._logger.say(f"The server {self.server} is back.")

    def _answers(self, server: ServerAddress) -> bool:
        """Asks again if a suspension may have used up the time-out."""
        while True:
            suspensions = self._clock.count_suspensions()
            if server.version(server.timeouts.tick) is not None:
                return True
            if self._clock.count_suspensions() == suspensions:
                return False

    def _restart_or_wait(self, server: ServerAddress) -> None:
        """Goes on for as much of faults.wait as was spent suspended."""
        deadline = self._clock.now() + self._faults.wait
        timeout = self._faults.wait
        while True:
            suspensions = self._clock.count_suspensions()
            try:
                control.restart_or_wait(server, timeout, self._faults.retries, self._stopping)
                return
            except RunError:
                timeout = math.ceil(deadline - self._clock.now())
                if timeout <= 0 or self._clock.suspensions == suspensions:
                    raise
