"""Turns Ctrl-C, a cluster's SIGTERM and a closed terminal into a request to save and stop."""

from __future__ import annotations

import signal
from typing import Any


class Interrupts:
    """While entered, it counts those signals and keeps the number of the last."""

    def __init__(self) -> None:
        self.count = 0
        self.signal = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Interrupts:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        self.count += 1
        self.signal = number
