"""What the supervisor and its workers tell one another, and the channel that carries it."""

from __future__ import annotations

import dataclasses
import errno
import pickle
import select
import socket
from typing import Any

from carla_rl.errors import CarlaRLError, NodeError, RunError, SimulatorError
from carla_rl.runs.folder import MISSING_FILE_ERRORS, MissingFileError
from carla_rl.user_code import as_user_error

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
HEADER_BYTES = 4  # a message's length comes before it
READ_BYTES = 1 << 16

MetricValues = dict[str, list[float]]
"""Measurements since the last report, by name."""


@dataclasses.dataclass(frozen=True)
class Evaluate:
    """Asks for an evaluation of the newest policy. A final one ends with videos of the best policy."""

    final: bool
    reused: Evaluated | None = None  # stands in for a final evaluation, so that only those videos are made


@dataclasses.dataclass(frozen=True)
class Stop:
    """Asks a worker to clean up and exit."""


@dataclasses.dataclass(frozen=True)
class Spawned:
    """A new process asks for its job. From now on it is safe to suspend, because it ends with its parent even so."""


@dataclasses.dataclass(frozen=True)
class HeartbeatMessage:
    timeout: float  # the next message comes within this many seconds
    metrics: MetricValues


@dataclasses.dataclass(frozen=True)
class Ready:
    """A worker has started. One with an environment says what it drives on."""

    simulator: str = ""
    town: str = ""
    digest: str = ""
    warnings: tuple[str, ...] = ()  # of what the town lacks for the task


@dataclasses.dataclass(frozen=True)
class Evaluated:
    """The answer to Evaluate."""

    scores: dict[str, Any]  # the policy's `step`, and its scores
    best: dict[str, Any]  # the same for policies/best.safetensors
    steps: int  # that the evaluation took
    final: bool
    notices: list[str]  # for the user


@dataclasses.dataclass(frozen=True)
class Failed:
    """The error that a worker reported, or what the supervisor saw of its end."""

    kind: type[Exception]  # a SimulatorError, another CarlaRLError, or else a bug or a crash
    message: str

    @staticmethod
    def of(error: Exception) -> Failed:
        error = as_user_error(error)
        if isinstance(error, CarlaRLError):
            return Failed(type(error), str(error))
        if isinstance(error, OSError) and error.errno in MISSING_FILE_ERRORS:
            name = error.filename or "a file that the run uses"
            return Failed(MissingFileError, f"cannot find {name}. It may have been moved or deleted during the run.")
        if isinstance(error, OSError) and error.errno in DISK_ERRORS:
            place = f" ({error.filename})" if error.filename else ""
            remedy = "Make room on the disk, or fix the folder's permissions."
            return Failed(RunError, f"cannot write the run's files{place}: {error.strerror}. {remedy}")
        return Failed(Exception, f"{type(error).__name__}: {error}")

    @property
    def is_fatal(self) -> bool:
        """Whether it ends the run, because a restarted worker would meet the same error."""
        return self.kind not in (Exception, NodeError, SimulatorError)


class Channel:
    """Messages over a socket pair that only a parent and its child hold. Reading never blocks on half a message."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.closed = False
        self._buffer = bytearray()

    def send(self, message: object) -> None:
        """If the other end is gone, the message is dropped; `receive` notices that."""
        data = pickle.dumps(message)
        try:
            self.connection.sendall(len(data).to_bytes(HEADER_BYTES, "little") + data)
        except OSError:
            self.closed = True

    def receive(self, timeout: float = 0.0) -> list[Any]:
        """The whole messages that have arrived, waiting up to `timeout` for any."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        while poll.poll(timeout * 1000):
            try:
                data = self.connection.recv(READ_BYTES)
            except OSError:
                data = b""
            if not data:
                self.closed = True
                break
            self._buffer += data
            timeout = 0
        messages: list[Any] = []
        while True:
            end = HEADER_BYTES + int.from_bytes(self._buffer[:HEADER_BYTES], "little")
            if len(self._buffer) < end:
                return messages
            messages.append(pickle.loads(self._buffer[HEADER_BYTES:end]))
            del self._buffer[:end]
