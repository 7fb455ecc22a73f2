"""Suspending a run, by Ctrl-Z or by a scheduler: a clock that stands still meanwhile, and workers that follow."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from carla_rl.training.runtime.interrupts import can_handle
from carla_rl.training.runtime.resources import PR_SET_PDEATHSIG

STOP_SIGNALS = (signal.SIGTSTP, signal.SIGTTOU, signal.SIGTTIN)  # those that a terminal sends
WATCH_SECONDS = 0.1  # between the watching thread's readings of the clock
GAP_SECONDS = 2.0  # a longer gap between two readings may be a suspension
SIGNAL_DELAY_SECONDS = 0.01  # for a SIGCONT that another thread has taken to reach its handler


class RunClock:
    """Counts the seconds in which this process was not suspended. Only the main thread notices a SIGCONT.

    Nothing announces a SIGSTOP, so a suspension is taken to last from the previous reading to the SIGCONT. Read the
    clock often.
    """

    def __init__(self) -> None:
        self.suspensions = 0  # as of the last reading, like `suspended_seconds`
        self.suspended_seconds = 0.0
        self.on_continue: Callable[[], None] = lambda: None  # called from the signal handler
        self._started_at = time.monotonic()
        self._read_at = self._started_at
        self._continued_at = 0.0
        self._is_watched = False
        self._lock = threading.Lock()
        self._previous_handler: Any = None

    def __enter__(self) -> RunClock:
        if can_handle(signal.SIGCONT):
            self._previous_handler = signal.signal(signal.SIGCONT, self._handle_continue)
            signal.siginterrupt(signal.SIGCONT, False)  # not every library repeats an interrupted system call
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGCONT, self._previous_handler)

    def now(self) -> float:
        with self._lock:
            if time.monotonic() > self._read_at + GAP_SECONDS:
                time.sleep(SIGNAL_DELAY_SECONDS)
            now = time.monotonic()
            continued_at = self._continued_at
            if self._is_watched and now > self._read_at + GAP_SECONDS:
                continued_at = now
            if self._read_at < continued_at <= now:
                self.suspensions += 1
                self.suspended_seconds += continued_at - self._read_at
            self._read_at = now
            return now - self._started_at - self.suspended_seconds

    def count_suspensions(self) -> int:
        """How many there have been, up to this moment."""
        self.now()
        return self.suspensions

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Also notices a frozen container or virtual machine, which gets no signal, by a thread that falls behind.

        Only for a process in which nothing holds the interpreter's lock for long, as the `carla` client does.
        """
        done = threading.Event()

        def watch() -> None:
            while not done.wait(WATCH_SECONDS):
                self.now()

        self.now()
        self._is_watched = True
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            self._is_watched = False
            done.set()
            watcher.join()

    def _handle_continue(self, number: int, frame: object) -> None:
        self._continued_at = time.monotonic()
        self.on_continue()


@contextlib.contextmanager
def suspending_workers(clock: RunClock, signal_workers: Callable[[int], None]) -> Iterator[None]:
    """Within the block, the workers stop and continue with this process. No terminal's signal reaches them."""

    def suspend(number: int, frame: object) -> None:
        signal_workers(signal.SIGSTOP)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)  # returns once continued, or at once if there is no shell to continue us
        signal.signal(number, suspend)
        signal_workers(signal.SIGCONT)

    handled = [number for number in STOP_SIGNALS if can_handle(number) and signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, suspend)
    clock.on_continue = lambda: signal_workers(signal.SIGCONT)  # whoever stopped them may continue only us
    try:
        yield
    finally:
        clock.on_continue = lambda: None
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def continue_when_orphaned() -> None:
    """Has the kernel continue this process when its parent dies. A stopped one could never notice that, and exit.

    Each thread may ask for one signal at that death. The main thread's is taken by `resources.end_with_parent`.
    """
    if sys.platform != "linux":
        return
    asked = threading.Event()

    def ask_and_stay() -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
        asked.set()
        threading.Event().wait()

    threading.Thread(target=ask_and_stay, daemon=True).start()
    asked.wait()
