"""A health check of a server over its msgpack-RPC port, without the `carla` client.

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

REQUEST = 0  # msgpack-RPC's message type
NO_ARGUMENTS = [[False]]  # only the metadata that CARLA puts first: the call is not asynchronous
MAX_REPLY_BYTES = 1 << 16

_request_ids = itertools.count()
_clients: dict[tuple[int, str, int], _RpcClient] = {}  # by process id too: a fork must not share its parent's


class _RpcClient:
    def __init__(self, host: str, port: int, timeout: float) -> None:
        self._socket = socket.create_connection((host, port), timeout)
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_REPLY_BYTES)

    def call(self, method: str, deadline: float) -> Any:
        """The call's value, or None if it failed. Late replies to earlier calls are skipped."""
        request_id = next(_request_ids) % 2**32
        self._socket.sendall(msgpack.packb([REQUEST, request_id, method, NO_ARGUMENTS]))
        while True:
            for _, reply_id, _, result in self._unpacker:
                if reply_id == request_id:
                    [[succeeded, value]] = result
                    return value if succeeded else None
            self._socket.settimeout(max(deadline - time.monotonic(), 1e-3))
            data = self._socket.recv(4096)
            if not data:
                raise ConnectionResetError
            self._unpacker.feed(data)

    def close(self) -> None:
        self._socket.close()


def probe(host: str, port: int, timeout: float) -> str | None:
    """The version of a server that has a world and is not hung, or else None."""
    key = (os.getpid(), host, port)
    deadline = time.monotonic() + timeout
    client = _clients.pop(key, None)
    reused = client is not None
    version = None
    try:
        if client is None:
            client = _RpcClient(host, port, timeout)
        # Unreal answers `version` from another thread, even while it starts or hangs. This call needs the game thread.
        if client.call("get_episode_info", deadline):
            version = client.call("version", deadline)
    except TimeoutError:
        pass
    except (OSError, ValueError, TypeError, msgpack.UnpackException):
        if client is not None:
            client.close()
        return probe(host, port, timeout) if reused else None  # the server may have been restarted
    if client is not None:
        _clients[key] = client
    return version if isinstance(version, str) else None
