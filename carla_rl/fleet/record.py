"""The record of the servers that we started: what was run, and how to recognise it again."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format, home, lock, write_json
from carla_rl.sim.carla.address import ServerAddress

FORMAT = 1

ServerKind = Literal["lite", "unreal", "docker"]


@dataclasses.dataclass(frozen=True)
class ServerEntry:
    """One server. Its fields are the keys in servers.json; the last three are set when it is started."""

    kind: ServerKind
    port: int
    command: list[str]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)  # on top of the caller's
    gpu: int | None = None
    renders: bool = True
    pid: int | None = None  # leads the server's process group
    token: str = ""  # in the environment of every process of that group, since process ids are reused
    container: str | None = None  # Docker's id

    @property
    def server(self) -> ServerAddress:
        return ServerAddress("127.0.0.1", self.port)

    @property
    def log(self) -> Path:
        return home() / "logs" / f"server-{self.port}.log"


def _path() -> Path:
    return home() / "servers.json"


def read() -> list[ServerEntry]:
    try:
        stored = json.loads(_path().read_bytes())
        check_format(stored["format"], FORMAT, str(_path()))
        return [ServerEntry(**entry) for entry in stored["servers"]]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError):
        raise CarlaRLError(f"{_path()} is damaged. Stop any servers by hand, then delete it.") from None


def find(server: ServerAddress) -> ServerEntry | None:
    for entry in read():
        if entry.server.machine == server.machine and entry.port == server.port:
            return entry
    return None


@contextlib.contextmanager
def edit() -> Iterator[dict[int, ServerEntry]]:
    """Yields the entries by port, under a lock. Changes are stored even if the block fails."""
    file_lock = lock(home() / "locks" / "servers", wait=True)
    assert file_lock is not None
    with file_lock:
        entries = {entry.port: entry for entry in read()}
        try:
            yield entries
        finally:
            if entries:
                servers = [dataclasses.asdict(entries[port]) for port in sorted(entries)]
                write_json(_path(), {"format": FORMAT, "servers": servers})
            else:
                _path().unlink(missing_ok=True)
