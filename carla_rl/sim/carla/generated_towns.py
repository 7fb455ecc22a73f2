"""Locks and records for towns that are sent to a server as OpenDRIVE.

Unreal keeps such a town in one file of its installation, and reads that file again whenever it is asked for its map.
Servers of one installation share the file, so the map that one of them reports may not be the one that it holds.
"""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from carla_rl.files import home, lock, write_bytes
from carla_rl.sim.carla.address import ServerAddress


@contextlib.contextmanager
def send_lock(server: ServerAddress, digest: str) -> Iterator[None]:
    """Any number of processes may send the same town to one machine at a time; a different town waits for them all.

    Each sender holds a shared lock on a file that has the town's digest. The gate lock lets one at a time change that.
    """
    folder = _machine_folder(server)
    gate = lock(folder / "gate", wait=True)
    assert gate is not None
    with gate, (folder / "sending").open("a+") as digest_file:
        digest_file.seek(0)
        with contextlib.suppress(OSError):  # no locks on this file system
            if digest_file.read() != digest:
                fcntl.flock(digest_file, fcntl.LOCK_EX)
                digest_file.truncate(0)
                digest_file.write(digest)
                digest_file.flush()
            fcntl.flock(digest_file, fcntl.LOCK_SH)
        gate.close()
        yield


def record_loaded(server: ServerAddress, world_id: int, digest: str) -> None:
    """Records that we built the server's present world from the text with this digest."""
    write_bytes(_record_path(server), _record(world_id, digest))


def is_loaded(server: ServerAddress, world_id: int, digest: str) -> bool:
    """Whether the server's present world is one that we built from the text with this digest."""
    path = _record_path(server)
    return path.is_file() and path.read_bytes() == _record(world_id, digest)


def _machine_folder(server: ServerAddress) -> Path:
    return home() / "generated" / server.machine


def _record_path(server: ServerAddress) -> Path:
    return _machine_folder(server) / str(server.port)


def _record(world_id: int, digest: str) -> bytes:
    return f"{world_id} {digest}".encode()
