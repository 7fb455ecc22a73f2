"""The lite server's sockets: RPCs on its port, streams on the next, and a third that is held as Unreal holds it."""

from __future__ import annotations

import contextlib
import dataclasses
import selectors
import socket
from typing import Literal, NoReturn

from carla_rl.errors import CarlaRLError
from carla_rl.server import wire
from carla_rl.server.engine import Engine, log
from carla_rl.server.rpc.dispatcher import RpcDispatcher

MAX_BACKLOG_BYTES = 64 << 20  # a peer that leaves this much unread is disconnected
RECEIVE_BYTES = 1 << 16
STREAM_ID_BYTES = 4

PortRole = Literal["rpc", "stream", "secondary"]
PORT_ROLES: tuple[PortRole, ...] = ("rpc", "stream", "secondary")


@dataclasses.dataclass(eq=False)
class _Connection:
    sock: socket.socket
    role: PortRole
    dispatcher: RpcDispatcher
    decoder: wire.RequestDecoder | None  # only on the RPC port
    handshake: bytes = b""  # the id of the stream it subscribes to, as far as that has arrived
    send_buffer: bytearray = dataclasses.field(default_factory=bytearray)

    @property
    def is_open(self) -> bool:
        return self.sock.fileno() >= 0


def listen(host: str, first_port: int) -> list[socket.socket]:
    """A listening socket for each of PORT_ROLES."""
    listeners = []
    for port in range(first_port, first_port + len(PORT_ROLES)):
        try:
            listeners.append(socket.create_server((host, port)))
        except OSError as error:
            raise CarlaRLError(
                f"cannot listen on {host}:{port} ({error.strerror}). A server takes its port and the next two; "
                "choose another --port."
            ) from None
    return listeners


class SocketServer:
    """A single-threaded event loop that serves every client, and polls the engine between events."""

    def __init__(self, engine: Engine, listeners: list[socket.socket]) -> None:
        self._engine = engine
        self._selector = selectors.DefaultSelector()
        self._subscriptions: dict[_Connection, int] = {}  # to a stream id
        engine.publish = self._publish
        engine.has_subscriber = self._has_subscriber
        for listener, role in zip(listeners, PORT_ROLES, strict=True):
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, role)

    def serve_forever(self) -> NoReturn:
        while True:
            timeout = self._engine.poll()
            for key, events in self._selector.select(timeout):
                if isinstance(key.data, _Connection):
                    self._handle_events(key.data, events)
                else:
                    assert isinstance(key.fileobj, socket.socket)
                    self._accept(key.fileobj, role=key.data)

    def _accept(self, listener: socket.socket, role: PortRole) -> None:
        with contextlib.suppress(OSError):
            sock, _ = listener.accept()
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            decoder = wire.RequestDecoder() if role == "rpc" else None
            connection = _Connection(sock, role, RpcDispatcher(self._engine), decoder)
            self._selector.register(sock, selectors.EVENT_READ, connection)

    def _handle_events(self, connection: _Connection, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            self._send(connection, b"")  # flushes the buffer
        if events & selectors.EVENT_READ and connection.is_open:
            self._receive(connection)

    def _receive(self, connection: _Connection) -> None:
        try:
            data = connection.sock.recv(RECEIVE_BYTES)
            if not data:
                self._close(connection)
            elif connection.decoder is not None:
                self._send(connection, b"".join(map(connection.dispatcher.dispatch, connection.decoder.feed(data))))
            else:
                self._subscribe(connection, data)
        except BlockingIOError:
            pass
        except OSError:
            self._close(connection)
        except wire.ProtocolError as error:
            if connection.role == "rpc":  # a client retries an unknown stream without pause, which would flood the log
                log.warning("closed a connection that sent a bad message: %s", error)
            self._close(connection)

    def _subscribe(self, connection: _Connection, data: bytes) -> None:
        """A client that joins a synchronous world is sent the last snapshot, or it would see no actors."""
        connection.handshake += data
        if connection.role != "stream" or len(connection.handshake) > STREAM_ID_BYTES:
            raise wire.ProtocolError("it is not a stream id")
        if len(connection.handshake) < STREAM_ID_BYTES:
            return
        stream_id = int.from_bytes(connection.handshake, "little")
        if not self._engine.has_stream(stream_id):
            raise wire.ProtocolError("no such stream")
        self._subscriptions[connection] = stream_id
        if stream_id == wire.EPISODE_STREAM:
            self._send(connection, self._engine.last_snapshot)

    def _has_subscriber(self, stream_id: int) -> bool:
        return stream_id in self._subscriptions.values()

    def _publish(self, stream_id: int, message: bytes) -> None:
        for connection, subscribed_id in list(self._subscriptions.items()):  # a copy: sending may close a connection
            if subscribed_id == stream_id:
                self._send(connection, message)

    def _send(self, connection: _Connection, data: bytes) -> None:
        """Never blocks: what the socket does not take is buffered until it is writable."""
        if not connection.is_open:
            return
        had_backlog = bool(connection.send_buffer)
        connection.send_buffer += data
        try:
            sent = connection.sock.send(connection.send_buffer)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._close(connection)
            return
        del connection.send_buffer[:sent]
        has_backlog = bool(connection.send_buffer)
        if had_backlog and len(connection.send_buffer) > MAX_BACKLOG_BYTES:
            self._close(connection)
        elif has_backlog != had_backlog:
            events = selectors.EVENT_READ | selectors.EVENT_WRITE if has_backlog else selectors.EVENT_READ
            self._selector.modify(connection.sock, events, connection)

    def _close(self, connection: _Connection) -> None:
        if connection.is_open:
            self._selector.unregister(connection.sock)
            self._subscriptions.pop(connection, None)
            connection.sock.close()
