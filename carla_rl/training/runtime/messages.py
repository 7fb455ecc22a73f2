"""What the supervisor and its workers tell one another, and the channel that carries it."""

from __future__ import annotations

import dataclasses
import errno
import pickle
import select
import socket
from typing import Any

from carla_rl.errors import CarlaRLError, NodeError, RunError, SimulatorError

DISK_ERRORS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EROFS,
    errno.EACCES,
    errno.EIO,
    errno.ENOENT,
    errno.ESTALE,
)

MetricValues = dict[str, list[float]]
"""Measurements since the last report, by name."""


@dataclasses.dataclass(frozen=True)
class Evaluate:
    final: bool


@dataclasses.dataclass(frozen=True)
class Stop:
    pass


@dataclasses.dataclass(frozen=True)
class HeartbeatMessage:
    patience: float  # the next message comes within this many seconds
    metrics: MetricValues


@dataclasses.dataclass(frozen=True)
class Ready:
    """A worker has started. One with an environment says what it drives on."""

    simulator: str = ""
    town: str = ""
    digest: str = ""


@dataclasses.dataclass(frozen=True)
class Evaluated:
    result: dict[str, Any]  # the policy's `step`, and its scores
    best: dict[str, Any]  # the same for policies/best.safetensors
    steps_driven: int
    final: bool
    remarks: list[str]  # for the user


@dataclasses.dataclass(frozen=True)
class Failed:
    """A worker's last words, or what the supervisor saw of its end."""

    kind: type[Exception]  # a SimulatorError, another CarlaRLError, or else a bug or a crash
    message: str

    @staticmethod
    def of(error: Exception) -> Failed:
        if isinstance(error, CarlaRLError):
            return Failed(type(error), str(error))
        if isinstance(error, OSError) and error.errno in DISK_ERRORS:
            place = f" ({error.filename})" if error.filename else ""
            remedy = "Make room on the disk, or mend the folder's permissions."
            return Failed(RunError, f"cannot write the run's files{place}: {error.strerror}. {remedy}")
        return Failed(Exception, f"{type(error).__name__}: {error}")

    @property
    def ends_the_run(self) -> bool:
        """A replacement would meet the same trouble."""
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
            self.connection.sendall(len(data).to_bytes(4, "little") + data)
        except OSError:
            self.closed = True

    def receive(self, timeout: float = 0.0) -> list[Any]:
        """The whole messages that have arrived, waiting up to `timeout` for any."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        while poll.poll(timeout * 1000):
            try:
                data = self.connection.recv(1 << 16)
            except OSError:
                data = b""
            if not data:
                self.closed = True
                break
            self._buffer += data
            timeout = 0
        messages = []
        while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:4], "little")):
            messages.append(pickle.loads(self._buffer[4:end]))
            del self._buffer[:end]
        return messages
