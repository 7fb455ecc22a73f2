"""Asks whether a server works, without the `carla` client.

One connection to each server is kept and reused: Unreal's RPC library is reported to crash after some hundreds of
connections have come and gone.
"""

from __future__ import annotations

import itertools
import os
import socket
import time
from typing import Any

import msgpack

_numbers = itertools.count()
_kept: dict[tuple[int, str, int], _Line] = {}  # by process too: a fork must not share its parent's


class _Line:
    def __init__(self, host: str, port: int, timeout: float) -> None:
        self.connection = socket.create_connection((host, port), timeout)
        self._unpacker = msgpack.Unpacker(max_buffer_size=1 << 16)

    def call(self, name: str, deadline: float) -> Any:
        """The call's value, or None if it failed. Late replies to earlier calls are passed over."""
        wanted = next(_numbers) % 2**32
        self.connection.sendall(msgpack.packb([0, wanted, name, [[False]]]))
        while True:
            for _, number, _, result in self._unpacker:
                if number == wanted:
                    [[succeeded, value]] = result
                    return value if succeeded else None
            self.connection.settimeout(max(deadline - time.monotonic(), 1e-3))
            if not (data := self.connection.recv(4096)):
                raise ConnectionResetError
            self._unpacker.feed(data)


def probe(host: str, port: int, timeout: float) -> str | None:
    """The version of a server that has a world and is not hung, or else None."""
    key = (os.getpid(), host, port)
    deadline = time.monotonic() + timeout
    line = _kept.pop(key, None)
    reused = line is not None
    try:
        line = line or _Line(host, port, timeout)
        # Unreal answers `version` from another thread, even while it starts or hangs. This call needs the game's own.
        version = line.call("get_episode_info", deadline) and line.call("version", deadline)
    except TimeoutError:
        version = None
    except (OSError, ValueError, TypeError, msgpack.UnpackException):
        if line is not None:
            line.connection.close()
        return probe(host, port, timeout) if reused else None  # the server may have been restarted
    if line is not None:
        _kept[key] = line
    return version if isinstance(version, str) else None
