"""Child processes, as the supervisor sees them."""

from __future__ import annotations

import dataclasses
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any

from carla_rl.training.runtime.messages import Channel, Failed, HeartbeatMessage, Ready, Stop
from carla_rl.training.runtime.worker import STARTING_SECONDS, Job

# Each process sets torch's threads itself. Left alone, every library would start a thread for each core in each one.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")


class Process:
    def __init__(self, job: Job) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(30)  # bounds sending to a frozen child
        with theirs, job.paths.log.open("ab") as log:
            arguments = [job.role, str(job.index), str(theirs.fileno())]
            self._child = subprocess.Popen(
                [sys.executable, "-m", "carla_rl.training.runtime.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **_ONE_THREAD},
                pass_fds=[theirs.fileno(), *job.shared.descriptors],
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops the others in order
            )
        self.pid = self._child.pid
        self.channel = Channel(ours)
        self.ready = False
        self.last_words: Failed | None = None
        self._patience = STARTING_SECONDS + job.shared.plan.config.faults.heartbeat_timeout
        self.heard = time.monotonic()
        self.channel.send(job)

    def receive(self) -> list[Any]:
        messages = self.channel.receive()
        for message in messages:
            self.heard = time.monotonic()
            if isinstance(message, HeartbeatMessage):
                self._patience = message.patience
            elif isinstance(message, Ready):
                self.ready = True
            elif isinstance(message, Failed):
                self.last_words = message
        return messages

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def fault(self) -> Failed | None:
        """What has gone wrong, if anything. Call `receive` first."""
        if self.last_words is not None:
            return self.last_words
        if self.channel.closed and not self.running:
            status = self._child.returncode
            how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}"
            return Failed(Exception, f"its process {how}")
        if time.monotonic() > self.heard + self._patience:
            return Failed(Exception, f"its process was silent for {self._patience:.0f} s")
        return None

    def kill(self) -> None:
        """Returns once it is gone, so that its successor is the only writer of what it wrote."""
        self._child.kill()
        self._child.wait()
        self.channel.connection.close()


class ProcessGroup:
    """The processes of one seat: a single one, or learners that cannot go on without one another."""

    def __init__(self, job: Job) -> None:
        count = job.shared.plan.config.learners if job.role == "learner" else 1
        self._folder = tempfile.TemporaryDirectory(prefix="carla_rl-") if count > 1 else None
        meeting = f"{self._folder.name}/meeting" if self._folder else ""
        jobs = [dataclasses.replace(job, index=job.index + i, rendezvous_file=meeting) for i in range(count)]
        self.members = {each.index: Process(each) for each in jobs}
        self.told_to_stop = False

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

    def fault(self) -> Failed | None:
        """The likeliest cause: when one learner is lost, the others fail too, but with last words."""
        faults = [(index, member, fault) for index, member in self.members.items() if (fault := member.fault())]
        if not faults:
            return None
        index, _, fault = min(faults, key=lambda each: (not each[2].ends_the_run, each[1].last_words is not None))
        named = len(self.members) > 1 and not fault.ends_the_run
        return Failed(fault.kind, f"learner {index}: {fault.message}") if named else fault

    def excuse_silence(self) -> None:
        """For when the whole machine or job was suspended."""
        for member in self.members.values():
            member.heard = time.monotonic()

    def ask_to_stop(self) -> None:
        if not self.told_to_stop:
            self.told_to_stop = True
            self.send(Stop())

    def kill(self) -> None:
        for member in self.members.values():
            member.kill()
        if self._folder is not None:
            self._folder.cleanup()


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
