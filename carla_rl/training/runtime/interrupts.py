"""Turns Ctrl-C, a cluster's SIGTERM and a closed terminal into a request to save and stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


def can_handle(number: int) -> bool:
    """Only the main thread may set a handler, and Python cannot put back one that C code has set."""
    return threading.current_thread() is threading.main_thread() and signal.getsignal(number) is not None


class Interrupts:
    """While entered, it counts those signals and keeps the number of the last."""

    def __init__(self, leave_ignored: bool = False) -> None:
        """With `leave_ignored`, a signal that the process ignores stays ignored. SIGHUP always does, for `nohup`."""
        self.count = 0
        self.signal = 0
        self._leave_ignored = leave_ignored
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Interrupts:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            is_ignored = signal.getsignal(number) == signal.SIG_IGN
            stays_ignored = is_ignored and (self._leave_ignored or number == signal.SIGHUP)
            if can_handle(number) and not stays_ignored:
                self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            if signal.getsignal(number) == self._handle:  # or else a callback has set its own
                signal.signal(number, handler)
        self._previous_handlers.clear()

    def request_stop(self) -> None:
        """Acts as a first signal would."""
        self.count = max(self.count, 1)

    @contextlib.contextmanager
    def ctrl_c_as_before(self) -> Iterator[None]:
        """Within the block, Ctrl-C goes to the Python handler that it had before, which raises KeyboardInterrupt."""
        previous = self._previous_handlers.get(signal.SIGINT)
        if not callable(previous):
            yield
            return
        try:
            signal.signal(signal.SIGINT, previous)
            yield
        finally:
            self._previous_handlers[signal.SIGINT] = signal.signal(signal.SIGINT, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        self.count += 1
        self.signal = number
