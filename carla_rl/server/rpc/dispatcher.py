"""The calls that a lite server answers."""

from __future__ import annotations

from typing import Any

from carla_rl.server import wire
from carla_rl.server.engine import Engine, log
from carla_rl.server.rpc import actors, batch, episode, traffic_lights, vehicles  # noqa: F401 (each registers its calls)
from carla_rl.server.rpc.registry import CALLS, FAILURES


class Caller:
    """One client's calls."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unheard = ""

    def answer(self, number: int, name: str, arguments: list[Any], waits: bool = True) -> bytes:
        """Every request gets a reply: the client leaks memory for those that do not. It ignores the reply to a call
        that it does not wait for, so such a call, if unsupported, fails its next tick instead."""
        if name not in CALLS:
            log.warning("the call %.80r is not supported", name)
            problem = f"the lite server does not support {name:.80}"
            self._unheard = self._unheard if waits else problem
            return wire.transport_error(number, problem)
        function = CALLS[name]
        void = function.__annotations__["return"] == "None"
        try:
            if name == "tick_cue" and (problem := self._unheard):
                self._unheard = ""
                raise wire.Refusal(problem)
            value = function(self._engine, *arguments)
        except FAILURES as error:
            log.warning("%s failed: %.300s", name, error)
            return wire.reply(number, [[True if void else 0, [str(error)]]])
        return wire.reply(number, value if name == "apply_batch" else [[False]] if void else [[1, value]])
