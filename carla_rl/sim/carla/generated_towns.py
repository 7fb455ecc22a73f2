"""Book-keeping for towns that are sent as OpenDRIVE.

Unreal keeps such a town in one file of its installation, and reads that file again whenever it is asked for its map.
Servers of one installation share it, so their word on which town they hold cannot be trusted.
"""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from carla_rl.files import home, lock, write_bytes
from carla_rl.sim.carla.address import Server


@contextlib.contextmanager
def turn_to_send(server: Server, digest: str) -> Iterator[None]:
    """Any number may send the same town to one machine at a time; a different town waits for them all."""
    folder = home() / "generated" / server.machine
    gate = lock(folder / "gate", wait=True)
    assert gate is not None
    with gate, (folder / "sending").open("a+") as sending:
        sending.seek(0)
        with contextlib.suppress(OSError):  # no locks on this file system
            if sending.read() != digest:
                fcntl.flock(sending, fcntl.LOCK_EX)
                sending.truncate(0)
                print(digest, end="", file=sending, flush=True)
            fcntl.flock(sending, fcntl.LOCK_SH)
        gate.close()
        yield


def _record(server: Server) -> Path:
    return home() / "generated" / server.machine / str(server.port)


def remember(server: Server, episode: int, digest: str) -> None:
    write_bytes(_record(server), f"{episode} {digest}".encode())


def holds(server: Server, episode: int, digest: str) -> bool:
    """Whether the server's present episode is one that we built from this text."""
    return _record(server).is_file() and _record(server).read_bytes() == f"{episode} {digest}".encode()
