"""Turns Ctrl-C, a cluster's SIGTERM and a closed terminal into a request to save and stop."""

from __future__ import annotations

import signal
from typing import Any


class Interrupts:
    def __init__(self) -> None:
        self.count = 0
        self.signal = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Interrupts:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self.count = self.count + 1
        self.signal = number
