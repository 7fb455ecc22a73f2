"""A server's address and time-outs, and the lock that reserves it for one run. Needs no `carla` client."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import socket
import time
from collections.abc import Iterator, Sequence
from typing import IO

from carla_rl.errors import START_SERVERS, CarlaRLError, SimulatorError
from carla_rl.files import home, lock
from carla_rl.settings import Settings, setting
from carla_rl.sim.carla.probe import probe

PORTS_PER_SERVER = 3  # a server takes its own port and the next two
LITE_SUFFIX = "-lite"  # the suffix of a lite server's version
RETRY_SECONDS = 0.2  # between probes of a server that is starting


class ServerInUseError(CarlaRLError):
    """Another of our programs on this machine holds the server."""


class Timeouts(Settings):
    """How long to wait for a server."""

    start: float = setting(20.0, "How long to wait for a server's first answer, s", gt=0)
    load: float = setting(120.0, "How long loading a town may take, s", gt=0)
    tick: float = setting(10.0, "How long a tick, or any other call, may take, s", gt=0)


@dataclasses.dataclass(frozen=True)
class ServerAddress:
    """The address of a CARLA or lite server. It holds no connection."""

    host: str
    port: int
    timeouts: Timeouts = Timeouts()  # noqa: RUF009 (frozen)
    claimed: bool = False  # whether this process, or the one that started it, holds the lock of `claim`

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @staticmethod
    def parse(text: str, timeouts: Timeouts | None = None) -> ServerAddress:
        """Reads HOST:PORT, or PORT alone for this machine."""
        host, _, port = text.strip().rpartition(":")
        valid_port = port.isdecimal() and 1 <= int(port) <= 65536 - PORTS_PER_SERVER
        valid_host = set(host).isdisjoint("/:, ")
        if not valid_port or not valid_host:
            raise CarlaRLError(f"'{text}' is not a server. Write HOST:PORT, such as localhost:2000.")
        return ServerAddress(host or "localhost", int(port), timeouts or Timeouts())

    @property
    def machine(self) -> str:
        """The host in a canonical form, for comparing servers."""
        host = self.host.lower()
        return "127.0.0.1" if host in ("localhost", socket.gethostname().lower()) else host

    def version(self, timeout: float = 2.0) -> str | None:
        """The server's version, or None if it is absent, still starting or hung."""
        return probe(self.host, self.port, timeout)

    def wait(self) -> str:
        """Returns the server's version as soon as it answers."""
        deadline = time.monotonic() + self.timeouts.start
        while True:
            version = self.version()
            if version is not None:
                return version
            if time.monotonic() > deadline:
                raise SimulatorError(
                    f"no server answers at {self} after {self.timeouts.start:g} s. Check the address, or start one "
                    f"with {START_SERVERS}. If it is only slow, raise timeouts.start."
                )
            time.sleep(RETRY_SECONDS)

    @contextlib.contextmanager
    def claim(self) -> Iterator[ServerAddress]:
        """Locks the server against our other programs on this machine: two clients that tick corrupt each other."""
        if self.claimed:
            yield self
            return
        lock_file = self._lock("", wait=False)
        if lock_file is None:
            raise ServerInUseError(
                f"the server {self} is in use by another carla_rl run or environment. Wait for that to end, or use "
                "another server or the built-in simulator (--sim builtin)."
            )
        with lock_file:
            yield dataclasses.replace(self, claimed=True)

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        """Lets one program at a time connect, so that a brief check by one does not look like use to another."""
        lock_file = self._lock(".connecting", wait=True)
        assert lock_file is not None
        with lock_file:
            yield

    def _lock(self, suffix: str, wait: bool) -> IO[str] | None:
        path = home() / "locks" / f"{self.machine}-{self.port}{suffix}"
        try:
            return lock(path, wait=wait)
        except OSError as error:
            raise CarlaRLError(
                f"cannot reserve the server {self} in {path}: {error.strerror}. Set CARLA_RL_HOME to a folder that you "
                "can write to."
            ) from None


def simulator_name(version: str) -> str:
    """The label for results. Nothing else may depend on whether a server is a lite one."""
    return "lite" if version.endswith(LITE_SUFFIX) else "carla"


def check_ports_disjoint(servers: Sequence[ServerAddress]) -> None:
    """Raises if two servers are the same, or their ports overlap."""
    for a, b in itertools.combinations(servers, 2):
        if a.machine == b.machine and a.port == b.port:
            raise CarlaRLError(f"the server {a} is listed twice. List each once.")
        if a.machine == b.machine and abs(a.port - b.port) < PORTS_PER_SERVER:
            raise CarlaRLError(
                f"the servers {a} and {b} overlap: each takes {PORTS_PER_SERVER} ports. "
                f"Keep them {PORTS_PER_SERVER} apart, as in 2000, 2003."
            )
