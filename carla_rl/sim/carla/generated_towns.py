"""Locks and records for towns that are sent to a server as OpenDRIVE.

Unreal keeps such a town in one file of its installation, and reads that file again whenever it is asked for its map.
Servers of one installation share the file, so the map that one of them reports may not be the one that it holds.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from carla_rl.files import expand_path, home, lock, write_bytes
from carla_rl.sim.carla.address import ServerAddress

# Unreal's file is in this folder of its project, CarlaUE4.
TOWN_FOLDER = Path("Content", "Carla", "Maps", "OpenDrive")
LOCK_FILE_MODE = 0o666  # an installation may serve several users


@contextlib.contextmanager
def send_lock(server: ServerAddress, digest: str) -> Iterator[None]:
    """Any number of processes may send the same town at a time; a different town waits for them all.

    That holds for one machine, and for all machines that share the server's installation, if it can be found.
    """
    folder = _machine_folder(server)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_digest_lock(folder / "gate", folder / "sending", digest))
        shared = _town_folder(server)
        if shared is not None:
            # If we may not write there, the caller still finds out when the server has built another town.
            with contextlib.suppress(OSError):
                stack.enter_context(_digest_lock(shared / ".carla_rl-gate", shared / ".carla_rl-sending", digest))
        yield


@contextlib.contextmanager
def _digest_lock(gate_path: Path, digest_path: Path, digest: str) -> Iterator[None]:
    """Each sender holds a shared lock on a file that has the town's digest. The gate lets one at a time change that."""
    gate = lock(gate_path, wait=True)
    assert gate is not None
    with gate, digest_path.open("a+") as digest_file:
        for path in (gate_path, digest_path):
            with contextlib.suppress(OSError):  # another user made it
                path.chmod(LOCK_FILE_MODE)
        digest_file.seek(0)
        with contextlib.suppress(OSError):  # no locks on this file system
            if digest_file.read() != digest:
                fcntl.flock(digest_file, fcntl.LOCK_EX)
                digest_file.truncate(0)
                digest_file.write(digest)
                digest_file.flush()
                os.fsync(digest_file.fileno())  # for other machines
            fcntl.flock(digest_file, fcntl.LOCK_SH)
        gate.close()
        yield


def _town_folder(server: ServerAddress) -> Path | None:
    """Where the server keeps a sent town: in the installation that it runs from, or else in CARLA_ROOT."""
    projects = []
    program = _program_on(server.port) if server.machine == "127.0.0.1" else None
    if program is not None:
        projects.append(program.parent.parent.parent)  # CarlaUE4/Binaries/Linux/CarlaUE4-Linux-Shipping
    if os.environ.get("CARLA_ROOT"):
        projects.append(expand_path(os.environ["CARLA_ROOT"]) / "CarlaUE4")
    for project in projects:
        if os.access(project / TOWN_FOLDER, os.X_OK):
            return project / TOWN_FOLDER
    return None


def _program_on(port: int) -> Path | None:
    """The program that listens on a port of this machine, if we may see it."""
    with contextlib.suppress(psutil.Error, OSError, IndexError):
        for connection in psutil.net_connections("tcp"):
            if connection.pid and connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,):
                process = psutil.Process(connection.pid)
                return Path(process.cwd(), process.cmdline()[0]).resolve()
    return None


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
