"""Worker processes, as the supervisor sees them."""

from __future__ import annotations

import dataclasses
import signal
import socket
import subprocess
import sys
import tempfile
from typing import Any

from carla_rl.training.runtime.forking.client import ForkServer, child_environment
from carla_rl.training.runtime.messages import Channel, Failed, HeartbeatMessage, Ready, Spawned, Stop
from carla_rl.training.runtime.suspension import RunClock
from carla_rl.training.runtime.worker_args import STARTUP_SECONDS, WorkerArgs

SEND_TIMEOUT_SECONDS = 30  # bounds sending to a frozen child


class WorkerProcess:
    """Starts one worker, and tells from its heartbeats and its exit whether it has failed."""

    def __init__(self, job: WorkerArgs, clock: RunClock, fork_server: ForkServer) -> None:
        self._job = job
        self._clock = clock
        parent_end, child_end = socket.socketpair()
        parent_end.settimeout(SEND_TIMEOUT_SECONDS)
        with child_end, job.paths.log.open("ab") as log:
            arguments = [job.role, str(job.index), str(child_end.fileno())]
            descriptors = [child_end.fileno(), job.paths.descriptor, *job.shared.descriptors]
            self._child = fork_server.fork(arguments, log.fileno(), descriptors) or subprocess.Popen(
                [sys.executable, "-m", "carla_rl.training.runtime.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=child_environment(),
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C and Ctrl-Z reach only the supervisor, which passes them on
            )
        self.pid = self._child.pid
        self.channel = Channel(parent_end)
        self.ready = False
        self.reported_failure: Failed | None = None
        self._timeout = STARTUP_SECONDS + job.heartbeat.timeout
        self._last_message_at = clock.now()
        self._has_job = False

    def receive(self) -> list[Any]:
        messages = self.channel.receive()
        for message in messages:
            self._last_message_at = self._clock.now()
            if isinstance(message, Spawned):
                self._has_job = True
                self.channel.send(self._job)
            elif isinstance(message, HeartbeatMessage):
                self._timeout = message.timeout
            elif isinstance(message, Ready):
                self.ready = True
            elif isinstance(message, Failed):
                self.reported_failure = message
        return messages

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def failure(self) -> Failed | None:
        """What has gone wrong, if anything. Call `receive` first."""
        if self.reported_failure is not None:
            return self.reported_failure
        if self.channel.closed and not self.running:
            status = self._child.returncode or 0
            how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}"
            return Failed(Exception, f"its process {how}")
        if self._clock.now() > self._last_message_at + self._timeout:
            return Failed(Exception, f"its process was silent for {self._timeout:.0f} s")
        return None

    def send_signal(self, number: int) -> None:
        """One that has no job yet is left out of a suspension: it waits for the supervisor anyway."""
        if self._has_job or number != signal.SIGSTOP:
            self._child.send_signal(number)

    def kill(self) -> None:
        """Returns once it is gone, so that its replacement is the only writer of what it wrote."""
        self._child.kill()
        self._child.wait()
        self.channel.connection.close()


class ProcessGroup:
    """The processes of one worker: a single one, or learners that cannot go on without one another."""

    def __init__(self, job: WorkerArgs, clock: RunClock, fork_server: ForkServer) -> None:
        count = len(job.learner.devices) if job.learner else 1
        self._rendezvous_folder = None
        if count > 1:
            self._rendezvous_folder = tempfile.TemporaryDirectory(prefix="carla_rl-")
            job = dataclasses.replace(job, rendezvous_file=f"{self._rendezvous_folder.name}/rendezvous")
        jobs = [dataclasses.replace(job, index=job.index + rank) for rank in range(count)]
        self.members = {each.index: WorkerProcess(each, clock, fork_server) for each in jobs}
        self.stop_requested = False

    @property
    def ready(self) -> bool:
        return all(member.ready for member in self.members.values())

    @property
    def running(self) -> bool:
        return any(member.running for member in self.members.values())

    def send(self, message: object) -> None:
        for member in self.members.values():
            member.channel.send(message)

    def receive(self) -> list[Any]:
        return [message for member in self.members.values() for message in member.receive()]

    def failure(self) -> Failed | None:
        """The likeliest cause among the members' failures."""
        failures = {}
        for index, member in self.members.items():
            failure = member.failure()
            if failure is not None:
                failures[index] = failure
        if not failures:
            return None
        fatal = [index for index, failure in failures.items() if failure.is_fatal]
        # When one learner is lost the others fail too, but they live to report it.
        index = min(fatal or failures, key=lambda index: self.members[index].reported_failure is not None)
        cause = failures[index]
        if len(self.members) == 1 or cause.is_fatal:
            return cause
        return Failed(cause.kind, f"learner {index}: {cause.message}")

    def send_signal(self, number: int) -> None:
        for member in self.members.values():
            member.send_signal(number)

    def request_stop(self) -> None:
        if not self.stop_requested:
            self.stop_requested = True
            self.send(Stop())

    def kill(self) -> None:
        for member in self.members.values():
            member.kill()
        if self._rendezvous_folder is not None:
            self._rendezvous_folder.cleanup()


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
