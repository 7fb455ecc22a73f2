"""Routes a request to its handler, and encodes the result or the error."""

from __future__ import annotations

from carla_rl.server import wire
from carla_rl.server.engine import Engine, log
from carla_rl.server.rpc import actors, batch, episode, traffic_lights, vehicles  # noqa: F401 (they register handlers)
from carla_rl.server.rpc.registry import HANDLERS, REQUEST_ERRORS


class RpcDispatcher:
    """Answers the requests of one connection."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._deferred_error = ""

    def dispatch(self, request: wire.Request) -> bytes:
        """Every request gets a reply: the client leaks memory for those that do not."""
        if request.method not in HANDLERS:
            return self._reject_unsupported(request)
        handler = HANDLERS[request.method]
        returns_void = handler.__annotations__["return"] == "None"
        try:
            if request.method == "tick_cue":
                self._raise_deferred_error()
            value = handler(self._engine, *request.arguments)
        except REQUEST_ERRORS as error:
            log.warning("%s failed: %.300s", request.method, error)
            return wire.reply(request.id, wire.void_response(error) if returns_void else wire.failure(error))
        if request.method == "apply_batch":  # its value is already a response for each command
            return wire.reply(request.id, value)
        return wire.reply(request.id, wire.void_response() if returns_void else wire.success(value))

    def _reject_unsupported(self, request: wire.Request) -> bytes:
        """The client ignores the reply to a request that it does not wait for, so its next tick fails instead."""
        log.warning("the call %.80r is not supported", request.method)
        message = f"the lite server does not support {request.method:.80}"
        if not request.blocking:
            self._deferred_error = message
        return wire.transport_error(request.id, message)

    def _raise_deferred_error(self) -> None:
        message = self._deferred_error
        if message:
            self._deferred_error = ""
            raise wire.RpcError(message)
