"""The lite server's sockets: calls on its port, streams on the next, and a third held as Unreal holds it."""

from __future__ import annotations

import contextlib
import dataclasses
import selectors
import socket
from typing import Literal, NoReturn

from carla_rl.errors import CarlaRLError
from carla_rl.server import wire
from carla_rl.server.engine import Engine, log
from carla_rl.server.rpc.dispatcher import Caller

MAX_BACKLOG = 64 << 20  # a peer that has this much unread is dropped

Purpose = Literal["calls", "stream", "secondary"]
PURPOSES: tuple[Purpose, ...] = ("calls", "stream", "secondary")


@dataclasses.dataclass(eq=False)
class _Peer:
    connection: socket.socket
    purpose: Purpose
    caller: Caller
    decoder: wire.RequestDecoder | None
    greeting: bytes = b""  # a stream's id, as far as it has come
    unsent: bytearray = dataclasses.field(default_factory=bytearray)


def listen(host: str, port: int) -> list[socket.socket]:
    listeners = []
    for each in range(port, port + len(PURPOSES)):
        try:
            listeners.append(socket.create_server((host, each)))
        except OSError as error:
            raise CarlaRLError(
                f"cannot listen on {host}:{each} ({error.strerror}). A server takes its port and the next two; "
                "choose another --port."
            ) from None
    return listeners


class Network:
    def __init__(self, engine: Engine, listeners: list[socket.socket]) -> None:
        self._engine = engine
        self._selector = selectors.DefaultSelector()
        self._subscribers: dict[_Peer, int] = {}
        engine.send = self._broadcast
        engine.is_heard = lambda stream: stream in self._subscribers.values()
        for listener, purpose in zip(listeners, PURPOSES, strict=True):
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, purpose)

    def serve(self) -> NoReturn:
        while True:
            for key, events in self._selector.select(self._engine.advance()):
                if not isinstance(peer := key.data, _Peer):
                    assert isinstance(key.fileobj, socket.socket)
                    self._accept(key.fileobj, key.data)
                    continue
                if events & selectors.EVENT_WRITE:
                    self._send(peer, b"")
                if events & selectors.EVENT_READ and peer.connection.fileno() >= 0:
                    self._read(peer)

    def _accept(self, listener: socket.socket, purpose: Purpose) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer = _Peer(
                connection, purpose, Caller(self._engine), wire.RequestDecoder() if purpose == "calls" else None
            )
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def _read(self, peer: _Peer) -> None:
        try:
            data = peer.connection.recv(1 << 16)
            if not data:
                self._drop(peer)
            elif peer.decoder is not None:
                for request in peer.decoder.feed(data):
                    self._send(peer, peer.caller.answer(*request))
            else:
                self._subscribe(peer, data)
        except BlockingIOError:
            pass
        except OSError:
            self._drop(peer)
        except wire.ProtocolError as error:
            if peer.purpose == "calls":  # a client retries an unknown stream without pause, which would flood the log
                log.warning("closed a connection that sent a bad message: %s", error)
            self._drop(peer)

    def _subscribe(self, peer: _Peer, data: bytes) -> None:
        """A client that joins a synchronous world is sent its last state, or it would see no actors."""
        peer.greeting += data
        if peer.purpose != "stream" or len(peer.greeting) > 4:
            raise wire.ProtocolError("it is not a stream id")
        if len(peer.greeting) == 4:
            self._subscribers[peer] = int.from_bytes(peer.greeting, "little")
            if not self._engine.has_stream(self._subscribers[peer]):
                raise wire.ProtocolError("no such stream")
            if self._subscribers[peer] == wire.EPISODE_STREAM:
                self._send(peer, self._engine.last_state)

    def _broadcast(self, stream: int, message: bytes) -> None:
        for peer in [peer for peer, wanted in self._subscribers.items() if wanted == stream]:
            self._send(peer, message)

    def _send(self, peer: _Peer, data: bytes) -> None:
        if peer.connection.fileno() < 0:
            return
        was_waiting = bool(peer.unsent)
        peer.unsent += data
        try:
            with contextlib.suppress(BlockingIOError):
                del peer.unsent[: peer.connection.send(peer.unsent)]
        except OSError:
            return self._drop(peer)
        if was_waiting and len(peer.unsent) > MAX_BACKLOG:
            self._drop(peer)
        elif was_waiting != bool(peer.unsent):
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if peer.unsent else 0)
            self._selector.modify(peer.connection, events, peer)

    def _drop(self, peer: _Peer) -> None:
        if peer.connection.fileno() >= 0:
            self._selector.unregister(peer.connection)
            self._subscribers.pop(peer, None)
            peer.connection.close()
